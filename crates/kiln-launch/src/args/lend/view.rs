//! A lent struct's tensor, inside a kernel.

use cubecl::{ir::ElemType, prelude::*};

use crate::{AnyView, AnyViewArg, ViewArg, args::view::Class};

/// A tensor of any element type, as a list of rows along its last dimension. Its elements are
/// converted as they are read and written. An access outside it reads zero, or writes nothing.
#[derive(CubeType)]
pub struct LentView {
    view: AnyView,
    rows: usize,
}

#[cube]
impl LentView {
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
        if row < self.rows && col < self.view.cols() {
            value = self.view.get::<T>(self.view.start(row), col);
        }
        value
    }

    /// Writes one element.
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        if row < self.rows && col < self.view.cols() {
            let start = self.view.start(row);
            self.view.set::<T>(start, col, value);
        }
    }
}

pub(super) fn register(view: ViewArg, rows: usize, elem: ElemType, launcher: &mut KernelLauncher) -> Class {
    <usize as LaunchArg>::register(rows, launcher);
    AnyView::register(AnyViewArg(view, elem), launcher).0
}

pub(super) fn expand(elem: ElemType, class: &Class, builder: &mut KernelBuilder) -> LentViewExpand {
    let rows = <usize as LaunchArg>::expand(&(), builder);
    LentViewExpand { view: AnyView::expand(&(*class, elem), builder), rows }
}
