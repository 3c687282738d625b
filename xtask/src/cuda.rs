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
    "cuda-crt",
    "cuda-nvcc-tools",
    "cuda-cuobjdump",
    "cuda-nvdisasm",
];

/// The toolkit in `CUDA_PATH`, or else one that is installed if it is missing.
pub fn ensure() -> Result<PathBuf> {
    if let Some(chosen) = variable("CUDA_PATH") {
        return Ok(chosen);
    }
    let prefix = tool_folder("cuda")?;
    if !["bin/ptxas", "bin/cuobjdump", "bin/nvdisasm", "lib/libnvrtc.so.13"]
        .iter()
        .all(|file| prefix.join(file).exists())
    {
        eprintln!("setup: installing NVIDIA's compilers in {}", prefix.display());
        conda::provide(&prefix, PACKAGES)?;
    }
    Ok(prefix)
}
