//! Open MPI, for the feature `mpi`.

use std::{path::Path, process::Command};

use crate::system::{Result, install_debian, output};

/// The `mpi` crate reads MPI's header through libclang.
const PACKAGES: &[&str] = &["libopenmpi-dev", "openmpi-bin", "libclang-dev"];

/// Installs Debian's, unless the machine has all that already.
pub fn ensure() -> Result<()> {
    let says = |program: &str, option: &str, word: &str| {
        output(Command::new(program).arg(option)).is_some_and(|text| text.contains(word))
    };
    let has_libclang = || {
        cfg!(target_vendor = "apple")
            || ["libclang-1", "libclang-2", "libclang.so"]
                .iter()
                .any(|name| says("/sbin/ldconfig", "-p", name))
    };
    let has_header = || {
        let folders = output(Command::new("mpicc").arg("--showme:incdirs")).unwrap_or_default();
        folders.split_whitespace().any(|folder| Path::new(folder).join("mpi.h").exists())
    };
    let is_whole = || says("mpirun", "--version", "Open MPI") && has_header() && has_libclang();
    if !is_whole() {
        install_debian(PACKAGES)?;
    }
    if is_whole() { Ok(()) } else { Err("`mpirun` and `mpicc` on the PATH are not Open MPI's".into()) }
}
