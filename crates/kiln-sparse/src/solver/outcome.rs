//! How a solve ends.

use kiln_launch::{Error, Tensor};

/// What a [`Solver`](crate::Solver) has reached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Solution {
    /// The solution, on the device.
    pub x: Tensor,
    /// The steps that were taken. One of BiCGSTAB has two products.
    pub iterations: usize,
    /// `|b - A x| / |b|` in the 2-norm, computed anew from `x` in the matrix's type.
    pub residual: f64,
}

/// Why there is no solution.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SolveError {
    /// The method cannot go on with this matrix, or the type cannot hold the solution.
    #[error("breakdown in iteration {iteration}: {cause}")]
    Breakdown {
        /// The step that failed, counted from 1.
        iteration: usize,
        /// What was wrong with it.
        cause: Breakdown,
    },
    /// The preconditioner would divide by zero.
    #[error("zero pivot: the preconditioner's diagonal is zero in row {row}, counted from 0")]
    ZeroPivot {
        /// The row.
        row: usize,
    },
    /// The iterations ran out, or rounding keeps the residual above the tolerance.
    #[error(
        "no convergence: the residual is {:.2e} after {} iterations, {}",
        last.residual, last.iterations, if *stalled { "and rounding keeps it there" } else { "which is the limit" }
    )]
    NotConverged {
        /// Where it stopped. That can be the guess of another solve.
        last: Box<Solution>,
        /// Whether more iterations would not help.
        stalled: bool,
    },
    /// An argument is wrong, or the device failed.
    #[error(transparent)]
    Other(Box<Error>),
}

/// The cause of a [`SolveError::Breakdown`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Breakdown {
    /// In CG.
    #[error("the matrix or its preconditioner is not positive definite, as CG needs")]
    Indefinite,
    /// In BiCGSTAB, even after a restart.
    #[error("two vectors that BiCGSTAB divides by the product of are orthogonal; the matrix may be singular")]
    Orthogonal,
    /// In either.
    #[error(
        "a value has overflowed or is NaN: the solution is too large for its type, or the matrix is singular or not finite"
    )]
    NotFinite,
    /// In either, when what the type holds of the solution misses the tolerance.
    #[error("the solution has underflowed: it is too small for its type")]
    Underflow,
}

impl From<Error> for SolveError {
    fn from(error: Error) -> Self {
        match error {
            Error::ZeroPivot { row, .. } => Self::ZeroPivot { row },
            other => Self::Other(Box::new(other)),
        }
    }
}
