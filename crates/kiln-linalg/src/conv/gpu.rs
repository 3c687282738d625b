//! Convolution on any GPU.
//!
//! A cube takes a square tile of pixels by outputs of one group. For each tap and slice of the channels, an
//! im2col tensor map loads the pixels that the tap meets, with the padding as zeros. Each unit keeps 32
//! accumulators.

use cubecl::prelude::*;
use kiln_launch::{
    Launch, Plan, Result, Tensor, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, View, launch,
    tensor_map::Transfer,
};
use kiln_tile::{
    expr::{Formula, Fused},
    shared::{GRID_COLS, GRID_ROWS, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
    sum::{Carries, PLAIN_TERMS},
    team::Team,
    tile::Tile,
};

use super::Geometry;

const SIDE: usize = 64;
const K_LEN: usize = 16;
const OWN_COLS: usize = SIDE / GRID_COLS;
const OWN: usize = SIDE / GRID_ROWS * OWN_COLS;

/// `out` is [group, batch, height, width, outputs of the group].
pub(super) fn launch(launch: &mut Launch, geometry: &Geometry, then: &Formula, out: &Tensor) -> Result<()> {
    let (weight, groups) = (geometry.by_group(&geometry.weight)?, geometry.groups);
    let (taps, outputs) = (weight.shape()[1] * weight.shape()[2], weight.shape()[4]);
    let pixels = out.numel() / (groups * outputs);
    let grid = cube_grid(groups * pixels.div_ceil(SIDE) * outputs.div_ceil(SIDE));
    launch.replan(&Plan { variant: (), grid, lanes: 1, scratch: 0 })?;
    let windows = TensorMapBuilder::im2col(&geometry.image, geometry.window.0, [SIDE, K_LEN]);
    let windows = if groups > 1 { windows.unaligned() } else { windows };
    // No machine has yet run TMA.
    let [lhs, rhs] = [windows, TensorMapBuilder::matrices(&weight, [K_LEN, SIDE])]
        .map(|map| map.padded().transfer(Transfer::Copy).build(launch));
    let then = then.epilogue(out.shape(), |tensor| launch.any_rows(&tensor))?;
    // SAFETY: `out` and the tensors of `then` have a row for each pixel of each group, and the kernel tests both
    // coordinates.
    unsafe {
        launch!(
            launch,
            conv_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(lhs?, rhs?),
            then,
            launch.rows(out),
            groups,
            pixels,
            taps,
            taps * weight.shape()[3] > PLAIN_TERMS,
            [launch.elem(out)?, launch.elem(&weight)?],
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn conv_kernel<E: Numeric, W: Numeric>(
    inputs: &TensorMapInputs<E, W>,
    then: &Fused,
    out: &mut View<E>,
    groups: usize,
    pixels: usize,
    taps: usize,
    #[comptime] long: bool,
    #[define(E, W)] _elems: [ElemType; 2],
) {
    let (mut lhs, mut rhs) =
        (Tile::<E>::new(&inputs.lhs, Team::Cube), Tile::<W>::new(&inputs.rhs, Team::Cube));
    let (down, across, channels) = (pixels.div_ceil(SIDE), out.len.div_ceil(SIDE), inputs.rhs.rows());
    for task in range_stepped(CUBE_POS, groups * down * across, CUBE_COUNT) {
        let (group, top, first_col) =
            (task / (down * across), task / across % down * SIDE, task % across * SIDE);
        let mut acc = zeros(OWN);
        let mut carries = Carries::<Const<1>>::new(OWN, long);
        for tap in 0..taps {
            for channel in range_stepped(0, channels, K_LEN) {
                let mut at = Sequence::<i32>::new();
                at.push(top as i32);
                at.push(tap as i32);
                at.push((group * channels + channel) as i32);
                lhs.fetch(&inputs.lhs, at);
                rhs.fetch(&inputs.rhs, inputs.rhs.matrix(group * taps + tap, channel, first_col));
                lhs.land();
                rhs.land();
                sync_cube();
                for k in 0..min(K_LEN, channels - channel) {
                    multiply_add::<E, W>(&mut acc, 0usize, &lhs, &rhs, k, 1.0f32);
                }
                carries.count::<f32>(&mut acc, min(K_LEN, channels - channel));
                sync_cube();
            }
        }
        carries.finish::<f32>(&mut acc);
        // The accumulators leave their registers here, so that the epilogue is compiled once and not 32 times.
        let mut finished = Array::<f32>::new(OWN);
        #[unroll]
        for at in 0..OWN {
            finished[at] = acc[at];
        }
        for at in 0..kiln_tile::math::opaque(OWN) {
            let (pixel, col) = (top + own_row(at / OWN_COLS), first_col + own_col(at % OWN_COLS));
            if pixel < pixels && col < out.len {
                let row = group * pixels + pixel;
                let value = then.value::<f32, Const<1>>(&then.starts(row), col, Vector::new(finished[at]));
                out.store::<f32, Const<1>>(out.start(row), col, value);
            }
        }
    }
}
