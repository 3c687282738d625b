//! The host's side of a [`View`].

use cubecl::prelude::*;
use kiln_runtime::BufferRef;

use super::{Access, Class, View, ViewExpand};
use crate::args::sizes::{expand_size, expand_sizes, register_size};

define_size!(Bound);

/// The launch argument of a [`View`].
///
/// The offset travels as a scalar, because wgpu cannot bind a buffer at any byte.
#[derive(Clone)]
pub struct ViewArg {
    buffer: BufferRef,
    offset: usize,
    /// The listed dimensions as (length, stride), outermost first. There is at least one.
    listed: Vec<(usize, usize)>,
    step: usize,
    pitch: usize,
    len: usize,
    access: Access,
}

impl ViewArg {
    /// Lists the items that the last `item_rank` dimensions of `tensor` make.
    pub(crate) fn new(tensor: &crate::Tensor, item_rank: usize, lanes: usize) -> Self {
        let layout = tensor.layout();
        let from_end = |back: usize| match tensor.rank().checked_sub(back) {
            Some(dim) if back <= item_rank => (layout.shape()[dim], layout.strides()[dim]),
            _ => (1, 0),
        };
        let ((len, step), (_, pitch)) = (from_end(1), from_end(2));
        let mut listed = layout.runs(tensor.rank().saturating_sub(item_rank)).into_vec();
        if listed.is_empty() {
            listed.push((1, 0));
        }
        let offset = layout.offset();
        let mut distances = listed.iter().map(|&(_, stride)| stride).chain([offset, pitch, len]);
        let access = if step == 0 && len > 1 {
            Access::Repeated
        } else if step != 1 && len > 1 {
            Access::Strided
        } else if lanes > 1 && distances.all(|distance| distance.is_multiple_of(lanes)) {
            Access::Aligned(lanes)
        } else {
            Access::Dense
        };
        Self { buffer: tensor.buffer.reference, offset, listed, step, pitch, len, access }
    }

    /// The same view, for a kernel that reads or writes single elements.
    pub fn scalar(mut self) -> Self {
        if let Access::Aligned(_) = self.access {
            self.access = Access::Dense;
        }
        self
    }

    /// The same view, for a kernel that adds the strides of the listed dimensions itself.
    pub(crate) fn first_row(self) -> Self {
        Self { listed: vec![(1, 0)], ..self }
    }

    /// The same view, listed over at least `dims` dimensions. Each costs a division in [`View::start`], but the kernel
    /// is then the same whichever of them have length 1 or merge.
    #[doc(hidden)]
    pub fn listed_over(mut self, dims: usize) -> Self {
        self.listed.resize(self.listed.len().max(dims), (1, 0));
        self
    }

    /// The same view, for a kernel that also adds `distance` to the start of a row.
    #[doc(hidden)]
    pub fn also_shifted_by(self, distance: usize) -> Self {
        match self.access {
            Access::Aligned(lanes) if !distance.is_multiple_of(lanes) => self.scalar(),
            _ => self,
        }
    }
}

impl<E: Numeric> LaunchArg for View<E> {
    type RuntimeArg = ViewArg;
    type CompilationArg = Class;

    fn register(arg: ViewArg, launcher: &mut KernelLauncher) -> Class {
        let lanes = if let Access::Aligned(lanes) = arg.access { lanes } else { 1 };
        let size = launcher.with_scope(E::__expand_size) * lanes;
        // SAFETY: the length is that of the buffer itself.
        let data = unsafe { BufferArg::from_raw_parts(arg.buffer.placeholder(), arg.buffer.bytes / size) };
        launcher.register_buffer(data, size);
        let dims = arg.listed[1..].iter().rev().map(|&(len, _)| len);
        let strides = arg.listed.iter().rev().map(|&(_, stride)| stride);
        for scalar in [arg.offset, arg.step, arg.pitch, arg.len].into_iter().chain(dims).chain(strides) {
            register_size(scalar, launcher);
        }
        (arg.access, arg.listed.len())
    }

    fn expand(&(access, listed): &Class, builder: &mut KernelBuilder) -> ViewExpand<E> {
        let lanes = if let Access::Aligned(lanes) = access { lanes } else { 1 };
        builder.scope.register_size::<Bound>(lanes);
        let buffer = BufferCompilationArg { inplace: None };
        let data = <[Vector<E, Bound>] as LaunchArg>::expand(&buffer, builder).expand.into();
        let [offset, step, pitch, len] = [(); 4].map(|()| expand_size(builder));
        let [dims, strides] = [listed - 1, listed].map(|count| expand_sizes(count, builder));
        ViewExpand { data, offset, dims, strides, step, pitch, len, access }
    }
}
