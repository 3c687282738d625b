//! Tensors: typed, strided views of device memory.

use std::{fmt, ops::Range, sync::Arc};

use num_traits::AsPrimitive;

use crate::{Check, Context, DType, Element, Layout, Result, dtype::with_element, storage::Storage};

/// A typed, strided view of device memory.
///
/// Clones and views are free and share that memory. A negative dimension counts from the end.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) context: Context,
    pub(crate) storage: Arc<Storage>,
    pub(crate) layout: Layout,
    pub(crate) dtype: DType,
}

impl Tensor {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    /// The size of the elements, in bytes.
    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    /// Where the elements lie in the underlying memory.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Whether `other` is the very same view of the same memory.
    pub fn is(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self.layout == other.layout && self.dtype == other.dtype
    }

    /// The view with two dimensions swapped.
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        Ok(self.view(self.layout.transpose(first, second)?))
    }

    /// The view whose dimension `i` is this one's `order[i]`.
    pub fn permute(&self, order: impl AsRef<[usize]>) -> Result<Self> {
        let (order, rank) = (order.as_ref(), self.rank());
        Check("permute").shape(order.len() == rank && (0..rank).all(|dim| order.contains(&dim)), || {
            format!("{order:?} is no order of the dimensions of shape {:?}", self.shape())
        })?;
        let pick = |values: &[usize]| order.iter().map(|&dim| values[dim]).collect::<Vec<_>>();
        Ok(self.view(Layout::new(&pick(self.shape()), &pick(self.layout.strides()), self.layout.offset())?))
    }

    /// The view of `range` along `dim`.
    pub fn slice(&self, dim: isize, range: Range<usize>) -> Result<Self> {
        Ok(self.view(self.layout.slice(dim, range)?))
    }

    /// The view that repeats dimensions of one element, and adds leading ones, to reach `shape`.
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.view(self.layout.broadcast_to(shape.as_ref())?))
    }

    /// The view of the same elements, in the same order, with another shape. It never copies: if
    /// the strides allow no such view, that is an error.
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        Ok(self.view(self.layout.reshape(shape.as_ref())?))
    }

    /// Any view of the underlying memory. `strides` and `offset` count elements, from its start.
    pub fn as_strided(
        &self,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[usize]>,
        offset: usize,
    ) -> Result<Self> {
        let layout = Layout::new(shape.as_ref(), strides.as_ref(), offset)?;
        let held = self.storage.bytes / self.dtype.size();
        Check("as_strided").shape(layout.span().end <= held, || {
            format!("{layout:?} is out of range for a buffer of {held} elements")
        })?;
        Ok(self.view(layout))
    }

    /// The view of all of the underlying memory, as one row.
    #[doc(hidden)]
    pub fn buffer(&self) -> Result<Self> {
        Ok(self.view(Layout::contiguous(&[self.storage.bytes / self.dtype.size()])?))
    }

    /// Makes its whole buffer read-only, for contents that were checked once and that kernels rely on. No later call
    /// takes it as a result, and the tuner leaves it as it is. Call this before anyone else has a view of it.
    #[doc(hidden)]
    pub fn freeze(self) -> Self {
        self.storage.freeze();
        self
    }

    /// Whether its buffer is [read-only](Self::freeze).
    #[doc(hidden)]
    pub fn is_frozen(&self) -> bool {
        self.storage.is_frozen()
    }

    /// Queues an upload of `values` in place of all its elements, with no new buffer: so a
    /// [`Recording`](crate::Recording) gets its inputs. It must be row-major, and all of its buffer.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        let check = Check("write");
        check.writable("self", self)?;
        check.dtype("self", self, &[T::DTYPE])?;
        check.shape(values.len() == self.numel(), || {
            format!("shape {:?} holds {} values, but {} were given", self.shape(), self.numel(), values.len())
        })?;
        check.argument(self.layout.is_contiguous() && self.bytes() == self.storage.bytes, || {
            format!("{:?} is not all of its buffer in order; copy a new tensor into it", self.layout)
        })?;
        self.context.queue().write(&self.storage, bytemuck::cast_slice(values).to_vec())
    }

    /// Waits for the elements, and gives any failure that [`to_vec`](Self::to_vec) would. It copies nothing.
    pub fn wait(&self) -> Result<()> {
        self.context.queue().wait(&self.storage)
    }

    /// Waits for the elements and gives them in row-major order. If the operator that wrote them
    /// failed, or any that it depends on, that failure is returned here.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        Check("to_vec").dtype("self", self, &[T::DTYPE])?;
        self.stored().map(T::from_stored)
    }

    fn stored<T: bytemuck::Pod + Send>(&self) -> Result<Vec<T>> {
        let span = self.layout.span();
        let values = self.context.queue().read::<T>(&self.storage, span.clone())?;
        Ok(match self.layout.is_contiguous() {
            true => values,
            false => self.layout.positions().map(|at| values[at - span.start]).collect(),
        })
    }

    /// Like [`to_vec`](Self::to_vec), for any element type, widened to `f64`.
    pub fn to_f64(&self) -> Result<Vec<f64>> {
        with_element!(self.dtype, T => {
            Ok(self.stored::<T>()?.into_iter().map(AsPrimitive::<f64>::as_).collect())
        })
    }

    /// Like [`to_vec`](Self::to_vec), for any element type, as native-endian bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        if self.layout.is_contiguous() {
            let (span, size) = (self.layout.span(), self.dtype.size());
            return self.context.queue().read(&self.storage, span.start * size..span.end * size);
        }
        with_element!(self.dtype, T => Ok(bytemuck::cast_slice(&self.stored::<T>()?).to_vec()))
    }

    fn view(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype, self.layout)
    }
}
