//! NVIDIA's GPUs, and what the CUDA backend needs at run time. CubeCL would panic at the first kernel
//! without it.

/// The name of each GPU, and the driver's version. The error lists the parts that this machine lacks.
#[cfg(feature = "cuda")]
pub(crate) fn gpus() -> Result<(Vec<String>, String), String> {
    use cudarc::driver::{DriverError, result, sys};

    // SAFETY: both only try to load a library.
    let (driver, nvrtc) = unsafe { (sys::is_culib_present(), cudarc::nvrtc::sys::is_culib_present()) };
    let headers =
        cubecl::cuda::install::cuda_path().is_some_and(|root| root.join("include/cuda_fp16.h").exists());
    let parts = [
        (driver, "NVIDIA's driver"),
        (nvrtc, "NVRTC (put libnvrtc on the library path)"),
        (headers, "CUDA's headers (set CUDA_PATH)"),
    ];
    let missing: Vec<_> = parts.into_iter().filter(|(present, _)| !present).map(|(_, part)| part).collect();
    if !missing.is_empty() {
        return Err(format!("this machine lacks {}", missing.join(", ")));
    }
    let list = || -> Result<_, DriverError> {
        result::init()?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let names =
            (0..result::device::get_count()?).map(|at| result::device::get_name(result::device::get(at)?));
        let release = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        let driver = format!("CUDA {}.{} {release}", version / 1000, version % 1000 / 10);
        Ok((names.collect::<Result<_, _>>()?, driver.trim().to_string()))
    };
    list().map_err(|error| format!("NVIDIA's driver answers {:?}", error.0))
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn gpus() -> Result<(Vec<String>, String), String> {
    Err("it is not linked".into())
}
