//! The rows that a checked kernel may reach through a view.

use cubecl::prelude::*;
use kiln_runtime::checked::{Argument, Violation, verify};
use smallvec::SmallVec;

use crate::{
    Layout, MAX_RANK,
    args::sizes::{expand_size, expand_sizes, register_size},
};

/// A set of addresses: those of `first..first + count` that the nested dimensions reach, if there are any.
#[derive(Clone, Debug)]
pub(crate) struct Addresses {
    first: usize,
    count: usize,
    /// (length, stride), the greatest stride first. It is empty if there are no gaps, or if the dimensions overlap.
    nested: SmallVec<[(usize, usize); MAX_RANK]>,
}

impl Addresses {
    /// Those that the first `rank` dimensions of `layout` reach.
    pub fn of(layout: &Layout, rank: usize) -> Self {
        if layout.numel() == 0 {
            return Self::run(0, 0);
        }
        let mut nested = layout.runs(rank);
        nested.retain(|&mut (_, stride)| stride > 0);
        nested.sort_unstable_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        let (mut count, mut overlaps) = (1, false);
        for &(len, stride) in nested.iter().rev() {
            overlaps |= stride < count;
            count += (len - 1) * stride;
        }
        if overlaps || count == nested.iter().map(|&(len, _)| len).product::<usize>() {
            nested.clear();
        }
        Self { first: layout.offset(), count, nested }
    }

    /// `count` neighbours.
    pub fn run(first: usize, count: usize) -> Self {
        Self { first, count, nested: SmallVec::new() }
    }

    pub fn contains(&self, address: usize) -> bool {
        let inner =
            |rest: usize, &(len, stride): &(usize, usize)| (rest / stride < len).then_some(rest % stride);
        let within = address.checked_sub(self.first).filter(|&rest| rest < self.count);
        within
            .is_some_and(|rest| self.nested.is_empty() || self.nested.iter().try_fold(rest, inner) == Some(0))
    }

    /// Registers them as the starts of the rows of `argument`, which have `len` elements. If rows may be `shifted`, they
    /// are all of its elements, and a row may run past them.
    pub fn register(
        &self,
        argument: Argument,
        len: usize,
        shifted: bool,
        launcher: &mut KernelLauncher,
    ) -> BoundsClass {
        let (lens, strides) = (self.nested.iter().map(|dim| dim.0), self.nested.iter().map(|dim| dim.1));
        for scalar in [self.first, self.count, len].into_iter().chain(lens).chain(strides) {
            register_size(scalar, launcher);
        }
        BoundsClass { argument, dims: self.nested.len(), shifted }
    }
}

/// What a kernel with [`Bounds`] is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BoundsClass {
    pub(crate) argument: Argument,
    dims: usize,
    shifted: bool,
}

impl BoundsClass {
    pub(super) fn expand(self, builder: &mut KernelBuilder) -> BoundsExpand {
        let [first, count, len] = [(); 3].map(|()| expand_size(builder));
        let [lens, strides] = [(); 2].map(|()| expand_sizes(self.dims, builder));
        BoundsExpand { first, count, len, lens, strides, argument: self.argument, shifted: self.shifted }
    }
}

/// The [`Addresses`] at which rows start, inside a kernel.
#[derive(CubeType)]
pub struct Bounds {
    first: usize,
    count: usize,
    len: usize,
    lens: Sequence<usize>,
    strides: Sequence<usize>,
    #[cube(comptime)]
    argument: Argument,
    #[cube(comptime)]
    shifted: bool,
}

#[cube]
impl Bounds {
    /// Whether a row starts at `row` and has a column `col`. If not, that is reported. The access takes up to `lanes`
    /// elements, which are `step` apart.
    pub(super) fn verify(&self, row: usize, col: usize, step: usize, #[comptime] lanes: usize) -> bool {
        let mut rest = row - self.first;
        let mut holds = rest < self.count;
        if comptime!(self.shifted) {
            holds = holds && (min(col + lanes, self.len) - 1) * step < self.count - rest;
        }
        let dims = self.lens.len();
        #[unroll]
        for dim in 0..dims {
            let stride = max(self.strides[dim], 1usize);
            let along = rest / stride;
            rest -= along * stride;
            holds = holds && along < self.lens[dim];
        }
        if comptime!(dims > 0) {
            holds = holds && rest == 0;
        }
        verify(holds && col < self.len, comptime!(Violation::Outside(self.argument)))
    }
}
