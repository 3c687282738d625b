//! Tensors: typed, strided views of device memory.

mod adopt;
mod check;
mod create;
mod host;
mod layout;
mod output;
mod print;
mod read;
mod shared;

use std::{fmt, ops::Range, sync::Arc};

pub use adopt::Scope;
pub use host::HostBytes;
use kiln_runtime::{Access, Buffer, Region};
pub use layout::{Layout, MAX_ELEMENTS, MAX_NARROW, MAX_RANK, broadcast_shapes};
pub use output::Output;
pub use read::HostSlice;

use crate::{Check, Context, DType, Result};

/// A typed, strided view of device memory.
///
/// Clones and views are free and share that memory. A negative dimension counts from the end.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) context: Context,
    pub(crate) buffer: Arc<Buffer>,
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
        Arc::ptr_eq(&self.buffer, &other.buffer) && self.layout == other.layout && self.dtype == other.dtype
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

    /// The view at `index` along `dim`, without that dimension. A negative index counts from the end.
    pub fn select(&self, dim: isize, index: isize) -> Result<Self> {
        let (check, shape) = (Check("select"), self.shape());
        let len = shape[check.dim(dim, shape)?];
        let at = if index < 0 { len.wrapping_add_signed(index) } else { index as usize };
        check.shape(at < len, || {
            format!("index {index} is out of range for dimension {dim} of shape {shape:?}")
        })?;
        self.slice(dim, at..at + 1)?.squeeze(dim)
    }

    /// The view without `dim`, if that has one element. Otherwise it is unchanged, as in PyTorch.
    pub fn squeeze(&self, dim: isize) -> Result<Self> {
        if self.rank() == 0 && matches!(dim, 0 | -1) {
            return Ok(self.clone());
        }
        let (dim, mut shape) = (Check("squeeze").dim(dim, self.shape())?, self.shape().to_vec());
        if shape[dim] == 1 {
            shape.remove(dim);
        }
        self.reshape(shape)
    }

    /// The view with a new dimension of one element, which is `dim` of the result.
    pub fn unsqueeze(&self, dim: isize) -> Result<Self> {
        let (at, mut shape) = (
            if dim < 0 { (self.rank() + 1).wrapping_add_signed(dim) } else { dim as usize },
            self.shape().to_vec(),
        );
        Check("unsqueeze")
            .shape(at <= shape.len(), || format!("dimension {dim} is out of range for shape {shape:?}"))?;
        shape.insert(at, 1);
        self.reshape(shape)
    }

    /// Views that cut `dim` into at most `chunks` equal parts, of which the last may be shorter, as in PyTorch.
    pub fn chunk(&self, chunks: usize, dim: isize) -> Result<Vec<Self>> {
        let check = Check("chunk");
        let len = self.shape()[check.dim(dim, self.shape())?];
        check.argument(chunks > 0, || "`chunks` is 0, but must be at least 1".into())?;
        let each = len.div_ceil(chunks);
        let count = if len == 0 { chunks } else { len.div_ceil(each) };
        let mut views = kiln_runtime::try_vec("chunk", count)?;
        for at in 0..count {
            views.push(self.slice(dim, at * each..len.min((at + 1) * each))?);
        }
        Ok(views)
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
        let held = self.buffer.bytes() / self.dtype.size();
        Check("as_strided").shape(layout.span().end <= held, || {
            format!("{layout:?} is out of range for a buffer of {held} elements")
        })?;
        Ok(self.view(layout))
    }

    /// The view of all of the underlying memory, as one row.
    #[doc(hidden)]
    pub fn buffer(&self) -> Result<Self> {
        Ok(self.view(Layout::contiguous(&[self.buffer.bytes() / self.dtype.size()])?))
    }

    /// Makes all of the underlying memory read-only: no later call takes a view of it as a result.
    pub fn into_read_only(self) -> Self {
        self.buffer.make_read_only();
        self
    }

    /// Whether the underlying memory is read-only.
    pub fn is_read_only(&self) -> bool {
        self.buffer.is_read_only()
    }

    /// Makes it read-only, for contents that were checked once and that kernels rely on. The tuner leaves those as
    /// they are. Call this before anyone else has a view of it.
    #[doc(hidden)]
    pub fn freeze(self) -> Self {
        self.buffer.freeze();
        self
    }

    /// Whether its buffer is [frozen](Self::freeze).
    #[doc(hidden)]
    pub fn is_frozen(&self) -> bool {
        self.buffer.is_frozen()
    }

    /// Its elements, as a job or a read uses them.
    pub(crate) fn access(&self) -> Access {
        let layout = &self.layout;
        let region = Region::new(self.dtype.size(), layout.offset(), layout.shape(), layout.strides());
        Access { buffer: self.buffer.clone(), region, is_state: false, has_integers: !self.dtype.is_float() }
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
