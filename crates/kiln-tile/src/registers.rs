//! The CPU's multiply-add: a tile of accumulators in vector registers, fed from scratch memory.
//!
//! A tile is `rows` vectors of two registers each. One step loads a vector of the right operand,
//! broadcasts `rows` values of the left, and does `2 * rows` fused multiply-adds.

use cubecl::prelude::*;
use kiln_launch::Scratch;

/// The most rows in a tile; more would only lengthen the code.
const MAX_TILE_ROWS: usize = 14;

/// The rows in a tile on a core with this many vector registers. Four are kept for the operands.
pub fn tile_rows(registers: usize) -> usize {
    (registers.saturating_sub(4) / 2).clamp(1, MAX_TILE_ROWS)
}

/// The left operand of a tile, in scratch memory: element (row, k) is value number
/// `start + row * row_stride + k * depth_stride`.
#[derive(CubeType)]
pub struct Left {
    pub start: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
}

/// Adds `left * right` to `tile`, over `depth` steps. Step k of `right` is vector `right + k` of
/// scratch memory.
#[cube]
pub fn multiply_add<N: Size>(
    tile: &mut Array<Vector<f32, N>>,
    scratch: &Scratch,
    left: Left,
    right: usize,
    depth: usize,
) {
    for k in 0..depth {
        let vector = scratch.read::<N>(right + k);
        let column = left.start + k * left.depth_stride;
        #[unroll]
        for row in 0..tile.len() {
            let value = Vector::new(scratch.get(column + row * left.row_stride));
            tile[row] = fma(value, vector, tile[row]);
        }
    }
}

/// An array of `len` vectors of zeros.
#[cube]
pub fn zeros<N: Size>(#[comptime] len: usize) -> Array<Vector<f32, N>> {
    let mut tile = Array::<Vector<f32, N>>::new(len);
    #[unroll]
    for at in 0..len {
        tile[at] = Vector::new(0.0f32);
    }
    tile
}
