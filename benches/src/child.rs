//! What only a process of its own can measure. It prints its figures as JSON.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// Runs `command` to its end, and gives what it printed.
pub fn report<T: DeserializeOwned>(command: &mut Command) -> Result<T> {
    let output =
        command.output().with_context(|| format!("cannot run `{}`", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}
