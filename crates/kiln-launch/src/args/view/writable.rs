//! The view of a tensor that a kernel writes.

use cubecl::prelude::*;

use super::{Access, GPU_LANES, View, ViewExpand};
use crate::{args::reads_as::reads_as, convert};

/// A [`View`] that can be written too: of one of the call's results, or of a temporary. Make its argument with
/// [`Launch::rows_mut`](crate::Launch::rows_mut).
#[derive(CubeType)]
pub struct ViewMut<E: Numeric> {
    pub(crate) view: View<E>,
}

reads_as!([E: Numeric] view: ViewMut<E> => View<E>, ViewMutExpand<E> => ViewExpand<E>);

#[cube]
impl<E: Numeric> ViewMut<E> {
    /// Writes one element. The view must have been made [`scalar`](super::ViewArg::scalar).
    pub fn set<T: Numeric>(&mut self, row: usize, col: usize, value: T) {
        if self.view.verify(row, col, 1usize) {
            // SAFETY: the address was just tested, unless the launch is unchecked.
            unsafe { self.put(row, col, convert::<T, E, Const<1>>(Vector::new(value)).extract(0usize)) };
        }
    }

    /// Writes the elements from `col` on. Lanes past the end of the row are dropped.
    ///
    /// `col` must be a multiple of `N` inside the row.
    pub fn store<T: Numeric, N: Size>(&mut self, row: usize, col: usize, value: Vector<T, N>) {
        let lanes = N::value();
        if self.view.verify(row, col, lanes) {
            // SAFETY: the address was just tested, unless the launch is unchecked.
            unsafe { self.store_unchecked::<T, N>(row, col, self.view.len, value) };
        }
    }

    /// [`store`](Self::store), with no test even in a checked kernel. It drops the lanes from column `end` on.
    ///
    /// # Safety
    ///
    /// A row must start at `row`, `col` must be below `end`, and that at most the row's length. If the view is bound as
    /// vectors, both are multiples of `N`.
    pub unsafe fn store_unchecked<T: Numeric, N: Size>(
        &mut self,
        row: usize,
        col: usize,
        end: usize,
        value: Vector<T, N>,
    ) {
        let lanes = N::value();
        let stored = convert::<T, E, N>(value);
        // SAFETY: each lane is in the row. An aligned view's buffer is declared as these vectors.
        unsafe {
            if comptime!(self.view.access == Access::Aligned(lanes)) {
                let vectors = self.view.data.downcast_mut_unchecked::<Vector<E, N>>();
                *vectors.get_unchecked_mut(row / lanes + col / lanes) = stored;
            } else if col + lanes <= end {
                #[unroll]
                for lane in 0..lanes {
                    self.put(row, col + lane, stored.extract(lane));
                }
            } else if comptime!(lanes <= GPU_LANES) {
                #[unroll]
                for lane in 0..comptime!(lanes - 1) {
                    if col + lane < end {
                        self.put(row, col + lane, stored.extract(lane));
                    }
                }
            } else {
                let mut staged = Array::<Vector<E, N>>::new(1usize);
                staged[0usize] = stored;
                let cells = staged.with_vector_size::<Const<1>>();
                for lane in 0..end - col {
                    self.put(row, col + lane, (*cells.get_unchecked(lane)).extract(0usize));
                }
            }
        }
    }

    /// # Safety
    ///
    /// A row must start at `row`, and have a column `col`.
    unsafe fn put(&mut self, row: usize, col: usize, value: E) {
        let address = self.view.address(row, col);
        // SAFETY: the caller vouches for the address.
        unsafe { *self.view.data.get_unchecked_mut(address) = value };
    }
}
