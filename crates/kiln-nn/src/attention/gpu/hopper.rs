//! Flash attention on Hopper, for heads of up to 128 features.
//!
//! A cube takes 128 queries of one head, 64 for each consumer, and keeps them in its own boxes. Its producer
//! sends blocks of 128 keys and of their values through the ring in turn. Scores never leave the registers:
//! they lie there as operand A of the next matmul must. The result goes out through the queries' boxes.

use cubecl::prelude::*;
use kiln_launch::{
    Gpu, Launch, MAX_NARROW, MmaInput, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, TileMap,
    TileMapMut, convert, launch, tensor_map::Transfer,
};
use kiln_tile::{
    hopper::{self, GROUP, OWN, Operand, Ring, SIDE, Staging, pair, sum_col, sum_row, two_to_the},
    math::{Fold, across, minus_infinity},
    sum::accumulators,
};
use serde::{Deserialize, Serialize};

use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

/// The units that share a row of accumulators.
const SHARERS: usize = 4;

/// The shape of a cube's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    pub(crate) staging: Staging,
    /// The boxes along a head's features.
    dim: usize,
    /// The boxes along a block of keys.
    keys: usize,
}

pub(crate) fn plan(problem: &Problem, gpu: Gpu) -> Option<Plan<Kernel>> {
    MmaInput::exact(problem.output.dtype).filter(|_| gpu.has_wgmma() && problem.suits_tma)?;
    let dim = problem.dim.max(problem.value_dim).div_ceil(SIDE);
    let (consumers, keys, stages) = (2, 2, 4);
    // The scale is applied after the running max is found, and a cache may hold NaN past its lengths.
    if dim > 2
        || problem.ragged
        || !problem.is_plain()
        || !(problem.scale * std::f32::consts::LOG2_E).is_normal()
        || problem.scale < 0.0
    {
        return None;
    }
    let (stage_boxes, own_boxes) = (keys * dim, consumers * dim);
    let staging = Staging { consumers, cluster: 1, stages, stage_boxes, own_boxes };
    let grid = staging.grid(problem.key_heads * problem.group * problem.queries.div_ceil(consumers * SIDE));
    let plan = Plan { variant: Kernel::Hopper(Blocks { staging, dim, keys }), grid, lanes: 1, scratch: 0 };
    (grid.cubes.saturating_mul(grid.units) <= MAX_NARROW).then_some(plan)
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    blocks: Blocks,
    out: &Tensor,
) -> Result<()> {
    let [q, k, v] = [&op.q, &op.k.transpose(2, 3)?, &op.v]
        .map(|tensor| hopper::boxes(tensor).transfer(Transfer::Hardware).build(launch));
    // SAFETY: the kernel reaches tensors only through maps, which keep boxes inside them.
    unsafe {
        launch!(
            launch,
            hopper_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(q?, k?),
            v?,
            hopper::boxes(out).build_mut(launch)?,
            op.sizes(launch, problem)?,
            blocks,
            launch.elem(out)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn hopper_kernel<E: Numeric>(
    inputs: &TensorMapInputs<E, E>,
    v: &TileMap<E>,
    out: &mut TileMapMut<E>,
    sizes: &Sizes,
    #[comptime] blocks: Blocks,
    #[define(E)] _elem: ElemType,
) {
    let (q, k) = (&inputs.lhs, &inputs.rhs);
    let (staging, dim) = comptime!((blocks.staging, blocks.dim));
    let (height, count) = comptime!((staging.consumers * SIDE, blocks.keys * SIDE));
    // A head's cubes run side by side and share its keys in the cache. Those that see the most go first.
    let stacked = sizes.queries.div_ceil(height);
    let (head, top) = (CUBE_POS / stacked, (stacked - 1 - CUBE_POS % stacked) * height);
    if head >= sizes.key_heads * sizes.group {
        terminate!();
    }
    let key_head = head / sizes.group;
    let seen = sizes.seen_by(key_head, min(top + height, sizes.queries) - 1);
    // SAFETY: every box that the kernel names is one of `staging`.
    let mut ring = unsafe { Ring::<E>::new(staging) };
    let mut step = 0u32;
    if ring.produces() {
        if ring.become_producer() {
            send_queries::<E>(&mut ring, q, head, top, blocks);
            for first in range_stepped(0, seen, count) {
                send_keys::<E>(&mut ring, k, key_head, first, step, blocks);
                send_values::<E>(&mut ring, v, key_head, first, step + 1, blocks);
                step += 2;
            }
        }
    } else {
        ring.become_consumer();
        let (unit, own_top) = (UNIT_POS as usize % GROUP, top + ring.consumer * SIDE);
        let own_box = comptime!(staging.own_start()) + ring.consumer * dim;
        let all_see = sizes.seen_by(key_head, min(own_top, sizes.queries - 1));
        let mut rows = Rows::new(sizes, key_head, own_top, unit);
        let mut scores = Array::<f32>::new(comptime!(blocks.keys * OWN));
        let mut weights = Array::<Vector<E, Const<2>>>::new(comptime!(blocks.keys * OWN / 2));
        let mut acc = accumulators(comptime!(dim * OWN));
        ring.wait_own();
        for first in range_stepped(0, seen, count) {
            ring.wait(step);
            #[unroll]
            for chunk in 0..dim {
                let lhs = Operand::lhs(own_box + chunk, comptime!(q.form.transposed));
                let rhs = Operand::rhs(
                    ring.stage(step) + chunk * comptime!(blocks.keys),
                    comptime!(k.form.transposed),
                );
                hopper::multiply::<E>(&ring, &mut scores, &lhs, &rhs, chunk > 0);
            }
            hopper::finish(&mut scores, 0usize);
            ring.release(step);

            if first + count > all_see {
                rows.mask(&mut scores, first, unit);
            }
            rows.weigh::<E>(&scores, &mut weights, &mut acc, sizes.scale * std::f32::consts::LOG2_E);

            ring.wait(step + 1);
            #[unroll]
            for chunk in 0..comptime!(blocks.keys) {
                let rhs = Operand::rhs(ring.stage(step + 1) + chunk * dim, comptime!(v.form.transposed));
                hopper::multiply_registers::<E>(&ring, &mut acc, &weights, comptime!(chunk * OWN / 2), &rhs);
            }
            hopper::finish(&mut acc, 0usize);
            ring.release(step + 1);
            step += 2;
        }

        let factors = rows.normalizers();
        ring.reserve();
        #[unroll]
        for chunk in 0..dim {
            #[unroll]
            for at in 0..OWN / 2 {
                let values = pair(&acc, chunk * OWN + 2 * at) * Vector::new(factors[at % 2]);
                ring.put(own_box + chunk, 2 * at, values, comptime!(out.form));
            }
            let at = out.matrix(head, own_top, chunk * SIDE);
            ring.store(own_box + chunk, out, at);
        }
    }
    ring.close();
}

/// The state of the softmax in the two rows that a unit has accumulators of.
#[derive(CubeType)]
struct Rows {
    seen: Array<usize>,
    row_maxes: Array<f32>,
    /// This unit's part of the denominators.
    denominators: Array<f32>,
}

#[cube]
impl Rows {
    fn new(sizes: &Sizes, key_head: usize, top: usize, unit: usize) -> Rows {
        let mut rows = Rows {
            seen: Array::<usize>::new(2usize),
            row_maxes: Array::<f32>::new(2usize),
            denominators: accumulators(2usize),
        };
        #[unroll]
        for row in 0..2usize {
            rows.seen[row] = sizes.seen_by(key_head, min(top + sum_row(unit, 2 * row), sizes.queries - 1));
            rows.row_maxes[row] = f32::min_value();
        }
        rows
    }

    /// Hides the keys, from number `first` on, that a row does not see.
    fn mask(&self, scores: &mut Array<f32>, first: usize, unit: usize) {
        #[unroll]
        for at in 0..scores.len() {
            scores[at] =
                select(first + sum_col(unit, at) < self.seen[at / 2 % 2], scores[at], minus_infinity());
        }
    }

    /// Turns scores into weights, and rescales what has been summed so far to the new running maxes. `scale` is for
    /// powers of two. Folding it into one multiply-add with the running max would overflow for large scores.
    fn weigh<E: Numeric>(
        &mut self,
        scores: &Array<f32>,
        weights: &mut Array<Vector<E, Const<2>>>,
        acc: &mut Array<f32>,
        scale: f32,
    ) {
        let (keys, cols) = (scores.len(), acc.len());
        #[unroll]
        for row in 0..2usize {
            let mut highest = minus_infinity();
            #[unroll]
            for at in 0..comptime!(keys / 2) {
                highest = max(highest, scores[at / 2 * 4 + 2 * row + at % 2]);
            }
            let row_max = max(self.row_maxes[row], across(highest, SHARERS, Fold::Max));
            let rescale_by = two_to_the((self.row_maxes[row] - row_max) * scale);
            let mut denominator = 0.0f32;
            #[unroll]
            for at in 0..comptime!(keys / 4) {
                let mut two = Vector::<f32, Const<2>>::empty();
                #[unroll]
                for lane in 0..2usize {
                    let weight = two_to_the((scores[4 * at + 2 * row + lane] - row_max) * scale);
                    denominator += weight;
                    two.insert(lane, weight);
                }
                weights[2 * at + row] = convert::<f32, E, Const<2>>(two);
            }
            #[unroll]
            for at in 0..comptime!(cols / 2) {
                acc[at / 2 * 4 + 2 * row + at % 2] *= rescale_by;
            }
            self.row_maxes[row] = row_max;
            self.denominators[row] = fma(self.denominators[row], rescale_by, denominator);
        }
    }

    /// What each row's accumulators are multiplied by in the end.
    fn normalizers(&self) -> Array<f32> {
        let mut factors = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            factors[row] = select(
                self.seen[row] == 0,
                0.0f32,
                1.0f32 / across(self.denominators[row], SHARERS, Fold::Sum),
            );
        }
        factors
    }
}

#[cube]
fn send_queries<E: Numeric>(
    ring: &mut Ring<E>,
    q: &TileMap<E>,
    head: usize,
    top: usize,
    #[comptime] blocks: Blocks,
) {
    #[unroll]
    for index in 0..comptime!(blocks.staging.own_boxes) {
        let (row, col) = comptime!((index / blocks.dim * SIDE, index % blocks.dim * SIDE));
        ring.load_own(index, q, q.matrix(head, top + row, col.runtime()));
    }
}

/// The boxes of one chunk of the features lie side by side, since the scores run across the keys.
#[cube]
fn send_keys<E: Numeric>(
    ring: &mut Ring<E>,
    k: &TileMap<E>,
    head: usize,
    first: usize,
    step: u32,
    #[comptime] blocks: Blocks,
) {
    ring.acquire(step);
    #[unroll]
    for index in 0..comptime!(blocks.staging.stage_boxes) {
        let (feature, key) = comptime!((index / blocks.keys * SIDE, index % blocks.keys * SIDE));
        ring.load(step, index, k, k.matrix(head, feature.runtime(), first + key));
    }
}

/// The boxes of one chunk of the keys lie side by side, since the accumulators run across the features.
#[cube]
fn send_values<E: Numeric>(
    ring: &mut Ring<E>,
    v: &TileMap<E>,
    head: usize,
    first: usize,
    step: u32,
    #[comptime] blocks: Blocks,
) {
    ring.acquire(step);
    #[unroll]
    for index in 0..comptime!(blocks.staging.stage_boxes) {
        let (key, feature) = comptime!((index / blocks.dim * SIDE, index % blocks.dim * SIDE));
        ring.load(step, index, v, v.matrix(head, first + key, feature.runtime()));
    }
}
