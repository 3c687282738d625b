//! Blocked sums, whose error does not grow with their length.
//!
//! No accumulator takes more than [`RUN`] terms: a full one is added to that of the next level, and starts anew.
//! Kahan's compensation would be shorter, but a Vulkan driver may reassociate it away.

use cubecl::prelude::*;
use kiln_launch::View;

/// The most terms that are added one after another.
pub(crate) const RUN: usize = 128;

/// A sum of partial sums, such as those of runs, in three levels of registers.
#[derive(CubeType)]
pub struct BlockedSum<T: Numeric, N: Size> {
    low: Vector<T, N>,
    middle: Vector<T, N>,
    high: Vector<T, N>,
    count: usize,
}

#[cube]
impl<T: Numeric, N: Size> BlockedSum<T, N> {
    /// The sum of `first` alone.
    pub fn of(first: Vector<T, N>) -> BlockedSum<T, N> {
        BlockedSum::<T, N> {
            low: first,
            middle: Vector::new(T::from_int(0)),
            high: Vector::new(T::from_int(0)),
            count: 1usize.runtime(),
        }
    }

    pub fn push(&mut self, part: Vector<T, N>) {
        self.low += part;
        self.count += 1;
        if self.count.is_multiple_of(RUN) {
            self.middle += self.low;
            self.low = Vector::new(T::from_int(0));
            if self.count.is_multiple_of(comptime!(RUN * RUN)) {
                self.high += self.middle;
                self.middle = Vector::new(T::from_int(0));
            }
        }
    }

    pub fn total(&self) -> Vector<T, N> {
        self.low + self.middle + self.high
    }
}

/// The columns of a table of sums in memory, for [`defer`]. Each level has a sum and the count of its terms. The top
/// level is the caller's own, so sums of at most [`RUN`] terms need no column.
pub(crate) fn deferred_columns(terms: usize) -> usize {
    2 * (terms.max(2) - 1).ilog(RUN) as usize
}

/// Adds `term` to the sum in row `index` of `table`, which starts as zeros. Gives what is carried to the top level.
#[cube]
pub fn defer<T: Numeric>(table: &mut View<T>, index: usize, term: T) -> T {
    let (row, zero) = (table.start(index), T::from_int(0));
    let mut carry = term;
    let mut col = 0usize;
    while col < table.len {
        let (sum, count) = (table.get::<T>(row, col) + carry, table.get::<T>(row, col + 1) + T::from_int(1));
        let is_full = count == T::cast_from(RUN);
        table.set::<T>(row, col, select(is_full, zero, sum));
        table.set::<T>(row, col + 1, select(is_full, zero, count));
        carry = select(is_full, sum, zero);
        col = select(is_full, col + 2, table.len);
    }
    carry
}

/// What [`defer`] has not yet carried out of row `index` of `table`.
#[cube]
pub fn deferred<T: Numeric>(table: &View<T>, index: usize) -> T {
    let mut sum = T::from_int(0);
    for level in 0..table.len / 2 {
        sum += table.get::<T>(table.start(index), 2 * level);
    }
    sum
}
