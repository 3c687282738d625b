//! A GEMM's operands as tensor maps, its tasks, and the tiles through which a cube streams them.

use cubecl::prelude::*;
use kiln_launch::{MAX_NARROW, Result, Tensor, TensorMapBuilder, TensorMapInputs};
use kiln_tile::{team::Team, tile::Tile};

use super::split_k::SplitK;
use crate::gemm::{Operands, Problem};

/// The rows of tiles that are walked side by side, so that the cubes that run at once share their
/// operands in the cache.
const BAND: usize = 8;

impl Operands {
    /// The maps of both operands, for a GEMM of [rows, K] by [K, cols] at a time.
    pub(crate) fn maps(
        &self,
        [rows, k_len, cols]: [usize; 3],
        out: Option<&Tensor>,
    ) -> Result<[TensorMapBuilder; 2]> {
        let lhs = self.matrices(&self.lhs, out)?;
        Ok([
            TensorMapBuilder::matrices(&lhs, [rows, k_len]),
            TensorMapBuilder::matrices(self.rhs.tensor(), [k_len, cols]),
        ])
    }

    /// `tensor`, which has the rows of `lhs`, as matrices. Where one matrix of B serves all rows, they are
    /// as tall as the strides of `tensor` and of `other` allow.
    pub(crate) fn matrices(&self, tensor: &Tensor, other: Option<&Tensor>) -> Result<Tensor> {
        let shape = self.rows_shape();
        let height = |kept: usize| shape[kept..].iter().product::<usize>();
        let merged = |tensor: &Tensor, kept: usize| {
            tensor.reshape([&shape[..kept], &[height(kept), tensor.shape()[shape.len()]]].concat())
        };
        let shared = self.rhs.tensor().rank() == 2 || self.parts > 1;
        let allowed = |&kept: &usize| {
            shared
                && height(kept) <= MAX_NARROW
                && other.into_iter().chain([tensor]).all(|tensor| merged(tensor, kept).is_ok())
        };
        let last = shape.len().saturating_sub(1);
        merged(tensor, (0..last).find(allowed).unwrap_or(last))
    }
}

/// The work of a GEMM, beyond what its maps say.
#[derive(CubeType, CubeLaunch)]
pub struct Work {
    /// The rows of all left matrices.
    rows: usize,
    splits: usize,
    /// The length of one split of K.
    k_len: usize,
}

impl SplitK {
    pub(crate) fn work(self, problem: &Problem) -> WorkLaunch {
        WorkLaunch::new(problem.batch * problem.m, self.0, self.k_len(problem))
    }
}

/// One tile of the result, over one split of K.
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
        self.splits * (self.rows / inputs.lhs.rows()) * down * across
    }

    pub fn task<E: Numeric, W: Numeric>(&self, inputs: &TensorMapInputs<E, W>, number: usize) -> Task {
        let (down, across) = tiles::<E, W>(inputs);
        let (row, col) = banded(number % (down * across), down, across);
        let (index, matrices) = (number / (down * across), self.rows / inputs.lhs.rows());
        let first_k = index / matrices * self.k_len;
        Task {
            matrix: index % matrices,
            top: row * comptime!(inputs.lhs.form.matrix().0),
            col: col * comptime!(inputs.rhs.form.matrix().1),
            first_k,
            end_k: min(first_k + self.k_len, inputs.lhs.cols()),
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

/// Double tiles for A, and for each part of B.
#[derive(CubeType)]
pub(crate) struct Pipeline<E: Numeric, W: Numeric> {
    pub lhs: Tile<E>,
    pub rhs: Sequence<Tile<W>>,
}

#[cube]
impl<E: Numeric, W: Numeric> Pipeline<E, W> {
    pub fn new(inputs: &TensorMapInputs<E, W>, #[comptime] parts: usize) -> Pipeline<E, W> {
        let mut rhs = Sequence::<Tile<W>>::new();
        #[unroll]
        for _ in 0..parts {
            rhs.push(Tile::<W>::double(&inputs.rhs, Team::Cube));
        }
        Pipeline::<E, W> { lhs: Tile::<E>::double(&inputs.lhs, Team::Cube), rhs }
    }

    /// Starts to load the task's slice of K from `k` on, unless that is past its end.
    pub fn fetch(&mut self, inputs: &TensorMapInputs<E, W>, task: &Task, k: usize) {
        let parts = self.rhs.len();
        if k < task.end_k {
            self.lhs.fetch(&inputs.lhs, inputs.lhs.matrix(task.matrix, task.top, k));
            #[unroll]
            for part in 0..parts {
                let index = if comptime!(parts > 1) { part.runtime() } else { task.matrix };
                self.rhs.index_mut(part).fetch(&inputs.rhs, inputs.rhs.matrix(index, k, task.col));
            }
        }
    }

    /// Waits for the slice that is on its way.
    pub fn land(&mut self) {
        self.lhs.land();
        #[unroll]
        for part in 0..self.rhs.len() {
            self.rhs.index_mut(part).land();
        }
        sync_cube();
    }
}
