//! Stands for the module in a build without the feature `mpi`.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use kiln::Session;
use kiln_multi::Communicator;

const ABSENT: &str = "--ranks needs a build with the feature `mpi`";

pub fn open(_: &str) -> Result<Session> {
    bail!(ABSENT)
}

pub fn join(_: &Session, _: NonZeroUsize) -> Result<Option<Communicator>> {
    bail!(ABSENT)
}

pub fn start(_: NonZeroUsize) -> Result<()> {
    bail!(ABSENT)
}
