//! The product for many rows on any GPU.
//!
//! A cube takes a square tile of the result. It holds two slices of the depth in shared memory, and
//! multiplies one while the next is on its way. Each unit keeps 32 sums in registers.

use cubecl::prelude::*;
use kiln_launch::{
    Launch, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, View, launch, tensor_map::Transfer,
};
use kiln_tile::{
    shared::{GRID_COLS, GRID_ROWS, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
};

use super::{Kernel, Operands, Problem, epilogue::Epilogue, pipeline::Pipeline, prologue::Prologue};

const SIDE: usize = 64;
const DEPTH: usize = 16;
const OWN_ROWS: usize = SIDE / GRID_ROWS;
const OWN: usize = OWN_ROWS * SIDE / GRID_COLS;

pub(super) fn plan(problem: &Problem, transfer: Transfer) -> Plan<Kernel> {
    let tiles = problem.batch * problem.m.div_ceil(SIDE) * problem.n.div_ceil(SIDE / problem.parts);
    Plan { variant: Kernel::Tiles(transfer), grid: cube_grid(tiles), lanes: 1, scratch: 0 }
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    transfer: Transfer,
    out: &Tensor,
) -> Result<()> {
    let maps = operands.maps([SIDE, DEPTH, SIDE / problem.parts])?;
    let [lhs, rhs] = maps.map(|map| map.padded().transfer(transfer).build(launch));
    // SAFETY: the views have the sizes in `problem`, and the kernel tests every access against
    // them. Weights are packed into panels on a CPU only.
    unsafe {
        launch!(
            launch,
            tiles_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(lhs?, rhs?),
            operands.prologue(|tensor| launch.rows(tensor)),
            operands.epilogue(|tensor| launch.rows(tensor))?,
            launch.rows(out),
            problem.batch * problem.m,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric>(
    inputs: &TensorMapInputs<E, W>,
    prologue: &Prologue<G>,
    epilogue: &Epilogue<E, B>,
    out: &mut View<E>,
    all_rows: usize,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let (m, k, n) = (inputs.lhs.rows(), inputs.lhs.cols(), out.len);
    let unit = UNIT_POS as usize;
    // Each part of a gated product has half the tile, so a unit owns both sums of a column.
    let parts = comptime!(epilogue.parts);
    let (width, own) = comptime!((SIDE / parts, OWN / parts));
    let mut tiles = Pipeline::<E, W>::new(inputs, parts);
    let mut scales = Shared::<[f32]>::new_slice(SIDE);
    let (down, across) = (m.div_ceil(SIDE), n.div_ceil(width));
    for task in range_stepped(CUBE_POS, all_rows / m * down * across, CUBE_COUNT) {
        let (matrix, top, first_col) =
            (task / (down * across), task / across % down * SIDE, task % across * width);
        let mut sums = zeros(OWN);
        let mut squares = 0.0f32;
        tiles.fetch(inputs, matrix, top, 0usize, first_col);
        for first_k in range_stepped(0, k, DEPTH) {
            tiles.land();
            tiles.fetch(inputs, matrix, top, first_k + DEPTH, first_col);
            for at in 0..min(DEPTH, k - first_k) {
                let weight = prologue.weigh::<Const<1>>(Vector::new(1.0f32), first_k + at).extract(0usize);
                #[unroll]
                for part in 0..parts {
                    multiply_add::<E, W>(
                        &mut sums,
                        comptime!(part * own),
                        &tiles.left,
                        &tiles.right[part],
                        at,
                        weight,
                    );
                }
                let value = tiles.left.get::<f32>(unit % SIDE, at);
                squares = fma(value, value, squares);
            }
        }
        if unit < SIDE {
            scales[unit] = prologue.scale_of(squares, k);
        }
        sync_cube();
        // The sums leave their registers here, so that the epilogue is compiled once and not 32 times.
        let mut finished = Array::<f32>::new(OWN);
        #[unroll]
        for at in 0..OWN {
            finished[at] = sums[at];
        }
        let own_cols = comptime!(own / OWN_ROWS);
        for at in 0..own {
            let (row, col) = (own_row(at / own_cols), first_col + own_col(at % own_cols));
            if top + row < m && col < n {
                let first = Vector::new(finished[at] * scales[row]);
                let last = Vector::new(finished[at + OWN - own] * scales[row]);
                epilogue.store::<Const<1>>(out, matrix * m + top + row, col, first, last);
            }
        }
        sync_cube();
    }
}
