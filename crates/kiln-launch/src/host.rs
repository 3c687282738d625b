//! A tensor's own memory, for a library that works on the host.

use std::ops::{Deref, DerefMut};

use crate::{Check, Result, Tensor, queue::Queue};

/// The bytes of a tensor on the CPU, where they lie. Until it is dropped, every other use of that tensor's session
/// waits, so the thread that holds it must make none. Bools must stay 0 or 1.
#[doc(hidden)]
pub struct HostBytes<'a> {
    bytes: &'a mut [u8],
    _queue: Queue<'a>,
}

impl<'a> HostBytes<'a> {
    /// Waits for `tensor`. There are none unless it is on the CPU, row-major, and shared with no other framework.
    pub fn of(tensor: &'a Tensor) -> Result<Option<Self>> {
        Check("host_bytes").writable("tensor", tensor)?;
        let mut queue = tensor.context.queue();
        if !tensor.layout.is_contiguous() || tensor.numel() == 0 || tensor.storage.is_shared() {
            return Ok(None);
        }
        Ok(queue.address(&tensor.storage)?.map(|address| {
            let start = address + tensor.layout.offset() * tensor.dtype.size();
            // SAFETY: the view lies inside its storage, which outlives this borrow and stays where it is. All earlier
            // work has run, and no more can while the queue is held.
            let bytes = unsafe {
                std::slice::from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), tensor.bytes())
            };
            Self { bytes, _queue: queue }
        }))
    }
}

impl Deref for HostBytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl DerefMut for HostBytes<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes
    }
}
