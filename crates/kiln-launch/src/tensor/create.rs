//! New tensors in kiln's own memory.

use std::{borrow::Cow, sync::Arc};

use kiln_runtime::Buffer;

use super::{Layout, Tensor};
use crate::{Check, Context, DType, Element, Error, Result};

impl Context {
    /// Whether it takes `tensor`: whether that belongs to this stream or to a sibling.
    pub fn owns(&self, tensor: &Tensor) -> bool {
        self.group_id() == tensor.context.group_id()
    }

    /// A tensor whose contents are unspecified until they are written.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let layout = self.layout_for(shape, dtype)?;
        let buffer = self.queue("tensor")?.allocate(layout.numel() * dtype.size(), None)?;
        Ok(self.view_of(buffer, layout, dtype))
    }

    /// Uploads `values`, in row-major order.
    pub fn tensor<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Tensor> {
        self.upload(bytemuck::cast_slice(values).into(), shape, T::DTYPE)
    }

    /// Uploads `values`, rounded to `dtype`.
    pub fn tensor_from_f64(&self, values: &[f64], shape: &[usize], dtype: DType) -> Result<Tensor> {
        self.tensor_from_bytes(dtype.encode(values.iter().copied()), shape, dtype)
    }

    /// Uploads elements of `dtype` from their native-endian bytes, in row-major order.
    pub fn tensor_from_bytes(&self, mut bytes: Vec<u8>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        self.upload(bytes.into(), shape, dtype)
    }

    pub(super) fn upload(&self, bytes: Cow<[u8]>, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let layout = self.layout_of(bytes.len(), shape, dtype)?;
        Ok(self.view_of(self.queue("tensor")?.allocate(bytes.len(), Some(bytes))?, layout, dtype))
    }

    /// Like [`empty`](Self::empty), but it gets its memory when a call first uses it, as a result does.
    pub fn unallocated(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let layout = self.layout_for(shape, dtype)?;
        Ok(self.view_of(Buffer::new(layout.numel() * dtype.size()), layout, dtype))
    }

    pub(crate) fn view_of(&self, buffer: Arc<Buffer>, layout: Layout, dtype: DType) -> Tensor {
        Tensor { context: self.clone(), buffer, layout, dtype }
    }

    /// The row-major layout of `shape`, if the device can hold such a tensor.
    fn layout_for(&self, shape: &[usize], dtype: DType) -> Result<Layout> {
        self.device().storage_type(dtype)?;
        let layout = Layout::contiguous(shape)?;
        let bytes = layout.numel() * dtype.size();
        Check("tensor").limit(bytes, self.device().max_buffer_bytes, || {
            format!("a buffer of {bytes} bytes on {}", self.device().name)
        })?;
        Ok(layout)
    }

    /// The same, if it has just so many `bytes`.
    pub(super) fn layout_of(&self, bytes: usize, shape: &[usize], dtype: DType) -> Result<Layout> {
        let layout = self.layout_for(shape, dtype)?;
        Check("tensor").shape(bytes == layout.numel() * dtype.size(), || {
            let (wanted, given) = (layout.numel(), bytes as f64 / dtype.size() as f64);
            format!("shape {shape:?} holds {wanted} values of {dtype}, but {given} were given")
        })?;
        Ok(layout)
    }

    pub(crate) fn check_owned(
        &self,
        op: &'static str,
        argument: &'static str,
        tensor: &Tensor,
    ) -> Result<()> {
        match self.owns(tensor) {
            true => Ok(()),
            false => Err(Error::ForeignTensor { op, argument }),
        }
    }
}
