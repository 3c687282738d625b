//! Environments from conda-forge.

use std::{path::Path, process::Command};

use crate::system::{Result, find, install, spell};

/// Puts `packages` into the environment at `prefix`, keeping whatever is there already.
pub fn provide(prefix: &Path, packages: &[&str]) -> Result<()> {
    let tool = ["micromamba", "mamba", "conda"].into_iter().find(|tool| find(tool).is_some());
    let mut command = Command::new(tool.unwrap_or("micromamba"));
    command.arg(if prefix.join("conda-meta").is_dir() { "install" } else { "create" });
    command.args(["--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    command.arg(prefix).args(packages);
    match tool {
        Some(_) => install(&mut command),
        None => Err(format!("install micromamba or conda, and then run:\n  {}", spell(&command)).into()),
    }
}
