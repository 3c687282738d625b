//! Attention on any GPU, a query at a time: the shape of decoding.
//!
//! A cube takes a row. In each block of keys, a unit first scores one key, and puts its weight in
//! shared memory; then it adds up the same one or two features of every value, in registers.
//!
//! Where rows are too few to fill the GPU, each row's keys are split among cubes, and a second kernel joins
//! their results.

use cubecl::prelude::*;
use kiln_launch::{Device, Gpu, Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    math::{Fold, minus_infinity},
    shared::zeros,
    spread::{CUBE_UNITS, cube_grid},
    sum::{Carries, Sum},
    team::{self, Team},
};

use super::{Attention, Kernel, MAX_HEAD_DIM, Problem, sizes::Sizes, step_cores::dot};

/// The features that a unit adds up.
const OWN: usize = MAX_HEAD_DIM / CUBE_UNITS;

/// The fewest keys in a share, and the most shares.
const LEAST_KEYS: usize = CUBE_UNITS;
const MOST_SHARES: usize = 128;

pub(super) fn plans(problem: &Problem, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
    let rows = problem.key_heads * problem.rows();
    let plan = |shares: usize| Plan {
        variant: Kernel::StepCubes { shares },
        grid: cube_grid(rows * shares),
        lanes: device.lanes_of(problem.output.dtype),
        scratch: if shares > 1 { rows * shares * (problem.value_dim + 2) } else { 0 },
    };
    let shares = (8 * gpu.multiprocessors / rows.max(1)).min(problem.keys / LEAST_KEYS).min(MOST_SHARES);
    (shares > 1 && problem.is_plain()).then_some(shares).into_iter().chain([1]).map(plan).collect()
}

pub(super) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    shares: usize,
    out: &Tensor,
) -> Result<()> {
    let rows = problem.key_heads * problem.rows();
    let partial =
        (shares > 1).then(|| launch.scratch_tensor(&[rows, shares, problem.value_dim + 2])).transpose()?;
    let first_out = partial.as_ref().unwrap_or(out);
    // SAFETY: the views have the sizes in `problem`, and the kernels test every key and feature
    // against them.
    unsafe {
        launch!(
            launch,
            step_cubes_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&op.q),
            launch.matrices(&op.k),
            launch.matrices(&op.v).scalar(),
            launch.rows(first_out).scalar(),
            op.sizes(launch, problem)?,
            shares,
            partial.is_some(),
            [launch.elem(out)?, launch.elem(first_out)?],
        );
        if let Some(partial) = &partial {
            launch.regrid(cube_grid(rows))?;
            let (partial, elem) = (launch.matrices(partial).scalar(), launch.elem(out)?);
            launch!(
                launch,
                join_kernel::launch_unchecked,
                partial,
                launch.rows(out).scalar(),
                rows,
                shares,
                elem
            );
        }
    }
    Ok(())
}

/// If `split`, a row of `out` is a share's sums, then its peak and its total.
#[cube(launch_unchecked, address_type = "dynamic")]
fn step_cubes_kernel<E: Numeric, O: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut View<O>,
    sizes: &mut Sizes,
    shares: usize,
    #[comptime] split: bool,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    sizes.verify();
    let unit = UNIT_POS as usize;
    let mut weights = Shared::<[f32]>::new_slice(CUBE_UNITS);
    for task in range_stepped(CUBE_POS, sizes.key_heads * shares * sizes.rows, CUBE_COUNT) {
        // Neighbouring cubes read the same keys.
        let (head, share, row) = (task / sizes.rows / shares, task / sizes.rows % shares, task % sizes.rows);
        let sight = sizes.row_sight(head, row);
        let (query, all) = (sight.query, sight.seen);
        let each = all.div_ceil(shares * CUBE_UNITS) * CUBE_UNITS;
        let seen = min(all, share * each + each);
        let (q_row, k_top, v_top) = (q.start(query), sizes.top::<E>(k, head), sizes.top::<E>(v, head));
        let mut peak = f32::min_value();
        let mut own_total = Sum::<f32, Const<1>>::new(true);
        let mut sums = zeros(OWN);
        let mut carries = Carries::<Const<1>>::new(OWN, true);
        for first in range_stepped(max(share * each, sight.first), seen, CUBE_UNITS) {
            let mut score = minus_infinity();
            if first + unit < seen {
                let product = dot::<E, N>(q, q_row, k, sizes.key_row::<E>(k, k_top, head, first + unit));
                score = sizes.adjust(product * sizes.scale, &sight, first + unit);
            }
            // The barriers in this reduction also keep the last block's weights until all are read.
            let own_peak = Vector::new(max(score, peak));
            let new_peak = team::reduce::<f32, Const<1>>(own_peak, Fold::Max, Team::Cube);
            let (fade, weight) = ((peak - new_peak).exp(), (score - new_peak).exp());
            peak = new_peak;
            own_total.rescale(Vector::new(fade));
            own_total.add(Vector::new(weight));
            weights[unit] = sizes.keep(weight, &sight, first + unit);
            sync_cube();
            #[unroll]
            for own in 0..OWN {
                let col = unit + own * CUBE_UNITS;
                if col < v.len {
                    let mut sum = 0.0f32;
                    for key in 0..min(CUBE_UNITS, seen - first) {
                        sum = fma(
                            weights[key],
                            v.get::<f32>(sizes.key_row::<E>(v, v_top, head, first + key), col),
                            sum,
                        );
                    }
                    sums[own] = fma(sums[own], fade, sum);
                    carries.rescale(own, fade);
                }
            }
            carries.count::<f32>(&mut sums, CUBE_UNITS);
        }
        carries.finish::<f32>(&mut sums);
        let total = team::reduce::<f32, Const<1>>(own_total.value(), Fold::Sum, Team::Cube);
        let to = out.start(query * shares + share);
        let mut factor = sizes.normalizer(&sight, total);
        if unit == 0 {
            sizes.record(&sight, peak, total);
        }
        if comptime!(split) {
            factor = 1.0f32;
            if unit < 2 {
                out.set::<f32>(to, v.len + unit, select(unit == 0, peak, select(all == 0, 1.0f32, total)));
            }
        }
        #[unroll]
        for own in 0..OWN {
            let col = unit + own * CUBE_UNITS;
            if col < v.len {
                out.set::<f32>(to, col, sums[own] * factor);
            }
        }
    }
}

/// A cube takes a row, and weighs its shares by their peaks. One that saw no key has sums of 0 and totals of 1.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_kernel<E: Numeric>(
    partial: &View<f32>,
    out: &mut View<E>,
    rows: usize,
    shares: usize,
    #[define(E)] _elem: ElemType,
) {
    for row in range_stepped(CUBE_POS, rows, CUBE_COUNT) {
        let top = partial.start(row);
        let mut peak = f32::min_value();
        for share in 0..shares {
            peak = max(peak, partial.get::<f32>(top + share * partial.pitch, out.len));
        }
        for col in range_stepped(UNIT_POS as usize, out.len, CUBE_UNITS) {
            let mut sum = 0.0f32;
            let mut total = 0.0f32;
            for share in 0..shares {
                let start = top + share * partial.pitch;
                let fade = (partial.get::<f32>(start, out.len) - peak).exp();
                sum = fma(partial.get::<f32>(start, col), fade, sum);
                total = fma(partial.get::<f32>(start, out.len + 1), fade, total);
            }
            out.set::<f32>(out.start(row), col, sum / total);
        }
    }
}
