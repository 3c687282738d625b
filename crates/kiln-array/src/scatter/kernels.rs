//! A unit owns whole lines of the result along the dimension, and writes or adds to them in the order of the index. That
//! needs no atomics, and gives the same bits on every run. But a single line is the work of a single unit.
//!
//! An `f32` that takes many terms keeps its rounding error in a temporary, `lows`, and adds it to the next term, as in
//! Kahan's sum. Each worker has its own rows of that: a core on a CPU, and a task on a GPU.

use cubecl::prelude::*;
use kiln_launch::{IndexFault, View, ViewMut};
use kiln_tile::{
    spread::{Spread, in_bounds, share},
    sum::{RUN, carry},
};

/// Marks a slice whose target takes too few to need a row of `lows`.
const PLAIN: i32 = -1;

/// A target that takes more slices than this gets one.
const MANY: i32 = RUN as i32;

#[cube]
fn worker(task: usize, #[comptime] spread: Spread) -> usize {
    if comptime!(spread == Spread::Cores) { UNIT_POS as usize } else { task }
}

/// Each of `lines` has `count` elements, and an index for each. `lows` has a value for each target.
#[allow(clippy::needless_range_loop, reason = "kernels have no iterator adapters")]
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn elements_kernel<E: Numeric, I: Numeric, T: Numeric>(
    source: &View<E>,
    index: &View<I>,
    sums: &mut ViewMut<T>,
    lows: &mut ComptimeOption<ViewMut<f32>>,
    fault: &mut IndexFault,
    lines: usize,
    count: usize,
    inner: usize,
    #[comptime] adds: bool,
    #[comptime] spread: Spread,
    #[define(E, I, T)] _elems: [ElemType; 3],
) {
    let tasks = share(lines, spread);
    for line in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (from, indices, to) = (source.start(line), index.start(line), sums.start(line));
        let position = line / inner * inner * count + line % inner;
        let mut own = 0usize;
        #[comptime]
        if let ComptimeOption::Some(lows) = lows {
            own = lows.start(worker(line, spread));
            if lows.len <= count {
                for target in 0..lows.len {
                    lows.set::<f32>(own, target, 0.0f32);
                }
            } else {
                for row in 0..count {
                    let chosen = index.get::<I>(indices + row * index.pitch, 0usize);
                    lows.set::<f32>(own, fault.checked::<I>(chosen, position + row * inner), 0.0f32);
                }
            }
        }
        for row in 0..count {
            let chosen = fault
                .checked::<I>(index.get::<I>(indices + row * index.pitch, 0usize), position + row * inner);
            let (target, term) =
                (to + chosen * sums.pitch, source.get::<T>(from + row * source.pitch, 0usize));
            #[comptime]
            match lows {
                ComptimeOption::Some(lows) => {
                    let (high, low) = carry::<f32, Const<1>>(
                        Vector::new(sums.get::<f32>(target, 0usize)),
                        Vector::new(f32::cast_from(term) + lows.get::<f32>(own, chosen)),
                    );
                    sums.set::<f32>(target, 0usize, high.extract(0usize));
                    lows.set::<f32>(own, chosen, low.extract(0usize));
                }
                ComptimeOption::None => {
                    let sum = if comptime!(adds) { sums.get::<T>(target, 0usize) + term } else { term };
                    sums.set::<T>(target, 0usize, sum);
                }
            }
        }
    }
}

/// Where slice number `row` goes.
#[cube]
fn target_of<I: Numeric>(index: &View<I>, fault: &mut IndexFault, row: usize) -> usize {
    fault.checked::<I>(index.get::<I>(index.start(0usize), in_bounds(row, index.len)), row)
}

/// One unit numbers the targets that take more than [`RUN`] slices, and gives each slice its target's number or
/// [`PLAIN`]. `tallies` has a value for each target: the number of its slices, and then the complement of its own.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn slots_kernel<I: Numeric>(
    index: &View<I>,
    tallies: &mut ViewMut<i32>,
    slots: &mut ViewMut<i32>,
    fault: &mut IndexFault,
    #[define(I)] _elem: ElemType,
) {
    if ABSOLUTE_POS == 0 {
        let (tally, to) = (tallies.start(0usize), slots.start(0usize));
        for row in 0..slots.len {
            tallies.set::<i32>(tally, target_of::<I>(index, fault, row), 0i32);
        }
        for row in 0..slots.len {
            let target = target_of::<I>(index, fault, row);
            let more = min(tallies.get::<i32>(tally, target), MANY) + 1i32;
            tallies.set::<i32>(tally, target, more);
        }
        let mut taken = 0i32;
        for row in 0..slots.len {
            let target = target_of::<I>(index, fault, row);
            let mut state = tallies.get::<i32>(tally, target);
            if state > MANY {
                taken += 1;
                state = -taken;
                tallies.set::<i32>(tally, target, state);
            }
            slots.set::<i32>(to, row, select(state < 0i32, -state - 1i32, PLAIN));
        }
    }
}

/// The rounding errors of the targets that take many slices.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Compensation {
    /// From [`slots_kernel`].
    pub slots: View<i32>,
    /// A row of `block` values for each of the `most` slots, for each worker.
    pub lows: ViewMut<f32>,
    pub most: usize,
}

/// One index serves a whole row of a matrix. A task is `block` columns of one matrix.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn slices_kernel<E: Numeric, I: Numeric, T: Numeric, N: Size>(
    source: &View<E>,
    index: &View<I>,
    sums: &mut ViewMut<T>,
    compensation: &mut ComptimeOption<Compensation>,
    fault: &mut IndexFault,
    matrices: usize,
    block: usize,
    #[comptime] adds: bool,
    #[comptime] spread: Spread,
    #[define(E, I, T)] _elems: [ElemType; 3],
) {
    let (blocks, zero) = (source.len.div_ceil(block), T::from_int(0));
    let tasks = share(matrices * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, first) = (task / blocks, task % blocks * block);
        let (from, to, end) = (source.start(matrix), sums.start(matrix), min(first + block, source.len));
        // Slots are numbered in the order that they first appear.
        let mut cleared = 0i32;
        for row in 0..index.len {
            let chosen = target_of::<I>(index, fault, row);
            let (target, own) = (to + chosen * sums.pitch, from + row * source.pitch);
            let mut slot = PLAIN.runtime();
            #[comptime]
            if let ComptimeOption::Some(kept) = compensation {
                slot = kept.slots.get::<i32>(kept.slots.start(0usize), in_bounds(row, index.len));
                if slot != PLAIN {
                    let start = kept.lows.start(worker(task, spread) * kept.most + slot as usize);
                    for col in range_stepped(first, end, N::value()) {
                        let before = select(
                            slot < cleared,
                            kept.lows.load::<N>(start, col - first),
                            Vector::new(0.0f32),
                        );
                        let (high, low) =
                            carry::<f32, N>(sums.load::<N>(target, col), source.load::<N>(own, col) + before);
                        sums.store::<f32, N>(target, col, high);
                        kept.lows.store::<f32, N>(start, col - first, low);
                    }
                    cleared = max(cleared, slot + 1);
                }
            }
            if slot == PLAIN {
                for col in range_stepped(first, end, N::value()) {
                    let mut sum = source.load_or::<T, N>(own, col, zero);
                    if comptime!(adds) {
                        sum += sums.load_or::<T, N>(target, col, zero);
                    }
                    sums.store::<T, N>(target, col, sum);
                }
            }
        }
    }
}
