//! The gradients of attention in tiles, with no scores in memory.
//!
//! One kernel takes tiles of queries. It passes over their keys once for the softmax's statistics, unless those are saved, and again for `grad_q`. A second
//! takes tiles of keys, and passes over the queries of their whole group for `grad_k` and `grad_v`. Each result so has one writer,
//! and is the same on every run.
//!
//! In a long row, the weights and the gradient of the scores are below the range of `f16`. So for tensor cores of that type they are scaled up before
//! they are rounded: the weights by a constant, and the gradient by the running max of its size.

use cubecl::prelude::*;
use kiln_launch::{
    DType, Device, DeviceKind, Launch, Result, Tensor, TensorMapInputs, TileMapMut, View, ViewMut, launch,
};
use kiln_tile::{lang::*, mma::AMPERE};

use super::{
    Call,
    statistics::{INVERSE, MAX, MEAN},
};
use crate::attention::{
    Problem,
    gpu::{
        scores::Scores,
        strip::{Strip, strips},
        tiles::{self, padded},
    },
    mask::Sizes,
};

/// What the largest operand becomes in `f16`, and where the running max starts.
const TOP: f32 = 32768.0;
const LEAST_MAX: f32 = 1e-30;

/// Below the sum of the weights of any query that has seen a key.
const LEAST_SUM: f32 = 0.5;

/// The sizes of both kernels without tensor cores. On a GPU, wide heads are cut into tiles, and each computes the scores.
pub(crate) fn fma_sizes(problem: &Problem, device: &Device) -> TileSizes {
    let width = padded(problem.dim.max(problem.value_dim));
    match device.kind {
        DeviceKind::Cpu(_) => {
            TileSizes { hardware: Hardware::Cpu, rows: 64, depth: 64, ..TileSizes::DEFAULT }
        }
        DeviceKind::Gpu(_) => {
            TileSizes { rows: 32, cols: if width > 64 { 64 } else { 0 }, depth: 16, ..TileSizes::DEFAULT }
        }
    }
}

/// Those on tensor cores, if they can run `problem`.
pub(crate) fn mma_sizes(problem: &Problem, device: &Device) -> Option<TileSizes> {
    let DeviceKind::Gpu(gpu) = device.kind else { return None };
    let suits = problem.mods.is_none() && problem.suits_tensor_cores(problem.keys.max(problem.rows()));
    let sizes = tiles::mma_sizes(problem, device, gpu)
        .filter(|_| suits && problem.output.numel() > 0 && problem.keys > 0)?;
    // A step holds the scores and their gradient, beside two accumulators.
    let is_light = problem.has_plain_scores() && problem.dim.max(problem.value_dim) <= 64;
    Some(TileSizes { depth: if is_light { 32 } else { 16 }, stages: 3, ..sizes })
}

/// For each launch of the second kernel, whether it makes `grad_k` and `grad_v`. Two wide accumulators leave few registers.
fn passes(problem: &Problem, device: &Device) -> &'static [[bool; 2]] {
    let is_lean = problem.has_plain_scores() && device.capability() >= Some(AMPERE);
    if is_lean
        || matches!(device.kind, DeviceKind::Cpu(_))
        || padded(problem.dim) + padded(problem.value_dim) <= 128
    {
        &[[true; 2]]
    } else {
        &[[true, false], [false, true]]
    }
}

/// What both kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    /// Those of the keys and of the values.
    widths: [usize; 2],
    tensor_cores: bool,
    /// Whether operands are scaled into the range of `f16`.
    scales: bool,
}

impl Call<'_> {
    pub(super) fn in_tiles(
        &self,
        launch: &mut Launch,
        statistics: &Tensor,
        tile: TileSizes,
        tensor_cores: bool,
    ) -> Result<()> {
        let (Self { forward, problem, grad, outs, .. }, elem) = (self, launch.elem(&self.grad)?);
        let widths = [padded(problem.dim), padded(problem.value_dim)];
        let form = Form { widths, tensor_cores, scales: tensor_cores && grad.dtype() == DType::F16 };
        let across = if tile.cols == 0 { 1 } else { problem.dim.max(problem.value_dim).div_ceil(tile.cols) };
        let start = |launch: &mut Launch, matrices: usize, len: usize| {
            let plan = tile.plan(matrices * problem.tiles(len, tile.rows) * across, launch.device());
            launch.replan(&plan.expect("every device has teams of this size"))?;
            let terms = if tensor_cores { 0 } else { problem.keys.max(problem.rows()) };
            let (sizes, cut) =
                (forward.sizes_with(launch, problem, None, None)?, tile.cut_for(launch, terms)?);
            Result::Ok((
                launch.maps(&forward.q, &forward.k)?,
                launch.maps(grad, &forward.v)?,
                sizes,
                cut.tensor_cores(tensor_cores),
            ))
        };
        let map = |launch: &Launch, out: Option<&Tensor>| out.map(|out| launch.map_mut(out)).transpose();
        // SAFETY: blocks stay inside their maps, and `sizes` and `statistics` are asked only about the queries and keys that they have.
        unsafe {
            if outs[0].is_some() || self.saved.is_none() {
                let (qk, gv, sizes, cut) = start(launch, problem.key_heads * problem.group, problem.queries)?;
                let (grad_q, statistics) =
                    (map(launch, outs[0].as_ref())?.into(), launch.matrices_mut(statistics)?.scalar());
                let is_saved = self.saved.is_some();
                launch!(
                    launch,
                    queries_kernel::launch_unchecked,
                    qk,
                    gv,
                    grad_q,
                    statistics,
                    sizes,
                    cut,
                    is_saved,
                    form,
                    elem
                );
            }
            for pass in passes(problem, launch.device()) {
                let [grad_k, grad_v] = [0, 1].map(|at| outs[1 + at].as_ref().filter(|_| pass[at]));
                let wanted = [grad_k.is_some(), grad_v.is_some()];
                if wanted.contains(&true) {
                    let (qk, gv, sizes, cut) = start(launch, problem.key_heads, problem.keys)?;
                    let (grad_k, grad_v) = (map(launch, grad_k)?.into(), map(launch, grad_v)?.into());
                    let read = launch.matrices(statistics).scalar();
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
                        form,
                        elem
                    );
                }
            }
        }
        Ok(())
    }
}

/// Those of `all` features that the tile has sums of.
#[cube]
fn part(cut: &Cut, at: &At, all: Extent) -> Extent {
    if comptime!(cut.sizes.cols > 0) { at.cols } else { all }
}

#[cube]
fn operand<E: Numeric>(block: Block, #[comptime] form: Form) -> Block {
    if comptime!(form.tensor_cores) { block.round_to::<E>() } else { block }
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
    grad_q: &mut ComptimeOption<TileMapMut<E>>,
    statistics: &mut ViewMut<f32>,
    sizes: &mut Sizes,
    cut: &Cut,
    #[comptime] is_saved: bool,
    #[comptime] form: Form,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let (features, values) = (
        cut.first(comptime!(form.widths[0]), qk.lhs.cols()),
        cut.first(comptime!(form.widths[1]), gv.lhs.cols()),
    );
    for at in strips(&*sizes, cut, sizes.key_heads * sizes.group, sizes.queries, qk.lhs.cols()) {
        let strip = Strip::queries(&*sizes, cut, &at);
        let (head, key_head, rows) = (strip.matrix, strip.key_head, strip.rows);
        let matrix = head / sizes.group;
        let (q, grad) = (qk.lhs.load_from(head, rows, features), gv.lhs.load_from(head, rows, values));
        let (row_max, inverse, mean) = if is_saved {
            (
                saved(&*statistics, head, MAX, rows),
                saved(&*statistics, head, INVERSE, rows),
                saved(&*statistics, head, MEAN, rows),
            )
        } else {
            let mut row_max = Block::column(rows, f32::min_value());
            let (mut denominator, mut total) = (Block::column(rows, 0.0f32), Block::column(rows, 0.0f32));
            // The mean's rounding would reach every key with one sign. So `total` is of the distances from an estimate of it.
            let mut estimate = Block::column(rows, 0.0f32);
            for keys in strip.key_steps(&*sizes, cut) {
                let place = Scores { key_head, head, queries: rows, keys, transposed: false };
                let scores = place.of(sizes, q.dot(qk.rhs.load_from(matrix, keys, features).transpose()));
                let grads = place.kept(&*sizes, grad.dot(gv.rhs.load_from(matrix, keys, values).transpose()));
                let new_max = row_max.maximum(scores.row_max());
                let (rescale, weights) = ((row_max - new_max).fast_exp(), (scores - new_max).fast_exp());
                denominator *= rescale;
                let added = weights.row_sum();
                let moved = estimate
                    + (weights * (grads - estimate)).row_sum() / (denominator + added).maximum(LEAST_SUM);
                total *= rescale;
                total += denominator * (estimate - moved) + (weights * (grads - moved)).row_sum();
                estimate = moved;
                denominator += added;
                row_max = new_max;
            }
            if comptime!(sizes.has_sinks) {
                total += estimate * denominator;
                estimate = Block::column(rows, 0.0f32);
                denominator += strip.sink_weights(&*sizes, row_max);
            }
            let inverse = denominator.map::<f32>(|denominator, row, _| {
                sizes.inverse(&sizes.visible(key_head, row, head * sizes.queries + row), denominator)
            });
            let mean = estimate + total * inverse;
            record(statistics, head, MAX, row_max, at.cols);
            record(statistics, head, INVERSE, inverse, at.cols);
            record(statistics, head, MEAN, mean, at.cols);
            (row_max, inverse, mean)
        };
        #[comptime]
        if let ComptimeOption::Some(grad_q) = grad_q {
            let own = part(cut, &at, features);
            let mut sum = Block::zeros(rows, own);
            let mut max_size = Block::column(rows, LEAST_MAX);
            for keys in strip.key_steps(&*sizes, cut) {
                let place = Scores { key_head, head, queries: rows, keys, transposed: false };
                let k = qk.rhs.load_from(matrix, keys, features);
                let products = q.dot(k.transpose());
                let weights = (place.of(sizes, products) - row_max).fast_exp() * inverse;
                let grads = place.kept(&*sizes, grad.dot(gv.rhs.load_from(matrix, keys, values).transpose()));
                let slopes = slopes(&*sizes, products, weights, grads - mean);
                let k = if comptime!(cut.sizes.cols > 0) { qk.rhs.load_from(matrix, keys, own) } else { k };
                if comptime!(form.scales) {
                    let new_max = max_size.maximum(slopes.abs().row_max());
                    sum *= max_size / new_max;
                    sum += (slopes * gain(new_max)).round_to::<E>().dot(k);
                    max_size = new_max;
                } else {
                    sum += operand::<E>(slopes, form).dot(k);
                }
            }
            grad_q.store_to(head, rows, own, unscaled(sum, max_size, form) * (sizes.scale * sizes.boost()));
        }
    }
}

#[cube]
fn gain(max_size: Block) -> Block {
    max_size.map::<f32>(|size, _, _| TOP / size)
}

#[cube]
fn unscaled(sum: Block, max_size: Block, #[comptime] form: Form) -> Block {
    if comptime!(form.scales) { sum * (max_size * (1.0f32 / TOP)) } else { sum }
}

/// The first tile across writes it.
#[cube]
fn record(statistics: &mut ViewMut<f32>, head: usize, #[comptime] row: usize, column: Block, cols: Extent) {
    let start = statistics.start(head) + row * statistics.pitch;
    for cell in column.cells::<Const<1>>() {
        if cols.start() == 0 {
            statistics.store::<f32, Const<1>>(start, cell.row, cell.values);
        }
    }
}

#[cube]
fn saved(statistics: &ViewMut<f32>, head: usize, #[comptime] row: usize, queries: Extent) -> Block {
    let start = statistics.start(head) + row * statistics.pitch;
    Block::column(queries, 0.0f32).map::<f32>(|_, query, _| statistics.get::<f32>(start, query))
}

/// `sums` for the keys of `strip`, with zeros past its sequence's length, where the keys may be anything.
#[cube]
fn within_length(sizes: &Sizes, strip: &Strip, sums: Block) -> Block {
    if comptime!(sizes.is_ragged) {
        sums.row_indices().lt(sizes.length(strip.key_head) as i32).select::<f32>(sums, 0.0f32)
    } else {
        sums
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
    grad_k: &mut ComptimeOption<TileMapMut<E>>,
    grad_v: &mut ComptimeOption<TileMapMut<E>>,
    sizes: &mut Sizes,
    cut: &Cut,
    #[comptime] wanted: [bool; 2],
    #[comptime] form: Form,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let (features, values) = (
        cut.first(comptime!(form.widths[0]), qk.lhs.cols()),
        cut.first(comptime!(form.widths[1]), gv.lhs.cols()),
    );
    for at in strips(&*sizes, cut, sizes.key_heads, sizes.keys, max(qk.lhs.cols(), gv.lhs.cols())) {
        let strip = Strip::keys(&*sizes, cut, &at);
        let (matrix, key_head, rows) = (strip.matrix, strip.key_head, strip.rows);
        let (k, v) = (qk.rhs.load_from(matrix, rows, features), gv.rhs.load_from(matrix, rows, values));
        let (own_features, own_values) = (part(cut, &at, features), part(cut, &at, values));
        let (mut key_sum, mut value_sum) = (Block::zeros(rows, own_features), Block::zeros(rows, own_values));
        let mut max_size = Block::column(rows, LEAST_MAX);
        let weight_gain = comptime!(if form.scales { TOP } else { 1.0 });
        for member in cut.single_steps(sizes.group) {
            let head = matrix * sizes.group + member.start();
            for queries in strip.query_steps(&*sizes, cut) {
                let place = Scores { key_head, head, queries, keys: rows, transposed: true };
                let (q, grad) =
                    (qk.lhs.load_from(head, queries, features), gv.lhs.load_from(head, queries, values));
                let products = k.dot(q.transpose());
                let weights = (place.of(sizes, products) - recalled(statistics, head, MAX, queries))
                    .fast_exp()
                    * recalled(statistics, head, INVERSE, queries);
                if comptime!(wanted[1]) {
                    let grad = if comptime!(cut.sizes.cols > 0) {
                        gv.lhs.load_from(head, queries, own_values)
                    } else {
                        grad
                    };
                    value_sum += operand::<E>(place.kept(&*sizes, weights) * weight_gain, form).dot(grad);
                }
                if comptime!(wanted[0]) {
                    let centred = place.kept(&*sizes, v.dot(grad.transpose()))
                        - recalled(statistics, head, MEAN, queries);
                    let slopes = slopes(&*sizes, products, weights, centred);
                    let q = if comptime!(cut.sizes.cols > 0) {
                        qk.lhs.load_from(head, queries, own_features)
                    } else {
                        q
                    };
                    if comptime!(form.scales) {
                        let new_max = max_size.maximum(slopes.abs().row_max());
                        key_sum *= max_size / new_max;
                        key_sum += (slopes * gain(new_max)).round_to::<E>().dot(q);
                        max_size = new_max;
                    } else {
                        key_sum += operand::<E>(slopes, form).dot(q);
                    }
                }
            }
        }
        #[comptime]
        if let ComptimeOption::Some(grad_k) = grad_k {
            let sums = unscaled(key_sum, max_size, form) * (sizes.scale * sizes.boost());
            grad_k.store_to(matrix, rows, own_features, within_length(&*sizes, &strip, sums));
        }
        #[comptime]
        if let ComptimeOption::Some(grad_v) = grad_v {
            let sums = value_sum * (sizes.boost() / weight_gain);
            grad_v.store_to(matrix, rows, own_values, within_length(&*sizes, &strip, sums));
        }
    }
}
