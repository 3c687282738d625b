//! The cache of compiled kernels: its settings, and what it has done in this process.

use std::{path::PathBuf, sync::OnceLock, time::Duration};

use super::folder;
use crate::{Error, Lock, Result, process::PerProcess};

const SIZE_VARIABLE: &str = "KILN_KERNEL_CACHE_MB";
const GPU_VARIABLE: &str = "KILN_GPU_CACHE";
const DEFAULT_BYTES: u64 = 512 << 20;

static SETTINGS: OnceLock<Settings> = OnceLock::new();

pub(crate) static STATISTICS: PerProcess<Lock<Statistics>> = PerProcess::new();

/// Where compiled kernels are kept between runs. A process has one setting for all its sessions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The folder in which the cache makes its own. With none, nothing is read or written.
    pub folder: Option<PathBuf>,
    /// The most that the CPU's kernels may take there. Zero turns the cache off for every backend.
    pub max_bytes: u64,
    /// Whether a GPU's kernels are kept too, in CubeCL's cache. Set it only if every kernel on that GPU is launched
    /// through kiln: that cache can give any other one the code of a similar kernel.
    pub gpus: bool,
}

impl Settings {
    /// Those of `KILN_CACHE_DIR`, `KILN_KERNEL_CACHE_MB` and `KILN_GPU_CACHE`: by default, 512 MiB in the user's cache
    /// folder, for the CPU.
    pub fn from_env() -> Result<Self> {
        let size = std::env::var_os(SIZE_VARIABLE).filter(|size| !size.is_empty());
        let max_bytes = size.map_or(Ok(DEFAULT_BYTES), |size| parse_size(&size.to_string_lossy()))?;
        let gpus = parse_switch(&std::env::var_os(GPU_VARIABLE).unwrap_or_default().to_string_lossy())?;
        Ok(Self { folder: folder::from_env(), max_bytes, gpus })
    }

    /// Makes them the settings of this process. It is an error if a session has already been opened with others.
    pub fn install(mut self) -> Result<()> {
        self.folder = self.folder.map(|folder| std::path::absolute(&folder).unwrap_or(folder));
        let installed = SETTINGS.get_or_init(|| self.clone());
        match *installed == self {
            true => Ok(()),
            false => Err(Error::Argument {
                op: "kernel cache",
                reason: format!("it already runs with {installed:?}"),
            }),
        }
    }

    /// Those that were installed, or else the environment's.
    pub fn current() -> Result<&'static Self> {
        match SETTINGS.get() {
            Some(settings) => Ok(settings),
            None => Self::from_env().map(|settings| SETTINGS.get_or_init(|| settings)),
        }
    }

    /// The folder `name` of the cache, unless that is off.
    #[doc(hidden)]
    pub fn subfolder(&self, name: &str) -> Option<PathBuf> {
        self.folder.as_ref().filter(|_| self.max_bytes > 0).map(|folder| folder.join(name))
    }
}

fn parse_size(text: &str) -> Result<u64> {
    let mebibytes = text.trim().parse::<u64>().map_err(|_| Error::Argument {
        op: SIZE_VARIABLE,
        reason: format!("`{text}` is not a whole number of MiB; 0 turns the cache off"),
    })?;
    Ok(mebibytes.saturating_mul(1 << 20))
}

fn parse_switch(text: &str) -> Result<bool> {
    match text.trim() {
        "" | "0" => Ok(false),
        "1" => Ok(true),
        _ => Err(Error::Argument { op: GPU_VARIABLE, reason: format!("`{text}` is neither 0 nor 1") }),
    }
}

/// What kiln's kernels for the CPU have cost this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The kernels that were compiled.
    pub compiles: u64,
    /// Those that were loaded from disk instead.
    pub disk_hits: u64,
    /// The time of those compiles, summed over the threads that ran them.
    pub compile_time: Duration,
    /// The time that callers waited for a kernel to be compiled or loaded, summed over their threads.
    pub wait_time: Duration,
    /// An upper estimate of the memory that loaded kernels hold now.
    pub loaded_bytes: usize,
}

/// The statistics so far.
pub fn statistics() -> Statistics {
    *STATISTICS.lock()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_switch_for_gpus_is_off_unless_it_is_one() {
        assert_eq!(["", "0", "1 "].map(|text| parse_switch(text).unwrap()), [false, false, true]);
        assert!(parse_switch("yes").unwrap_err().to_string().contains(GPU_VARIABLE));
    }

    #[test]
    fn a_size_is_whole_mebibytes() {
        assert_eq!([" 3", "0"].map(|text| parse_size(text).unwrap()), [3 << 20, 0]);
        for text in ["-1", "1.5", "1G", "off"] {
            let error = parse_size(text).unwrap_err().to_string();
            assert!(error.contains(SIZE_VARIABLE) && error.contains(text), "{error}");
        }
    }
}
