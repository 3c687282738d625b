//! Stands for the module in a build without the feature `mpi`.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use kiln::Session;
use kiln_multi::Communicator;

pub fn join(_: &Session, count: NonZeroUsize) -> Result<Option<Communicator>> {
    start(count).map(|()| None)
}

pub fn start(_: NonZeroUsize) -> Result<()> {
    bail!("--ranks needs a build with the feature `mpi`")
}
