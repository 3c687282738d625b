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

    /// Whether it is plain to see that it holds all of `other`.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        self == other || self.rank == 0 && ours.start <= theirs.start && theirs.end <= ours.end
    }

    /// Whether it shares a byte with `runs`, which are in order and apart.
    pub(super) fn overlaps_runs(&self, runs: &[Range<usize>]) -> bool {
        let span = self.span();
        let runs = &runs[runs.partition_point(|run| run.end <= span.start)..];
        runs.first().is_some_and(|run| run.start.max(span.start) < span.end)
            && (self.rank == 0 || self.halves().iter().any(|half| half.overlaps_runs(runs)))
    }

    /// Its runs that reach into `window`, in any order, unless there are more than `most`.
    pub(super) fn runs(&self, window: Range<usize>, most: usize) -> Option<Vec<Range<usize>>> {
        let (mut runs, mut parts) = (Vec::new(), vec![*self]);
        while let Some(part) = parts.pop() {
            match (part.span(), part.rank) {
                (span, _) if span.start.max(window.start) >= span.end.min(window.end) => {}
                (_, 0) if runs.len() == most => return None,
                (span, 0) => runs.push(span),
                _ => parts.extend(part.halves().into_iter().rev()),
            }
        }
        Some(runs)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Small layouts of two dimensions, each with its bytes.
    pub fn layouts() -> Vec<(Region, BTreeSet<usize>)> {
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
    fn regions_overlap_just_if_they_share_a_byte() {
        let layouts = layouts();
        for ((a, ours), (b, theirs)) in layouts.iter().flat_map(|a| layouts.iter().map(move |b| (a, b))) {
            assert_eq!(a.overlaps(b), !ours.is_disjoint(theirs), "{a:?} {b:?}");
        }
    }

    #[test]
    fn neighbouring_positions_of_a_large_cache_do_not_overlap() {
        let position = |at: usize| Region::new(2, at * 128, &[64, 32, 1, 128], &[1 << 24, 1 << 19, 0, 1]);
        assert!(!position(7).overlaps(&position(8)) && position(7).overlaps(&position(7)));
    }
}
