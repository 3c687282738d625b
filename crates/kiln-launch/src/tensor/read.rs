//! Reading a tensor on the host.

use std::{fmt, ops::Deref, sync::Arc};

use kiln_runtime::{Block, try_vec, with_element};
use num_traits::AsPrimitive;

use super::Tensor;
use crate::{Check, Element, Result};

impl Tensor {
    /// Waits for the elements, and gives any failure that [`to_vec`](Self::to_vec) would. It copies nothing.
    pub fn wait(&self) -> Result<()> {
        self.context.queue("wait")?.wait(&self.access())
    }

    /// Waits for the elements and gives them in row-major order. If the operator that wrote them
    /// failed, or any that it depends on, that failure is returned here.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Check("to_vec").dtype("self", self, &[T::DTYPE])?;
        self.gather("to_vec").map(T::from_stored)
    }

    /// Like [`to_vec`](Self::to_vec), for any element type, widened to `f64`.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        let mut wide = try_vec("to_f64", self.numel())?;
        with_element!(self.dtype, T => {
            wide.extend(self.gather::<T>("to_f64")?.into_iter().map(AsPrimitive::<f64>::as_))
        });
        Ok(wide)
    }

    /// Like [`to_vec`](Self::to_vec), for any element type, as native-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.gather("to_bytes")
    }

    /// Like [`to_vec`](Self::to_vec), with no copy for a row-major tensor on the CPU, unless its memory is borrowed or
    /// shared with CubeCL. The slice never changes: a call that writes the tensor while it is held first copies that.
    pub fn as_slice<T: Element>(&self) -> Result<HostSlice<T>> {
        Check("as_slice").dtype("self", self, &[T::DTYPE])?;
        let block = match self.layout.is_contiguous() {
            true => self.context.queue("as_slice")?.snapshot(&self.access())?,
            false => None,
        };
        if let Some(block) = block {
            // SAFETY: the view lies inside its buffer, and nothing writes a block while it is shared.
            let all = unsafe { std::slice::from_raw_parts(block.start(), block.bytes()) };
            let start = self.layout.offset() * size_of::<T>();
            if let Ok(values) = bytemuck::checked::try_cast_slice::<u8, T>(&all[start..start + self.bytes()])
            {
                return Ok(HostSlice(Held::InPlace { values, _block: block }));
            }
        }
        self.to_vec().map(|values| HostSlice(Held::Copied(values)))
    }

    /// The elements as a list of `T`, which is their type or a byte.
    fn gather<T: bytemuck::Pod + Send>(&self, op: &'static str) -> Result<Vec<T>> {
        let size = self.dtype.size();
        let (mut values, first) = (try_vec::<T>(op, self.bytes() / size_of::<T>())?, self.layout.offset());
        let mut append = |bytes: &[u8]| {
            values.extend(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>))
        };
        let mut read = |span: &[u8]| match self.layout.is_contiguous() {
            true => append(span),
            false => self.layout.positions().for_each(|at| append(&span[(at - first) * size..][..size])),
        };
        self.context.queue(op)?.read(&self.access(), &mut read)?;
        Ok(values)
    }
}

/// A tensor's elements on the host, in row-major order. See [`Tensor::as_slice`].
pub struct HostSlice<T>(Held<T>);

enum Held<T> {
    InPlace { values: *const [T], _block: Arc<Block> },
    Copied(Vec<T>),
}

// SAFETY: the elements never change, and the block can be dropped on any thread.
unsafe impl<T: Element> Send for HostSlice<T> {}
// SAFETY: the same.
unsafe impl<T: Element> Sync for HostSlice<T> {}

impl<T> Deref for HostSlice<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            // SAFETY: they lie in the block.
            Held::InPlace { values, .. } => unsafe { &**values },
            Held::Copied(values) => values,
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for HostSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
