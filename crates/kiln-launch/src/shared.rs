//! Buffers that kiln shares with the framework around it, with no copy.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use cubecl::server::Handle;
use cubecl_runtime::memory_management::ManagedMemoryId;

use crate::{Check, Context, DType, Layout, Result, Tensor, storage::Storage};

/// The storage of each shared allocation. There is only one, so that overlaps and failures are seen.
#[derive(Default)]
pub(crate) struct Shared {
    storages: HashMap<ManagedMemoryId, Weak<Storage>>,
    /// The number that were alive at the last count.
    alive: usize,
}

impl Shared {
    /// The storage of the allocation that `handle` lies in; `otherwise` if there is none yet.
    pub fn storage(&mut self, handle: &Handle, otherwise: impl FnOnce() -> Arc<Storage>) -> Arc<Storage> {
        if self.storages.len() > 2 * self.alive + 64 {
            self.storages.retain(|_, storage| storage.strong_count() > 0);
            self.alive = self.storages.len();
        }
        let known = self.storages.entry(handle.clone().binding().memory.id()).or_default();
        let storage = known.upgrade().unwrap_or_else(otherwise);
        *known = Arc::downgrade(&storage);
        storage
    }
}

impl Context {
    /// The tensor that `layout` describes in a buffer of CubeCL's, with no copy. Bools must be 0 or 1.
    ///
    /// kiln's work on it comes after all that the first stream's [`client`](Self::client) has been given so
    /// far. That work is queued, so write to the buffer again only after an [`export`](Tensor::export).
    pub fn import(&self, handle: &Handle, dtype: DType, layout: &Layout) -> Result<Tensor> {
        let (check, size) = (Check("import"), dtype.size());
        self.device().storage_type(dtype)?;
        check.argument(handle.service == self.client().service_id(), || {
            "the buffer belongs to another device".into()
        })?;
        if layout.numel() == 0 {
            return self.unallocated(layout.shape(), dtype);
        }
        let [start, end] = [handle.offset_start, handle.offset_end].map(|offset| offset.unwrap_or(0));
        let held = handle.size().saturating_sub(start).saturating_sub(end) as usize / size;
        check.shape(layout.span().end <= held, || {
            format!("{layout:?} is out of range for a buffer of {held} elements of {dtype}")
        })?;
        check.argument((start as usize).is_multiple_of(size), || {
            format!("the buffer starts at byte {start}, inside an element of {dtype}")
        })?;
        // All of the allocation is bound, because wgpu cannot bind it from any byte.
        let mut whole = handle.clone();
        (whole.offset_start, whole.offset_end) = (None, None);
        let layout = Layout::new(layout.shape(), layout.strides(), layout.offset() + start as usize / size)?;
        let storage = self.queue().import(whole, layout.span().end * size);
        check.shape(layout.span().end * size <= storage.bytes, || {
            format!("{layout:?} reaches into the padding of a tensor of {} bytes", storage.bytes)
        })?;
        Ok(Tensor { context: self.clone(), storage, layout, dtype })
    }
}

impl Tensor {
    /// CubeCL's buffer behind it, with no copy. Its [`layout`](Self::layout) counts from the start of that.
    ///
    /// What the first stream's [`client`](Context::client) is given from now on comes after all of kiln's work
    /// so far. A failure that it depends on is returned here; to learn of a bad index, this waits for the device.
    pub fn export(&self) -> Result<Handle> {
        Check("export").writable("self", self)?;
        self.context.queue().export(&self.storage)
    }
}
