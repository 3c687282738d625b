//! The libraries that the benchmark runs beside.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    cargo::cargo,
    conda,
    system::{Result, at, install, run, tool_folder},
};

/// The variable that tells the benchmark which Python has the peers.
pub const PYTHON_VARIABLE: &str = "KILN_PEERS_PYTHON";

const PACKAGES: [&str; 7] =
    ["gguf", "onnx", "onnxruntime", "safetensors", "scipy", "threadpoolctl", "transformers"];

/// Installs the peers if they are missing, and gives their Python.
pub fn ensure() -> Result<PathBuf> {
    let prefix = tool_folder("peers")?;
    let python = ensure_python(&prefix)?;
    build_natively(&mut faer("build"), &prefix.join("faer")).map(|()| python)
}

/// Builds the benchmark's models on candle's own layers, and gives that program.
pub fn build_candle() -> Result<PathBuf> {
    let target = tool_folder("candle")?;
    build_natively(cargo("build").args(["--package", "kiln-peer-candle"]), &target)?;
    Ok(target.join("release/kiln-peer-candle"))
}

/// Runs `build` as a release for this processor.
fn build_natively(build: &mut Command, target: &Path) -> Result<()> {
    run(build.args(["--release", "--target-dir"]).arg(target).env("RUSTFLAGS", "-C target-cpu=native"))
}

/// `subcommand`, on the package that wraps faer.
pub fn faer(subcommand: &str) -> Command {
    let mut command = cargo(subcommand);
    command.args(["--manifest-path", "benches/peers/faer/Cargo.toml"]);
    command
}

fn ensure_python(prefix: &Path) -> Result<PathBuf> {
    let (python, done) = (prefix.join("bin/python"), prefix.join(".kiln-peers-installed"));
    if fs::read_to_string(&done).is_ok_and(|installed| installed == PACKAGES.join(" ")) {
        return Ok(python);
    }
    eprintln!("setup: installing the peers in {}; building llama.cpp takes some minutes", prefix.display());
    // conda-forge's PyTorch comes without gigabytes of CUDA.
    conda::provide(prefix, &["python=3.12", "pytorch-cpu", "pip"])?;
    let pip = |arguments: &[&str]| {
        let mut command = Command::new(&python);
        // Prebuilt llama.cpp is for any processor, and several times slower.
        command.env("CMAKE_ARGS", "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF");
        install(
            command.args(["-m", "pip", "install", "--quiet", "--root-user-action=ignore"]).args(arguments),
        )
    };
    // PyPI's numpy carries OpenBLAS; the one that came with PyTorch uses MKL.
    pip(&["--force-reinstall", "--no-deps", "numpy"])?;
    pip(&PACKAGES)?;
    // Its one further dependency only sends reports of its use.
    pip(&["--no-deps", "openvino"])?;
    // The benchmark calls its C interface, which changes often.
    pip(&["--no-cache-dir", "--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.38"])?;
    at(&done, fs::write(&done, PACKAGES.join(" ")))?;
    Ok(python)
}
