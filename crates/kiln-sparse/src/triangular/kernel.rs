//! The kernel of a triangular solve. A unit substitutes a row's first run in registers. Only a longer row goes on to
//! a compensated [`Sum`] of its runs.

use cubecl::prelude::*;
use kiln_launch::{IndexFault, View, ViewMut};
use kiln_tile::{spread::Span, sum::Sum};

use crate::{levels::Schedule, pattern::RUN, places::Places};

/// One unknown, and where the values and `x` start.
#[derive(CubeType)]
struct Unknown {
    row: usize,
    col: usize,
    values: usize,
    x: usize,
}

/// The unknown is `rest / pivot`, once all of its row is substituted.
#[derive(CubeType)]
struct Quotient<T: Numeric> {
    rest: T,
    pivot: T,
}

/// Takes the known terms among a run of `entries` from `right_side`, and adds up those on the diagonal.
#[cube]
fn substitute<E: Numeric, T: Numeric>(
    places: &Places,
    schedule: &Schedule,
    values: &View<E>,
    x: &View<T>,
    unknown: &Unknown,
    entries: Span,
    right_side: T,
) -> Quotient<T> {
    let mut rest = right_side;
    let mut pivot = T::from_int(0);
    for entry in entries.start..entries.end {
        let (column, value) = (places.column(entry), values.get::<T>(unknown.values, entry));
        if schedule.needs(unknown.row, column) {
            rest -= value * x.get::<T>(unknown.x + column * x.pitch, unknown.col);
        } else if column == unknown.row {
            pivot += value;
        }
    }
    Quotient::<T> { rest, pivot }
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn solve_kernel<E: Numeric, T: Numeric>(
    places: &Places,
    schedule: &Schedule,
    values: &View<E>,
    b: &View<E>,
    x: &mut ViewMut<T>,
    fault: &mut IndexFault,
    #[comptime] unit_diagonal: bool,
    #[comptime] has_long_rows: bool,
    #[define(E, T)] _elems: [ElemType; 2],
) {
    let (zero, stored, from, to) = (T::from_int(0), values.start(0usize), b.start(0usize), x.start(0usize));
    for level in schedule.first..schedule.last {
        let turns = schedule.turns(level);
        for turn in range_stepped(turns.start, turns.end, turns.step) {
            let row = schedule.row(turn);
            for col in 0..x.len {
                let (unknown, first, last) =
                    (Unknown { row, col, values: stored, x: to }, places.start(row), places.start(row + 1));
                let run_end = if comptime!(has_long_rows) { min(first + RUN, last) } else { last };
                let run = Span { start: first, end: run_end, step: 1usize };
                let right_side = b.get::<T>(from + row * b.pitch, col);
                let head = substitute::<E, T>(places, schedule, values, &*x, &unknown, run, right_side);
                let mut rest = head.rest;
                let mut pivot = head.pivot;
                if run_end < last {
                    let mut rests = Sum::<T, Const<1>>::new(true);
                    let mut pivots = Sum::<T, Const<1>>::new(true);
                    rests.add(Vector::new(rest));
                    pivots.add(Vector::new(pivot));
                    for start in range_stepped(run_end, last, RUN) {
                        let run = Span { start, end: min(start + RUN, last), step: 1usize };
                        let part = substitute::<E, T>(places, schedule, values, &*x, &unknown, run, zero);
                        rests.add(Vector::new(part.rest));
                        pivots.add(Vector::new(part.pivot));
                    }
                    rest = rests.value().extract(0usize);
                    pivot = pivots.value().extract(0usize);
                }
                if comptime!(!unit_diagonal) {
                    if pivot == zero {
                        fault.raise(row);
                    }
                    rest /= pivot;
                }
                x.set::<T>(to + row * x.pitch, col, rest);
            }
        }
        schedule.finish_level();
    }
}
