//! Lavapipe, the software Vulkan device on which GPU kernels run when there is no GPU.
//!
//! It comes from conda-forge, because distributions ship versions that give wrong results.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use crate::{
    conda,
    system::{Result, tool_folder, variable},
};

/// Environment variables for a program.
pub type Variables = Vec<(&'static str, OsString)>;

/// Installs lavapipe if it is missing, and gives the variables that make a program find it.
///
/// It does nothing outside Linux, or if the user has chosen drivers with `VK_DRIVER_FILES`.
pub fn ensure() -> Result<Variables> {
    if !cfg!(target_os = "linux") || variable("VK_DRIVER_FILES").is_some() {
        return Ok(Vec::new());
    }
    let prefix = tool_folder("lavapipe")?;
    if driver(&prefix).is_none() {
        eprintln!("setup: installing lavapipe, a software GPU, in {}", prefix.display());
        match conda::provide(&prefix, &["mesa-lavapipe>=26", "libvulkan-loader"]) {
            Err(error) if has_gpu() => {
                eprintln!("warning: going on with this machine's GPU alone: {error}");
                return Ok(Vec::new());
            }
            other => other?,
        }
    }
    let driver = driver(&prefix).ok_or_else(|| format!("{} has no Vulkan driver", prefix.display()))?;
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let libraries = [prefix.join("lib")].into_iter().chain(inherited.iter().flat_map(env::split_paths));
    Ok(vec![
        // With no GPU the system's drivers are hidden, and an old lavapipe with them.
        (if has_gpu() { "VK_ADD_DRIVER_FILES" } else { "VK_DRIVER_FILES" }, driver.into()),
        ("LD_LIBRARY_PATH", env::join_paths(libraries)?),
        ("XDG_RUNTIME_DIR", variable("XDG_RUNTIME_DIR").unwrap_or_else(env::temp_dir).into()),
    ])
}

pub fn is_installed() -> bool {
    tool_folder("lavapipe").is_ok_and(|prefix| driver(&prefix).is_some())
}

fn driver(prefix: &Path) -> Option<PathBuf> {
    let has_loader = prefix.join("lib/libvulkan.so.1").exists();
    named_in(&prefix.join("share/vulkan/icd.d"), "lvp_icd").filter(|_| has_loader)
}

fn has_gpu() -> bool {
    named_in(Path::new("/dev/dri"), "renderD").is_some() || Path::new("/dev/nvidiactl").exists()
}

/// An entry of `folder` whose name begins with `start`.
fn named_in(folder: &Path, start: &str) -> Option<PathBuf> {
    let mut entries = fs::read_dir(folder).ok()?.flatten();
    Some(entries.find(|entry| entry.file_name().to_string_lossy().starts_with(start))?.path())
}
