//! Times kiln's operators and a language model.

use std::process::ExitCode;

use clap::Parser;
use kiln_bench::run::{Options, run};

/// It asks for huge pages. The peers are given them too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    kiln_bench::exit_code(
        kiln_bench::tuning::serve()
            .or_else(kiln_bench::multi::serve)
            .or_else(kiln_bench::startup::serve)
            .or_else(kiln_bench::runtime::serve)
            .unwrap_or_else(|| run(&Options::parse())),
    )
}
