//! The list of devices.

use anyhow::Result;
use kiln::{
    Session,
    tune::{Depth, Workload},
};

/// Shows each device, its measured figures, and the one that `auto` chooses.
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Test and measure again, whatever the cache holds
    #[arg(long)]
    fresh: bool,
}

/// Prints the list.
pub fn run(options: &Options) -> Result<()> {
    let survey = Session::survey(&Workload::new(), if options.fresh { Depth::Afresh } else { Depth::All })?;
    println!("{}", if options.json { serde_json::to_string_pretty(&survey)? } else { survey.to_string() });
    Ok(())
}
