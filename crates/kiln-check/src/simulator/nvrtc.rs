//! A front for NVRTC, through which CubeCL's compiles get precompiled headers and a cache.

use std::{
    ffi::{CStr, CString, c_char},
    sync::OnceLock,
};

use crate::nvrtc::Nvrtc;

/// Values of `nvrtcResult`.
const SUCCESS: u32 = 0;
const COMPILATION_FAILED: u32 = 6;

static REAL: OnceLock<Nvrtc> = OnceLock::new();

struct Program {
    source: String,
    /// The PTX, or the log of a failure.
    output: CString,
}

/// The functions that take the place of those of `real`.
pub(super) fn symbols(real: Nvrtc) -> [(&'static str, usize); 7] {
    REAL.get_or_init(|| real);
    [
        ("nvrtcCreateProgram", create as *const ()),
        ("nvrtcCompileProgram", compile as *const ()),
        ("nvrtcGetPTXSize", output_size as *const ()),
        ("nvrtcGetPTX", output as *const ()),
        ("nvrtcGetProgramLogSize", output_size as *const ()),
        ("nvrtcGetProgramLog", output as *const ()),
        ("nvrtcDestroyProgram", destroy as *const ()),
    ]
    .map(|(name, function)| (name, function as usize))
}

unsafe extern "C" fn create(program: *mut Box<Program>, source: *const c_char) -> u32 {
    // SAFETY: `nvrtc.h` asks for room for a pointer, and for a C string.
    unsafe {
        program.write(Box::new(Program {
            source: CStr::from_ptr(source).to_string_lossy().into(),
            output: CString::default(),
        }))
    };
    SUCCESS
}

/// Of CubeCL's options, only the architecture decides the code.
unsafe extern "C" fn compile(program: &mut Program, count: i32, options: *const *const c_char) -> u32 {
    // SAFETY: `nvrtc.h` asks for so many C strings.
    let mut options = (0..count as usize)
        .map(|at| unsafe { CStr::from_ptr(*options.add(at)) }.to_str().unwrap_or_default());
    let arch = options.find_map(|option| option.strip_prefix("--gpu-architecture=")).unwrap_or_default();
    let ptx = REAL.wait().ptx(&program.source, arch);
    let status = if ptx.is_ok() { SUCCESS } else { COMPILATION_FAILED };
    program.output = CString::new(ptx.unwrap_or_else(|error| error.to_string())).unwrap_or_default();
    status
}

unsafe extern "C" fn output_size(program: &Program, size: *mut usize) -> u32 {
    // SAFETY: `nvrtc.h` asks for room for it.
    unsafe { size.write(program.output.count_bytes() + 1) };
    SUCCESS
}

unsafe extern "C" fn output(program: &Program, to: *mut c_char) -> u32 {
    // SAFETY: `nvrtc.h` asks for the room that `output_size` gives.
    unsafe { to.copy_from(program.output.as_ptr(), program.output.count_bytes() + 1) };
    SUCCESS
}

unsafe extern "C" fn destroy(program: *const Box<Program>) -> u32 {
    // SAFETY: `create` has written it, and it is not used again.
    drop(unsafe { program.read() });
    SUCCESS
}
