//! Any GPU's multiply-add: operands in [`Tile`]s, and a few accumulators in each unit.
//!
//! The units of a cube form a grid. The unit at (y, x) owns rows `y, y + GRID_ROWS, ...` and columns
//! `x, x + GRID_COLS, ...` of the product, so that neighbours read neighbouring banks and store
//! neighbouring elements.

use cubecl::prelude::*;

use crate::{spread::CUBE_UNITS, tile::Tile};

/// The columns of the grid of units.
pub const GRID_COLS: usize = 16;
/// The rows of the grid of units.
pub const GRID_ROWS: usize = CUBE_UNITS / GRID_COLS;

/// Row number `index` of those that this unit owns.
#[cube]
pub fn own_row(index: usize) -> usize {
    UNIT_POS as usize / GRID_COLS + index * GRID_ROWS
}

/// Column number `index` of those that this unit owns.
#[cube]
pub fn own_col(index: usize) -> usize {
    UNIT_POS as usize % GRID_COLS + index * GRID_COLS
}

/// Adds this unit's part of column `k` of `lhs` times row `k` of `rhs`, times `factor`, to
/// `acc[first..]`, which holds it row by row.
#[cube]
pub fn multiply_add<A: Numeric, B: Numeric>(
    acc: &mut Array<f32>,
    #[comptime] first: usize,
    lhs: &Tile<A>,
    rhs: &Tile<B>,
    k: usize,
    factor: f32,
) {
    let rows = comptime!(lhs.form.matrix().0 / GRID_ROWS);
    let cols = comptime!(rhs.form.matrix().1 / GRID_COLS);
    let mut line = Array::<f32>::new(cols);
    #[unroll]
    for col in 0..cols {
        line[col] = rhs.get::<f32>(k, own_col(col)) * factor;
    }
    #[unroll]
    for row in 0..rows {
        let value = lhs.get::<f32>(own_row(row), k);
        #[unroll]
        for col in 0..cols {
            let at = comptime!(first + row * cols + col);
            acc[at] = fma(value, line[col], acc[at]);
        }
    }
}

/// An array of `len` zeros.
#[cube]
pub fn zeros(#[comptime] len: usize) -> Array<f32> {
    let mut acc = Array::<f32>::new(len);
    #[unroll]
    for at in 0..len {
        acc[at] = 0.0f32;
    }
    acc
}
