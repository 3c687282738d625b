//! Buffers that kiln shares with a framework on CubeCL.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use cubecl::server::Handle;
use cubecl_runtime::memory_management::ManagedMemoryId;

use crate::buffer::Buffer;

/// The buffer of each shared allocation. There is only one, so that overlaps and failures are seen.
#[derive(Default)]
pub(super) struct SharedBuffers {
    buffers: HashMap<ManagedMemoryId, Weak<Buffer>>,
    /// The number that were alive at the last count.
    alive: usize,
}

impl SharedBuffers {
    /// The buffer of the allocation that `handle` lies in; `otherwise` if there is none yet.
    pub fn buffer(&mut self, handle: &Handle, otherwise: impl FnOnce() -> Arc<Buffer>) -> Arc<Buffer> {
        if self.buffers.len() > 2 * self.alive + 64 {
            self.buffers.retain(|_, buffer| buffer.strong_count() > 0);
            self.alive = self.buffers.len();
        }
        let known = self.buffers.entry(handle.memory.descriptor().id).or_default();
        let buffer = known.upgrade().unwrap_or_else(otherwise);
        *known = Arc::downgrade(&buffer);
        buffer.share();
        buffer
    }
}
