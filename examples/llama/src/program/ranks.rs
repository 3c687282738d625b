//! Running as one of several processes, under MPI.

use std::{env, ffi::OsString, num::NonZeroUsize};

use anyhow::{Context, Result, ensure};
use kiln::Session;
use kiln_multi::{Communicator, mpirun};

/// Opens this process's device: under MPI, the one with its number among the ranks of its machine.
pub fn open(backend: &str) -> Result<Session> {
    let local = ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
    let local = local.iter().find_map(|name| env::var(name).ok()?.parse().ok()).unwrap_or(0);
    let backend = if backend == "auto" { Session::auto()?.backend() } else { backend };
    Ok(Session::open_nth(backend.parse()?, local)?)
}

/// This process's rank, unless it is the one that is to [`start`] them.
pub fn join(session: &Session, count: NonZeroUsize) -> Result<Option<Communicator>> {
    let Some(ranks) = Communicator::is_under_mpi().then(|| Communicator::mpi(session)).transpose()? else {
        return Ok(None);
    };
    ensure!(
        ranks.size() == count.get(),
        "--ranks is {count}, but MPI has started {} processes",
        ranks.size()
    );
    Ok(Some(ranks))
}

/// Runs this program again as so many ranks, and waits for them.
pub fn start(count: NonZeroUsize) -> Result<()> {
    let mut words: Vec<OsString> = Vec::new();
    for word in env::args_os().skip(1) {
        match words.last_mut() {
            // `mpirun` would take it for the start of another program.
            Some(option) if word == ":" => option.push("=:"),
            _ => words.push(word),
        }
    }
    let status = mpirun(count.get(), env::current_exe()?)
        .args(words)
        .status()
        .context("cannot run `mpirun`; install Open MPI")?;
    ensure!(status.success(), "the ranks have failed: `mpirun` ended with {status}");
    Ok(())
}
