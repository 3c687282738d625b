//! Attention on any GPU, for many queries.
//!
//! A cube takes 32 rows of one key head, and walks the keys 32 at a time. Both products go through
//! square tiles in shared memory, 32 features at a time, so shared memory stays at 13 KB for any head
//! size. Between them, one unit for each row turns its scores into weights. The sums stay in
//! registers.

use cubecl::prelude::*;
use kiln_launch::{Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    shared::{GRID_COLS, GRID_ROWS, Stage, multiply_add, own_col, own_row, zeros},
    spread::cube_grid,
};

use super::{Attention, Kernel, Problem, sizes::Sizes};

const SIDE: usize = 32;
const OWN_COLS: usize = SIDE / GRID_COLS;
/// The elements of a tile that a unit owns.
const OWN: usize = SIDE / GRID_ROWS * OWN_COLS;

pub(super) fn plan(problem: &Problem) -> Plan<Kernel> {
    let grid = cube_grid(problem.key_heads * problem.rows().div_ceil(SIDE));
    Plan { variant: Kernel::Tiles, grid, lanes: 1, scratch: 0 }
}

pub(super) fn launch(launch: &mut Launch, op: &Attention, problem: &Problem, out: &Tensor) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel tests every row, key and feature
    // against them.
    unsafe {
        launch!(
            launch,
            tiles_kernel::launch_unchecked,
            launch.rows(&op.q),
            launch.matrices(&op.k),
            launch.matrices(&op.v),
            launch.rows(out),
            op.sizes(launch, problem)?,
            problem.value_dim.div_ceil(SIDE).next_power_of_two(),
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked)]
fn tiles_kernel<E: Numeric>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut View<E>,
    sizes: &mut Sizes,
    #[comptime] value_tiles: usize,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let unit = UNIT_POS as usize;
    let mut queries = Stage::new(SIDE, SIDE);
    let mut operand = Stage::new(SIDE, SIDE);
    let mut weights = Stage::new(SIDE, SIDE);
    // What each row's sums are to be multiplied by.
    let mut factors = Shared::<[f32]>::new_slice(SIDE);
    let row_tiles = sizes.rows.div_ceil(SIDE);
    for task in range_stepped(CUBE_POS, sizes.key_heads * row_tiles, CUBE_COUNT) {
        let (head, top) = (task / row_tiles, task % row_tiles * SIDE);
        let rows = min(SIDE, sizes.rows - top);
        let seen = sizes.seen(head, top + rows - 1);
        let mut peak = f32::min_value();
        let mut total = 0.0f32;
        let mut sums = zeros(comptime!(value_tiles * OWN));
        for first in range_stepped(0, seen, SIDE) {
            let mut scores = zeros(OWN);
            for first_col in range_stepped(0, q.len, SIDE) {
                for round in 0..queries.rounds() {
                    let (line, col) = queries.slot(round, true);
                    let mut query = 0.0f32;
                    if line < rows && first_col + col < q.len {
                        query = q.get::<f32>(q.start(sizes.query(head, top + line)), first_col + col);
                    }
                    queries.set(line, col, query);
                    operand.set(line, col, element::<E>(k, head, first + line, seen, first_col + col));
                }
                sync_cube();
                multiply_add(&mut scores, 0usize, &queries, &operand, min(SIDE, q.len - first_col));
                sync_cube();
            }
            #[unroll]
            for at in 0..OWN {
                weights.set(own_row(at / OWN_COLS), own_col(at % OWN_COLS), scores[at] * sizes.scale);
            }
            sync_cube();

            if unit < SIDE {
                let count = min(max(sizes.seen(head, top + unit), first) - first, SIDE);
                let old_peak = peak;
                for key in 0..count {
                    peak = max(peak, weights.get(unit, key));
                }
                let fade = (old_peak - peak).exp();
                total *= fade;
                for key in 0..min(SIDE, seen - first) {
                    let weight = select(key < count, (weights.get(unit, key) - peak).exp(), 0.0f32);
                    total += weight;
                    weights.set(unit, key, weight);
                }
                factors[unit] = fade;
            }
            sync_cube();

            #[unroll]
            for tile in 0..value_tiles {
                for round in 0..operand.rounds() {
                    let (col, key) = operand.slot(round, false);
                    operand.set(col, key, element::<E>(v, head, first + key, seen, tile * SIDE + col));
                }
                #[unroll]
                for at in 0..OWN {
                    sums[tile * OWN + at] *= factors[own_row(at / OWN_COLS)];
                }
                sync_cube();
                multiply_add(&mut sums, comptime!(tile * OWN), &weights, &operand, min(SIDE, seen - first));
                sync_cube();
            }
        }

        if unit < SIDE {
            factors[unit] = sizes.normalizer(head, top + unit, total);
        }
        sync_cube();
        #[unroll]
        for at in 0..OWN {
            let row = own_row(at / OWN_COLS);
            if row < rows {
                let to = out.start(sizes.query(head, top + row));
                #[unroll]
                for tile in 0..value_tiles {
                    let col = tile * SIDE + own_col(at % OWN_COLS);
                    if col < out.len {
                        out.set::<f32>(to, col, sums[tile * OWN + at] * factors[row]);
                    }
                }
            }
        }
        sync_cube();
    }
}

/// One feature of a key or a value, or zero past the first `count` of them or past their end.
#[cube]
fn element<E: Numeric>(source: &View<E>, head: usize, key: usize, count: usize, col: usize) -> f32 {
    let mut value = 0.0f32;
    if key < count && col < source.len {
        value = source.get::<f32>(source.start(head) + key * source.pitch, col);
    }
    value
}
