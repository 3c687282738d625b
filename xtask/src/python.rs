//! The checks of the Python source.

use std::process::Command;

use crate::{
    conda,
    system::{Result, root, run, tool_folder},
};

/// Runs ruff and mypy, which it installs if they are missing. Their settings are in `pyproject.toml`.
pub fn lint() -> Result<()> {
    let prefix = tool_folder("python-checks")?;
    let [ruff, mypy] = ["bin/ruff", "bin/mypy"].map(|tool| prefix.join(tool));
    if !ruff.exists() || !mypy.exists() {
        eprintln!("setup: installing ruff and mypy in {}", prefix.display());
        conda::provide(&prefix, &["python=3.12", "mypy", "numpy", "ruff"])?;
    }
    run(Command::new(&ruff).current_dir(root()).args(["check", "--no-cache"]))?;
    run(Command::new(&ruff).current_dir(root()).args([
        "format",
        "--check",
        "--no-cache",
        "benches",
        "xtask",
    ]))?;
    run(Command::new(mypy).current_dir(root()).arg("--cache-dir").arg(prefix.join("mypy-cache")))
}
