//! The ranges of indices that blocks span.

use cubecl::{ir::Scope, prelude::*, unexpanded};

use super::emit::{Ix, tick, within};

/// A range of rows or columns. Its greatest length is known at compile time, unless it is a whole dimension.
///
/// It ends where the tensor does, and so do the blocks that span it: reductions, `dot` and stores ignore what lies past.
#[derive(Clone, Copy)]
pub struct Extent(());

/// An [`Extent`] while a kernel expands.
#[derive(Clone, Copy)]
pub struct ExtentExpand {
    pub(super) start: Ix,
    /// It is at most `size`.
    pub(super) len: Ix,
    pub(super) size: Option<usize>,
    /// What `start` is a multiple of.
    pub(super) grain: usize,
    /// What it adds to the number of a load's matrix.
    pub(super) matrix: Ix,
    pub(super) time: u64,
}

opaque_type!([] Extent => ExtentExpand);

impl IntoMut for ExtentExpand {
    fn into_mut(self, _: &Scope) -> Self {
        self
    }
}

/// A multiple of every width of vector.
pub(super) const ALIGNED: usize = 1 << 12;

impl ExtentExpand {
    /// What lies below `end` of the `size` indices from `start` on.
    pub(super) fn within(start: Ix, size: usize, end: Ix, grain: usize) -> Self {
        let len = end.saturating_sub(start).min(size);
        Self { start, len, size: Some(size), grain, matrix: Ix::ZERO, time: tick() }
    }

    /// All of a dimension.
    pub(super) fn whole(len: Ix) -> Self {
        Self { start: Ix::ZERO, len, size: None, grain: ALIGNED, matrix: Ix::ZERO, time: tick() }
    }

    pub(super) fn end(self) -> Ix {
        self.start + self.len
    }
}

#[allow(unused_variables, clippy::len_without_is_empty, reason = "only the expansions run")]
impl Extent {
    /// Its first index.
    pub fn start(self) -> usize {
        unexpanded!()
    }

    /// The index after its last.
    pub fn end(self) -> usize {
        unexpanded!()
    }

    /// The number of its indices.
    pub fn len(self) -> usize {
        unexpanded!()
    }

    /// As many indices, `by` further on. Blocks are then loaded an element at a time, unless the map is
    /// [`unaligned`](kiln_launch::TensorMapBuilder::unaligned) or `by` is a constant multiple of 16 bytes.
    pub fn shifted(self, by: usize) -> Self {
        unexpanded!()
    }
}

#[doc(hidden)]
impl ExtentExpand {
    pub fn __expand_start_method(self, _: &Scope) -> NativeExpand<usize> {
        self.start.expand()
    }

    pub fn __expand_end_method(self, scope: &Scope) -> NativeExpand<usize> {
        within(scope, || self.end().expand())
    }

    pub fn __expand_len_method(self, _: &Scope) -> NativeExpand<usize> {
        self.len.expand()
    }

    pub fn __expand_shifted_method(self, scope: &Scope, by: NativeExpand<usize>) -> Self {
        within(scope, || match Ix::from(by) {
            Ix::Known(0) => self,
            by => {
                let grain = if let Ix::Known(by) = by { 1 << (by | self.grain).trailing_zeros() } else { 1 };
                Self { start: self.start + by, grain, time: tick(), ..self }
            }
        })
    }
}

/// The extents of a block. Where it has none, it has one row or column, which is broadcast.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub rows: Option<ExtentExpand>,
    pub cols: Option<ExtentExpand>,
}

impl Shape {
    pub const SCALAR: Self = Self { rows: None, cols: None };

    pub fn transposed(self) -> Self {
        Self { rows: self.cols, cols: self.rows }
    }

    /// The matrix that a block of it is loaded from, given the `first`.
    pub fn matrix(self, first: Ix) -> Ix {
        [self.rows, self.cols].iter().flatten().fold(first, |matrix, extent| matrix + extent.matrix)
    }

    /// The numbers of rows and columns that are inside the edges.
    pub fn lens(self) -> [Ix; 2] {
        [self.rows, self.cols].map(|extent| extent.map_or(Ix::Known(1), |extent| extent.len))
    }

    /// Whether a block of it can be held.
    pub fn is_bounded(self) -> bool {
        [self.rows, self.cols].iter().flatten().all(|extent| extent.size.is_some())
    }

    /// The greatest numbers of rows and columns. `what` needs them to be known.
    pub fn sizes(self, what: &str) -> [usize; 2] {
        [self.rows, self.cols].map(|extent| {
            extent.map_or(Some(1), |extent| extent.size).unwrap_or_else(|| {
                panic!(
                    "{what} cannot span whole rows, whose length is not known at compile time; give the cut `cols`, \
                     loop over `cut.steps(len)`, or take `cut.first(size, len)`"
                )
            })
        })
    }

    /// Whether it has the extents that `other` has.
    pub fn is_as_full_as(self, other: Self) -> bool {
        (self.rows.is_some(), self.cols.is_some()) == (other.rows.is_some(), other.cols.is_some())
    }

    /// The shape of an operation on both. It ends where the shorter does.
    pub fn broadcast(self, other: Self) -> Self {
        Self { rows: common(self.rows, other.rows, "rows"), cols: common(self.cols, other.cols, "columns") }
    }
}

/// The extent that two blocks share along their `axis`.
pub(super) fn common(a: Option<ExtentExpand>, b: Option<ExtentExpand>, axis: &str) -> Option<ExtentExpand> {
    let (Some(a), Some(b)) = (a, b) else { return a.or(b) };
    let [own, other] = [a, b].map(|extent| extent.size.map_or("all".into(), |size| size.to_string()));
    assert!(
        a.size == b.size,
        "a block of {own} {axis} meets one of {other}; load both with the same extent, or `transpose` one"
    );
    Some(if a.len == b.len { a } else { ExtentExpand { len: a.len.min(b.len), time: tick(), ..a } })
}
