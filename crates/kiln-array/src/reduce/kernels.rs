//! The two kernels of every reduction. The accumulators live in registers, or for a core's block of columns on its
//! stack.
//!
//! - Along rows: a team takes one result, and its lanes run along the reduced elements.
//! - Down columns: a unit takes some vectors of results, and walks the reduced elements.

use cubecl::prelude::*;
use kiln_launch::AnyViewMut;
use kiln_tile::{
    expr::Fused,
    math::{Fold, combine, first_lanes, fold_lanes},
    order::{extreme, is_nan, winner},
    spread::{Spread, in_bounds, share},
    team::{self, Team},
};

use super::statistic::{Scalars, Stage, Statistic};

/// The inputs are `groups` times `rows` rows of `len` elements. A share has `each` items of a group.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Sizes {
    pub groups: usize,
    pub rows: usize,
    pub len: usize,
    pub shares: usize,
    pub each: usize,
}

#[cube]
impl Sizes {
    /// The row of the output that gets partial number `at` of a share of a group.
    fn target(&self, at: usize, share: usize, group: usize) -> usize {
        (at * self.shares + share) * self.groups + group
    }
}

#[cube]
fn identity<T: Numeric>(#[comptime] fold: Fold) -> T {
    match fold {
        Fold::Sum => T::from_int(0),
        Fold::Product => T::from_int(1),
        Fold::Max => extreme::<T>(false),
        Fold::Min => extreme::<T>(true),
    }
}

/// [`combine`], where NaN always wins.
#[cube]
fn join<T: Numeric, N: Size>(a: Vector<T, N>, b: Vector<T, N>, #[comptime] fold: Fold) -> Vector<T, N> {
    if comptime!(matches!(fold, Fold::Max | Fold::Min)) {
        winner::<T, N>(a, b, comptime!(fold == Fold::Max))
    } else {
        combine::<T, N>(a, b, fold)
    }
}

/// Empties the accumulators from `start` on.
#[cube]
fn clear<T: Numeric, N: Size>(
    totals: &mut Array<Vector<T, N>>,
    start: usize,
    #[comptime] statistic: Statistic,
) {
    #[unroll]
    for at in 0..comptime!(statistic.accumulators()) {
        totals[start + at] = Vector::new(identity::<T>(comptime!(statistic.fold(at))));
    }
}

#[cube]
fn load<T: Numeric, N: Size>(fused: &Fused, starts: &Sequence<usize>, col: usize) -> Sequence<Vector<T, N>> {
    fused.results::<T, N>(starts, col)
}

/// For a mean, the values from `col` on in row number `row`, or what an earlier stage found there.
#[cube]
fn first_values<T: Numeric, N: Size>(
    fused: &Fused,
    row: usize,
    col: usize,
    #[comptime] stage: Stage,
) -> Vector<T, N> {
    if comptime!(stage.statistic == Statistic::Mean) {
        let loaded = load::<T, N>(fused, &fused.starts(row), col);
        loaded[comptime!(if stage.reads_values { 0 } else { stage.statistic.accumulators() })]
    } else {
        Vector::new(T::from_int(0))
    }
}

/// What a stage stores: the result, or the partials.
#[cube]
fn outputs<T: Numeric, N: Size>(
    scalars: &Scalars,
    totals: Sequence<Vector<T, N>>,
    first: Vector<T, N>,
    #[comptime] stage: Stage,
) -> Sequence<Vector<T, N>> {
    let mut outputs = Sequence::<Vector<T, N>>::new();
    if comptime!(stage.writes_results) {
        outputs.push(scalars.result::<T, N>(&totals, first, comptime!(stage.statistic)));
    } else {
        #[unroll]
        for at in 0..totals.len() {
            outputs.push(totals[at]);
        }
        if comptime!(stage.statistic == Statistic::Mean) {
            outputs.push(first);
        }
    }
    outputs
}

/// Folds every lane of every member's accumulators.
#[cube]
fn across_team<T: Numeric, N: Size>(
    scalars: &Scalars,
    totals: &Array<Vector<T, N>>,
    #[comptime] statistic: Statistic,
    #[comptime] team: Team,
) -> Sequence<Vector<T, Const<1>>> {
    let mut results = Sequence::<Vector<T, Const<1>>>::new();
    if comptime!(statistic == Statistic::Product) {
        let own = Vector::new(fold_lanes::<T, N>(totals[0usize], Fold::Product));
        let (mantissa, exponent) = scalars.frexp::<T, Const<1>>(own);
        let exponents = exponent + Vector::new(fold_lanes::<T, N>(totals[1usize], Fold::Sum));
        results.push(Vector::new(team::reduce::<T, Const<1>>(mantissa, Fold::Product, team)));
        results.push(Vector::new(team::reduce::<T, Const<1>>(exponents, Fold::Sum, team)));
    } else {
        #[unroll]
        for at in 0..comptime!(statistic.accumulators()) {
            let fold = comptime!(statistic.fold(at));
            let mut result = team::reduce::<T, N>(totals[at], fold, team);
            if comptime!(matches!(fold, Fold::Max | Fold::Min)) {
                let nans =
                    select_many(is_nan::<T, N>(totals[at]), Vector::new(0x7fc0_0000u32), Vector::new(0u32));
                let nan = team::reduce::<u32, N>(nans, Fold::Max, team);
                result = select(nan == 0, result, T::cast_from(f32::reinterpret(nan)));
            }
            results.push(Vector::new(result));
        }
    }
    results
}

/// A group is one result, and an item a `piece` of one of its rows.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn rows_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    out: &mut AnyViewMut,
    sizes: &Sizes,
    scalars: &Scalars,
    piece: usize,
    #[comptime] stage: Stage,
    #[comptime] team: Team,
    #[define(T)] _elem: ElemType,
) {
    let (tasks, cols) = (team::rows(sizes.groups * sizes.shares, team), team::columns::<N>(sizes.len, team));
    let (in_row, statistic) = (sizes.len.div_ceil(piece), comptime!(stage.statistic));
    let count = comptime!(statistic.accumulators());
    let (mut totals, mut parts) = (Array::<Vector<T, N>>::new(count), Array::<Vector<T, N>>::new(count));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (group, share) = (task / sizes.shares, task % sizes.shares);
        let first = first_values::<T, N>(fused, in_bounds(group, sizes.groups) * sizes.rows, 0usize, stage)
            .extract(0usize);
        clear::<T, N>(&mut totals, 0usize, statistic);
        for item in share * sizes.each..min((share + 1) * sizes.each, sizes.rows * in_row) {
            let (starts, from) = (fused.starts(group * sizes.rows + item / in_row), item % in_row * piece);
            clear::<T, N>(&mut parts, 0usize, statistic);
            for col in range_stepped(from + cols.start, min(from + piece, sizes.len), cols.step) {
                let terms =
                    scalars.terms::<T, N>(&load::<T, N>(fused, &starts, col), Vector::new(first), stage);
                #[unroll]
                for at in 0..count {
                    let fold = comptime!(statistic.fold(at));
                    let inside = first_lanes::<T, N>(terms[at], sizes.len - col, identity::<T>(fold));
                    parts[at] = join::<T, N>(parts[at], inside, fold);
                }
            }
            #[unroll]
            for at in 0..count {
                totals[at] = join::<T, N>(totals[at], parts[at], comptime!(statistic.fold(at)));
            }
            if comptime!(statistic == Statistic::Product) {
                let (mantissa, exponent) = scalars.frexp::<T, N>(totals[0usize]);
                totals[0usize] = mantissa;
                totals[1usize] += exponent;
            }
        }
        let folded = across_team::<T, N>(scalars, &totals, statistic, team);
        if team::member(team) == 0 {
            let outputs = outputs::<T, Const<1>>(scalars, folded, Vector::new(first), stage);
            #[unroll]
            for at in 0..outputs.len() {
                out.set::<T>(out.start(sizes.target(at, share, group)), 0usize, outputs[at].extract(0usize));
            }
        }
    }
}

/// A group is one row of results, and an item one of its rows.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn columns_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    out: &mut AnyViewMut,
    sizes: &Sizes,
    scalars: &Scalars,
    #[comptime] block: usize,
    #[comptime] stage: Stage,
    #[comptime] spread: Spread,
    #[define(T)] _elem: ElemType,
) {
    let (lanes, statistic) = (N::value(), comptime!(stage.statistic));
    let (blocks, count) = (sizes.len.div_ceil(block * lanes), comptime!(statistic.accumulators()));
    let mut totals = Array::<Vector<T, N>>::new(comptime!(block * count));
    let mut firsts = Array::<Vector<T, N>>::new(block);
    let tasks = share(sizes.groups * sizes.shares * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (from, share, group) =
            (task % blocks * block * lanes, task / blocks % sizes.shares, task / blocks / sizes.shares);
        let vectors = if comptime!(block == 1) {
            1usize.runtime()
        } else {
            min(block.runtime(), (sizes.len - from).div_ceil(lanes))
        };
        for vector in 0..vectors {
            clear::<T, N>(&mut totals, vector * count, statistic);
            firsts[vector] = first_values::<T, N>(fused, group * sizes.rows, from + vector * lanes, stage);
        }
        for row in share * sizes.each..min((share + 1) * sizes.each, sizes.rows) {
            let starts = fused.starts(group * sizes.rows + row);
            for vector in 0..vectors {
                let loaded = load::<T, N>(fused, &starts, from + vector * lanes);
                let terms = scalars.terms::<T, N>(&loaded, firsts[vector], stage);
                #[unroll]
                for at in 0..count {
                    let own = vector * count + at;
                    totals[own] = join::<T, N>(totals[own], terms[at], comptime!(statistic.fold(at)));
                }
            }
        }
        for vector in 0..vectors {
            let mut folded = Sequence::<Vector<T, N>>::new();
            #[unroll]
            for at in 0..count {
                folded.push(totals[vector * count + at]);
            }
            let outputs = outputs::<T, N>(scalars, folded, firsts[vector], stage);
            #[unroll]
            for at in 0..outputs.len() {
                out.store::<T, N>(
                    out.start(sizes.target(at, share, group)),
                    from + vector * lanes,
                    outputs[at],
                );
            }
        }
    }
}
