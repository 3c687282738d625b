//! Drawing a token on a GPU, with each row in slices for many cubes.
//!
//! The least logit that is kept is found by radix select, four bits in each launch. A cube adds up its slice for each of the 16
//! candidates, and the next launch starts by choosing among those. Sums have a fixed order, so a draw is the same on every run.

use cubecl::prelude::*;
use kiln_launch::{DType, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{counting, minus_infinity},
    order::rank,
    spread::{CUBE_UNITS, cube_grid},
    sum::accumulators,
    team::Team,
};

use super::{
    Method, Problem, Settings,
    kernel::{Row, first_greatest, greatest, store_token},
};

/// The fewest logits in a slice, and the most slices.
const SLICE: usize = 1024;
const MAX_SLICES: usize = CUBE_UNITS;

/// The longest row for which a unit's plain sums are exact enough.
const MAX_LEN: usize = 1 << 20;

/// The bits in a digit, its values, and the units that add up the terms of each.
const BITS: u32 = 4;
const DIGITS: usize = 1 << BITS;
const STRIPS: usize = CUBE_UNITS / DIGITS;

/// The place of a search's first digit.
const FIRST: u32 = u32::BITS - BITS;

/// What makes a rank an unsigned *key* of the same order.
const SIGN: u32 = 1 << 31;

/// The length of a row's slices, and their number.
fn slices(len: usize) -> (usize, usize) {
    let each = len.div_ceil(MAX_SLICES).next_multiple_of(SLICE);
    (each, len.div_ceil(each))
}

pub(super) fn plan(&Problem { rows, len, .. }: &Problem, lanes: usize) -> Option<Plan<Method>> {
    let plan = Plan { variant: Method::Split, grid: cube_grid(rows * slices(len).1), lanes, scratch: 0 };
    (2 * SLICE..=MAX_LEN).contains(&len).then_some(plan)
}

pub(super) fn launch(
    launch: &mut Launch,
    logits: &Tensor,
    uniform: Option<&Tensor>,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    let (&Problem { rows, len, settings, .. }, elem) = (problem, launch.elem(logits)?);
    let (Settings { top_k, top_p, .. }, (each, count)) = (settings, slices(len));
    let maxima = launch.temporary(&[rows, 2 * count], DType::I32)?;
    let sliced =
        |launch: &Launch| SlicesLaunch::new(launch.rows(logits), rows, each, count, settings.coldness());
    // A launch reads one of each pair, and writes the other.
    let mut search = || {
        Result::Ok([
            launch.temporary(&[rows, 3], DType::I32)?,
            launch.temporary(&[rows, count * DIGITS], DType::F32)?,
        ])
    };
    let mut searches = [search()?, search()?];
    let digits = |weighed| (0..=FIRST).rev().step_by(BITS as usize).map(move |shift| (shift, weighed));
    let passes = digits(false).filter(|_| top_k < len).chain(digits(true).filter(|_| top_p < 1.0));
    // SAFETY: each view has a row for each of `logits`, with the elements that the kernels give to each slice.
    unsafe {
        launch!(
            launch,
            maxima_kernel::launch_unchecked,
            launch.lanes(),
            sliced(launch),
            launch.rows_mut_of(&maxima, 1)?,
            elem
        );
        let mut before = (u32::BITS, false);
        // The last pass gives the weight that each slice keeps.
        for (shift, weighed) in passes.chain([(FIRST, true)]).filter(|_| uniform.is_some()) {
            let [[state, totals], [next_state, next_totals]] = &searches;
            launch!(
                launch,
                search_kernel::launch_unchecked,
                launch.lanes(),
                sliced(launch),
                launch.rows_of(&maxima, 1),
                SearchLaunch::new(launch.rows_of(state, 1), launch.rows_of(totals, 1)),
                launch.rows_mut_of(next_state, 1)?,
                launch.rows_mut_of(next_totals, 1)?,
                PassLaunch::new(before.0, before.1.into()),
                PassLaunch::new(shift, weighed.into()),
                top_k.min(len) as f32,
                settings.share(),
                elem,
            );
            searches.reverse();
            before = (shift, weighed);
        }
        launch.regrid(cube_grid(rows))?;
        let [[state, totals], _] = &searches;
        let draw = |uniform| {
            DrawLaunch::new(
                SearchLaunch::new(launch.rows_of(state, 1), launch.rows_of(totals, 1)),
                launch.rows_of(uniform, 1),
            )
        };
        let (maxima, draw, out) =
            (launch.rows_of(&maxima, 1), uniform.map(draw).into(), launch.rows_mut_of(out, 1)?);
        launch!(
            launch,
            draw_kernel::launch_unchecked,
            launch.lanes(),
            sliced(launch),
            maxima,
            draw,
            out,
            elem
        );
    }
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
pub struct Slices<E: Numeric> {
    logits: View<E>,
    rows: usize,
    len: usize,
    count: usize,
    coldness: f32,
}

/// What a pass leaves for each row.
#[derive(CubeType, CubeLaunch)]
pub struct Search {
    /// The least key that an earlier search keeps, the digits before the pass's own, and the bits of the total that is wanted.
    state: View<i32>,
    /// For each slice, the total of the keys from each candidate on.
    totals: View<f32>,
}

/// The place of a pass's digit, which is past the key if there is no such pass, and whether it adds up weights or counts.
#[derive(CubeType, CubeLaunch)]
pub struct Pass {
    shift: u32,
    weighed: u32,
}

#[derive(CubeType, CubeLaunch)]
pub struct Draw {
    search: Search,
    uniform: View<f32>,
}

#[cube]
impl<E: Numeric> Slices<E> {
    /// The first token of slice number `slice`, and the one after its last.
    fn range(&self, slice: usize) -> (usize, usize) {
        (slice * self.len, min(slice * self.len + self.len, self.logits.len))
    }

    /// The greatest rank of row number `index` and its first token, from those of its slices.
    fn greatest(&self, maxima: &View<i32>, index: usize) -> (i32, usize) {
        let (start, slice) = (maxima.start(index), min(UNIT_POS as usize, self.count - 1));
        let (top, token) = (maxima.get::<i32>(start, 2 * slice), maxima.get::<u32>(start, 2 * slice + 1));
        first_greatest::<Const<1>>(Vector::new(top), Vector::new(token), Team::Cube)
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn maxima_kernel<E: Numeric, N: Size>(
    slices: &Slices<E>,
    maxima: &mut ViewMut<i32>,
    #[define(E)] _elem: ElemType,
) {
    for task in range_stepped(CUBE_POS, slices.rows * slices.count, CUBE_COUNT) {
        let (index, slice) = (task / slices.count, task % slices.count);
        let (first, end) = slices.range(slice);
        let (top, token) =
            greatest::<E, N>(&slices.logits, slices.logits.start(index), first, end, Team::Cube);
        if UNIT_POS < 2 {
            let to = maxima.start(index);
            maxima.set::<i32>(to, 2 * slice + UNIT_POS as usize, select(UNIT_POS == 0, top, token as i32));
        }
    }
}

/// Adds up `own` among the units of each digit, which are `DIGITS` apart, and leaves the sums at the start of `slots`.
#[cube]
fn add_strips(slots: &mut Shared<[f32]>, own: f32) {
    let unit = UNIT_POS as usize;
    sync_cube();
    slots[unit] = own;
    sync_cube();
    if unit < DIGITS {
        let mut total = own;
        for other in range_stepped(unit + DIGITS, CUBE_UNITS, DIGITS) {
            total += slots[other];
        }
        slots[unit] = total;
    }
    sync_cube();
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn search_kernel<E: Numeric, N: Size>(
    slices: &Slices<E>,
    maxima: &View<i32>,
    search: &Search,
    state: &mut ViewMut<i32>,
    totals: &mut ViewMut<f32>,
    before: &Pass,
    pass: &Pass,
    top_k: f32,
    top_p: f32,
    #[define(E)] _elem: ElemType,
) {
    let unit = UNIT_POS as usize;
    let mut slots = Shared::<[f32]>::new_slice(CUBE_UNITS);
    let mut terms = Shared::<[f32]>::new_slice(comptime!(CUBE_UNITS * (DIGITS + 1)));
    for task in range_stepped(CUBE_POS, slices.rows * slices.count, CUBE_COUNT) {
        let (index, slice) = (task / slices.count, task % slices.count);
        let mut floor = 0u32;
        let mut bits = 0u32;
        let mut wanted = 0.0f32;
        if before.shift < u32::BITS {
            let (known, start) = (search.state.start(index), search.totals.start(index));
            let mut own = 0.0f32;
            for at in range_stepped(unit, slices.count * DIGITS, CUBE_UNITS) {
                own += search.totals.get::<f32>(start, at);
            }
            add_strips(&mut slots, own);
            floor = u32::reinterpret(search.state.get::<i32>(known, 0usize));
            bits = u32::reinterpret(search.state.get::<i32>(known, 1usize));
            let first = select(before.weighed == 1, top_p * slots[0usize], top_k);
            wanted = select(
                before.shift == FIRST,
                first,
                f32::reinterpret(search.state.get::<i32>(known, 2usize)),
            );
            // The totals fall as the digit grows.
            for digit in 1..DIGITS {
                bits += u32::cast_from(slots[digit] >= wanted) << before.shift;
            }
            if before.shift == 0 {
                floor = bits;
                bits = 0u32;
            }
        }
        if slice == 0 && unit < 3 {
            let (to, word) = (
                state.start(index),
                select(unit == 0, floor, select(unit == 1, bits, u32::reinterpret(wanted))),
            );
            state.set::<i32>(to, unit, i32::reinterpret(word));
        }

        let (top, _) = slices.greatest(maxima, index);
        let row = Row::new(slices.logits.start(index), top, slices.coldness, Team::Cube);
        let (first, end) = slices.range(slice);
        let mut sums = accumulators(DIGITS);
        for col in range_stepped(first + unit * N::value(), end, CUBE_UNITS * N::value()) {
            let values = slices.logits.load_or::<f32, N>(row.start, col, minus_infinity());
            let keys = Vector::<u32, N>::reinterpret(rank::<f32, i32, N>(values)) ^ Vector::new(SIGN);
            let is_kept = counting::<N>(col)
                .less_than(&Vector::new(end as u32))
                .vec_and(keys.greater_equal(&Vector::new(floor)));
            let weights =
                select_many(is_kept, row.weights::<N>(values, pass.weighed == 1), Vector::new(0.0f32));
            #[unroll]
            for digit in 0..DIGITS {
                #[unroll]
                for lane in 0..N::value() {
                    sums[digit] += select(
                        keys.extract(lane) >= bits | (digit as u32) << pass.shift,
                        weights.extract(lane),
                        0.0f32,
                    );
                }
            }
        }
        #[unroll]
        for digit in 0..DIGITS {
            terms[unit * (DIGITS + 1) + digit] = sums[digit];
        }
        sync_cube();
        let mut own = 0.0f32;
        for other in range_stepped(unit / DIGITS, CUBE_UNITS, STRIPS) {
            own += terms[other * (DIGITS + 1) + unit % DIGITS];
        }
        add_strips(&mut slots, own);
        if unit < DIGITS {
            let to = totals.start(index);
            totals.set::<f32>(to, slice * DIGITS + unit, slots[unit]);
        }
    }
}

/// A cube takes a row. It finds the slice that the draw falls into, and then the token.
#[cube(launch_unchecked, address_type = "dynamic")]
fn draw_kernel<E: Numeric, N: Size>(
    slices: &Slices<E>,
    maxima: &View<i32>,
    draw: &ComptimeOption<Draw>,
    out: &mut ViewMut<i32>,
    #[define(E)] _elem: ElemType,
) {
    for index in range_stepped(CUBE_POS, slices.rows, CUBE_COUNT) {
        let (top, likeliest) = slices.greatest(maxima, index);
        let mut token = likeliest;
        #[comptime]
        if let ComptimeOption::Some(draw) = draw {
            let (state, totals) = (&draw.search.state, &draw.search.totals);
            let (start, mut total) = (totals.start(index), 0.0f32.runtime());
            for slice in 0..slices.count {
                total += totals.get::<f32>(start, slice * DIGITS);
            }
            let mut rest = total * max(draw.uniform.get::<f32>(draw.uniform.start(0usize), index), 0.0f32);
            let mut chosen = 0usize;
            let mut within = 0.0f32;
            for slice in 0..slices.count {
                let weight = totals.get::<f32>(start, slice * DIGITS);
                // However the sums round, no slice without weight is taken.
                if weight > 0.0 && rest >= 0.0 {
                    chosen = slice;
                    within = rest;
                }
                rest -= weight;
            }
            let least =
                i32::reinterpret(u32::reinterpret(state.get::<i32>(state.start(index), 0usize)) ^ SIGN);
            let (first, end) = slices.range(chosen);
            let row = Row::new(slices.logits.start(index), top, slices.coldness, Team::Cube);
            token = row.draw::<E, N>(&slices.logits, least, first, end, within);
        }
        store_token(out, index, top, token, Team::Cube);
    }
}
