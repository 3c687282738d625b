//! NVIDIA's compilers: NVRTC, ptxas and nvdisasm.

use std::{
    env,
    ffi::{CString, OsStr, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    process::Command,
    ptr,
};

use libloading::Library;
use tempfile::TempDir;

use super::{Arch, cubin};

type Program = *mut c_void;
type Strings = *const *const c_char;

/// A CUDA toolkit. It needs no GPU and no driver.
pub struct Toolkit {
    root: PathBuf,
    include: PathBuf,
    nvrtc: Library,
    /// Precompiled headers. Without them NVRTC spends seconds on `cuda/barrier` for each kernel.
    headers: TempDir,
}

impl Toolkit {
    /// The one in `KILN_CUDA_TOOLKIT`, or else in `CUDA_PATH` or `/usr/local/cuda`.
    pub fn find() -> Result<Self, String> {
        let chosen = ["KILN_CUDA_TOOLKIT", "CUDA_PATH"].into_iter().find_map(env::var_os);
        let root = PathBuf::from(chosen.unwrap_or_else(|| "/usr/local/cuda".into()));
        let first = |what: &str, places: &[&str]| {
            let found = places.iter().map(|place| root.join(place)).find(|place| place.join(what).exists());
            found.ok_or_else(|| {
                format!("{} has no {what}; set KILN_CUDA_TOOLKIT to a CUDA 13 toolkit", root.display())
            })
        };
        let include =
            first("cuda_fp16.h", &["include", "targets/x86_64-linux/include", "targets/sbsa-linux/include"])?;
        let library = first("libnvrtc.so.13", &["lib64", "lib"])?.join("libnvrtc.so.13");
        // SAFETY: loading NVRTC runs only its own initializers.
        let nvrtc = unsafe { Library::new(&library) }.map_err(|error| error.to_string())?;
        let headers = tempfile::tempdir().map_err(|error| error.to_string())?;
        Ok(Self { root, include, nvrtc, headers })
    }

    /// What ptxas says about `source`, and its machine code.
    pub(super) fn assemble(&self, source: &str, arch: Arch) -> Result<(String, Vec<u8>), String> {
        let folder = tempfile::tempdir().map_err(|error| error.to_string())?;
        let (ptx, out) = (folder.path().join("kernel.ptx"), folder.path().join("kernel.cubin"));
        let compiled = self.compile(source, arch).map_err(|error| error.to_string())?;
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
        let bin = self.root.join("bin");
        let output = Command::new(bin.join(tool)).args(arguments).env("PATH", &bin).output();
        let output = output.map_err(|error| format!("cannot run {tool} in {}: {error}", bin.display()))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() { Ok(text) } else { Err(format!("{tool}: {text}")) }
    }

    /// The PTX of `source`.
    fn compile(&self, source: &str, arch: Arch) -> Result<String, Box<dyn std::error::Error>> {
        let include = |folder: &Path| format!("--include-path={}", folder.display());
        let arch = format!("--gpu-architecture={}", arch.to_string().replace("sm", "compute"));
        let headers = format!("--pch-dir={}", self.headers.path().display());
        let options =
            [arch, include(&self.include), include(&self.include.join("cccl")), "--pch".into(), headers];
        let options = options.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let source = CString::new(source)?;
        // SAFETY: the signatures are those of `nvrtc.h`, and every pointer outlives its call.
        unsafe {
            type Create = unsafe extern "C" fn(
                *mut Program,
                *const c_char,
                *const c_char,
                c_int,
                Strings,
                Strings,
            ) -> c_int;
            let create = self.nvrtc.get::<Create>(b"nvrtcCreateProgram")?;
            let compile = self
                .nvrtc
                .get::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>(b"nvrtcCompileProgram")?;
            let destroy =
                self.nvrtc.get::<unsafe extern "C" fn(*mut Program) -> c_int>(b"nvrtcDestroyProgram")?;
            let mut program = ptr::null_mut();
            if create(&mut program, source.as_ptr(), ptr::null(), 0, ptr::null(), ptr::null()) != 0 {
                return Err("NVRTC cannot create a program".into());
            }
            let compiled = compile(program, pointers.len() as c_int, pointers.as_ptr()) == 0;
            let text = self.text(program, if compiled { "nvrtcGetPTX" } else { "nvrtcGetProgramLog" });
            destroy(&mut program);
            if compiled { Ok(text?) } else { Err(format!("NVRTC: {}", text?).into()) }
        }
    }

    /// # Safety
    ///
    /// `program` must be live, and `getter` one of NVRTC's that fill a buffer.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String, libloading::Error> {
        let mut size = 0;
        // SAFETY: each getter has a twin that gives the size of its buffer.
        unsafe {
            let measure = format!("{getter}Size");
            self.nvrtc.get::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(measure.as_bytes())?(
                program, &mut size,
            );
            let mut bytes = vec![0u8; size];
            self.nvrtc.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter.as_bytes())?(
                program,
                bytes.as_mut_ptr(),
            );
            Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_string())
        }
    }
}
