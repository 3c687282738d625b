//! Looks at this machine's devices, and checks and tunes kiln's kernels for them.

use std::process::ExitCode;

use clap::Parser;
use kiln_bench::{devices, lint_cuda, model_test, run, self_test, target::Target, tune};
use kiln_check::simulator::Allocation;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Looks at this machine's devices, and checks and tunes kiln's kernels for them.
#[derive(Parser)]
#[command(version)]
enum Task {
    Devices(devices::Options),
    Tune(tune::Options),
    LintCuda(lint_cuda::Options),
    /// Lists every variant as JSON, with the device that a backend opens.
    Variants(Target),
    /// Checks one variant against its operator's reference, and prints the outcome as JSON.
    SelfTest {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        options: self_test::Options,
    },
    /// Checks a small language model against the CPU, and prints the outcome as JSON.
    ModelTest {
        #[command(flatten)]
        target: Target,
        check: model_test::Check,
    },
    Bench(run::Options),
}

fn main() -> ExitCode {
    // SAFETY: it is the first thing that a task does.
    let open = |target: &Target, allocation| unsafe { target.open(allocation) };
    kiln_bench::exit_code(kiln_bench::tuning::serve().unwrap_or_else(|| match Task::parse() {
        Task::Devices(options) => devices::run(&options),
        Task::Tune(options) => tune::run(&options),
        Task::LintCuda(options) => lint_cuda::run(&options),
        Task::Variants(target) => open(&target, Allocation::Pooled).map(|session| self_test::list(&session)),
        Task::SelfTest { target, options } => {
            open(&target, Allocation::Separate).and_then(|session| self_test::run(&session, &options))
        }
        Task::ModelTest { target, check } => {
            open(&target, Allocation::Pooled).and_then(|session| model_test::run(&session, check))
        }
        Task::Bench(options) => run::run(&options),
    }))
}
