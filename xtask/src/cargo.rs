//! Cargo commands. All that build select the same backends and features of CubeCL's, so that it builds once.

use std::{env, path::PathBuf, process::Command};

use crate::{
    lavapipe::Variables,
    peers::faer,
    system::{Result, root, run},
};

/// The backends that this system can build.
pub const BACKENDS: &[&str] =
    if cfg!(target_vendor = "apple") { &["cpu", "wgpu"] } else { &["cpu", "cuda", "wgpu"] };

/// The packages that need Burn or candle, which take long to build.
const BURN: [&str; 5] = ["kiln-burn", "kiln-train", "kiln-candle", "kiln-frameworks", "kiln-peer-candle"];

/// Whether a command takes those in.
#[derive(Clone, Copy, PartialEq)]
pub enum Burn {
    With,
    Without,
}

/// Whether it links MPI. That builds only kiln's own crates again.
#[derive(Clone, Copy, PartialEq)]
pub enum Mpi {
    With,
    Without,
}

pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).arg(subcommand);
    // `cargo run` describes xtask in these. Build scripts that watch them would run again whenever
    // a build alternates between xtask and plain cargo.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// `subcommand`, on the whole workspace with every backend.
pub fn workspace(subcommand: &str, burn: Burn, mpi: Mpi) -> Command {
    let top = if burn == Burn::With { BURN[1] } else { "kiln" };
    let mut features: Vec<_> = BACKENDS.iter().map(|backend| format!("{top}/{backend}")).collect();
    features.extend((mpi == Mpi::With).then(|| "kiln-bench/mpi,kiln-manual/mpi".into()));
    features.extend((burn == Burn::With).then(|| "kiln-manual/burn".into()));
    let mut command = cargo(subcommand);
    command.args(["--workspace", "--features", &features.join(",")]);
    if burn == Burn::Without {
        command.args(BURN.map(|package| format!("--exclude={package}")));
    }
    command
}

/// Builds the program `name`, and gives its path.
pub fn build(name: &str, mpi: Mpi) -> Result<PathBuf> {
    let path = env::current_exe()?.with_file_name(format!("{name}{}", env::consts::EXE_SUFFIX));
    if !path.exists() {
        eprintln!("setup: building {name}; the first build takes 20 to 30 minutes on two cores");
    }
    run(workspace("build", if BURN.contains(&name) { Burn::With } else { Burn::Without }, mpi)
        .args(["--bin", name]))?;
    Ok(path)
}

/// Sets `variables` for the test programs alone: the compiler must not load lavapipe's libraries.
pub fn run_tests_with(command: &mut Command, variables: &Variables) {
    if !variables.is_empty() {
        let settings = variables.iter().map(|(name, value)| format!("{name}={}", value.display()));
        let runner: Vec<String> = std::iter::once("env".to_string()).chain(settings).collect();
        command.args(["--config", &format!("target.'cfg(unix)'.runner={runner:?}")]);
    }
}

/// Checks formatting, clippy on all targets, the documentation, and each backend `alone`.
pub fn lint(mpi: Mpi, alone: &[&str]) -> Result<()> {
    run(cargo("fmt").args(["--all", "--check"]))?;
    run(workspace("clippy", Burn::With, mpi).args(["--all-targets", "--", "--deny", "warnings"]))?;
    if mpi == Mpi::With {
        run(workspace("clippy", Burn::With, Mpi::Without).args([
            "--all-targets",
            "--",
            "--deny",
            "warnings",
        ]))?;
    }
    run(workspace("doc", Burn::With, mpi)
        .args(["--no-deps", "--lib"])
        .env("RUSTDOCFLAGS", "--deny warnings"))?;
    run(faer("fmt").arg("--check"))?;
    let target = env::current_exe()?.with_file_name("faer");
    run(faer("clippy").arg("--target-dir").arg(target).args(["--", "--deny", "warnings"]))?;
    for backend in alone {
        let package = ["--package", "kiln", "--no-default-features", "--features", backend];
        run(cargo("clippy").args(package).args(["--", "--deny", "warnings"]))?;
    }
    Ok(())
}
