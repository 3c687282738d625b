//! A sparse matrix times a dense vector or matrix.
//!
//! No variant uses atomics, so each gives the same bits on every run.

mod backward;
mod cases;
mod merge;
mod operands;
mod plans;
mod queue;
mod rows;

pub use backward::SpmmBackward;
use kiln_launch::{Check, Cost, DType, Device, Fill, Op, OpLaunch, Output, Plan, Result, Tensor};
use plans::Split;

use crate::{
    Csr, Pattern, Triangle,
    arrange::Arranged,
    dense::{self, as_matrices, batched},
};

/// A sparse matrix times `x`, which is a vector `[cols]` or matrices `[.., cols, n]` of the same type.
///
/// The batches of the two broadcast, so a batch of vectors is `[.., cols, 1]`. Sums are made in `f32` for the half
/// types. A long row is added up in blocks, so the error does not grow with its length. Only stored
/// entries are multiplied: NaN in `x` reaches no other row.
#[derive(Clone, Debug)]
pub struct Spmm {
    a: Csr,
    form: Form,
    /// The pattern that the kernels walk, and where its entries are among the values if it is not that of `a`.
    walked: Pattern,
    order: Option<Tensor>,
    x: Tensor,
    dtype: DType,
}

/// What the stored matrix stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Plain,
    Transposed,
    Symmetric(Triangle),
}

impl Spmm {
    /// `a` times `x`.
    pub fn new(a: &Csr, x: &Tensor) -> Self {
        let (walked, dtype) = (a.pattern().clone(), a.values().dtype());
        Self { a: a.clone(), form: Form::Plain, walked, order: None, x: x.clone(), dtype }
    }

    /// The transpose of `a` times `x`. The first call on a pattern transposes that, and waits for it. The values are
    /// read where they are; if they do not change, a product with [`Csr::transpose`] is faster.
    pub fn transposed(a: &Csr, x: &Tensor) -> Result<Self> {
        Ok(Self::new(a, x).through(Form::Transposed, a.pattern().transposed()?))
    }

    /// The symmetric matrix that has this triangle of `a`, times `x`. Other entries are ignored. The first call on a
    /// pattern mirrors that, and waits for it.
    pub fn symmetric(a: &Csr, triangle: Triangle, x: &Tensor) -> Result<Self> {
        a.pattern().side(Check(Self::NAME))?;
        Ok(Self::new(a, x).through(Form::Symmetric(triangle), a.pattern().symmetric(triangle)?))
    }

    fn through(self, form: Form, Arranged { pattern, order }: &Arranged) -> Self {
        Self { form, walked: pattern.clone(), order: Some(order.clone()), ..self }
    }

    /// `x` as matrices.
    fn matrices(&self) -> Result<Tensor> {
        as_matrices(Check(Self::NAME), "x", &self.x, self.walked.shape()[1])
    }

    /// The row, column and place among the values of each entry of the matrix that it stands for.
    fn terms(&self) -> Result<Vec<[usize; 3]>> {
        let terms = |(at, [row, col]): (usize, [usize; 2])| {
            let (own, mirrored) = match self.form {
                Form::Plain => (true, false),
                Form::Transposed => (false, true),
                Form::Symmetric(half) => {
                    (row == col || half.strictly_holds(row, col), half.strictly_holds(row, col))
                }
            };
            own.then_some([row, col, at]).into_iter().chain(mirrored.then_some([col, row, at]))
        };
        Ok(self.a.pattern().download()?.into_iter().enumerate().flat_map(terms).collect())
    }
}

/// A checked [`Spmm`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pattern: Pattern,
    batch: Vec<usize>,
    /// The columns of `x`.
    width: usize,
    dtype: DType,
    output: Output,
}

impl Problem {
    fn matrices(&self) -> usize {
        self.batch.iter().product()
    }

    /// The shape of the result as matrices.
    fn shape(&self) -> Vec<usize> {
        [&self.batch[..], &[self.pattern.shape()[0], self.width]].concat()
    }
}

impl Op for Spmm {
    const NAME: &str = "spmm";
    const ERROR_FLOOR: f64 = 0.1;
    const REVISION: u32 = 1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Split;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let order = self.order.iter().map(|order| ("order", order));
        self.walked.inputs([("values", self.a.values()), ("x", &self.x)].into_iter().chain(order))
    }

    fn problem(&self) -> Result<Problem> {
        let (check, values, x) = (Check(Self::NAME), self.a.values(), self.matrices()?);
        check.dtype("x", &x, &[values.dtype()])?;
        let (batch, width) =
            (dense::batch(check, [("values", values, 1), ("x", &x, 2)])?, x.shape()[x.rank() - 1]);
        let own = [self.walked.shape()[0], width];
        let output = Output::new([&batch, &own[..self.x.rank().min(2)]].concat(), self.dtype)?;
        Ok(Problem { pattern: self.walked.clone(), batch, width, dtype: x.dtype(), output })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Split>> {
        plans::plans(problem, device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        split: &Split,
        out: &Tensor,
    ) -> Result<()> {
        match problem.pattern.entries() {
            0 => dense::clear(launch, out),
            _ => queue::multiply(self, launch, problem, *split, &out.reshape(problem.shape())?),
        }
    }

    fn cost(problem @ Problem { pattern, width, dtype, output, .. }: &Problem) -> Cost {
        let ([rows, cols], entries, matrices) = (pattern.shape(), pattern.entries(), problem.matrices());
        let read = matrices.saturating_mul(entries + cols.min(entries) * width).saturating_mul(dtype.size());
        Cost {
            flops: (2 * entries).saturating_mul(matrices * width),
            bytes: read.saturating_add((rows + entries) * size_of::<i32>() + output.bytes()),
        }
    }

    fn settings(Problem { pattern, .. }: &Problem) -> Vec<(&'static str, usize)> {
        vec![("longest", pattern.lengths().longest.next_power_of_two())]
    }

    /// Small whole numbers add up exactly in any order. A long row of signed ones would cancel to its rounding errors.
    fn sample(&self, _: &Problem, _: &str) -> Option<Fill> {
        Some(Fill::Below(4))
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let (values, x) =
            (batched(self.a.values(), 1, &problem.batch)?, batched(&self.matrices()?, 2, &problem.batch)?);
        let (values, x, terms) = (values.to_f64()?, x.to_f64()?, self.terms()?);
        let ([rows, cols], entries, width) =
            (problem.pattern.shape(), self.a.pattern().entries(), problem.width);
        let mut out = vec![0.0; problem.output.numel()];
        for matrix in 0..problem.matrices() {
            for &[row, col, at] in &terms {
                let (sums, factors) =
                    (&mut out[(matrix * rows + row) * width..][..width], &x[(matrix * cols + col) * width..]);
                sums.iter_mut()
                    .zip(factors)
                    .for_each(|(sum, factor)| *sum += values[matrix * entries + at] * factor);
            }
        }
        Ok(out)
    }
}
