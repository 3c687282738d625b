//! Attention on any GPU, a query at a time: the shape of decoding.
//!
//! A cube takes a row. In each block of keys, a unit first scores one key, and puts its weight in
//! shared memory; then it adds up the same one or two features of every value, in registers.

use cubecl::prelude::*;
use kiln_launch::{Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    math::{Fold, minus_infinity},
    shared::zeros,
    spread::{CUBE_UNITS, cube_grid},
    team::{self, Team},
};

use super::{Attention, Kernel, MAX_HEAD_DIM, Problem, sizes::Sizes, step_cores::dot};

/// The features that a unit adds up.
const OWN: usize = MAX_HEAD_DIM / CUBE_UNITS;

pub(super) fn plan(problem: &Problem, lanes: usize) -> Plan<Kernel> {
    let grid = cube_grid(problem.key_heads * problem.rows());
    Plan { variant: Kernel::StepCubes, grid, lanes, scratch: 0 }
}

pub(super) fn launch(launch: &mut Launch, op: &Attention, problem: &Problem, out: &Tensor) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel tests every key and feature
    // against them.
    unsafe {
        launch!(
            launch,
            step_cubes_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&op.q),
            launch.matrices(&op.k),
            launch.matrices(&op.v).scalar(),
            launch.rows(out).scalar(),
            op.sizes(launch, problem)?,
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn step_cubes_kernel<E: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut View<E>,
    sizes: &mut Sizes,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let unit = UNIT_POS as usize;
    let mut weights = Shared::<[f32]>::new_slice(CUBE_UNITS);
    for task in range_stepped(CUBE_POS, sizes.key_heads * sizes.rows, CUBE_COUNT) {
        let (head, row) = (task / sizes.rows, task % sizes.rows);
        let (query, seen) = (sizes.query(head, row), sizes.seen(head, row));
        let (q_row, k_top, v_top) = (q.start(query), k.start(head), v.start(head));
        let mut peak = f32::min_value();
        let mut own_total = 0.0f32;
        let mut sums = zeros(OWN);
        for first in range_stepped(0, seen, CUBE_UNITS) {
            let mut score = minus_infinity();
            if first + unit < seen {
                score = dot::<E, N>(q, q_row, k, k_top + (first + unit) * k.pitch) * sizes.scale;
            }
            // The barriers in this reduction also keep the last block's weights until all are read.
            let own_peak = Vector::new(max(score, peak));
            let new_peak = team::reduce::<f32, Const<1>>(own_peak, Fold::Max, Team::Cube);
            let (fade, weight) = ((peak - new_peak).exp(), (score - new_peak).exp());
            peak = new_peak;
            own_total = fma(own_total, fade, weight);
            weights[unit] = weight;
            sync_cube();
            #[unroll]
            for own in 0..OWN {
                let col = unit + own * CUBE_UNITS;
                if col < v.len {
                    let mut sum = 0.0f32;
                    for key in 0..min(CUBE_UNITS, seen - first) {
                        sum = fma(weights[key], v.get::<f32>(v_top + (first + key) * v.pitch, col), sum);
                    }
                    sums[own] = fma(sums[own], fade, sum);
                }
            }
        }
        let total = team::reduce::<f32, Const<1>>(Vector::new(own_total), Fold::Sum, Team::Cube);
        #[unroll]
        for own in 0..OWN {
            let col = unit + own * CUBE_UNITS;
            if col < v.len {
                out.set::<f32>(out.start(query), col, sums[own] * sizes.normalizer(head, row, total));
            }
        }
    }
}
