//! The CPU's multiply-add: a tile of accumulators in vector registers, fed from scratch memory.
//!
//! A tile is `rows` vectors of two registers each. One step loads a vector of B,
//! broadcasts `rows` values of the left, and does `2 * rows` fused multiply-adds.

use cubecl::prelude::*;
use kiln_launch::Scratch;

/// The most rows in a tile; more would only lengthen the code.
const MAX_TILE_ROWS: usize = 14;

/// The rows in a tile on a core with this many vector registers. Four are kept for the operands.
pub fn tile_rows(registers: usize) -> usize {
    (registers.saturating_sub(4) / 2).clamp(1, MAX_TILE_ROWS)
}

/// The most rows that get a lower tile where that fits them better. Past them it would gain a tenth at most.
const MAX_FITTED_ROWS: usize = 32;

/// The rows of the tile that gets through `rows` rows soonest, if a step costs as much as `overhead` rows more. It is
/// one of few sizes, since each is compiled anew.
pub fn fitting_tile_rows(rows: usize, most: usize, overhead: usize) -> usize {
    if rows > MAX_FITTED_ROWS {
        return most;
    }
    let sizes = [most, (4 * most).div_ceil(7), 4, 2, 1].map(|size| size.min(most));
    sizes.into_iter().min_by_key(|size| rows.div_ceil(*size) * (size + overhead)).unwrap_or(most)
}

/// A of a tile, in scratch memory: element (row, k) is value number
/// `start + row * row_stride + k * k_stride`.
#[derive(CubeType)]
pub struct Lhs {
    pub start: usize,
    pub row_stride: usize,
    pub k_stride: usize,
}

/// Adds `lhs * rhs` to `tile`, over `k_len` steps. Step k of `rhs` is vector `rhs + k` of
/// scratch memory.
#[cube]
pub fn multiply_add<N: Size>(
    tile: &mut Array<Vector<f32, N>>,
    scratch: &Scratch,
    lhs: Lhs,
    rhs: usize,
    k_len: usize,
) {
    for k in 0..k_len {
        let vector = scratch.read::<N>(rhs + k);
        let column = lhs.start + k * lhs.k_stride;
        #[unroll]
        for row in 0..tile.len() {
            let value = Vector::new(scratch.get(column + row * lhs.row_stride));
            tile[row] = fma(value, vector, tile[row]);
        }
    }
}

/// The vectors of scratch memory that [`transpose()`] works in, for each lane.
pub const TRANSPOSE_WORKSPACE: usize = 2;

/// Writes the transpose of the `N` vectors at `workspace` to those from `to` on. It overwrites the workspace.
///
/// Each pass interleaves the first half of the vectors with the second, which turns the bits of an element's
/// position by one place.
#[cube]
pub fn transpose<N: Size>(scratch: &mut Scratch, workspace: usize, to: usize) {
    let lanes = N::value();
    let passes = comptime!(lanes.ilog2() as usize);
    for pass in 0..passes {
        let from = workspace + pass % 2 * lanes;
        let into = select(pass + 1 == passes, to, workspace + (pass + 1) % 2 * lanes);
        for pair in 0..comptime!(lanes / 2) {
            let (a, b) = (scratch.read::<N>(from + pair), scratch.read::<N>(from + pair + lanes / 2));
            #[unroll]
            for half in 0..2usize {
                let mut mixed = Vector::<f32, N>::empty();
                #[unroll]
                for lane in 0..comptime!(lanes / 2) {
                    mixed.insert(comptime!(2 * lane), a.extract(comptime!(half * lanes / 2 + lane)));
                    mixed.insert(comptime!(2 * lane + 1), b.extract(comptime!(half * lanes / 2 + lane)));
                }
                scratch.write::<N>(into + 2 * pair + half, mixed);
            }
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
