//! A product's operands as tensor maps, its tasks, and the tiles through which a cube streams them.

use cubecl::prelude::*;
use kiln_launch::{MAX_NARROW, Result, Tensor, TensorMapBuilder, TensorMapInputs};
use kiln_tile::{team::Team, tile::Tile};

use super::{Operands, Problem, split::Split};

/// The rows of tiles that are walked side by side, so that the cubes that run at once share their
/// operands in the cache.
const BAND: usize = 8;

impl Operands {
    /// The maps of both operands, for a product of [rows, depth] by [depth, cols] at a time.
    pub(super) fn maps(
        &self,
        [rows, depth, cols]: [usize; 3],
        out: Option<&Tensor>,
    ) -> Result<[TensorMapBuilder; 2]> {
        let left = self.matrices(&self.left, out)?;
        Ok([
            TensorMapBuilder::matrices(&left, [rows, depth]),
            TensorMapBuilder::matrices(self.right.tensor(), [depth, cols]),
        ])
    }

    /// `tensor`, which has the rows of `left`, as matrices. Where one right matrix serves all rows, they are
    /// as tall as the strides of `tensor` and of `other` allow.
    pub(super) fn matrices(&self, tensor: &Tensor, other: Option<&Tensor>) -> Result<Tensor> {
        let shape = self.rows_shape();
        let height = |kept: usize| shape[kept..].iter().product::<usize>();
        let merged = |tensor: &Tensor, kept: usize| {
            tensor.reshape([&shape[..kept], &[height(kept), tensor.shape()[shape.len()]]].concat())
        };
        let shared = self.right.tensor().rank() == 2 || self.parts > 1;
        let allowed = |&kept: &usize| {
            shared
                && height(kept) <= MAX_NARROW
                && other.into_iter().chain([tensor]).all(|tensor| merged(tensor, kept).is_ok())
        };
        let last = shape.len().saturating_sub(1);
        merged(tensor, (0..last).find(allowed).unwrap_or(last))
    }
}

/// The work of a product, beyond what its maps say.
#[derive(CubeType, CubeLaunch)]
pub struct Work {
    /// The rows of all left matrices.
    rows: usize,
    shares: usize,
    /// The depth of a share.
    depth: usize,
}

impl Split {
    pub(super) fn work(self, problem: &Problem) -> WorkLaunch {
        WorkLaunch::new(problem.batch * problem.m, self.0, self.depth(problem))
    }
}

/// One tile of the result, over one share of the depth.
#[derive(CubeType)]
pub struct Task {
    pub matrix: usize,
    /// The tile's first row in its matrix.
    pub top: usize,
    pub col: usize,
    pub first_k: usize,
    pub end_k: usize,
    /// The number, among the rows of the output, of the matrix's first.
    pub first_row: usize,
}

#[cube]
impl Work {
    /// The number of tasks, of one box of each operand.
    pub fn tasks<E: Numeric, W: Numeric>(&self, inputs: &TensorMapInputs<E, W>) -> usize {
        let (down, across) = tiles::<E, W>(inputs);
        self.shares * (self.rows / inputs.lhs.rows()) * down * across
    }

    pub fn task<E: Numeric, W: Numeric>(&self, inputs: &TensorMapInputs<E, W>, number: usize) -> Task {
        let (down, across) = tiles::<E, W>(inputs);
        let (row, col) = banded(number % (down * across), down, across);
        let (index, matrices) = (number / (down * across), self.rows / inputs.lhs.rows());
        let first_k = index / matrices * self.depth;
        Task {
            matrix: index % matrices,
            top: row * comptime!(inputs.lhs.form.matrix().0),
            col: col * comptime!(inputs.rhs.form.matrix().1),
            first_k,
            end_k: min(first_k + self.depth, inputs.lhs.cols()),
            first_row: index * inputs.lhs.rows(),
        }
    }
}

/// The number of tiles down and across a matrix of the result.
#[cube]
fn tiles<E: Numeric, W: Numeric>(inputs: &TensorMapInputs<E, W>) -> (usize, usize) {
    let (rows, cols) = comptime!((inputs.lhs.form.matrix().0, inputs.rhs.form.matrix().1));
    (inputs.lhs.rows().div_ceil(rows), inputs.rhs.cols().div_ceil(cols))
}

/// The row and the column of tile number `number`: down a band, then across it, then the next band.
#[cube]
pub fn banded(number: usize, down: usize, across: usize) -> (usize, usize) {
    let (top, within) = (number / (BAND * across) * BAND, number % (BAND * across));
    let height = min(down - top, BAND);
    (top + within % height, within / height)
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

    /// Starts to load the task's slice of the depth from `k` on, unless that is past its end.
    pub fn fetch(&mut self, inputs: &TensorMapInputs<E, W>, task: &Task, k: usize) {
        let parts = self.right.len();
        if k < task.end_k {
            self.left.fetch(&inputs.lhs, inputs.lhs.matrix(task.matrix, task.top, k));
            #[unroll]
            for part in 0..parts {
                let index = if comptime!(parts > 1) { part.runtime() } else { task.matrix };
                self.right.index_mut(part).fetch(&inputs.rhs, inputs.rhs.matrix(index, k, task.col));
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
