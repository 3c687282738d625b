//! Looks at this machine's devices, and checks and tunes kiln's kernels for them.

use std::process::ExitCode;

use clap::Parser;
use kiln_bench::{devices, lint_cuda, run, self_test, tune};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Looks at this machine's devices, and checks and tunes kiln's kernels for them.
#[derive(Parser)]
#[command(version)]
enum Task {
    Devices(devices::Options),
    Tune(tune::Options),
    LintCuda(lint_cuda::Options),
    Variants(self_test::Target),
    SelfTest(self_test::Options),
    Bench(run::Options),
}

fn main() -> ExitCode {
    kiln_bench::exit_code(kiln_bench::tuning::serve().unwrap_or_else(|| match Task::parse() {
        Task::Devices(options) => devices::run(&options),
        Task::Tune(options) => tune::run(&options),
        Task::LintCuda(options) => lint_cuda::run(&options),
        Task::Variants(target) => self_test::list(&target),
        Task::SelfTest(options) => self_test::run(&options),
        Task::Bench(options) => run::run(&options),
    }))
}
