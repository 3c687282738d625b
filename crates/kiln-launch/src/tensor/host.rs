//! A tensor's own memory, for a library that works on the host.

use std::ops::{Deref, DerefMut};

use kiln_runtime::Queue;

use crate::{Result, Tensor};

/// The bytes of a tensor on the CPU, where they lie. Until it is dropped, every other use of that tensor's session
/// waits, so the thread that holds it must make none. Bools must stay 0 or 1.
#[doc(hidden)]
pub struct HostBytes<'a> {
    bytes: &'a mut [u8],
    _queue: Queue<'a>,
}

impl<'a> HostBytes<'a> {
    /// Waits for `tensor`. There are none unless it is on the CPU, row-major, writable, and in memory that only kiln can reach.
    pub fn of(tensor: &'a Tensor) -> Result<Option<Self>> {
        if !tensor.layout.is_contiguous() || tensor.numel() == 0 || tensor.is_read_only() {
            return Ok(None);
        }
        let mut queue = tensor.context.queue("host_bytes")?;
        Ok(queue.exclusive_address(&tensor.access())?.map(|address| {
            let start = address.wrapping_add(tensor.layout.offset() * tensor.dtype.size());
            // SAFETY: the view lies inside its buffer, which outlives this borrow. All earlier work on it has run, and
            // no more can while the queue is held.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, tensor.bytes()) };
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
