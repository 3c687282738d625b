//! A lent struct's tensors and read-only slices, inside a kernel.

use cubecl::{ir::ElemType, prelude::*};
use kiln_runtime::checked::{Argument, Violation, verify};

use crate::{
    AnyView, AnyViewMut,
    args::{
        reads_as::reads_as,
        view::{AnyViewExpand, Class},
    },
};

/// A tensor of any element type, as a list of rows along its last dimension. Its elements are
/// converted as they are read. An access outside it reads zero, and fails a checked kernel's call.
#[derive(CubeType)]
pub struct ViewRef {
    view: AnyView,
    rows: usize,
    #[cube(comptime)]
    argument: Option<Argument>,
}

#[cube]
impl ViewRef {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of elements in a row.
    pub fn cols(&self) -> usize {
        self.view.cols()
    }

    /// One element, as `T`.
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        let mut value = T::from_int(0);
        if self.has(row, col) {
            value = self.view.get::<T>(self.view.start(row), col);
        }
        value
    }

    fn has(&self, row: usize, col: usize) -> bool {
        let holds = row < self.rows && col < self.view.cols();
        verify(holds, comptime!(self.argument.map_or(Violation::OutsideBuffer, Violation::Outside)));
        holds
    }
}

/// A [`ViewRef`] that can be written too.
#[derive(CubeType)]
pub struct LentView {
    readable: ViewRef,
    view: AnyViewMut,
}

#[cube]
impl LentView {
    /// Writes one element.
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        if self.readable.has(row, col) {
            let start = self.view.start(row);
            self.view.set::<T>(start, col, value);
        }
    }
}

/// A slice that can only be read.
#[derive(CubeType)]
pub struct SliceRef<T: CubePrimitive> {
    pub(super) values: Box<[T]>,
}

reads_as!([] readable: LentView => ViewRef, LentViewExpand => ViewRefExpand);
reads_as!([T: CubePrimitive] values: SliceRef<T> => [T], SliceRefExpand<T> => SliceExpand<T>);

impl LentViewExpand {
    pub(super) fn new(class: &(Class, ElemType), builder: &mut KernelBuilder) -> Self {
        let rows = <usize as LaunchArg>::expand(&(), builder);
        let (view, argument) =
            (AnyViewMut::expand(class, builder), class.0.bounds.map(|bounds| bounds.argument));
        Self { readable: ViewRefExpand { view: AnyViewExpand::clone_unchecked(&view), rows, argument }, view }
    }

    pub(super) fn into_readable(self) -> ViewRefExpand {
        self.readable
    }
}
