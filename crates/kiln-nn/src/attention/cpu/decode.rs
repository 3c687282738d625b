//! Attention on a CPU, for few queries: the shape of decoding.
//!
//! A core takes a run of rows, and its lanes run along the features. Keys and values are read in
//! place, a block at a time, and each block serves all the core's rows of that key head while it is
//! in L1. Only one block's scores and each row's running state are in scratch memory.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, ViewMut, launch, settled};
use kiln_tile::{
    cpu::{Cache, LINE, prefetch},
    math::{Fold, counting, decay, fold_lanes, minus_infinity},
    spread::{Spread, core_grid, share},
    sum::rescale_add,
    team::Team,
};

use crate::attention::{
    Attention, Kernel, Problem,
    mask::{Sizes, VisibleKeys},
};

/// The keys in a block: a multiple of any vector width.
const KEY_BLOCK: usize = 32;

/// The most rows that share a pass over the keys.
const ROWS: usize = 8;

/// The vectors that a row keeps before its accumulators: its running max, and the high and low parts of its
/// denominators. The low parts of the accumulators follow those.
const STATE: usize = 3;

pub(crate) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    let grid = core_grid(cpu.cores, if problem.key_heads * problem.rows() > 1 { usize::MAX } else { 0 });
    let values = KEY_BLOCK + ROWS * (STATE * lanes + 2 * problem.value_dim.next_multiple_of(lanes));
    Plan { variant: Kernel::StepCores, grid, lanes, scratch: grid.units * values }
}

pub(crate) fn launch(launch: &mut Launch, op: &Attention, problem: &Problem, out: &Tensor) -> Result<()> {
    let sizes = op.sizes(launch, problem)?;
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit room for a block of
    // scores and the state of `ROWS` rows.
    unsafe {
        launch!(
            launch,
            step_cores_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&op.q),
            launch.matrices(&op.k),
            launch.matrices(&op.v),
            launch.rows_mut(out)?,
            launch.scratch()?,
            sizes,
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn step_cores_kernel<E: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut ViewMut<E>,
    scratch: &mut Scratch,
    sizes: &mut Sizes,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let lanes = N::value();
    let scores_at = scratch.own_start::<N>();
    let states_at = scores_at + KEY_BLOCK / lanes;
    let state_len = STATE + 2 * v.len.div_ceil(lanes);
    let tasks = share(sizes.key_heads * sizes.rows, Spread::Cores);
    let mut task = tasks.start;
    let mut keys = Array::<usize>::new(KEY_BLOCK);
    let mut values = Array::<usize>::new(KEY_BLOCK);
    while task < tasks.end {
        let (head, top) = (task / sizes.rows, task % sizes.rows);
        let rows = min(min(ROWS, sizes.rows - top), tasks.end - task);
        for at in 0..rows * state_len {
            let start = select(at % state_len == 0, f32::min_value(), 0.0f32);
            scratch.write::<N>(states_at + at, Vector::new(start));
        }
        let (k_top, v_top) = (sizes.top::<E>(k, head), sizes.top::<E>(v, head));
        let begin = sizes.first_by(head, top / sizes.group, KEY_BLOCK);
        let end = sizes.seen(head, top + rows - 1);
        for first in range_stepped(begin, end, KEY_BLOCK) {
            let last = min(first + KEY_BLOCK, end);
            let is_live = sizes.is_live(head, top / sizes.group, (top + rows - 1) / sizes.group, first, last);
            let len = settled(select(is_live, last - first, 0usize));
            locate::<E>(k, &*sizes, k_top, head, first, len, &mut keys);
            locate::<E>(v, &*sizes, v_top, head, first, len, &mut values);
            for row in 0..select(is_live, rows, 0usize) {
                let visible = sizes.row_visible(head, top + row);
                let (count, q_row) =
                    (settled(min(KEY_BLOCK, max(visible.seen, first) - first)), q.start(visible.query));
                for key in 0..count {
                    let score = dot::<E, N>(q, q_row, k, keys[key]);
                    scratch.set(
                        scores_at * lanes + key,
                        sizes.adjust(score * sizes.scale, &visible, first + key),
                    );
                }
                let block = Block { first, count };
                absorb::<E, N>(
                    v,
                    &values,
                    &*sizes,
                    &visible,
                    &block,
                    scratch,
                    scores_at,
                    states_at + row * state_len,
                );
            }
        }
        for row in 0..rows {
            let (state_at, visible) = (states_at + row * state_len, sizes.row_visible(head, top + row));
            let (row_max, sum) = (
                scratch.get(state_at * lanes),
                fold_lanes::<f32, N>(scratch.read::<N>(state_at + 1), Fold::Sum),
            );
            let denominator = sizes.denominator(&visible, row_max, sum);
            let scale = Vector::new(sizes.normalizer(&visible, denominator));
            sizes.record(&visible, row_max, denominator);
            let to = out.start(visible.query);
            for vector in 0..v.len.div_ceil(lanes) {
                out.store::<f32, N>(to, vector * lanes, scratch.read::<N>(state_at + STATE + vector) * scale);
            }
        }
        task += rows;
    }
}

/// Finds where each of `len` keys or values from number `first` on starts, and asks for all of them at once.
#[cube]
fn locate<E: Numeric>(
    view: &View<E>,
    sizes: &Sizes,
    top: usize,
    head: usize,
    first: usize,
    len: usize,
    starts: &mut Array<usize>,
) {
    let elem = elem_type_of::<E>();
    let mut start = 0usize;
    for key in 0..len {
        start += view.pitch;
        if key == 0 || sizes.starts_page(first + key) {
            start = sizes.key_row::<E>(view, top, head, first + key);
        }
        starts[key] = start;
        for at in range_stepped(0, view.len * comptime!(elem.size()), LINE) {
            prefetch::<E>(view.buffer(), start * comptime!(elem.size()) + at, LINE, Cache::Far);
        }
    }
}

/// The `count` keys from number `first` on.
#[derive(CubeType)]
struct Block {
    first: usize,
    count: usize,
}

/// Takes a block's scores and values into one row's state.
#[cube]
fn absorb<E: Numeric, N: Size>(
    v: &View<E>,
    starts: &Array<usize>,
    sizes: &Sizes,
    visible: &VisibleKeys,
    block: &Block,
    scratch: &mut Scratch,
    scores_at: usize,
    state_at: usize,
) {
    let (lanes, count) = (N::value(), block.count);
    for key in count..KEY_BLOCK {
        scratch.set(scores_at * lanes + key, minus_infinity());
    }
    let old_max = scratch.read::<N>(state_at);
    let mut row_maxes = old_max;
    for at in 0..KEY_BLOCK / lanes {
        let scores = scratch.read::<N>(scores_at + at);
        row_maxes = select_many(scores.greater_than(&row_maxes), scores, row_maxes);
    }
    let row_max = Vector::new(fold_lanes::<f32, N>(row_maxes, Fold::Max));
    let rescale_by = decay::<N>(old_max - row_max, Team::Core);
    let mut denominators = Vector::<f32, N>::new(0.0f32);
    for at in 0..KEY_BLOCK / lanes {
        let weights = decay::<N>(scratch.read::<N>(scores_at + at) - row_max, Team::Core);
        denominators += weights;
        let keys = counting::<N>(block.first + at * lanes);
        scratch.write::<N>(scores_at + at, sizes.kept::<N>(weights, Vector::new(visible.query as u32), keys));
    }
    scratch.write::<N>(state_at, row_max);
    rescale_add::<N>(scratch, state_at + 1, state_at + 2, rescale_by, denominators);
    let vectors = v.len.div_ceil(lanes);
    for vector in 0..vectors {
        let mut acc = Vector::<f32, N>::new(0.0f32);
        for key in 0..count {
            let values = v.load::<N>(starts[key], vector * lanes);
            acc = fma(Vector::new(scratch.get(scores_at * lanes + key)), values, acc);
        }
        let at = state_at + STATE + vector;
        rescale_add::<N>(scratch, at, at + vectors, rescale_by, acc);
    }
}

/// The dot product of a query and a key.
#[cube]
fn dot<E: Numeric, N: Size>(q: &View<E>, q_row: usize, k: &View<E>, k_row: usize) -> f32 {
    let mut products = Vector::<f32, N>::new(0.0f32);
    for col in range_stepped(0, q.len, N::value()) {
        products = fma(q.load::<N>(q_row, col), k.load::<N>(k_row, col), products);
    }
    fold_lanes::<f32, N>(products, Fold::Sum)
}
