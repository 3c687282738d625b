//! NVIDIA's compilers, from conda-forge. They need no GPU and no driver.

use std::path::PathBuf;

use crate::{
    conda,
    system::{Result, tool_folder, variable},
};

const PACKAGES: &[&str] = &[
    "cuda-version=13.0",
    "cuda-nvrtc",
    "cuda-cudart-dev",
    "cuda-cccl",
    "cuda-crt-dev_linux-64",
    "cuda-nvcc-tools",
    "cuda-nvdisasm",
];

/// The variable that names the toolkit for offline compiles. `CUDA_PATH` is left to the CUDA backend.
pub const VARIABLE: &str = "KILN_CUDA_TOOLKIT";

/// The toolkit in [`VARIABLE`], or else one that is installed if it is missing.
pub fn ensure() -> Result<PathBuf> {
    if let Some(chosen) = variable(VARIABLE) {
        return Ok(chosen);
    }
    if !cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        return Err(format!(
            "set-up has NVIDIA's compilers for x86-64 Linux only; name a toolkit in {VARIABLE}"
        )
        .into());
    }
    let prefix = tool_folder("cuda")?;
    if !["bin/ptxas", "bin/nvdisasm", "lib/libnvrtc.so.13"].iter().all(|file| prefix.join(file).exists()) {
        eprintln!("setup: installing NVIDIA's compilers in {}", prefix.display());
        conda::provide(&prefix, PACKAGES)?;
    }
    Ok(prefix)
}
