//! What the CUDA backend needs at run time. CubeCL would panic at the first kernel without it.

/// The parts that this machine lacks.
#[cfg(feature = "cuda")]
pub(crate) fn missing() -> Vec<&'static str> {
    // SAFETY: both only try to load a library.
    let (driver, nvrtc) =
        unsafe { (cudarc::driver::sys::is_culib_present(), cudarc::nvrtc::sys::is_culib_present()) };
    let headers =
        cubecl::cuda::install::cuda_path().is_some_and(|root| root.join("include/cuda_fp16.h").exists());
    let parts = [
        (driver, "NVIDIA's driver"),
        (nvrtc, "NVRTC (put libnvrtc on the library path)"),
        (headers, "CUDA's headers (set CUDA_PATH)"),
    ];
    parts.into_iter().filter(|(present, _)| !present).map(|(_, part)| part).collect()
}

#[cfg(not(feature = "cuda"))]
pub(crate) fn missing() -> Vec<&'static str> {
    Vec::new()
}
