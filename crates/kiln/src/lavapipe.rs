//! Lavapipe, Mesa's software Vulkan device, which stands in for a GPU in the tests.

use cubecl::ir::DeviceProperties;
use kiln_launch::{Device, DeviceKind, PlaneSize, Result};

use crate::Backend;

/// The oldest major version of Mesa that is accepted. 22.3 crashes on shared memory and silently
/// cuts long loops short; 26.2 does neither, and the versions between are untried.
const OLDEST_MESA: u32 = 26;

/// If `device` is lavapipe, refuses an old one and gives a new one the plane operations that CubeCL
/// withholds from every software adapter. It says whether it is.
pub(crate) fn correct(device: &mut Device, properties: &DeviceProperties, driver: &str) -> Result<bool> {
    if let DeviceKind::Gpu(gpu) = &mut device.kind
        && gpu.is_software
    {
        check_driver(driver)?;
        let size = properties.hardware.plane_size_max as usize;
        gpu.plane = Some(PlaneSize { min: size, max: size });
        return Ok(true);
    }
    Ok(false)
}

fn check_driver(driver: &str) -> Result<()> {
    let major = driver.strip_prefix("Mesa ").and_then(|version| version.split('.').next()?.parse().ok());
    if major.is_some_and(|major: u32| major >= OLDEST_MESA) {
        return Ok(());
    }
    Err(Backend::Wgpu.error(format!(
        "the device is lavapipe from `{driver}`, and Mesa before {OLDEST_MESA} can give wrong \
         results; install conda-forge's mesa-lavapipe, as `cargo xtask setup` does"
    )))
}

#[cfg(test)]
mod tests {
    use super::check_driver;

    #[test]
    fn old_or_unknown_mesa_is_refused() {
        assert!(check_driver("Mesa 26.2.1 (LLVM 23.1.0)").is_ok());
        for driver in ["Mesa 22.3.6 (LLVM 15.0.6)", "Mesa", ""] {
            let message = check_driver(driver).unwrap_err().to_string();
            assert!(message.contains(driver) && message.contains("mesa-lavapipe"), "{message}");
        }
    }
}
