//! Runs case files through kiln.

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use kiln_bench::{
    replay::{Outcome, replay},
    target::Target,
};
use kiln_check::simulator::Allocation;

/// Runs every CASES/NAME.safetensors through kiln, and writes RESULTS/NAME.safetensors, .error or
/// .unsupported.
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(flatten)]
    target: Target,
    /// The variant to run, in place of the best guess
    #[arg(long)]
    variant: Option<String>,
    /// The folder of case files
    cases: PathBuf,
    /// The folder to write into
    results: PathBuf,
}

fn main() -> ExitCode {
    kiln_bench::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> anyhow::Result<()> {
    // SAFETY: no other thread has started.
    let session = unsafe { options.target.open(Allocation::Separate) }?;
    // A case must give the same result whatever the cache holds.
    session.tuner().set_policy(kiln::tune::Policy::Heuristic);
    let outcomes = replay(&session, options.variant.as_deref(), &options.cases, &options.results)?;
    let [ran, refused, unsupported] =
        Outcome::ALL.map(|kind| outcomes.iter().filter(|&&one| one == kind).count());
    eprintln!("on {}: {ran} ran, {refused} refused, {unsupported} unsupported", session.backend());
    Ok(())
}
