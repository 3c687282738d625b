//! What kiln asks of NVIDIA's libraries before CubeCL uses them.

use std::{fs, sync::Once};

use cudarc::{
    driver::{
        DriverError,
        result::{self, device},
        sys::{self, CUdevice_attribute::*},
    },
    nccl, nvrtc,
};
use kiln_launch::runtime::process::{capture, library};

use super::{
    Gpu,
    versions::{Version, Versions},
};

/// The GPUs, and the driver's version. The error lists the parts that this machine lacks, or that do not fit together.
pub(crate) fn gpus() -> Result<(Vec<Gpu>, String), String> {
    // SAFETY: both only try to load a library.
    let (has_driver, has_nvrtc) = unsafe { (sys::is_culib_present(), nvrtc::sys::is_culib_present()) };
    let include = cubecl::cuda::install::cuda_path().map(|root| root.join("include"));
    let parts = [
        (has_driver, "NVIDIA's driver"),
        (has_nvrtc, "NVRTC (put libnvrtc on the library path)"),
        (
            include.as_ref().is_some_and(|folder| folder.join("cuda_fp16.h").exists()),
            "CUDA's headers (set CUDA_PATH)",
        ),
    ];
    let missing: Vec<_> = parts.into_iter().filter(|(present, _)| !present).map(|(_, part)| part).collect();
    if !missing.is_empty() {
        return Err(format!("this machine lacks {}", missing.join(", ")));
    }
    let answers = |error: DriverError| format!("NVIDIA's driver answers {:?}", error.0);
    let (driver, (nvrtc, targets)) = (driver_version().map_err(answers)?, nvrtc_support());
    let headers =
        include.and_then(|folder| Version::of_header(&fs::read_to_string(folder.join("cuda.h")).ok()?));
    let versions = Versions { driver, nvrtc, headers, targets };
    versions.check()?;
    let gpu = |at| {
        let handle = device::get(at)?;
        // SAFETY: the driver has just given the handle.
        let [major, minor] =
            [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR]
                .map(|part| unsafe { device::get_attribute(handle, part) });
        Ok(Gpu {
            name: device::get_name(handle)?,
            refusal: versions.check_gpu(Version(major?, minor?)).err(),
        })
    };
    let gpus: Vec<_> =
        device::get_count().and_then(|count| (0..count).map(gpu).collect()).map_err(answers)?;
    capture::OPT_OUT.get_or_init(|| ignore_other_captures);
    if gpus.len() > 1 {
        alias_nccl();
    }
    let release = fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    Ok((gpus, format!("CUDA {driver} {release}").trim().to_string()))
}

fn driver_version() -> Result<Version, DriverError> {
    result::init()?;
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map(|()| Version::of_number(version))
}

/// NVRTC's version, and the compute capabilities that it compiles for, times ten.
fn nvrtc_support() -> (Version, Vec<i32>) {
    let (mut version, mut count) = (Version(0, 0), 0);
    // SAFETY: these fail only for a null pointer, and the list has the length that NVRTC asks for.
    unsafe {
        nvrtc::sys::nvrtcVersion(&mut version.0, &mut version.1);
        nvrtc::sys::nvrtcGetNumSupportedArchs(&mut count);
        let mut targets = vec![0; count as usize];
        nvrtc::sys::nvrtcGetSupportedArchs(targets.as_mut_ptr());
        (version, targets)
    }
}

fn ignore_other_captures() {
    // SAFETY: it reads and writes one value.
    unsafe {
        sys::cuThreadExchangeStreamCaptureMode(
            &mut sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
    };
}

/// cudarc never tries `libnccl.so.2`, which is the only name that NCCL has without its development files. CubeCL looks
/// for NCCL when it opens a device.
fn alias_nccl() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: it only tries to load a library.
        if !unsafe { nccl::sys::is_culib_present() } {
            // Without NCCL this fails, and a group of devices says so.
            let _ = library::provide("libnccl.so", Some("libnccl.so.2"), &[]);
        }
    });
}
