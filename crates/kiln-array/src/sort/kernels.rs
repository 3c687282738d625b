//! The kernels that make sorted runs of ranks and positions, merge them, and look up the values.

use cubecl::prelude::*;
use kiln_launch::{View, ViewMut};
use kiln_tile::{
    order,
    spread::{Spread, share},
};

/// The values of a byte.
pub(super) const DIGITS: usize = 256;

#[cube]
fn rank_of<T: Numeric, K: Int>(value: T, #[comptime] descending: bool) -> K {
    let mut ranked = order::rank::<T, K, Const<1>>(Vector::new(value));
    if comptime!(descending) {
        ranked = order::reversed::<K, Const<1>>(ranked);
    }
    ranked.extract(0usize)
}

/// Byte number `byte` of `rank`, in the order of signed numbers.
#[cube]
fn digit<K: Int>(rank: K, byte: usize) -> usize {
    (usize::cast_from(u32::cast_from((rank ^ K::min_value()) >> K::cast_from(8 * byte)))) % DIGITS
}

/// Copies the elements `start..end`, in stable order of one byte. `counts` has a row for each core.
#[cube]
fn radix_pass<K: Int>(
    ranks: &View<K>,
    places: &View<i32>,
    to_ranks: &mut ViewMut<K>,
    to_places: &mut ViewMut<i32>,
    counts: &mut ViewMut<i32>,
    start: usize,
    end: usize,
    byte: usize,
) {
    let own = counts.start(UNIT_POS as usize);
    for value in 0..DIGITS {
        counts.set::<i32>(own, value, 0i32);
    }
    for at in start..end {
        let value = digit::<K>(ranks.get::<K>(at, 0usize), byte);
        let count = counts.get::<i32>(own, value);
        counts.set::<i32>(own, value, count + 1);
    }
    let mut before = 0i32;
    for value in 0..DIGITS {
        let count = counts.get::<i32>(own, value);
        counts.set::<i32>(own, value, before);
        before += count;
    }
    for at in start..end {
        let rank = ranks.get::<K>(at, 0usize);
        let value = digit::<K>(rank, byte);
        let to = counts.get::<i32>(own, value);
        counts.set::<i32>(own, value, to + 1);
        to_ranks.set::<K>(start, to as usize, rank);
        to_places.set::<i32>(start, to as usize, places.get::<i32>(at, 0usize));
    }
}

/// A core sorts `width` elements, a byte at a time, through the spare pair and back.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn radix_kernel<E: Numeric, T: Numeric, K: Int>(
    x: &View<E>,
    ranks: &mut ViewMut<K>,
    places: &mut ViewMut<i32>,
    spare_ranks: &mut ViewMut<K>,
    spare_places: &mut ViewMut<i32>,
    counts: &mut ViewMut<i32>,
    rows: usize,
    width: usize,
    #[comptime] descending: bool,
    #[define(E, T, K)] _elems: [ElemType; 3],
) {
    let (runs, bytes) = (x.len.div_ceil(width), K::size());
    let tasks = share(rows * runs, Spread::Cores);
    for task in tasks.start..tasks.end {
        let (from, to, first) = (x.start(task / runs), ranks.start(task / runs), task % runs * width);
        let end = min(first + width, x.len);
        for place in first..end {
            ranks.set::<K>(to, place, rank_of::<T, K>(x.get::<T>(from, place), descending));
            places.set::<i32>(to, place, place as i32);
        }
        for pair in 0..comptime!(bytes / 2) {
            radix_pass::<K>(
                &*ranks,
                &*places,
                spare_ranks,
                spare_places,
                counts,
                to + first,
                to + end,
                2 * pair,
            );
            radix_pass::<K>(
                &*spare_ranks,
                &*spare_places,
                ranks,
                places,
                counts,
                to + first,
                to + end,
                2 * pair + 1,
            );
        }
    }
}

/// A unit sorts `width` elements, and keeps the first `keep`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn insert_kernel<E: Numeric, T: Numeric, K: Int>(
    x: &View<E>,
    ranks: &mut ViewMut<K>,
    places: &mut ViewMut<i32>,
    rows: usize,
    width: usize,
    keep: usize,
    #[comptime] descending: bool,
    #[comptime] spread: Spread,
    #[define(E, T, K)] _elems: [ElemType; 3],
) {
    let (runs, capacity) = (x.len.div_ceil(width), min(width, keep));
    let tasks = share(rows * runs, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (row, run) = (task / runs, task % runs);
        let (from, to) = (x.start(row), ranks.start(row) + run * capacity);
        let mut held = 0usize;
        let mut last = K::from_int(0);
        for place in run * width..min((run + 1) * width, x.len) {
            let rank = rank_of::<T, K>(x.get::<T>(from, place), descending);
            if held < capacity || rank < last {
                held = min(held + 1, capacity);
                let mut at = held - 1;
                while at > 0 {
                    let before = ranks.get::<K>(to, at - 1);
                    if before <= rank {
                        break;
                    }
                    ranks.set::<K>(to, at, before);
                    places.set::<i32>(to, at, places.get::<i32>(to, at - 1));
                    at -= 1;
                }
                ranks.set::<K>(to, at, rank);
                places.set::<i32>(to, at, place as i32);
                last = ranks.get::<K>(to, held - 1);
            }
        }
    }
}

/// A unit makes `stretch` elements of the merger of two runs that each stand for `width` of a row's `len`.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn merge_kernel<K: Int>(
    ranks: &View<K>,
    places: &View<i32>,
    merged_ranks: &mut ViewMut<K>,
    merged_places: &mut ViewMut<i32>,
    count: usize,
    len: usize,
    width: usize,
    keep: usize,
    stretch: usize,
    #[comptime] spread: Spread,
    #[define(K)] _elem: ElemType,
) {
    let (capacity, merged_capacity) = (min(width, keep), min(2 * width, keep));
    let (pairs, stretches) = (len.div_ceil(2 * width), merged_capacity.div_ceil(stretch));
    let tasks = share(count, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (first, pair, top) =
            (task % stretches * stretch, task / stretches % pairs, ranks.start(task / stretches / pairs));
        let left = len - 2 * pair * width;
        let (a_len, b_len) = (min(capacity, left), min(capacity, max(left, width) - width));
        let (a, to) = (top + 2 * pair * capacity, top + pair * merged_capacity);
        let (b, end) = (a + a_len, min(min(first + stretch, merged_capacity), a_len + b_len));
        if first < end {
            // The number of elements before `first` that come from `a`.
            let mut i = max(first, b_len) - b_len;
            let mut most = min(first, a_len);
            while i < most {
                let middle = (i + most) / 2;
                if ranks.get::<K>(a, middle) <= ranks.get::<K>(b, first - middle - 1) {
                    i = middle + 1;
                } else {
                    most = middle;
                }
            }
            // `b` follows `a` in memory, so both count from `a`.
            let mut j = a_len + first - i;
            let last = a_len + b_len - 1;
            for at in first..end {
                let (ours, theirs) = (ranks.get::<K>(a, min(i, last)), ranks.get::<K>(a, min(j, last)));
                let step = usize::cast_from(j > last)
                    | (usize::cast_from(i < a_len) & usize::cast_from(ours <= theirs));
                merged_ranks.set::<K>(to, at, select(step == 1, ours, theirs));
                merged_places.set::<i32>(to, at, places.get::<i32>(a, select(step == 1, i, j)));
                i += step;
                j += 1 - step;
            }
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn finish_kernel<E: Numeric>(
    x: &View<E>,
    places: &View<i32>,
    values: &mut ViewMut<E>,
    indices: &mut ViewMut<i32>,
    rows: usize,
    stretch: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let stretches = values.len.div_ceil(stretch);
    let tasks = share(rows * stretches, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (row, first) = (task / stretches, task % stretches * stretch);
        let (source, sorted, to_values, to_indices) =
            (x.start(row), places.start(row), values.start(row), indices.start(row));
        for at in first..min(first + stretch, values.len) {
            let place = places.get::<i32>(sorted, at);
            values.set::<E>(to_values, at, x.get::<E>(source, place as usize));
            indices.set::<i32>(to_indices, at, place);
        }
    }
}
