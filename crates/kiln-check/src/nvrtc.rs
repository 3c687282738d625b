//! NVRTC, which turns CUDA C++ into PTX. It needs no GPU and no driver.

use std::{
    env,
    error::Error,
    ffi::{CString, c_char, c_int, c_void},
    fs,
    io::Write,
    path::{Path, PathBuf},
    ptr,
};

use libloading::Library;
use tempfile::{NamedTempFile, TempDir};

type Program = *mut c_void;
type Strings = *const *const c_char;

pub(crate) const SONAME: &str = "libnvrtc.so.13";

pub(crate) struct Nvrtc {
    /// The folder of its toolkit, and that of the headers.
    pub root: PathBuf,
    pub include: PathBuf,
    library: Library,
    /// Precompiled headers. Without them NVRTC spends seconds on `cuda/barrier` for each kernel.
    headers: TempDir,
}

impl Nvrtc {
    /// That of the toolkit in `KILN_CUDA_TOOLKIT`, or else in `CUDA_PATH` or `/usr/local/cuda`.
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
        let library = first(SONAME, &["lib64", "lib"])?.join(SONAME);
        // SAFETY: loading NVRTC runs only its own initializers.
        let library = unsafe { Library::new(&library) }.map_err(|error| error.to_string())?;
        let headers = tempfile::tempdir().map_err(|error| error.to_string())?;
        Ok(Self { root, include, library, headers })
    }

    /// The PTX of `source` for an architecture such as `sm_90a`. It is kept in the folder `KILN_TEST_PTX_CACHE`, if
    /// that is set.
    pub fn ptx(&self, source: &str, arch: &str) -> Result<String, Box<dyn Error>> {
        let Some(folder) = env::var_os("KILN_TEST_PTX_CACHE").map(PathBuf::from) else {
            return self.compile(source, arch);
        };
        let installed = fs::metadata(self.include.join("cuda_fp16.h"))?.modified()?;
        let key = format!("{} {installed:?} {arch} {source}", self.root.display());
        let path = folder.join(blake3::hash(key.as_bytes()).to_hex().as_str());
        fs::read_to_string(&path).or_else(|_| {
            let ptx = self.compile(source, arch)?;
            fs::create_dir_all(&folder)?;
            let mut file = NamedTempFile::new_in(&folder)?;
            file.write_all(ptx.as_bytes())?;
            file.persist(path)?;
            Ok(ptx)
        })
    }

    fn compile(&self, source: &str, arch: &str) -> Result<String, Box<dyn Error>> {
        let include = |folder: &Path| format!("--include-path={}", folder.display());
        // A real architecture gives the same PTX, and then assembles it.
        let arch = format!("--gpu-architecture={}", arch.replace("sm", "compute"));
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
            let create = self.library.get::<Create>(b"nvrtcCreateProgram")?;
            let compile = self
                .library
                .get::<unsafe extern "C" fn(Program, c_int, Strings) -> c_int>(b"nvrtcCompileProgram")?;
            let destroy =
                self.library.get::<unsafe extern "C" fn(*mut Program) -> c_int>(b"nvrtcDestroyProgram")?;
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
            self.library.get::<unsafe extern "C" fn(Program, *mut usize) -> c_int>(measure.as_bytes())?(
                program, &mut size,
            );
            let mut bytes = vec![0u8; size];
            self.library.get::<unsafe extern "C" fn(Program, *mut u8) -> c_int>(getter.as_bytes())?(
                program,
                bytes.as_mut_ptr(),
            );
            Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_string())
        }
    }
}
