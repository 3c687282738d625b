//! The GEMM for many rows on any GPU.
//!
//! A cube takes a square tile of the result. It holds two slices of K in shared memory, and
//! multiplies one while the next is on its way. Each unit keeps 32 accumulators in registers, and for a long K
//! their high parts too.

use cubecl::prelude::*;
use kiln_launch::{
    Launch, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, View, launch, tensor_map::Transfer,
};
use kiln_tile::{
    shared::{GRID_COLS, GRID_ROWS, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
    sum::{Carries, Sum},
};

use super::{
    pipeline::{Pipeline, Work},
    split_k::SplitK,
};
use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue};

const SIDE: usize = 64;
const BLOCK_K: usize = 16;
const OWN_ROWS: usize = SIDE / GRID_ROWS;
const OWN: usize = OWN_ROWS * SIDE / GRID_COLS;

/// The number of tiles in the result.
pub(crate) fn count(problem: &Problem) -> usize {
    problem.batch * problem.m.div_ceil(SIDE) * problem.n.div_ceil(SIDE / problem.parts)
}

pub(crate) fn plan(problem: &Problem, transfer: Transfer, split: SplitK) -> Plan<Kernel> {
    let grid = cube_grid(split.0 * count(problem));
    Plan { variant: Kernel::Tiles(transfer, split), grid, lanes: 1, scratch: split.scratch(problem) }
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    transfer: Transfer,
    split: SplitK,
    out: &Tensor,
) -> Result<()> {
    operands.run_split(launch, split, out, |launch, operands, out| {
        let maps = operands.maps([SIDE, BLOCK_K, SIDE / problem.parts], None)?;
        let [lhs_map, rhs_map] = maps.map(|map| map.padded().transfer(transfer).build(launch));
        let [lhs, norm, rhs, bias] = operands.elems(launch)?;
        // SAFETY: the views have the sizes in `problem`, and the kernel tests every access against
        // them. Weights are packed into panels on a CPU only.
        unsafe {
            launch!(
                launch,
                tiles_kernel::launch_unchecked,
                TensorMapInputsLaunch::new(lhs_map?, rhs_map?),
                operands.prologue(|tensor| launch.rows(tensor)),
                operands.epilogue(launch, launch.lanes())?,
                launch.rows(out),
                split.work(problem),
                split.is_long(problem),
                [lhs, norm, rhs, launch.elem(out)?, bias],
            );
        }
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric, G: Numeric, W: Numeric, O: Numeric, B: Numeric>(
    inputs: &TensorMapInputs<E, W>,
    prologue: &Prologue<G>,
    epilogue: &Epilogue<O, B>,
    out: &mut View<O>,
    work: &Work,
    #[comptime] long: bool,
    #[define(E, G, W, O, B)] _elems: [ElemType; 5],
) {
    let unit = UNIT_POS as usize;
    // Each part of a gated GEMM has half the tile, so a unit owns both accumulators of a column.
    let parts = comptime!(epilogue.parts);
    let own = comptime!(OWN / parts);
    let mut tiles = Pipeline::<E, W>::new(inputs, parts);
    let mut scales = Shared::<[f32]>::new_slice(SIDE);
    for number in range_stepped(CUBE_POS, work.tasks::<E, W>(inputs), CUBE_COUNT) {
        let task = work.task::<E, W>(inputs, number);
        let mut acc = zeros(OWN);
        let mut carries = Carries::<Const<1>>::new(OWN, long);
        let mut squares = Sum::<f32, Const<4>>::new(long);
        tiles.fetch(inputs, &task, task.first_k);
        for first_k in range_stepped(task.first_k, task.end_k, BLOCK_K) {
            tiles.land();
            tiles.fetch(inputs, &task, first_k + BLOCK_K);
            for at in 0..min(BLOCK_K, task.end_k - first_k) {
                let weight = prologue.weigh::<Const<1>>(Vector::new(1.0f32), first_k + at).extract(0usize);
                #[unroll]
                for part in 0..parts {
                    multiply_add::<E, W>(
                        &mut acc,
                        comptime!(part * own),
                        &tiles.lhs,
                        &tiles.rhs[part],
                        at,
                        weight,
                    );
                }
                prologue.measure(&mut squares, tiles.lhs.get::<f32>(unit % SIDE, at));
            }
            carries.count::<f32>(&mut acc, BLOCK_K);
        }
        carries.finish::<f32>(&mut acc);
        if unit < SIDE {
            scales[unit] = prologue.scale_of(&squares, task.end_k);
        }
        sync_cube();
        // The accumulators leave their registers here, so that the epilogue is compiled once and not 32 times.
        let mut finished = Array::<f32>::new(OWN);
        #[unroll]
        for at in 0..OWN {
            finished[at] = acc[at];
        }
        let own_cols = comptime!(own / OWN_ROWS);
        for at in 0..own {
            let (row, col) = (own_row(at / own_cols), task.col + own_col(at % own_cols));
            if task.top + row < inputs.lhs.rows() && col < out.len {
                let first = Vector::new(finished[at] * scales[row]);
                let last = Vector::new(finished[at + OWN - own] * scales[row]);
                epilogue.store::<Const<1>>(out, task.first_row + task.top + row, col, first, last);
            }
        }
        sync_cube();
    }
}
