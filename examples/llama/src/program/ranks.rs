//! Running as one of several processes, under MPI.

use std::{env, num::NonZeroUsize};

use anyhow::{Context, Result, ensure};
use kiln::Session;
use kiln_multi::{Communicator, mpirun};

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
    let mut command = mpirun(count.get(), env::current_exe()?);
    let status =
        command.args(env::args_os().skip(1)).status().context("cannot run `mpirun`; install Open MPI")?;
    ensure!(status.success(), "the ranks have failed: `mpirun` ended with {status}");
    Ok(())
}
