//! Convolution on any GPU, with or without tensor cores: an implicit GEMM.
//!
//! A cube takes a tile of pixels by outputs of one group. For each tap, an im2col tensor map loads the pixels that the tap
//! meets, with the padding as zeros. Where the result's channels lie apart, the tile is the transpose, so that stores coalesce.

use cubecl::prelude::*;
use kiln_array::Cast;
use kiln_launch::{
    Error, Launch, Result, Tensor, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, ViewMut, launch,
    tensor_map::Transfer,
};
use kiln_tile::{
    expr::{Formula, Fused},
    lang::*,
};

use super::Planar;

/// `out` is [group, batch, height, width, outputs of the group]. With `mma` sizes it runs on tensor cores.
pub(super) fn launch(
    launch: &mut Launch,
    geometry: &Planar,
    then: &Formula,
    mma: Option<TileSizes>,
    out: &Tensor,
) -> Result<()> {
    // Tensor cores are fed in vectors along the channels, or for the weight along the outputs.
    let mut in_vectors = |tensor: &Tensor, dims: usize| match mma.is_none()
        || tensor.layout().strides()[4 - dims..].contains(&1)
    {
        true => Ok(tensor.clone()),
        false => Cast::dense(launch, tensor, tensor.dtype()),
    };
    let (image, weight) =
        (in_vectors(&geometry.image, 1)?, geometry.by_group(&in_vectors(&geometry.weight, 2)?)?);
    let [groups, down, across, channels, outputs] = std::array::from_fn(|dim| weight.shape()[dim]);
    let (pixels, is_transposed) =
        (out.numel() / (groups * outputs), outputs > 1 && out.layout().strides()[4] != 1);
    let sizes =
        mma.unwrap_or(TileSizes { rows: 64, cols: 64, depth: 16, warps_across: 2, ..TileSizes::DEFAULT });
    let tiles = groups * pixels.div_ceil(sizes.rows) * outputs.div_ceil(sizes.cols);
    let sizes = TileSizes { depth: sizes.depth.min(channels.next_power_of_two().max(16)), ..sizes };
    let sizes = if is_transposed { sizes.transposed() } else { sizes };
    let too_small = || Error::Argument { op: "conv", reason: "this GPU's cubes are too small".into() };
    launch.replan(&sizes.plan(tiles, launch.device()).ok_or_else(too_small)?)?;
    let windows =
        TensorMapBuilder::im2col(&image, geometry.window.0, [1, sizes.depth]).transfer(Transfer::Copy);
    let windows = if groups > 1 { windows.unaligned() } else { windows };
    let lanes = if is_transposed { 1 } else { launch.device().lanes_of(out.dtype()) };
    let then = then.epilogue(out.shape(), |tensor| launch.any_rows_of(&tensor, lanes))?;
    // SAFETY: blocks stay inside their maps, and `out` and the tensors of `then` have a row for each pixel of each group.
    unsafe {
        launch!(
            launch,
            conv_kernel::launch_unchecked,
            lanes,
            TensorMapInputsLaunch::new(windows.build(launch)?, launch.map(&weight)?),
            then,
            launch.rows_mut_of(out, lanes)?,
            sizes.cut_for(launch, down * across * channels)?.tensor_cores(mma.is_some()),
            groups,
            pixels,
            down * across,
            groups > 1,
            is_transposed,
            [launch.elem(out)?, launch.elem(&weight)?],
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn conv_kernel<E: Numeric, W: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, W>,
    then: &Fused,
    out: &mut ViewMut<E>,
    cut: &Cut,
    groups: usize,
    pixels: usize,
    taps: usize,
    #[comptime] grouped: bool,
    #[comptime] transposed: bool,
    #[define(E, W)] _elems: [ElemType; 2],
) {
    let channels = inputs.rhs.rows();
    let (rows, cols) = if transposed { (out.len, pixels) } else { (pixels, out.len) };
    for at in cut.tiles(groups, rows, cols) {
        let (own_pixels, outputs) = if transposed { (at.cols, at.rows) } else { (at.rows, at.cols) };
        let (first_weights, mut sum) = (at.matrix * taps, Block::zeros(at.rows, at.cols));
        for k in cut.steps(channels).through(taps) {
            let own = if grouped { k.shifted(at.matrix * channels) } else { k };
            let (x, weights) = (
                inputs.lhs.load_from(0usize, own_pixels, own),
                inputs.rhs.load_from(first_weights, k, outputs),
            );
            sum += if transposed { weights.transpose().dot(x.transpose()) } else { x.dot(weights) };
        }
        for cell in sum.cells::<N>() {
            let (pixel, col) = if transposed { (cell.col, cell.row) } else { (cell.row, cell.col) };
            let row = at.matrix * pixels + pixel;
            out.store::<f32, N>(
                out.start(row),
                col,
                then.value::<f32, N>(&then.starts(row), col, cell.values),
            );
        }
    }
}
