//! The command line.

use std::path::PathBuf;

use clap::{Parser, ValueEnum, value_parser};

/// Solves A x = b for a right side of ones, on kiln's kernels.
#[derive(Parser)]
#[command(version)]
pub struct Options {
    /// A Matrix Market file, plain or gzip; without one, a 3-D Poisson problem
    pub file: Option<PathBuf>,
    /// The points along each edge of the Poisson problem's cube
    #[arg(long, default_value_t = 64, conflicts_with = "file", value_parser = value_parser!(u32).range(1..=256))]
    pub side: u32,
    /// By default cg if the file says that it is symmetric, and bicgstab if not or if cg breaks down
    #[arg(long)]
    pub method: Option<Method>,
    /// By default jacobi, or none if the diagonal has a zero
    #[arg(long)]
    pub preconditioner: Option<Preconditioner>,
    /// The residual to reach, relative to b; by default 1e-8, or 1e-4 in f32
    #[arg(long)]
    pub tolerance: Option<f64>,
    /// The most iterations
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    pub max_iterations: usize,
    /// The type of the matrix and the vectors
    #[arg(long, default_value = "f64")]
    pub dtype: Float,
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    pub backend: String,
    /// Also write x to this file, as a Matrix Market array
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Print one line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Method {
    Cg,
    Bicgstab,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Preconditioner {
    None,
    Jacobi,
    Ilu0,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Float {
    F32,
    F64,
}

/// The word for `choice` on the command line.
pub fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_string()).unwrap_or_default()
}
