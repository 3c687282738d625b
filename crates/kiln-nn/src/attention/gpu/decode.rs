//! Attention on any GPU, a query at a time: the shape of decoding.
//!
//! A cube takes a row. In each block of keys, a unit first scores one key, and puts its weight in
//! shared memory; then it adds up the same one or two features of every value, in registers.
//!
//! Where rows are too few to fill the GPU, each row's keys are split among cubes, and a second kernel joins
//! their results.

use cubecl::prelude::*;
use kiln_launch::{Device, Gpu, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{Fold, minus_infinity},
    spread::{CUBE_UNITS, cube_grid},
    sum::{Carries, Sum, accumulators},
    team::{self, Team},
};

use crate::attention::{Attention, Kernel, MAX_HEAD_DIM, Problem, cpu::decode::dot, mask::Sizes};

/// The features that a unit adds up.
const OWN: usize = MAX_HEAD_DIM / CUBE_UNITS;

/// The fewest keys in a KV split, and the most splits.
const LEAST_KEYS: usize = CUBE_UNITS;
const MAX_SPLITS: usize = 128;

pub(crate) fn plans(problem: &Problem, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
    let rows = problem.key_heads * problem.rows();
    let plan = |splits: usize| Plan {
        variant: Kernel::StepCubes { splits },
        grid: cube_grid(rows * splits),
        lanes: device.lanes_of(problem.output.dtype),
        scratch: if splits > 1 { rows * splits * (problem.value_dim + 2) } else { 0 },
    };
    let splits = (8 * gpu.multiprocessors / rows.max(1)).min(problem.keys / LEAST_KEYS).min(MAX_SPLITS);
    (splits > 1 && problem.is_plain()).then_some(splits).into_iter().chain([1]).map(plan).collect()
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    splits: usize,
    out: &Tensor,
) -> Result<()> {
    let rows = problem.key_heads * problem.rows();
    let partial =
        (splits > 1).then(|| launch.scratch_tensor(&[rows, splits, problem.value_dim + 2])).transpose()?;
    let first_out = partial.as_ref().unwrap_or(out);
    let sizes = op.sizes(launch, problem)?;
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
            launch.rows_mut(first_out)?.scalar(),
            sizes,
            splits,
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
                launch.rows_mut(out)?.scalar(),
                rows,
                splits,
                elem
            );
        }
    }
    Ok(())
}

/// If `split`, a row of `out` is one KV split's accumulators, then its running max and its denominator.
#[cube(launch_unchecked, address_type = "dynamic")]
fn step_cubes_kernel<E: Numeric, O: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut ViewMut<O>,
    sizes: &mut Sizes,
    splits: usize,
    #[comptime] split: bool,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    sizes.verify();
    let unit = UNIT_POS as usize;
    let mut weights = Shared::<[f32]>::new_slice(CUBE_UNITS);
    for task in range_stepped(CUBE_POS, sizes.key_heads * splits * sizes.rows, CUBE_COUNT) {
        // Neighbouring cubes read the same keys.
        let (head, kv_split, row) =
            (task / sizes.rows / splits, task / sizes.rows % splits, task % sizes.rows);
        let visible = sizes.row_visible(head, row);
        let (query, all) = (visible.query, visible.seen);
        let each = all.div_ceil(splits * CUBE_UNITS) * CUBE_UNITS;
        let seen = min(all, kv_split * each + each);
        let (q_row, k_top, v_top) = (q.start(query), sizes.top::<E>(k, head), sizes.top::<E>(v, head));
        let mut row_max = f32::min_value();
        let mut own_denominator = Sum::<f32, Const<1>>::new(true);
        let mut acc = accumulators(OWN);
        let mut carries = Carries::<Const<1>>::new(OWN, true);
        for first in range_stepped(max(kv_split * each, visible.first), seen, CUBE_UNITS) {
            // A block that is wholly hidden has no keys.
            let (position, last) = (row / sizes.group, min(first + CUBE_UNITS, seen));
            let count = select(sizes.is_live(head, position, position, first, last), last - first, 0usize);
            let mut score = minus_infinity();
            if unit < count {
                let qk = dot::<E, N>(q, q_row, k, sizes.key_row::<E>(k, k_top, head, first + unit));
                score = sizes.adjust(qk * sizes.scale, &visible, first + unit);
            }
            // The barriers in this reduction also keep the last block's weights until all are read.
            let own_max = Vector::new(max(score, row_max));
            let new_max = team::reduce::<f32, Const<1>>(own_max, Fold::Max, Team::Cube);
            let (rescale_by, weight) = ((row_max - new_max).exp(), (score - new_max).exp());
            row_max = new_max;
            own_denominator.rescale(Vector::new(rescale_by));
            own_denominator.add(Vector::new(weight));
            weights[unit] = sizes.keep(weight, &visible, first + unit);
            sync_cube();
            #[unroll]
            for own in 0..OWN {
                let col = unit + own * CUBE_UNITS;
                if col < v.len {
                    let mut sum = 0.0f32;
                    for key in 0..count {
                        sum = fma(
                            weights[key],
                            v.get::<f32>(sizes.key_row::<E>(v, v_top, head, first + key), col),
                            sum,
                        );
                    }
                    acc[own] = fma(acc[own], rescale_by, sum);
                    carries.rescale(own, rescale_by);
                }
            }
            carries.count::<f32>(&mut acc, CUBE_UNITS);
        }
        carries.finish::<f32>(&mut acc);
        let denominator = team::reduce::<f32, Const<1>>(own_denominator.value(), Fold::Sum, Team::Cube);
        let to = out.start(query * splits + kv_split);
        let mut factor = sizes.normalizer(&visible, denominator);
        if unit == 0 {
            sizes.record(&visible, row_max, denominator);
        }
        if comptime!(split) {
            factor = 1.0f32;
            if unit < 2 {
                out.set::<f32>(
                    to,
                    v.len + unit,
                    select(unit == 0, row_max, select(all == 0, 1.0f32, denominator)),
                );
            }
        }
        #[unroll]
        for own in 0..OWN {
            let col = unit + own * CUBE_UNITS;
            if col < v.len {
                out.set::<f32>(to, col, acc[own] * factor);
            }
        }
    }
}

/// A cube takes a row, and weighs its KV splits by their running maxes. One that saw no key has accumulators of 0 and
/// denominators of 1.
#[cube(launch_unchecked, address_type = "dynamic")]
fn join_kernel<E: Numeric>(
    partial: &View<f32>,
    out: &mut ViewMut<E>,
    rows: usize,
    splits: usize,
    #[define(E)] _elem: ElemType,
) {
    for row in range_stepped(CUBE_POS, rows, CUBE_COUNT) {
        let top = partial.start(row);
        let mut row_max = f32::min_value();
        for kv_split in 0..splits {
            row_max = max(row_max, partial.get::<f32>(top + kv_split * partial.pitch, out.len));
        }
        for col in range_stepped(UNIT_POS as usize, out.len, CUBE_UNITS) {
            let mut sum = 0.0f32;
            let mut denominator = 0.0f32;
            for kv_split in 0..splits {
                let start = top + kv_split * partial.pitch;
                let rescale_by = (partial.get::<f32>(start, out.len) - row_max).exp();
                sum = fma(partial.get::<f32>(start, col), rescale_by, sum);
                denominator = fma(partial.get::<f32>(start, out.len + 1), rescale_by, denominator);
            }
            out.set::<f32>(out.start(row), col, sum / denominator);
        }
    }
}
