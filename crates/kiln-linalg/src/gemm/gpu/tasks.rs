//! A GEMM's operands as tensor maps, and its tasks.

use cubecl::prelude::*;
use kiln_launch::{MAX_NARROW, Result, Tensor, TensorMapBuilder, TensorMapInputs};
use kiln_tile::spread::banded;

use super::split_k::SplitK;
use crate::gemm::{Operands, Problem};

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
    pub rows: usize,
    pub splits: usize,
    /// The length of one split of K.
    pub k_len: usize,
}

impl SplitK {
    pub(crate) fn work(self, problem: &Problem) -> WorkLaunch {
        WorkLaunch::new(problem.batch * problem.m, self.0, self.k_len(problem))
    }
}

/// One tile of the result.
#[derive(CubeType)]
pub struct Task {
    pub matrix: usize,
    /// The tile's first row in its matrix.
    pub top: usize,
    pub col: usize,
    /// The number, among the rows of the output, of the matrix's first.
    pub first_row: usize,
}

#[cube]
impl Work {
    /// The number of tiles of one box of each operand.
    pub fn tasks<E: Numeric, W: Numeric>(&self, inputs: &TensorMapInputs<E, W>) -> usize {
        let (down, across) = tiles::<E, W>(inputs);
        self.rows / inputs.lhs.rows() * down * across
    }

    /// Tile number `number`.
    pub fn task<E: Numeric, W: Numeric>(&self, inputs: &TensorMapInputs<E, W>, number: usize) -> Task {
        let (down, across) = tiles::<E, W>(inputs);
        let (row, col) = banded(number % (down * across), down, across);
        let matrix = number / (down * across);
        Task {
            matrix,
            top: row * comptime!(inputs.lhs.form.matrix().0),
            col: col * comptime!(inputs.rhs.form.matrix().1),
            first_row: matrix * inputs.lhs.rows(),
        }
    }
}

/// The number of tiles down and across a matrix of the result.
#[cube]
fn tiles<E: Numeric, W: Numeric>(inputs: &TensorMapInputs<E, W>) -> (usize, usize) {
    let (rows, cols) = comptime!((inputs.lhs.form.matrix().0, inputs.rhs.form.matrix().1));
    (inputs.lhs.rows().div_ceil(rows), inputs.rhs.cols().div_ceil(cols))
}
