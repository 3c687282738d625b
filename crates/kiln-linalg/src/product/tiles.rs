//! The product for many rows on any GPU.
//!
//! A cube takes a square tile of the result. For each slice of the depth its units copy both operands
//! into shared memory as `f32`, with zeros past the edges, reading along whichever way the memory
//! runs. Each unit keeps 32 sums in registers.

use cubecl::prelude::*;
use kiln_launch::{Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    shared::{GRID_COLS, GRID_ROWS, Stage, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
    team::Team,
};

use super::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue};

const SIDE: usize = 64;
const DEPTH: usize = 16;
const OWN_ROWS: usize = SIDE / GRID_ROWS;
const OWN_COLS: usize = SIDE / GRID_COLS;

pub(super) fn plan(problem: &Problem) -> Plan<Kernel> {
    let tiles = problem.batch * problem.m.div_ceil(SIDE) * problem.n.div_ceil(SIDE / problem.parts);
    Plan { variant: Kernel::Tiles, grid: cube_grid(tiles), lanes: 1, scratch: 0 }
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel tests every access against
    // them. Weights are packed into panels on a CPU only.
    unsafe {
        launch!(
            launch,
            tiles_kernel::launch_unchecked,
            launch.rows(&operands.left),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(operands.right.tensor()),
            operands.epilogue(|tensor| launch.rows(tensor))?,
            launch.rows(out),
            problem.batch,
            problem.m,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked)]
fn tiles_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric>(
    left: &View<E>,
    prologue: &Prologue<G>,
    right: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut View<E>,
    batch: usize,
    m: usize,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let (k, n) = (left.len, out.len);
    let (left_strided, right_strided) = (left.is_strided(), right.is_strided());
    let mut left_stage = Stage::new(SIDE, DEPTH);
    let mut right_stage = Stage::new(SIDE, DEPTH);
    let mut scales = Shared::<[f32]>::new_slice(SIDE);
    // The parts of a gated product lie side by side in a tile, so a unit owns both sums of a column.
    let parts = comptime!(epilogue.parts);
    let width = comptime!(SIDE / parts);
    let own_cols = comptime!(OWN_COLS / parts);
    let (down, across) = (m.div_ceil(SIDE), n.div_ceil(width));
    for task in range_stepped(CUBE_POS, batch * down * across, CUBE_COUNT) {
        let matrix = task / (down * across);
        let top = task / across % down * SIDE;
        let first_col = task % across * width;
        let mut sums = zeros(OWN_ROWS * OWN_COLS);
        for first_k in range_stepped(0, k, DEPTH) {
            for round in 0..left_stage.rounds() {
                let (row, at) = left_stage.slot(round, comptime!(!left_strided));
                let mut value = 0.0f32;
                if top + row < m && first_k + at < k {
                    let stored = left.get::<f32>(left.start(matrix * m + top + row), first_k + at);
                    value = prologue.weigh::<Const<1>>(Vector::new(stored), first_k + at).extract(0usize);
                }
                left_stage.set(row, at, value);

                let (col, at) = right_stage.slot(round, right_strided);
                let mut value = 0.0f32;
                if first_col + col % width < n && first_k + at < k {
                    let start = right.start(matrix * parts + col / width) + (first_k + at) * right.pitch;
                    value = right.get::<f32>(start, first_col + col % width);
                }
                right_stage.set(col, at, value);
            }
            sync_cube();
            multiply_add(&mut sums, 0usize, &left_stage, &right_stage, min(DEPTH, k - first_k));
            sync_cube();
        }
        let unit = UNIT_POS as usize;
        if unit < min(SIDE, m - top) {
            scales[unit] =
                prologue.scale::<E, Const<1>>(left, left.start(matrix * m + top + unit), Team::Core);
        }
        sync_cube();
        // The sums leave their registers here, so that the epilogue is compiled once and not 32 times.
        let mut finished = Array::<f32>::new(OWN_ROWS * OWN_COLS);
        #[unroll]
        for at in 0..OWN_ROWS * OWN_COLS {
            finished[at] = sums[at];
        }
        for index in 0..OWN_ROWS * own_cols {
            let (row, col) = (top + own_row(index / own_cols), first_col + own_col(index % own_cols));
            if row < m && col < n {
                let at = index / own_cols * OWN_COLS + index % own_cols;
                let first = Vector::new(finished[at] * scales[row - top]);
                let last = Vector::new(finished[at + OWN_COLS - own_cols] * scales[row - top]);
                epilogue.store::<Const<1>>(out, matrix * m + row, col, first, last);
            }
        }
        sync_cube();
    }
}
