//! Any GPU's multiply-add: operands in shared memory, and a few accumulators in each unit.
//!
//! The units of a cube form a grid. The unit at (y, x) owns rows `y, y + GRID_ROWS, ...` and columns
//! `x, x + GRID_COLS, ...` of the product, so that neighbours read neighbouring banks and store
//! neighbouring elements. Operands are stored depth-first, padded by one to keep a transposing
//! copy free of bank conflicts.

use cubecl::prelude::*;

use crate::spread::CUBE_UNITS;

/// The columns of the grid of units.
pub const GRID_COLS: usize = 16;
/// The rows of the grid of units.
pub const GRID_ROWS: usize = CUBE_UNITS / GRID_COLS;

/// An operand in shared memory: `width` rows or columns of the product, by `depth`.
#[derive(CubeType)]
pub struct Stage {
    values: Shared<[f32]>,
    #[cube(comptime)]
    width: usize,
    #[cube(comptime)]
    depth: usize,
}

#[cube]
impl Stage {
    /// Declares the memory. `width * depth` must be a multiple of the number of units.
    pub fn new(#[comptime] width: usize, #[comptime] depth: usize) -> Stage {
        Stage { values: Shared::<[f32]>::new_slice(comptime!((width + 1) * depth)), width, depth }
    }

    /// The number of elements that each unit copies in.
    pub fn rounds(&self) -> comptime_type!(usize) {
        comptime!(self.width * self.depth / CUBE_UNITS)
    }

    /// The (line, k) that this unit copies in `round`. With `along_depth`, neighbouring units take
    /// neighbouring k; choose it so that they read neighbouring memory.
    pub fn slot(&self, round: usize, #[comptime] along_depth: bool) -> (usize, usize) {
        let index = round * CUBE_UNITS + UNIT_POS as usize;
        if comptime!(along_depth) {
            (index / self.depth, index % self.depth)
        } else {
            (index % self.width, index / self.width)
        }
    }

    /// One element.
    pub fn get(&self, line: usize, k: usize) -> f32 {
        self.values[k * (self.width + 1) + line]
    }

    /// Writes one element.
    pub fn set(&mut self, line: usize, k: usize, value: f32) {
        self.values[k * (self.width + 1) + line] = value;
    }
}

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

/// Adds this unit's part of `left * right`, over `depth` steps, to `sums[first..]`, which holds it
/// row by row.
#[cube]
pub fn multiply_add(
    sums: &mut Array<f32>,
    #[comptime] first: usize,
    left: &Stage,
    right: &Stage,
    depth: usize,
) {
    let rows = comptime!(left.width / GRID_ROWS);
    let cols = comptime!(right.width / GRID_COLS);
    let mut line = Array::<f32>::new(cols);
    for k in 0..depth {
        #[unroll]
        for col in 0..cols {
            line[col] = right.get(own_col(col), k);
        }
        #[unroll]
        for row in 0..rows {
            let value = left.get(own_row(row), k);
            #[unroll]
            for col in 0..cols {
                let at = comptime!(first + row * cols + col);
                sums[at] = fma(value, line[col], sums[at]);
            }
        }
    }
}

/// An array of `len` zeros.
#[cube]
pub fn zeros(#[comptime] len: usize) -> Array<f32> {
    let mut sums = Array::<f32>::new(len);
    #[unroll]
    for at in 0..len {
        sums[at] = 0.0f32;
    }
    sums
}
