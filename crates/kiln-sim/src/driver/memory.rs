//! Allocations and copies. Pinned memory is read and written when a copy runs, and other host memory during the call.

use std::{collections::BTreeMap, ptr};

use super::{Driver, Out, Status, call, refuse, stream::cuStreamSynchronize, symbols};
use crate::{Fault, fault::fault, machine::POISON};

symbols![
    cuMemAlloc_v2,
    cuMemFree_v2,
    cuMemAllocHost_v2,
    cuMemFreeHost,
    cuMemcpyHtoDAsync_v2,
    cuMemcpyDtoHAsync_v2,
    cuMemcpyDtoDAsync_v2,
];

/// Pinned memory is aligned as a page is.
#[derive(Clone, Copy)]
#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "pointers reach it")] [u8; 4096]);

/// The pinned allocations, by their addresses.
#[derive(Default)]
pub(super) struct Pinned(BTreeMap<usize, Vec<Page>>);

impl Pinned {
    fn holds(&self, address: usize) -> bool {
        self.0
            .range(..=address)
            .next_back()
            .is_some_and(|(start, pages)| address - start < size_of_val(&pages[..]))
    }
}

impl Driver {
    pub(super) fn bytes(&mut self, address: u64, len: usize) -> Result<&mut [u8], Fault> {
        self.memory
            .bytes(address, len)
            .ok_or_else(|| *fault!(OutOfBounds, "a copy of {len} bytes at {address:#x}"))
    }
}

extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Status {
    call(|driver| {
        driver.forbid_during_capture()?;
        let fits = len <= driver.setup.gpu.memory_bytes;
        Ok(_ = address.write(fits.then(|| driver.memory.allocate(len)).flatten().ok_or(Status::OutOfMemory)?))
    })
}

extern "C" fn cuMemFree_v2(address: u64) -> Status {
    call(|driver| {
        driver.forbid_during_capture()?;
        driver.advance_all()?;
        driver.memory.free(address).map_err(refuse)
    })
}

extern "C" fn cuMemAllocHost_v2(address: Out<usize>, len: usize) -> Status {
    call(|driver| {
        driver.forbid_during_capture()?;
        let (mut pages, count) = (Vec::new(), len.div_ceil(size_of::<Page>()).max(1));
        pages.try_reserve_exact(count).map_err(|_| Status::OutOfMemory)?;
        pages.resize(count, Page([POISON; _]));
        Ok(_ = driver.pinned.0.insert(*address.write(pages.as_mut_ptr().expose_provenance()), pages))
    })
}

extern "C" fn cuMemFreeHost(address: usize) -> Status {
    call(|driver| {
        driver.forbid_during_capture()?;
        driver.advance_all()?;
        driver.pinned.0.remove(&address).map(drop).ok_or(Status::InvalidValue)
    })
}

unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, len: usize, stream: usize) -> Status {
    // SAFETY: `cuda.h` asks that the source is readable until the copy has read it.
    let source = move || unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(from), len) };
    call(|driver| {
        let is_deferred = driver.pinned.holds(from) || driver.streams.get(stream)?.capture.is_some();
        let staged = (!is_deferred).then(|| source().to_vec());
        driver.enqueue(stream, move |driver| {
            driver.bytes(to, len)?.copy_from_slice(staged.as_deref().unwrap_or_else(|| source()));
            Ok(())
        })
    })
}

unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, stream: usize) -> Status {
    let mut is_pinned = false;
    let status = call(|driver| {
        is_pinned = driver.pinned.holds(to);
        driver.enqueue(stream, move |driver| {
            let (to, from) = (ptr::with_exposed_provenance_mut::<u8>(to), driver.bytes(from, len)?);
            // SAFETY: `cuda.h` asks that the target is writable until the copy has ended.
            unsafe { to.copy_from(from.as_ptr(), len) };
            Ok(())
        })
    });
    if is_pinned || status != Status::Success { status } else { cuStreamSynchronize(stream) }
}

extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) -> Status {
    call(|driver| {
        driver.enqueue(stream, move |driver| {
            let bytes = driver.bytes(from, len)?.to_vec();
            driver.bytes(to, len)?.copy_from_slice(&bytes);
            Ok(())
        })
    })
}
