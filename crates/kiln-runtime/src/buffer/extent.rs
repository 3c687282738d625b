//! Any set of a buffer's bytes: what is left of a failed view once others have been overwritten.

use std::{ops::Range, sync::Arc};

use super::Region;

/// The most runs that a region is spelled out in. A failure with more clears only when one write covers it.
const MAX_RUNS: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Extent {
    Strided(Region),
    /// In order, with gaps between them.
    Runs(Arc<[Range<usize>]>),
}

impl Extent {
    pub fn overlaps(&self, region: &Region) -> bool {
        match self {
            Self::Strided(own) => own.overlaps(region),
            Self::Runs(runs) => region.overlaps_runs(runs),
        }
    }

    /// What is left of it without `region`, if anything is.
    pub fn without(&self, region: &Region) -> Option<Self> {
        if matches!(self, Self::Strided(own) if region.covers(own)) {
            return None;
        }
        let operands = || {
            let runs = self.runs()?;
            let holes = region.runs(runs.first()?.start..runs.last()?.end, MAX_RUNS)?;
            Some((runs, coalesce(holes)))
        };
        let Some((runs, holes)) = self.overlaps(region).then(operands).flatten() else {
            return Some(self.clone());
        };
        let mut rest = Vec::new();
        for Range { mut start, end } in runs {
            let first = holes.partition_point(|hole| hole.end <= start);
            for hole in holes[first..].iter().take_while(|hole| hole.start < end) {
                rest.push(start..hole.start);
                start = hole.end;
            }
            rest.push(start..end);
        }
        rest.retain(|run| !run.is_empty());
        (!rest.is_empty()).then(|| Self::Runs(rest.into()))
    }

    /// The bytes of both, unless one has too many runs.
    pub fn union(&self, other: &Self) -> Option<Self> {
        if self == other {
            return Some(self.clone());
        }
        Some(Self::Runs(coalesce([self.runs()?, other.runs()?].concat()).into()))
    }

    fn runs(&self) -> Option<Vec<Range<usize>>> {
        match self {
            Self::Strided(region) => region.runs(region.span(), MAX_RUNS).map(coalesce),
            Self::Runs(runs) => Some(runs.to_vec()),
        }
    }
}

/// Sorts `runs`, and joins those that touch.
fn coalesce(mut runs: Vec<Range<usize>>) -> Vec<Range<usize>> {
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let touches = next.start <= run.end;
        if touches {
            run.end = run.end.max(next.end);
        }
        touches
    });
    runs
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{super::region::tests::layouts, *};

    fn bytes(extent: Option<&Extent>) -> BTreeSet<usize> {
        (0..64)
            .filter(|&at| extent.is_some_and(|extent| extent.overlaps(&Region::dense(at..at + 1))))
            .collect()
    }

    #[test]
    fn unions_and_differences_have_just_their_bytes() {
        let layouts = layouts();
        for (at, (a, ours)) in layouts.iter().enumerate() {
            for ((b, theirs), (c, third)) in layouts.iter().zip(layouts.iter().rev().cycle().skip(at)) {
                let (a, all) = (Extent::Strided(*a), ours | theirs);
                assert_eq!(bytes(a.without(b).as_ref()), ours - theirs, "{a:?} {b:?}");
                let union = a.union(&Extent::Strided(*b)).unwrap();
                assert_eq!(union.overlaps(c), !all.is_disjoint(third), "{union:?} {c:?}");
                assert_eq!(bytes(union.without(c).as_ref()), &all - third, "{union:?} {c:?}");
            }
        }
    }
}
