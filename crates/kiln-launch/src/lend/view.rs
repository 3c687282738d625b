//! A lent struct's tensor, inside a kernel.

use cubecl::{intrinsic, ir::ElemType, prelude::*};

use crate::{View, ViewArg, view::Class};

// Every lent tensor has this element type. It is given its meaning anew before each use.
define_scalar!(Stored);

/// A tensor of any element type, as a list of rows along its last dimension. Its elements are
/// converted as they are read and written. An access outside it reads zero, or writes nothing.
#[derive(CubeType)]
pub struct LentView {
    view: View<Stored>,
    rows: usize,
    #[cube(comptime)]
    elem: ElemType,
}

#[cube]
impl LentView {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of elements in a row.
    pub fn cols(&self) -> usize {
        self.view.len
    }

    /// One element, as `T`.
    pub fn get<T: Numeric>(&self, row: usize, col: usize) -> T {
        store_as(self.elem);
        let mut value = T::from_int(0);
        if row < self.rows && col < self.view.len {
            value = self.view.get::<T>(self.view.start(row), col);
        }
        value
    }

    /// Writes one element.
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        store_as(self.elem);
        if row < self.rows && col < self.view.len {
            let start = self.view.start(row);
            self.view.set::<T>(start, col, value);
        }
    }
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
fn store_as(#[comptime] elem: ElemType) {
    intrinsic!(|scope| scope.register_type::<Stored>(elem))
}

pub(super) fn register(view: ViewArg, rows: usize, elem: ElemType, launcher: &mut KernelLauncher) -> Class {
    launcher.with_scope(|scope| scope.register_type::<Stored>(elem));
    <usize as LaunchArg>::register(rows, launcher);
    View::<Stored>::register(view, launcher)
}

pub(super) fn expand(elem: ElemType, class: &Class, builder: &mut KernelBuilder) -> LentViewExpand {
    builder.scope.register_type::<Stored>(elem);
    let rows = <usize as LaunchArg>::expand(&(), builder);
    LentViewExpand { view: View::<Stored>::expand(class, builder), rows, elem }
}
