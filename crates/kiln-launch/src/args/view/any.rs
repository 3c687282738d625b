//! A view whose element type is no part of the kernel's signature.

use cubecl::{intrinsic, ir::ElemType, prelude::*};

use super::{Class, View, ViewArg, ViewMut, ViewMutExpand};
use crate::args::reads_as::reads_as;

// Every such view has this element type. It is given its meaning anew before each use.
define_scalar!(Stored);

/// A [`View`] of any element type, so that a kernel can take a list of unlike tensors. Elements are converted
/// as they are read and written.
#[derive(CubeType)]
pub struct AnyView {
    view: View<Stored>,
    #[cube(comptime)]
    elem: ElemType,
}

#[cube]
impl AnyView {
    /// The number of elements in a row.
    pub fn cols(&self) -> usize {
        self.view.len
    }

    /// [`View::start`].
    pub fn start(&self, index: usize) -> usize {
        store_as(self.elem);
        self.view.start(index)
    }

    /// [`View::get`].
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        store_as(self.elem);
        self.view.get::<T>(row, col)
    }

    /// [`View::load_or`] zero.
    pub fn load<T: Numeric, N: Size>(&self, row: usize, col: usize) -> Vector<T, N> {
        store_as(self.elem);
        self.view.load_or::<T, N>(row, col, T::from_int(0))
    }
}

/// An [`AnyView`] that can be written too.
#[derive(CubeType)]
pub struct AnyViewMut {
    readable: AnyView,
    view: ViewMut<Stored>,
}

reads_as!([] readable: AnyViewMut => AnyView, AnyViewMutExpand => AnyViewExpand);

#[cube]
impl AnyViewMut {
    /// [`ViewMut::set`].
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        store_as(self.readable.elem);
        self.view.set::<T>(row, col, value);
    }

    /// [`ViewMut::store`].
    pub fn store<T: Numeric, N: Size>(&mut self, row: usize, col: usize, value: Vector<T, N>) {
        store_as(self.readable.elem);
        self.view.store::<T, N>(row, col, value);
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
fn store_as(#[comptime] elem: ElemType) {
    intrinsic!(|scope| scope.register_type::<Stored>(elem))
}

/// The launch argument of an [`AnyView`], or if it is `WRITABLE` of an [`AnyViewMut`].
/// [`Launch::any_rows`](crate::Launch::any_rows) makes one.
#[derive(Clone)]
pub struct AnyViewArg<const WRITABLE: bool = false>(pub(crate) ViewArg<WRITABLE>, pub(crate) ElemType);

impl<const WRITABLE: bool> AnyViewArg<WRITABLE> {
    /// [`ViewArg::scalar`].
    pub fn scalar(self) -> Self {
        Self(self.0.scalar(), self.1)
    }

    pub(crate) fn register(self, launcher: &mut KernelLauncher) -> (Class, ElemType) {
        launcher.with_scope(|scope| scope.register_type::<Stored>(self.1));
        (self.0.register::<Stored>(launcher), self.1)
    }
}

impl LaunchArg for AnyView {
    type RuntimeArg = AnyViewArg;
    type CompilationArg = (Class, ElemType);

    fn register(arg: AnyViewArg, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        arg.register(launcher)
    }

    fn expand(&(class, elem): &Self::CompilationArg, builder: &mut KernelBuilder) -> AnyViewExpand {
        builder.scope.register_type::<Stored>(elem);
        AnyViewExpand { view: View::<Stored>::expand(&class, builder), elem }
    }
}

impl LaunchArg for AnyViewMut {
    type RuntimeArg = AnyViewArg<true>;
    type CompilationArg = (Class, ElemType);

    fn register(arg: AnyViewArg<true>, launcher: &mut KernelLauncher) -> Self::CompilationArg {
        arg.register(launcher)
    }

    fn expand(class: &Self::CompilationArg, builder: &mut KernelBuilder) -> AnyViewMutExpand {
        let readable = AnyView::expand(class, builder);
        AnyViewMutExpand { view: ViewMutExpand { view: readable.view.clone_unchecked() }, readable }
    }
}
