//! Devices, contexts and errors. All devices share one address space.

use std::ffi::{CString, c_char};

use super::{Out, Status, call, symbols};
use crate::{Gpu, machine::LANES};

symbols![
    cuInit,
    cuDriverGetVersion,
    cuGetErrorName,
    cuGetErrorString,
    cuDeviceGetCount,
    cuDeviceGet,
    cuDeviceGetName,
    cuDeviceGetPCIBusId,
    cuDeviceTotalMem_v2,
    cuDeviceGetAttribute,
    cuDevicePrimaryCtxRetain,
    cuCtxSetCurrent,
];

/// Writes `text` as a C string, cut to `room` bytes.
///
/// # Safety
///
/// `to` must have that room.
pub(super) unsafe fn write_text(text: &str, to: *mut u8, room: usize) {
    let bytes: Vec<u8> = text.bytes().take(room.saturating_sub(1)).chain([0]).take(room).collect();
    // SAFETY: the caller's promise.
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
}

extern "C" fn cuInit(_flags: u32) -> Status {
    Status::Success
}

extern "C" fn cuDriverGetVersion(version: Out<i32>) -> Status {
    call(|driver| Ok(_ = version.write(driver.setup.version)))
}

extern "C" fn cuGetErrorName(status: u32, name: Out<*const c_char>) -> Status {
    name.write(CString::new(format!("CUDA error {status}")).unwrap_or_default().into_raw());
    Status::Success
}

extern "C" fn cuGetErrorString(status: u32, text: Out<*const c_char>) -> Status {
    cuGetErrorName(status, text)
}

extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    call(|driver| Ok(_ = count.write(driver.setup.devices as i32)))
}

extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> Status {
    device.write(ordinal);
    call(|driver| if (ordinal as usize) < driver.setup.devices { Ok(()) } else { Err(Status::InvalidDevice) })
}

unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, _device: i32) -> Status {
    let text = format!("{} (simulated)", super::driver().setup.gpu.product);
    // SAFETY: `cuda.h` asks this of the caller.
    unsafe { write_text(&text, name, room as usize) };
    Status::Success
}

extern "C" fn cuDeviceGetPCIBusId(_id: *mut u8, _room: i32, _device: i32) -> Status {
    Status::NotFound
}

extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, _device: i32) -> Status {
    call(|driver| Ok(_ = bytes.write(driver.setup.gpu.memory_bytes)))
}

extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, _device: i32) -> Status {
    call(|driver| {
        let gpu = driver.setup.gpu;
        value.write(match attribute {
            1 => Gpu::MAX_THREADS,
            2..=4 => Gpu::MAX_BLOCK[attribute as usize - 2],
            5..=7 => Gpu::MAX_GRID[attribute as usize - 5],
            10 => LANES as u32,
            16 => Gpu::MULTIPROCESSORS as u32,
            // Whether it is integrated.
            18 => 0,
            38 => gpu.l2_bytes as u32,
            75 => gpu.capability / 10,
            76 => gpu.capability % 10,
            97 => gpu.shared_bytes as u32,
            _ => return Err(super::refuse(format_args!("the device attribute {attribute} is unknown"))),
        });
        Ok(())
    })
}

extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> Status {
    context.write(device as usize + 1);
    Status::Success
}

extern "C" fn cuCtxSetCurrent(_context: usize) -> Status {
    Status::Success
}
