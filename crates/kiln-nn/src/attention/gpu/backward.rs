//! The gradients of attention on tensor cores, with no scores in memory.
//!
//! One kernel takes tiles of queries. It passes over their keys once for the softmax's statistics, and again for `grad_q`. A second
//! takes tiles of keys, and passes over the queries of their whole group for `grad_k` and `grad_v`. Each result so has one writer,
//! and is the same on every run.
//!
//! In a long row, the weights and the gradient of the scores are below the range of `f16`. So for that type they are scaled up before
//! they are rounded: the weights by a constant, and the gradient by the running max of its size.

use cubecl::prelude::*;
use kiln_launch::{
    DType, Device, DeviceKind, Launch, Result, Tensor, TensorMapInputs, TileMapMut, View, ViewMut, launch,
};
use kiln_tile::{lang::*, mma::AMPERE};

use super::{
    scores::Scores,
    tiles::{mma_sizes, padded},
};
use crate::attention::{Attention, Problem, mask::Sizes};

/// The statistics of a query, which are the rows of a matrix: its greatest score, one over its denominator, and the mean gradient of
/// its weights.
const MAX: usize = 0;
const INVERSE: usize = 1;
const MEAN: usize = 2;

/// What the largest operand becomes in `f16`, and where the running max starts.
const TOP: f32 = 32768.0;
const LEAST_MAX: f32 = 1e-30;

/// The sizes of both kernels, if they can run `problem`.
pub(crate) fn sizes(problem: &Problem, device: &Device) -> Option<TileSizes> {
    let DeviceKind::Gpu(gpu) = device.kind else { return None };
    let suits = problem.mods.is_none() && problem.suits_tensor_cores(problem.keys.max(problem.rows()));
    let sizes = mma_sizes(problem, device, gpu)
        .filter(|_| suits && problem.output.numel() > 0 && problem.keys > 0)?;
    // A step holds the scores and their gradient, beside two accumulators.
    let is_light = problem.has_plain_scores() && problem.dim.max(problem.value_dim) <= 64;
    Some(TileSizes { depth: if is_light { 32 } else { 16 }, stages: 3, ..sizes })
}

/// For each launch of the second kernel, whether it makes `grad_k` and `grad_v`. Two wide accumulators leave few registers.
fn passes(problem: &Problem, device: &Device) -> &'static [[bool; 2]] {
    let is_lean = problem.has_plain_scores() && device.capability() >= Some(AMPERE);
    if is_lean || padded(problem.dim) + padded(problem.value_dim) <= 128 {
        &[[true; 2]]
    } else {
        &[[true, false], [false, true]]
    }
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    grad: &Tensor,
    tile: TileSizes,
) -> Result<()> {
    let (outs, heads) = (launch.outputs(), problem.key_heads * problem.group);
    let statistics = launch.temporary(&[heads, 3, problem.queries], DType::F32)?;
    let (widths, elem) = ([padded(problem.dim), padded(problem.value_dim)], launch.elem(grad)?);
    let is_f16 = grad.dtype() == DType::F16;
    let start = |launch: &mut Launch, tiles: usize| {
        launch.replan(&tile.plan(tiles, launch.device()).expect("every GPU has cubes of this size"))?;
        let (sizes, cut) = (op.sizes_with(launch, problem, None, None)?, tile.cut_for(launch, 0)?);
        Result::Ok((launch.maps(&op.q, &op.k)?, launch.maps(grad, &op.v)?, sizes, cut))
    };
    // SAFETY: blocks stay inside their maps, and `sizes` and `statistics` are asked only about the queries and keys that they have.
    unsafe {
        let (qk, gv, sizes, cut) = start(launch, heads * problem.queries.div_ceil(tile.rows))?;
        let (grad_q, written) = (launch.map_mut(&outs[0])?, launch.matrices_mut(&statistics)?.scalar());
        launch!(
            launch,
            queries_kernel::launch_unchecked,
            qk,
            gv,
            grad_q,
            written,
            sizes,
            cut,
            widths,
            is_f16,
            elem
        );
        for &wanted in passes(problem, launch.device()) {
            let (qk, gv, sizes, cut) = start(launch, problem.key_heads * problem.keys.div_ceil(tile.rows))?;
            let (grad_k, grad_v, read) =
                (launch.map_mut(&outs[1])?, launch.map_mut(&outs[2])?, launch.matrices(&statistics).scalar());
            launch!(
                launch,
                keys_kernel::launch_unchecked,
                qk,
                gv,
                read,
                grad_k,
                grad_v,
                sizes,
                cut,
                wanted,
                widths,
                is_f16,
                elem
            );
        }
    }
    Ok(())
}

/// The gradient of the scaled `products`, given their `weights` and the gradient of those, less its mean.
#[cube]
fn slopes(sizes: &Sizes, products: Block, weights: Block, centred: Block) -> Block {
    if comptime!(sizes.is_capped) {
        let bent = (products * sizes.scale * (1.0f32 / sizes.cap())).tanh();
        weights * centred * (-bent * bent + 1.0f32)
    } else {
        weights * centred
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn queries_kernel<E: Numeric>(
    qk: &TensorMapInputs<E>,
    gv: &TensorMapInputs<E>,
    grad_q: &mut TileMapMut<E>,
    statistics: &mut ViewMut<f32>,
    sizes: &mut Sizes,
    cut: &Cut,
    #[comptime] widths: [usize; 2],
    #[comptime] is_f16: bool,
    #[define(E)] _elem: ElemType,
) {
    let (features, values) =
        (cut.first(comptime!(widths[0]), qk.lhs.cols()), cut.first(comptime!(widths[1]), gv.lhs.cols()));
    for at in grad_q.tiles(cut) {
        let key_head = at.matrix / sizes.group;
        let (first, seen) =
            (sizes.first_by(key_head, at.rows.start(), 1usize), sizes.seen_by(key_head, at.rows.end() - 1));
        let (q, grad) = (qk.lhs.load(at.rows, features), gv.lhs.load(at.rows, values));
        let mut row_max = Block::column(at.rows, f32::min_value());
        let (mut denominator, mut total) = (Block::column(at.rows, 0.0f32), Block::column(at.rows, 0.0f32));
        for keys in cut.steps(seen).from_index(first) {
            let place = Scores { head: at.matrix, queries: at.rows, keys, transposed: false };
            let scores = place.of(sizes, q.dot(qk.rhs.load_from(key_head, keys, features).transpose()));
            let grads = place.kept(&*sizes, grad.dot(gv.rhs.load_from(key_head, keys, values).transpose()));
            let new_max = row_max.maximum(scores.row_max());
            let (rescale, weights) = ((row_max - new_max).fast_exp(), (scores - new_max).fast_exp());
            denominator *= rescale;
            denominator += weights.row_sum();
            total *= rescale;
            total += (weights * grads).row_sum();
            row_max = new_max;
        }
        let inverse = denominator.map::<f32>(|denominator, row, _| {
            sizes.inverse(&sizes.visible(key_head, row, at.matrix * sizes.queries + row), denominator)
        });
        let mean = total * inverse;
        record(statistics, at.matrix, MAX, row_max);
        record(statistics, at.matrix, INVERSE, inverse);
        record(statistics, at.matrix, MEAN, mean);
        let mut sum = Block::zeros(at.rows, features);
        let mut max_size = Block::column(at.rows, LEAST_MAX);
        for keys in cut.steps(seen).from_index(first) {
            let place = Scores { head: at.matrix, queries: at.rows, keys, transposed: false };
            let k = qk.rhs.load_from(key_head, keys, features);
            let products = q.dot(k.transpose());
            let weights = (place.of(sizes, products) - row_max).fast_exp() * inverse;
            let grads = place.kept(&*sizes, grad.dot(gv.rhs.load_from(key_head, keys, values).transpose()));
            let slopes = slopes(&*sizes, products, weights, grads - mean);
            if is_f16 {
                let new_max = max_size.maximum(slopes.abs().row_max());
                sum *= max_size / new_max;
                sum += (slopes * gain(new_max)).round_to::<E>().dot(k);
                max_size = new_max;
            } else {
                sum += slopes.round_to::<E>().dot(k);
            }
        }
        grad_q.store(at.rows, features, unscaled(sum, max_size, is_f16) * (sizes.scale * sizes.boost()));
    }
}

#[cube]
fn gain(max_size: Block) -> Block {
    max_size.map::<f32>(|size, _, _| TOP / size)
}

#[cube]
fn unscaled(sum: Block, max_size: Block, #[comptime] is_f16: bool) -> Block {
    if is_f16 { sum * (max_size * (1.0f32 / TOP)) } else { sum }
}

#[cube]
fn record(statistics: &mut ViewMut<f32>, head: usize, #[comptime] row: usize, column: Block) {
    let start = statistics.start(head) + row * statistics.pitch;
    for cell in column.cells::<Const<1>>() {
        statistics.store::<f32, Const<1>>(start, cell.row, cell.values);
    }
}

#[cube]
fn recalled(statistics: &View<f32>, head: usize, #[comptime] row: usize, queries: Extent) -> Block {
    let start = statistics.start(head) + row * statistics.pitch;
    Block::row(queries, 0.0f32).map::<f32>(|_, _, query| statistics.get::<f32>(start, query))
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn keys_kernel<E: Numeric>(
    qk: &TensorMapInputs<E>,
    gv: &TensorMapInputs<E>,
    statistics: &View<f32>,
    grad_k: &mut TileMapMut<E>,
    grad_v: &mut TileMapMut<E>,
    sizes: &mut Sizes,
    cut: &Cut,
    #[comptime] wanted: [bool; 2],
    #[comptime] widths: [usize; 2],
    #[comptime] is_f16: bool,
    #[define(E)] _elem: ElemType,
) {
    let (features, values) =
        (cut.first(comptime!(widths[0]), qk.lhs.cols()), cut.first(comptime!(widths[1]), gv.lhs.cols()));
    for at in grad_k.tiles(cut) {
        let (first, end) = sizes.watchers(at.matrix, at.rows.start(), at.rows.end());
        let (k, v) = (qk.rhs.load(at.rows, features), gv.rhs.load(at.rows, values));
        let (mut key_sum, mut value_sum) = (Block::zeros(at.rows, features), Block::zeros(at.rows, values));
        let mut max_size = Block::column(at.rows, LEAST_MAX);
        let weight_gain = comptime!(if is_f16 { TOP } else { 1.0 });
        for member in cut.single_steps(sizes.group) {
            let head = at.matrix * sizes.group + member.start();
            for queries in cut.steps(end).from_index(first) {
                let place = Scores { head, queries, keys: at.rows, transposed: true };
                let (q, grad) =
                    (qk.lhs.load_from(head, queries, features), gv.lhs.load_from(head, queries, values));
                let products = k.dot(q.transpose());
                let weights = (place.of(sizes, products) - recalled(statistics, head, MAX, queries))
                    .fast_exp()
                    * recalled(statistics, head, INVERSE, queries);
                if comptime!(wanted[1]) {
                    value_sum += (place.kept(&*sizes, weights) * weight_gain).round_to::<E>().dot(grad);
                }
                if comptime!(wanted[0]) {
                    let centred = place.kept(&*sizes, v.dot(grad.transpose()))
                        - recalled(statistics, head, MEAN, queries);
                    let slopes = slopes(&*sizes, products, weights, centred);
                    if is_f16 {
                        let new_max = max_size.maximum(slopes.abs().row_max());
                        key_sum *= max_size / new_max;
                        key_sum += (slopes * gain(new_max)).round_to::<E>().dot(q);
                        max_size = new_max;
                    } else {
                        key_sum += slopes.round_to::<E>().dot(q);
                    }
                }
            }
        }
        if comptime!(wanted[0]) {
            grad_k.store(
                at.rows,
                features,
                unscaled(key_sum, max_size, is_f16) * (sizes.scale * sizes.boost()),
            );
        }
        if comptime!(wanted[1]) {
            grad_v.store(at.rows, values, value_sum * (sizes.boost() / weight_gain));
        }
    }
}
