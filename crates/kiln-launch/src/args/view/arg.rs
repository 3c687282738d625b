//! The host's side of a [`View`].

use std::{borrow::Cow, ops::Range};

use cubecl::{
    ir::{ElemType, UIntKind},
    prelude::*,
};
use kiln_runtime::{BufferRef, checked, name_argument, refuse};

use super::{Access, Class, View, ViewExpand, ViewMut, ViewMutExpand, bounds::Addresses};
use crate::{
    DType, Tensor,
    args::sizes::{expand_size, expand_sizes, register_size},
};

define_size!(Bound);

/// The launch argument of a [`View`], or if it is `WRITABLE` of a [`ViewMut`].
///
/// The offset travels as a scalar, because wgpu cannot bind a buffer at any byte.
#[derive(Clone)]
pub struct ViewArg<const WRITABLE: bool = false> {
    buffer: BufferRef,
    dtype: DType,
    offset: usize,
    /// The listed dimensions as (length, stride), outermost first. There is at least one.
    listed: Vec<(usize, usize)>,
    step: usize,
    pitch: usize,
    len: usize,
    access: Access,
    row_starts: Addresses,
    is_shifted: bool,
    operand: Operand,
}

/// The launch argument of a [`ViewMut`].
pub type ViewMutArg = ViewArg<true>;

/// The tensor of a call that a view is of.
#[derive(Clone)]
pub(crate) struct Operand {
    pub name: Cow<'static, str>,
    pub span: Range<usize>,
}

impl<const WRITABLE: bool> ViewArg<WRITABLE> {
    /// Lists the items that the last `item_rank` dimensions of `tensor` make.
    pub(crate) fn new(tensor: &Tensor, operand: Operand, item_rank: usize, lanes: usize) -> Self {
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
        let (buffer, dtype) = (tensor.buffer.reference, tensor.dtype());
        let row_starts = Addresses::of(layout, tensor.rank().saturating_sub(1));
        Self {
            buffer,
            dtype,
            offset,
            listed,
            step,
            pitch,
            len,
            access,
            row_starts,
            is_shifted: false,
            operand,
        }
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
    pub fn listed_over(mut self, dims: usize) -> Self {
        self.listed.resize(self.listed.len().max(dims), (1, 0));
        self
    }

    /// The same view, for a kernel that also adds `distance` to the start of a row. It may then reach all of the call's
    /// tensor that the view is of.
    pub fn also_shifted_by(mut self, distance: usize) -> Self {
        (self.row_starts, self.is_shifted) =
            (Addresses::run(self.operand.span.start, self.operand.span.len()), true);
        match self.access {
            Access::Aligned(lanes) if !distance.is_multiple_of(lanes) => self.scalar(),
            _ => self,
        }
    }

    /// Registers it as elements of type `E`.
    pub(crate) fn register<E: Numeric>(self, launcher: &mut KernelLauncher) -> Class {
        check_type::<E>(&self.operand.name, self.dtype, launcher);
        let lanes = if let Access::Aligned(lanes) = self.access { lanes } else { 1 };
        let size = launcher.with_scope(E::__expand_size) * lanes;
        // SAFETY: the length is that of the buffer itself.
        let data = unsafe { BufferArg::from_raw_parts(self.buffer.placeholder(), self.buffer.bytes / size) };
        launcher.register_buffer(data, size);
        let dims = self.listed[1..].iter().rev().map(|&(len, _)| len);
        let strides = self.listed.iter().rev().map(|&(_, stride)| stride);
        for scalar in [self.offset, self.step, self.pitch, self.len].into_iter().chain(dims).chain(strides) {
            register_size(scalar, launcher);
        }
        let argument = name_argument(launcher, &self.operand.name);
        let bounds =
            argument.map(|argument| self.row_starts.register(argument, self.len, self.is_shifted, launcher));
        Class { access: self.access, listed: self.listed.len(), bounds }
    }
}

/// Refuses the launch unless `E` is how a kernel sees `dtype`, the type of the tensor called `name`.
pub(crate) fn check_type<E: Numeric>(name: &str, dtype: DType, launcher: &mut KernelLauncher) {
    let taken = launcher.with_scope(E::elem_type);
    let is_bits = (dtype, taken) == (DType::BF16, ElemType::UInt(UIntKind::U16));
    if taken != dtype.elem() && !is_bits {
        refuse(format!(
            "takes `{name}` as {taken}, but it is {dtype}; check its type in `problem`, or let the kernel take any \
             with `#[define(E)]` and `launch.elem(tensor)`"
        ));
    }
}

impl<E: Numeric> LaunchArg for View<E> {
    type RuntimeArg = ViewArg;
    type CompilationArg = Class;

    fn register(arg: ViewArg, launcher: &mut KernelLauncher) -> Class {
        arg.register::<E>(launcher)
    }

    fn expand(&Class { access, listed, bounds }: &Class, builder: &mut KernelBuilder) -> ViewExpand<E> {
        let lanes = if let Access::Aligned(lanes) = access { lanes } else { 1 };
        builder.scope.register_size::<Bound>(lanes);
        let buffer = BufferCompilationArg { inplace: None };
        let data = <[Vector<E, Bound>] as LaunchArg>::expand(&buffer, builder);
        bounds.inspect(|bounds| checked::label(data.value(&builder.scope), bounds.argument));
        let [offset, step, pitch, len] = [(); 4].map(|()| expand_size(builder));
        let [dims, strides] = [listed - 1, listed].map(|count| expand_sizes(count, builder));
        let bounds = bounds
            .map_or(ComptimeOptionExpand::None, |bounds| ComptimeOptionExpand::Some(bounds.expand(builder)));
        ViewExpand { data: data.expand.into(), offset, dims, strides, step, pitch, len, bounds, access }
    }
}

impl<E: Numeric> LaunchArg for ViewMut<E> {
    type RuntimeArg = ViewMutArg;
    type CompilationArg = Class;

    fn register(arg: ViewMutArg, launcher: &mut KernelLauncher) -> Class {
        arg.register::<E>(launcher)
    }

    fn expand(class: &Class, builder: &mut KernelBuilder) -> ViewMutExpand<E> {
        ViewMutExpand { view: View::<E>::expand(class, builder) }
    }
}
