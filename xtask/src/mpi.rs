//! Open MPI, for the feature `mpi`.

use std::process::Command;

use crate::system::{Result, find, install_debian, output};

/// The `mpi` crate reads MPI's header through libclang.
const PACKAGES: &[&str] = &["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

/// Installs Debian's, unless the machine has an MPI of its own.
pub fn ensure() -> Result<()> {
    let is_debians = || output(Command::new("dpkg-query").args(["-S", "bin/mpicc.openmpi"])).is_some();
    if find("mpicc").is_some() && find("mpirun").is_some() && !is_debians() {
        Ok(())
    } else {
        install_debian(PACKAGES)
    }
}
