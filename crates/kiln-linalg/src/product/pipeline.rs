//! A product's operands as tensor maps, and the tiles through which a cube streams them.

use cubecl::prelude::*;
use kiln_launch::{Result, TensorMapBuilder, TensorMapInputs};
use kiln_tile::{team::Team, tile::Tile};

use super::Operands;

impl Operands {
    /// The maps of both operands, for a product of [rows, depth] by [depth, cols] at a time.
    ///
    /// Where one right matrix serves all rows, the left matrices are as tall as the strides allow.
    pub(super) fn maps(&self, [rows, depth, cols]: [usize; 3]) -> Result<[TensorMapBuilder; 2]> {
        let (right, (shape, k)) = (self.right.tensor(), (self.rows_shape(), self.right.size().0));
        let shared = right.rank() == 2 || self.parts > 1;
        let merged =
            |kept: usize| self.left.reshape([&shape[..kept], &[shape[kept..].iter().product(), k]].concat());
        let last = shape.len().saturating_sub(1);
        let tallest = (0..last).filter(|_| shared).find_map(|kept| merged(kept).ok());
        let left = tallest.map_or_else(|| merged(last), Ok)?;
        Ok([
            TensorMapBuilder::matrices(&left, [rows, depth]),
            TensorMapBuilder::matrices(right, [depth, cols]),
        ])
    }
}

/// Double tiles for the left operand, and for each part of the right one.
#[derive(CubeType)]
pub(super) struct Pipeline<E: Numeric, W: Numeric> {
    pub left: Tile<E>,
    pub right: Sequence<Tile<W>>,
}

#[cube]
impl<E: Numeric, W: Numeric> Pipeline<E, W> {
    pub fn new(inputs: &TensorMapInputs<E, W>, #[comptime] parts: usize) -> Pipeline<E, W> {
        let mut right = Sequence::<Tile<W>>::new();
        #[unroll]
        for _ in 0..parts {
            right.push(Tile::<W>::double(&inputs.rhs, Team::Cube));
        }
        Pipeline::<E, W> { left: Tile::<E>::double(&inputs.lhs, Team::Cube), right }
    }

    /// Starts to load the slice of the depth from `k` on, unless that is past the end.
    pub fn fetch(&mut self, inputs: &TensorMapInputs<E, W>, matrix: usize, row: usize, k: usize, col: usize) {
        let parts = self.right.len();
        if k < inputs.lhs.cols() {
            self.left.fetch(&inputs.lhs, inputs.lhs.matrix(matrix, row, k));
            #[unroll]
            for part in 0..parts {
                let index = if comptime!(parts > 1) { part.runtime() } else { matrix };
                self.right.index_mut(part).fetch(&inputs.rhs, inputs.rhs.matrix(index, k, col));
            }
        }
    }

    /// Waits for the slice that is on its way.
    pub fn land(&mut self) {
        self.left.land();
        #[unroll]
        for part in 0..self.right.len() {
            self.right.index_mut(part).land();
        }
        sync_cube();
    }
}
