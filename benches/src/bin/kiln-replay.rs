//! Runs case files through kiln.

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Error, ensure};
use clap::Parser;
use kiln::Session;
use kiln_bench::replay::{Outcome, replay};
use kiln_check::simulator::{self, Allocation, Gpu, Setup};

/// Runs every CASES/NAME.safetensors through kiln, and writes RESULTS/NAME.safetensors, .error or
/// .unsupported.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// The variant to run, in place of the best guess
    #[arg(long)]
    variant: Option<String>,
    /// Run the CUDA backend on a simulated GPU: h100, a100, rtx4090 or t4
    #[arg(long, value_name = "DEVICE")]
    simulate: Option<Gpu>,
    /// The seed of the simulator's schedule
    #[arg(long, requires = "simulate", default_value_t = 0)]
    seed: u64,
    /// The folder of case files
    cases: PathBuf,
    /// The folder to write into
    results: PathBuf,
}

fn main() -> ExitCode {
    kiln_bench::exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> anyhow::Result<()> {
    let mut backend = options.backend.as_str();
    if let Some(gpu) = options.simulate {
        ensure!(["auto", "cuda"].contains(&backend), "--simulate is for the backend cuda, not {backend}");
        backend = "cuda";
        // SAFETY: no other thread has started.
        unsafe {
            simulator::install(Setup { gpu, seed: options.seed, ..Setup::default() }, Allocation::Separate)
        }
        .map_err(Error::msg)?;
    }
    let session = Session::named(backend)?;
    // A case must give the same result whatever the cache holds.
    session.tuner().set_policy(kiln::tune::Policy::Heuristic);
    let outcomes = replay(&session, options.variant.as_deref(), &options.cases, &options.results)?;
    let [ran, refused, unsupported] =
        Outcome::ALL.map(|kind| outcomes.iter().filter(|&&one| one == kind).count());
    eprintln!("on {}: {ran} ran, {refused} refused, {unsupported} unsupported", session.backend());
    Ok(())
}
