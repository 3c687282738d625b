//! Flash attention on Hopper, for heads of up to 128 features.
//!
//! A cube takes 128 queries of one head, 64 for each consumer, and keeps them in its own boxes. Its producer
//! sends blocks of 128 keys and of their values through the ring in turn. Scores never leave the registers:
//! they lie there as operand A of the next matmul must. While the tensor cores multiply one block's weights by its values, a
//! consumer takes the softmax of the next block. The result goes out through the queries' boxes.

use cubecl::prelude::*;
use kiln_launch::{
    Gpu, Launch, MAX_NARROW, MmaInput, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, TileMap,
    TileMapMut, launch, tensor_map::Transfer,
};
use kiln_tile::{
    hopper::{self, GROUP, OWN, Operand, Ring, SIDE, Staging, pair},
    sum::accumulators,
};
use serde::{Deserialize, Serialize};

use super::softmax::Rows;
use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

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
    // The scale is applied after the running max is found.
    if dim > 2
        || problem.packed.is_some()
        || problem.is_elementwise()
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
    let sizes = op.sizes(launch, problem)?;
    // SAFETY: maps keep boxes inside their tensors, and `sizes` is asked only about the queries that it has.
    unsafe {
        launch!(
            launch,
            hopper_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(q?, k?),
            v?,
            hopper::boxes(out).build_mut(launch)?,
            sizes,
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
    sizes: &mut Sizes,
    #[comptime] blocks: Blocks,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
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
    let (start, seen) =
        (sizes.first_by(key_head, top, count), sizes.seen_by(key_head, min(top + height, sizes.queries) - 1));
    // SAFETY: every box that the kernel names is one of `staging`.
    let mut ring = unsafe { Ring::<E>::new(staging) };
    let mut step = 0u32;
    if ring.produces() {
        if ring.become_producer() {
            send_queries::<E>(&mut ring, q, head, top, blocks);
            for first in range_stepped(start, seen, count) {
                send_keys::<E>(&mut ring, k, key_head, first, step, blocks);
                send_values::<E>(&mut ring, v, key_head, first, step + 1, blocks);
                step += 2;
            }
        }
    } else {
        ring.become_consumer();
        let (unit, own_top) = (UNIT_POS as usize % GROUP, top + ring.consumer * SIDE);
        let own_box = comptime!(staging.own_start()) + ring.consumer * dim;
        let mut rows = Rows::new(&*sizes, key_head, own_top, unit);
        let mut scores = Array::<f32>::new(comptime!(blocks.keys * OWN));
        let mut weights = Array::<Vector<E, Const<2>>>::new(comptime!(blocks.keys * OWN / 2));
        let mut acc = accumulators(comptime!(dim * OWN));
        ring.wait_own();
        if start < seen {
            multiply_keys::<E>(&ring, &mut scores, inputs, own_box, step, blocks);
            hopper::finish(&mut scores, 0usize);
            ring.release(step);
            rows.weigh(&*sizes, &mut scores, start);
            Rows::round::<E>(&scores, &mut weights);
            for first in range_stepped(start + count, seen, count) {
                multiply_keys::<E>(&ring, &mut scores, inputs, own_box, step + 2, blocks);
                ring.wait(step + 1);
                multiply_values::<E>(&ring, &mut acc, &weights, v, step + 1, blocks);
                hopper::finish_earlier(&mut scores, comptime!(blocks.keys));
                ring.release(step + 2);
                rows.weigh(&*sizes, &mut scores, first);
                hopper::pin(&mut scores);
                hopper::finish(&mut acc, 0usize);
                hopper::pin(&mut scores);
                ring.release(step + 1);
                rows.rescale(&mut acc);
                Rows::round::<E>(&scores, &mut weights);
                step += 2;
            }
            ring.wait(step + 1);
            if comptime!(sizes.is_ragged) {
                // A cache may hold NaN past its lengths, which a weight of zero would not hide.
                let last = (seen - 1) % count + 1;
                #[unroll]
                for index in 0..comptime!(staging.stage_boxes) {
                    let before = comptime!(index / dim * SIDE);
                    ring.clear_rows(
                        ring.stage(step + 1) + index,
                        max(last, before) - before,
                        comptime!(v.form),
                    );
                }
                ring.publish();
            }
            multiply_values::<E>(&ring, &mut acc, &weights, v, step + 1, blocks);
            hopper::finish(&mut acc, 0usize);
        }

        let factors = rows.finish(sizes, head);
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

/// Waits for the keys of `step`, and starts their product with the queries from box `own_box` on.
#[cube]
fn multiply_keys<E: Numeric>(
    ring: &Ring<E>,
    scores: &mut Array<f32>,
    inputs: &TensorMapInputs<E, E>,
    own_box: usize,
    step: u32,
    #[comptime] blocks: Blocks,
) {
    ring.wait(step);
    #[unroll]
    for chunk in 0..comptime!(blocks.dim) {
        let lhs = Operand::lhs(own_box + chunk, comptime!(inputs.lhs.form.transposed));
        let rhs = Operand::rhs(
            ring.stage(step) + chunk * comptime!(blocks.keys),
            comptime!(inputs.rhs.form.transposed),
        );
        hopper::multiply::<E>(ring, scores, &lhs, &rhs, chunk > 0);
    }
}

/// Starts to add the product with the values of `step`, in a batch for each box of keys.
#[cube]
fn multiply_values<E: Numeric>(
    ring: &Ring<E>,
    acc: &mut Array<f32>,
    weights: &Array<Vector<E, Const<2>>>,
    v: &TileMap<E>,
    step: u32,
    #[comptime] blocks: Blocks,
) {
    #[unroll]
    for chunk in 0..comptime!(blocks.keys) {
        let rhs =
            Operand::rhs(ring.stage(step) + chunk * comptime!(blocks.dim), comptime!(v.form.transposed));
        hopper::multiply_registers::<E>(ring, acc, weights, comptime!(chunk * OWN / 2), &rhs);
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
