//! NVIDIA's compilers: NVRTC, ptxas and nvdisasm.

use std::{ffi::OsStr, fs, process::Command};

use super::{Arch, cubin};
use crate::nvrtc::Nvrtc;

/// A CUDA toolkit. It needs no GPU and no driver.
pub struct Toolkit(Nvrtc);

impl Toolkit {
    /// The one in `KILN_CUDA_TOOLKIT`, or else in `CUDA_PATH` or `/usr/local/cuda`.
    pub fn find() -> Result<Self, String> {
        Nvrtc::find().map(Self)
    }

    /// What ptxas says about `source`, and its machine code.
    pub(super) fn assemble(&self, source: &str, arch: Arch) -> Result<(String, Vec<u8>), String> {
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        let (ptx, out) = (folder.path().join("kernel.ptx"), folder.path().join("kernel.cubin"));
        let compiled = self.0.ptx(source, &arch.to_string()).map_err(|error| error.to_string())?;
        fs::write(&ptx, compiled).map_err(|error| error.to_string())?;
        let arch = format!("-arch={arch}");
        let log =
            self.run("ptxas", &["-v".as_ref(), arch.as_ref(), ptx.as_ref(), "-o".as_ref(), out.as_ref()])?;
        let file = fs::read(out).map_err(|error| error.to_string())?;
        Ok((log, cubin::code(&file).ok_or("ptxas wrote a file with no machine code")?))
    }

    /// The listing of each of `codes`. They share one run of nvdisasm, whose start takes longer than most
    /// kernels do, so addresses go on from one listing to the next.
    pub(super) fn disassemble(&self, codes: &[&[u8]], arch: Arch) -> Result<Vec<String>, String> {
        let all = codes.concat();
        if all.is_empty() {
            return Ok(vec![String::new(); codes.len()]);
        }
        let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
        fs::write(&file, all).map_err(|error| error.to_string())?;
        let arch = arch.to_string().replace("sm_", "SM");
        let listing = self.run("nvdisasm", &["--binary".as_ref(), arch.as_ref(), file.path().as_ref()])?;
        cubin::split_listing(&listing, codes)
    }

    fn run(&self, tool: &str, arguments: &[&OsStr]) -> Result<String, String> {
        let bin = self.0.root.join("bin");
        let output = Command::new(bin.join(tool)).args(arguments).env("PATH", &bin).output();
        let output = output.map_err(|error| format!("cannot run {tool} in {}: {error}", bin.display()))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() { Ok(text) } else { Err(format!("{tool}: {text}")) }
    }
}
