//! Buffers that kiln shares with the framework around it, with no copy.

use cubecl::server::Handle;

use crate::{Check, Context, DType, Layout, Result, Tensor};

impl Context {
    /// The tensor that `layout` describes in a buffer of CubeCL's, with no copy. Bools must be 0 or 1.
    ///
    /// kiln's work on it comes after all that the first stream's [`client`](Self::client) has been given so
    /// far. That work is queued, so write to the buffer again only after an [`export`](Tensor::export).
    pub fn import(&self, handle: &Handle, dtype: DType, layout: &Layout) -> Result<Tensor> {
        let (check, size) = (Check("import"), dtype.size());
        self.device().storage_type(dtype)?;
        // All of the allocation is bound, because wgpu cannot bind it from any byte.
        let mut whole = handle.clone();
        (whole.offset_start, whole.offset_end) = (None, None);
        let buffer = self.queue("import")?.import(whole)?;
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
        let layout = Layout::new(layout.shape(), layout.strides(), layout.offset() + start as usize / size)?;
        check.shape(layout.span().end * size <= buffer.bytes(), || {
            format!("{layout:?} reaches into the padding of a tensor of {} bytes", buffer.bytes())
        })?;
        Ok(self.view_of(buffer, layout, dtype))
    }

    /// [`Tensor::export`] of each. An export runs all that is queued, so exporting results one by one would move all
    /// but the first.
    pub fn export_all(&self, tensors: &[Tensor]) -> Vec<Result<Handle>> {
        tensors.iter().for_each(|tensor| tensor.buffer.share());
        tensors.iter().map(Tensor::export).collect()
    }
}

impl Tensor {
    /// CubeCL's buffer behind it, which both sides use from now on. Its [`layout`](Self::layout) counts from the start of
    /// that. There is no copy, but on the CPU for a tensor that is already in kiln's own memory: that moves once.
    ///
    /// What the first stream's [`client`](Context::client) is given from now on comes after all of kiln's work
    /// so far. A failure that it depends on is returned here; to learn of a bad index, this waits for the device.
    pub fn export(&self) -> Result<Handle> {
        Check("export").writable("self", self)?;
        self.context.queue("export")?.export(&self.access())
    }
}
