//! kiln's sparse matrices, their products, and solvers.
//!
//! A [`Csr`] matrix is a [`Pattern`], which is checked and analysed once, and a tensor of values, which may change
//! freely. [`Coo`] and [`Csc`] convert to and from it on the device.

mod arrange;
mod cases;
mod dense;
mod diagonal;
mod formats;
mod ilu;
mod levels;
pub mod market;
mod pattern;
mod places;
mod product;
mod sddmm;
mod solver;
mod structure;
mod triangular;
mod triplets;

pub use diagonal::Diagonal;
pub use formats::{Coo, Csc, Csr};
pub use ilu::Ilu0;
pub use pattern::{Pattern, Triangle};
pub use product::{Spmm, SpmmBackward};
pub use sddmm::Sddmm;
pub use solver::{Breakdown, Method, Preconditioner, Solution, SolveError, Solver};
pub use structure::MAX_SIZE;
pub use triangular::TriangularSolve;
pub use triplets::Triplets;

use kiln_launch::DType;

/// The types of a matrix's values. Those that can be divided come first.
const NUMBERS: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::F64, DType::I32, DType::I64];
const FLOATS: &[DType] = NUMBERS.split_at(4).0;
