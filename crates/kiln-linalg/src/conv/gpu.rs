//! Convolution on any GPU, with or without tensor cores.
//!
//! A cube takes a tile of pixels by outputs of one group. For each tap, an im2col tensor map loads the pixels that the tap
//! meets, with the padding as zeros.

use cubecl::prelude::*;
use kiln_launch::{
    Error, Launch, Result, Tensor, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, ViewMut, launch,
    tensor_map::Transfer,
};
use kiln_tile::{
    expr::{Formula, Fused},
    lang::*,
};

use super::Geometry;

/// `out` is [group, batch, height, width, outputs of the group].
pub(super) fn launch(
    launch: &mut Launch,
    geometry: &Geometry,
    then: &Formula,
    tensor_cores: bool,
    out: &Tensor,
) -> Result<()> {
    let (weight, groups) = (geometry.by_group(&geometry.weight)?, geometry.groups);
    let (taps, outputs) = (weight.shape()[1] * weight.shape()[2], weight.shape()[4]);
    let (rows, depth) = (64, if tensor_cores { 32 } else { 16 });
    let (sizes, pixels) =
        (TileSizes { rows, cols: 64, depth, ..TileSizes::DEFAULT }, out.numel() / (groups * outputs));
    let plan = sizes.plan(groups * pixels.div_ceil(rows) * outputs.div_ceil(sizes.cols), launch.device());
    let too_small = || Error::Argument { op: "conv", reason: "this GPU's cubes are too small".into() };
    launch.replan(&plan.ok_or_else(too_small)?)?;
    let windows =
        TensorMapBuilder::im2col(&geometry.image, geometry.window.0, [rows, depth]).transfer(Transfer::Copy);
    let windows = if groups > 1 { windows.unaligned() } else { windows };
    let then = then.epilogue(out.shape(), |tensor| launch.any_rows_of(&tensor, 1))?;
    // SAFETY: blocks stay inside their maps, and `out` and the tensors of `then` have a row for each pixel of each group.
    unsafe {
        launch!(
            launch,
            conv_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(windows.build(launch)?, launch.map(&weight)?),
            then,
            launch.rows_mut_of(out, 1)?,
            sizes.cut_for(launch, taps * weight.shape()[3])?.tensor_cores(tensor_cores),
            groups,
            pixels,
            taps,
            groups > 1,
            [launch.elem(out)?, launch.elem(&weight)?],
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn conv_kernel<E: Numeric, W: Numeric>(
    inputs: &TensorMapInputs<E, W>,
    then: &Fused,
    out: &mut ViewMut<E>,
    cut: &Cut,
    groups: usize,
    pixels: usize,
    taps: usize,
    #[comptime] grouped: bool,
    #[define(E, W)] _elems: [ElemType; 2],
) {
    let channels = inputs.rhs.rows();
    for at in cut.tiles(groups, pixels, out.len) {
        let mut sum = Block::zeros(at.rows, at.cols);
        for tap in cut.single_steps(taps) {
            let weights = at.matrix * taps + tap.start();
            for k in cut.steps(channels) {
                let own = if grouped { k.shifted(at.matrix * channels) } else { k };
                sum += inputs
                    .lhs
                    .load_from(tap.start(), at.rows, own)
                    .dot(inputs.rhs.load_from(weights, k, at.cols));
            }
        }
        for cell in sum.cells::<Const<1>>() {
            let row = at.matrix * pixels + cell.row;
            out.store::<f32, Const<1>>(
                out.start(row),
                cell.col,
                then.value::<f32, Const<1>>(&then.starts(row), cell.col, cell.values),
            );
        }
    }
}
