//! kiln's benchmark, the replay of case files, and the checks of its kernels for a GPU.

pub mod case_file;
pub mod charts;
mod child;
pub mod devices;
mod encoder;
mod experts;
mod formats;
mod frameworks;
mod fused_loss;
pub mod lint_cuda;
pub mod model;
pub mod model_test;
pub mod multi;
pub mod operators;
pub mod overhead;
pub mod peers;
mod perplexity;
pub mod replay;
pub mod report;
mod resnet;
pub mod run;
pub mod runtime;
pub mod self_test;
mod sparse;
pub mod startup;
mod tables;
pub mod target;
mod tiles;
mod timing;
pub mod tune;
pub mod tuning;

use std::process::ExitCode;

/// The exit status of a program that ended with `outcome`, whose error is printed.
pub fn exit_code(outcome: anyhow::Result<()>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
