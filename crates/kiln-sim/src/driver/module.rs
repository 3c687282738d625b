//! Loading and launching kernels. Linking only checks the PTX, and its "cubin" is that text again.

use std::{
    ffi::{CStr, CString, c_char},
    ptr, slice,
    sync::Arc,
};

use super::{Driver, Out, Status, call, device::write_text, refuse, symbols};
use crate::{Fault, Kernel, Launch};

symbols![
    cuLinkCreate_v2,
    cuLinkAddData_v2,
    cuLinkComplete,
    cuLinkDestroy,
    cuModuleLoadData,
    cuModuleGetFunction,
    cuFuncSetAttribute,
    cuLaunchKernel,
];

/// Values of `CUjit_option` and `CUfunction_attribute`.
const ERROR_LOG: u32 = 5;
const ERROR_LOG_BYTES: u32 = 6;
const MAX_DYNAMIC_SHARED_BYTES: u32 = 8;

/// What a kernel may have without asking.
const DEFAULT_SHARED_BYTES: usize = 48 << 10;

pub(super) struct Link {
    /// The address and the size of the caller's buffer for errors.
    log: Option<(usize, usize)>,
    ptx: CString,
}

/// A module, and its one function.
pub(super) struct Function {
    kernel: Arc<Kernel>,
    max_shared_bytes: usize,
}

impl Driver {
    fn parse(&self, ptx: &CStr) -> Result<Kernel, Fault> {
        let ptx = ptx.to_string_lossy();
        Kernel::parse(&self.setup.edit_ptx.map_or_else(|| ptx.to_string(), |edit| edit(&ptx)))
    }
}

unsafe extern "C" fn cuLinkCreate_v2(
    count: u32,
    options: *const u32,
    values: *const usize,
    link: Out<usize>,
) -> Status {
    // SAFETY: `cuda.h` asks for `count` of each.
    let option = |at: usize| unsafe { (*options.add(at), *values.add(at)) };
    let value =
        |wanted| (0..count as usize).map(option).find_map(|(name, value)| (name == wanted).then_some(value));
    let log = value(ERROR_LOG).zip(value(ERROR_LOG_BYTES));
    call(|driver| {
        _ = link.write(driver.links.add(Link { log, ptx: CString::default() }));
        Ok(())
    })
}

/// The arguments after `ptx` do not matter.
unsafe extern "C" fn cuLinkAddData_v2(link: usize, _kind: u32, ptx: *const c_char) -> Status {
    // SAFETY: PTX is a C string.
    let ptx = unsafe { CStr::from_ptr(ptx) };
    call(|driver| match (driver.parse(ptx), driver.links.get(link)?) {
        (Ok(_), link) => {
            link.ptx = ptx.into();
            Ok(())
        }
        (Err(fault), link) => {
            let write = |(log, room)| {
                // SAFETY: `cuda.h` asks that the log outlives the link.
                unsafe { write_text(&fault.to_string(), ptr::with_exposed_provenance_mut(log), room) }
            };
            link.log.into_iter().for_each(write);
            Err(Status::InvalidPtx)
        }
    })
}

extern "C" fn cuLinkComplete(link: usize, image: Out<*const c_char>, len: Out<usize>) -> Status {
    call(|driver| {
        let ptx = &driver.links.get(link)?.ptx;
        image.write(ptx.as_ptr());
        Ok(_ = len.write(ptx.as_bytes_with_nul().len()))
    })
}

extern "C" fn cuLinkDestroy(link: usize) -> Status {
    call(|driver| driver.links.remove(link))
}

unsafe extern "C" fn cuModuleLoadData(module: Out<usize>, image: *const c_char) -> Status {
    call(|driver| {
        // SAFETY: the image is PTX, which is a C string.
        let kernel = driver.parse(unsafe { CStr::from_ptr(image) }).map_err(refuse)?;
        let function = Function { kernel: Arc::new(kernel), max_shared_bytes: DEFAULT_SHARED_BYTES };
        Ok(_ = module.write(driver.functions.add(function)))
    })
}

unsafe extern "C" fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) -> Status {
    function.write(module);
    // SAFETY: `cuda.h` asks for a C string.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    call(|driver| {
        if driver.functions.get(module)?.kernel.name.as_bytes() == name {
            Ok(())
        } else {
            Err(Status::NotFound)
        }
    })
}

extern "C" fn cuFuncSetAttribute(function: usize, attribute: u32, value: i32) -> Status {
    call(|driver| {
        if attribute != MAX_DYNAMIC_SHARED_BYTES || value as usize > driver.setup.gpu.shared_bytes {
            return Err(refuse(format_args!("the function attribute {attribute} cannot be {value}")));
        }
        driver.functions.get(function)?.max_shared_bytes = value as usize;
        Ok(())
    })
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    parameters: *const *const u8,
) -> Status {
    call(|driver| {
        let (gpu, Function { kernel, max_shared_bytes }) =
            (driver.setup.gpu, driver.functions.get(function)?);
        // SAFETY: `cuda.h` asks for a pointer to each of the kernel's parameters.
        let read = |(at, len)| unsafe { slice::from_raw_parts(*parameters.add(at), len) }.to_vec();
        let launch = Launch {
            grid: [grid_x, grid_y, grid_z],
            block: [block_x, block_y, block_z],
            shared_bytes: shared_bytes as usize,
            parameters: kernel.parameters.iter().map(ExactSizeIterator::len).enumerate().map(read).collect(),
        };
        kernel.check(gpu, &launch).map_err(refuse)?;
        if launch.shared_bytes > *max_shared_bytes {
            return Err(refuse("the kernel has not asked for so much shared memory"));
        }
        let kernel = kernel.clone();
        driver.enqueue(stream, move |driver| {
            driver.activity.kernels += 1;
            let seed = driver.setup.seed << 32 ^ driver.activity.kernels;
            let traffic = driver.setup.counts_traffic.then_some(&mut driver.activity.traffic);
            kernel.run_counting(gpu, &launch, &mut driver.memory, seed, traffic)
        })
    })
}
