//! Checks kiln's kernels for a GPU: offline, or on the machine that has it.

use std::process::ExitCode;

use clap::Parser;
use kiln_bench::{lint_cuda, run, self_test};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Checks kiln's kernels for a GPU: offline, or on the machine that has it.
#[derive(Parser)]
#[command(version)]
enum Task {
    LintCuda(lint_cuda::Options),
    Variants(self_test::Target),
    SelfTest(self_test::Options),
    Bench(run::Options),
}

fn main() -> ExitCode {
    kiln_bench::exit_code(match Task::parse() {
        Task::LintCuda(options) => lint_cuda::run(&options),
        Task::Variants(target) => self_test::list(&target),
        Task::SelfTest(options) => self_test::run(&options),
        Task::Bench(options) => run::run(&options),
    })
}
