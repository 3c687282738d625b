//! Attention on a CPU, a query at a time: the shape of decoding.
//!
//! A core takes a row, and its lanes run along the features. Keys and values are read in place, a
//! block at a time; only that block's scores and the row's sums are in scratch memory.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, launch};
use kiln_tile::{
    math::{Fold, blocks, fold_lanes, minus_infinity},
    spread::{Spread, core_grid, share},
};

use super::{Attention, Kernel, Problem, sizes::Sizes};

/// The keys in a block: a multiple of any vector width.
const KEY_BLOCK: usize = 32;

pub(super) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    // The threshold ignores the keys, so that a growing cache does not change the kernel.
    let grid = core_grid(cpu.cores, if problem.key_heads * problem.rows() > 1 { usize::MAX } else { 0 });
    let values = KEY_BLOCK + problem.value_dim.next_multiple_of(lanes);
    Plan { variant: Kernel::StepCores, grid, lanes, scratch: grid.units * values }
}

pub(super) fn launch(launch: &mut Launch, op: &Attention, problem: &Problem, out: &Tensor) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit room for a block of
    // scores and a row of sums.
    unsafe {
        launch!(
            launch,
            step_cores_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&op.q),
            launch.matrices(&op.k),
            launch.matrices(&op.v),
            launch.rows(out),
            launch.scratch()?,
            problem.sizes(),
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked)]
fn step_cores_kernel<E: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut View<E>,
    scratch: &mut Scratch,
    sizes: &Sizes,
    #[define(E)] _elem: ElemType,
) {
    let lanes = N::value();
    let scores_at = scratch.own_start::<N>();
    let sums_at = scores_at + KEY_BLOCK / lanes;
    let tasks = share(sizes.key_heads * sizes.rows, Spread::Cores);
    for task in tasks.start..tasks.end {
        let (head, row) = (task / sizes.rows, task % sizes.rows);
        let (query, seen) = (sizes.query(head, row), sizes.seen(row));
        let (q_row, k_top, v_top) = (q.start(query), k.start(head), v.start(head));
        let mut peak = f32::min_value();
        let mut totals = Vector::<f32, N>::new(0.0f32);
        for vector in 0..blocks(v.len, lanes) {
            scratch.write::<N>(sums_at + vector, Vector::new(0.0f32));
        }
        for first in range_stepped(0, seen, KEY_BLOCK) {
            let count = min(KEY_BLOCK, seen - first);
            let old_peak = peak;
            for key in 0..count {
                let score = dot::<E, N>(q, q_row, k, k_top + (first + key) * k.pitch) * sizes.scale;
                peak = select(score > peak, score, peak);
                scratch.set(scores_at * lanes + key, score);
            }
            for key in count..KEY_BLOCK {
                scratch.set(scores_at * lanes + key, minus_infinity());
            }
            let fade = Vector::<f32, N>::new(old_peak - peak).exp();
            totals *= fade;
            for at in scores_at..sums_at {
                let weights = (scratch.read::<N>(at) - Vector::new(peak)).exp();
                totals += weights;
                scratch.write::<N>(at, weights);
            }
            for vector in 0..blocks(v.len, lanes) {
                let mut sums = Vector::<f32, N>::new(0.0f32);
                for key in 0..count {
                    let values = v.load::<N>(v_top + (first + key) * v.pitch, vector * lanes);
                    sums = fma(Vector::new(scratch.get(scores_at * lanes + key)), values, sums);
                }
                let sums = fma(scratch.read::<N>(sums_at + vector), fade, sums);
                scratch.write::<N>(sums_at + vector, sums);
            }
        }
        let scale = Vector::new(sizes.normalizer(row, fold_lanes::<f32, N>(totals, Fold::Sum)));
        let to = out.start(query);
        for vector in 0..blocks(v.len, lanes) {
            out.store::<f32, N>(to, vector * lanes, scratch.read::<N>(sums_at + vector) * scale);
        }
    }
}

/// The dot product of a query and a key.
#[cube]
pub(super) fn dot<E: Numeric, N: Size>(q: &View<E>, q_row: usize, k: &View<E>, k_row: usize) -> f32 {
    let mut products = Vector::<f32, N>::new(0.0f32);
    for col in range_stepped(0, q.len, N::value()) {
        products = fma(q.load::<N>(q_row, col), k.load::<N>(k_row, col), products);
    }
    fold_lanes::<f32, N>(products, Fold::Sum)
}
