//! Strided sets of bytes, so that a failure in one view of a buffer spares the others.

use std::{cmp::Reverse, ops::Range};

const MAX_RANK: usize = 8;

/// The most steps of a test for overlap. Past them, two regions count as overlapping.
const MAX_STEPS: usize = 1 << 20;

/// Runs of `run` bytes, at `start` plus any multiples of the strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    start: usize,
    run: usize,
    rank: usize,
    /// Each dimension as (length, stride), by falling stride. Every stride is longer than a run.
    dims: [(usize, usize); MAX_RANK],
}

impl Region {
    /// The elements of `size` bytes that a layout reaches. It has at most 8 dimensions.
    pub fn new(size: usize, offset: usize, shape: &[usize], strides: &[usize]) -> Self {
        if shape.contains(&0) {
            return Self::dense(0..0);
        }
        let mut region = Self::dense(offset * size..(offset + 1) * size);
        for (&len, &stride) in shape.iter().zip(strides).rev().filter(|(len, _)| **len > 1) {
            if stride * size <= region.run {
                region.run += (len - 1) * stride * size;
            } else {
                region.dims[region.rank] = (len, stride * size);
                region.rank += 1;
            }
        }
        region.dims[..region.rank].sort_unstable_by_key(|&(_, stride)| Reverse(stride));
        while let Some(&(len, stride)) = region.dims().last().filter(|(_, stride)| *stride <= region.run) {
            region.run += (len - 1) * stride;
            region.rank -= 1;
            region.dims[region.rank] = (0, 0);
        }
        region
    }

    pub(crate) fn dense(span: Range<usize>) -> Self {
        Self { start: span.start, run: span.len(), rank: 0, dims: Default::default() }
    }

    fn dims(&self) -> &[(usize, usize)] {
        &self.dims[..self.rank]
    }

    /// The bytes from its first to its last.
    pub(crate) fn span(&self) -> Range<usize> {
        let reach: usize = self.dims().iter().map(|(len, stride)| (len - 1) * stride).sum();
        self.start..self.start + reach + self.run
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.meets(other, &mut { MAX_STEPS })
    }

    fn meets(&self, other: &Self, steps: &mut usize) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        if ours.start.max(theirs.start) >= ours.end.min(theirs.end) {
            return false;
        }
        *steps = steps.saturating_sub(1);
        let is_longer = self.rank > 0 && (other.rank == 0 || ours.len() >= theirs.len());
        let (split, whole) = if is_longer { (self, other) } else { (other, self) };
        split.rank == 0 || *steps == 0 || split.halves().iter().any(|half| half.meets(whole, steps))
    }

    /// Its outermost dimension, cut in two.
    fn halves(&self) -> [Self; 2] {
        let (len, stride) = self.dims[0];
        [(0, len / 2), (len / 2, len - len / 2)].map(|(first, len)| {
            let mut half = Self { start: self.start + first * stride, ..*self };
            half.dims[0].0 = len;
            if len == 1 {
                half.dims.rotate_left(1);
                half.rank -= 1;
            }
            half
        })
    }

    /// At least what is left of it without `other`. That is exact if both are dense, or one covers the other.
    pub(super) fn without(&self, other: &Self) -> impl Iterator<Item = Self> + use<> {
        let (ours, theirs) = (self.span(), other.span());
        let sides = [ours.start..theirs.start.min(ours.end), theirs.end.max(ours.start)..ours.end];
        let is_covered = self == other || other.rank == 0 && sides.iter().all(Range::is_empty);
        let pieces = match (is_covered, self.rank + other.rank) {
            (true, _) => [None, None],
            (false, 0) => sides.map(|side| (!side.is_empty()).then(|| Self::dense(side))),
            (false, _) => [Some(*self), None],
        };
        pieces.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Small layouts of two dimensions, each with its bytes.
    fn layouts() -> Vec<(Region, BTreeSet<usize>)> {
        let dims = || [(1, 0), (2, 0), (2, 1), (3, 1), (2, 2), (3, 4), (2, 7)].into_iter();
        let all =
            dims().flat_map(|outer| dims().flat_map(move |inner| [0, 1, 5].map(|at| (outer, inner, at))));
        all.map(|((rows, pitch), (cols, step), offset)| {
            let elements = (0..rows * cols).map(|at| offset + at / cols * pitch + at % cols * step);
            let bytes = elements.flat_map(|at| [2 * at, 2 * at + 1]).collect();
            (Region::new(2, offset, &[rows, cols], &[pitch, step]), bytes)
        })
        .collect()
    }

    #[test]
    fn regions_overlap_just_if_they_share_a_byte_and_lose_none_by_subtraction() {
        let layouts = layouts();
        for ((a, ours), (b, theirs)) in layouts.iter().flat_map(|a| layouts.iter().map(move |b| (a, b))) {
            assert_eq!(a.overlaps(b), !ours.is_disjoint(theirs), "{a:?} {b:?}");
            let is_left = |&at: &usize| a.without(b).any(|piece| piece.overlaps(&Region::dense(at..at + 1)));
            assert!(ours.difference(theirs).all(is_left), "{a:?} {b:?}");
            assert!(a.rank + b.rank > 0 && a != b || !theirs.iter().any(is_left), "{a:?} {b:?}");
        }
    }

    #[test]
    fn neighbouring_positions_of_a_large_cache_do_not_overlap() {
        let position = |at: usize| Region::new(2, at * 128, &[64, 32, 1, 128], &[1 << 24, 1 << 19, 0, 1]);
        assert!(!position(7).overlaps(&position(8)) && position(7).overlaps(&position(7)));
    }
}
