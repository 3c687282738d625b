//! Incomplete LU factors. A unit eliminates a row, in the order of the lower triangle's [levels](crate::levels).
//!
//! An entry gets one update for each entry before it. In a long row the updates are compensated. Their low parts lie
//! in a workspace, since all of the row's entries are in progress at once.

use std::collections::BTreeMap;

use cubecl::prelude::*;
use kiln_array::Cast;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Error, Fill, IndexFault, Listed, Op, OpLaunch, Output,
    Plan, Result, Tensor, ViewMut, launch,
};
use kiln_tile::sum::carry;

use crate::{
    Csr, Pattern, Triangle,
    cases::{Rows, matrix, tame_sample},
    dense::{clear, through_workspace},
    levels::{Levels, Schedule, Sweep},
    pattern::RUN,
    places::Places,
};

/// ILU(0): the values of factors L and U on the pattern of a square matrix of floats, whose product equals the matrix
/// at every entry. L is below the diagonal, and has ones on it.
///
/// Rows are not swapped. A row with no entry on the diagonal is an [`Error::ZeroPivot`] at the call, and a pivot that
/// comes out as zero when the result is read.
#[derive(Clone, Debug)]
pub struct Ilu0 {
    a: Csr,
    levels: Levels,
}

impl Ilu0 {
    /// Factors `a`, which must be [coalesced](Csr::coalesce). The first call on a pattern finds its levels, on the host.
    pub fn new(a: &Csr) -> Result<Self> {
        let check = Check(Self::NAME);
        a.side(check)?;
        let levels = a.pattern().levels(Triangle::Lower)?.clone();
        levels.lacking.map_or(Ok(()), |row| Err(Error::ZeroPivot { op: Self::NAME, row }))?;
        check.argument(a.pattern().is_coalesced() || a.pattern().entries() == 0, || {
            "the columns may be unsorted or repeated; call `coalesce` first".into()
        })?;
        Ok(Self { a: a.clone(), levels })
    }
}

/// A checked [`Ilu0`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pattern: Pattern,
    breadth: usize,
    output: Output,
}

impl Op for Ilu0 {
    const NAME: &str = "ilu0";
    const ERROR_FLOOR: f64 = 0.1;
    const REVISION: u32 = 1;
    type Problem = Problem;
    type Variant = Sweep;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.a.pattern().inputs([("values", self.a.values())].into_iter().chain(self.levels.inputs()))
    }

    fn problem(&self) -> Result<Problem> {
        Ok(Problem {
            pattern: self.a.pattern().clone(),
            breadth: self.levels.breadth(),
            output: Output::like(self.a.values()),
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Sweep>> {
        Levels::plans(problem.breadth, device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        Problem { pattern, .. }: &Problem,
        sweep: &Sweep,
        out: &Tensor,
    ) -> Result<()> {
        let fault = launch.pivot_fault()?;
        through_workspace(launch, out, |launch, factors| {
            Cast::store(launch, self.a.values(), factors)?;
            let has_long_rows = pattern.has_long_rows();
            let lows =
                &launch.temporary(if has_long_rows { factors.shape() } else { &[1] }, factors.dtype())?;
            if has_long_rows {
                clear(launch, lows)?;
            }
            self.levels.sweep(launch, *sweep, |launch, schedule| {
                let (places, elem) = (pattern.places(launch), launch.elem(factors)?);
                // SAFETY: the pattern and its levels are checked and frozen. It is square, and each row has a diagonal.
                // `lows` has a value for each entry wherever it is used.
                unsafe {
                    launch!(
                        launch,
                        factor_kernel::launch_unchecked,
                        places,
                        schedule,
                        launch.rows_mut(factors)?,
                        launch.rows_mut(lows)?,
                        fault.clone(),
                        has_long_rows,
                        elem
                    )
                };
                Ok(())
            })
        })
    }

    fn cost(Problem { pattern, output, .. }: &Problem) -> Cost {
        let entries = pattern.entries();
        Cost {
            flops: entries * pattern.lengths().mean / 2,
            bytes: 2 * output.bytes() + entries * size_of::<i32>(),
        }
    }

    fn cost_is_exact(_: &Problem) -> bool {
        false
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("breadth", problem.breadth)]
    }

    fn sample(&self, _: &Problem, _: &str) -> Option<Fill> {
        tame_sample(&self.a)
    }

    fn reference(&self, Problem { pattern, .. }: &Problem) -> Result<Vec<f64>> {
        let places = pattern.download()?;
        let mut factors: BTreeMap<_, _> = places.iter().copied().zip(self.a.values().to_f64()?).collect();
        for &[row, k] in places.iter().filter(|[row, k]| k < row) {
            let multiple = factors[&[row, k]] / factors[&[k, k]];
            factors.insert([row, k], multiple);
            let upper: Vec<_> =
                factors.range([k, k + 1]..[k + 1, 0]).map(|(place, value)| (place[1], *value)).collect();
            for (col, value) in upper {
                factors.entry([row, col]).and_modify(|own| *own -= multiple * value);
            }
        }
        Ok(factors.into_values().collect())
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn factor_kernel<T: Numeric>(
    places: &Places,
    schedule: &Schedule,
    factors: &mut ViewMut<T>,
    lows: &mut ViewMut<T>,
    fault: &mut IndexFault,
    #[comptime] has_long_rows: bool,
    #[define(T)] _elem: ElemType,
) {
    let all = factors.start(0usize);
    for level in schedule.first..schedule.last {
        let turns = schedule.turns(level);
        for turn in range_stepped(turns.start, turns.end, turns.step) {
            let row = schedule.row(turn);
            let (first, last) = (places.start(row), places.start(row + 1));
            let diagonal = places.find(first, last, row);
            let is_long = if comptime!(has_long_rows) { diagonal - first > RUN } else { false.runtime() };
            for entry in first..diagonal {
                let above = places.column(entry);
                let end = places.start(above + 1);
                let pivot = places.find(places.start(above), end, above);
                let multiple = factors.get::<T>(all, entry) / factors.get::<T>(all, pivot);
                factors.set::<T>(all, entry, multiple);
                // The shorter of the two rests is looked up in the longer, so a dense row or column costs no square.
                let is_shorter = last - entry < end - pivot;
                let (after, bound) = (select(is_shorter, pivot, entry), select(is_shorter, end, last));
                for sought in select(is_shorter, entry, pivot) + 1..select(is_shorter, last, end) {
                    let found = min(places.find(after + 1, bound, places.column(sought)), bound - 1);
                    if places.column(found) == places.column(sought) {
                        let (own, theirs) =
                            (select(is_shorter, sought, found), select(is_shorter, found, sought));
                        let (value, update) =
                            (factors.get::<T>(all, own), multiple * factors.get::<T>(all, theirs));
                        if is_long {
                            let low = lows.get::<T>(lows.start(0usize), own) - update;
                            let (rest, lost) = carry::<T, Const<1>>(Vector::new(value), Vector::new(low));
                            factors.set::<T>(all, own, rest.extract(0usize));
                            lows.set::<T>(lows.start(0usize), own, lost.extract(0usize));
                        } else {
                            factors.set::<T>(all, own, value - update);
                        }
                    }
                }
            }
            if factors.get::<T>(all, diagonal) == T::from_int(0) {
                fault.raise(row);
            }
        }
        schedule.finish_level();
    }
}

impl Listed for Ilu0 {
    fn from_args(args: &mut Args) -> Result<Self> {
        Self::new(&matrix(args)?)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Rows::squares().map(|rows| rows.coalesced().dominant(dtype)).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let side = draw.size(1..=60);
        Rows::arbitrary(side, side, draw).with_diagonal().coalesced().dominant(dtype)
    }
}
