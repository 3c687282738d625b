//! Flash attention on any GPU, for many queries, with or without tensor cores.
//!
//! A cube takes a tile of one head's result. A head of values that is wider than a tile has its scores computed for each.

use cubecl::prelude::*;
use kiln_launch::{
    Device, Gpu, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs, TileMap, TileMapMut, launch,
};
use kiln_tile::{lang::*, mma::AMPERE};

use super::{
    scores::Scores,
    strip::{Strip, strips},
};
use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

/// The most features whose accumulators fit the registers, on tensor cores.
const MAX_MMA_DIM: usize = 128;

/// The features of a head, with zeros after them.
pub(crate) fn padded(dim: usize) -> usize {
    dim.next_power_of_two().max(32)
}

fn plan(problem: &Problem, sizes: TileSizes, device: &Device) -> Option<Plan<TileSizes>> {
    let down = problem.key_heads * problem.group * problem.tiles(problem.queries, sizes.rows);
    sizes.plan(down * problem.value_dim.div_ceil(sizes.cols), device).map(|plan| Plan { lanes: 1, ..plan })
}

pub(crate) fn fma_plan(problem: &Problem, device: &Device) -> Option<Plan<Kernel>> {
    let sizes =
        TileSizes { rows: 64, cols: padded(problem.value_dim).min(64), depth: 16, ..TileSizes::DEFAULT };
    Some(plan(problem, sizes, device)?.map(Kernel::Tiles))
}

/// The sizes on tensor cores at which a warp has 16 rows, if the device has them for this problem.
pub(crate) fn mma_sizes(problem: &Problem, device: &Device, gpu: Gpu) -> Option<TileSizes> {
    gpu.fragment(MmaInput::exact(problem.output.dtype)?).and(gpu.plane)?;
    let (width, kib) = (padded(problem.dim.max(problem.value_dim)), device.shared_bytes >> 10);
    let (rows, depth) = match width {
        _ if width > MAX_MMA_DIM => return None,
        ..=64 if gpu.capability.is_some() && problem.has_plain_scores() => (64, 64),
        _ if gpu.capability >= Some(AMPERE) && problem.has_plain_scores() => (64, 64),
        MAX_MMA_DIM if kib < 48 => (32, 16),
        MAX_MMA_DIM if kib < 64 => (64, 16),
        _ => (64, 32),
    };
    Some(TileSizes { rows, depth, warps: rows / 16, ..TileSizes::DEFAULT })
}

/// The plans on tensor cores, best guess first. In the large tile a warp has 32 rows, and so reads half as much for each.
pub(crate) fn mma_plans(problem: &Problem, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
    let Some(sizes) = mma_sizes(problem, device, gpu) else { return Vec::new() };
    let sizes = TileSizes { cols: padded(problem.value_dim), ..sizes };
    let medium = plan(problem, sizes, device).map(|plan| plan.map(Kernel::Mma));
    let has_large = gpu.capability >= Some(AMPERE)
        && problem.has_plain_scores()
        && problem.queries > sizes.rows * problem.packed.unwrap_or(1)
        && problem.keys <= MAX_TENSOR_CORE_TERMS;
    let (depth, stages) = if problem.dim.max(problem.value_dim) > 64 { (32, 2) } else { (64, 3) };
    let large = plan(problem, TileSizes { rows: 128, depth, stages, ..sizes }, device).filter(|_| has_large);
    let fills = large.as_ref().is_some_and(|plan| plan.grid.cubes >= 2 * gpu.multiprocessors);
    let large = large.map(|plan| plan.map(Kernel::MmaLarge));
    (if fills { [large, medium] } else { [medium, large] }).into_iter().flatten().collect()
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    tile: TileSizes,
    tensor_cores: bool,
    out: &Tensor,
) -> Result<()> {
    let sizes = op.sizes(launch, problem)?;
    // SAFETY: blocks stay inside their maps, and `sizes` is asked only about the queries and keys that it has.
    unsafe {
        launch!(
            launch,
            tiles_kernel::launch_unchecked,
            launch.maps(&op.q, &op.k)?,
            launch.map(&op.v)?,
            launch.map_mut(out)?,
            sizes,
            tile.cut_for(launch, problem.keys)?.tensor_cores(tensor_cores),
            padded(problem.dim),
            tensor_cores,
            launch.elem(out)?,
        );
    }
    Ok(())
}

/// Without a block mask it is a constant. The branch then leaves no code, and the loads in it can run ahead.
#[cube]
#[allow(clippy::useless_conversion, reason = "the expansion needs it")]
fn is_live(sizes: &Sizes, key_head: usize, rows: Extent, keys: Extent) -> bool {
    if comptime!(sizes.skips) {
        sizes.is_live(key_head, rows.start(), rows.end() - 1, keys.start(), keys.end())
    } else {
        true.into()
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric>(
    inputs: &TensorMapInputs<E>,
    v: &TileMap<E>,
    out: &mut TileMapMut<E>,
    sizes: &mut Sizes,
    cut: &Cut,
    #[comptime] width: usize,
    #[comptime] tensor_cores: bool,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let features = cut.first(width, inputs.lhs.cols());
    for at in strips(&*sizes, cut, sizes.key_heads * sizes.group, sizes.queries, v.cols()) {
        let strip = Strip::queries(&*sizes, cut, &at);
        let (head, key_head, rows) = (strip.matrix, strip.key_head, strip.rows);
        let (matrix, first_query) = (head / sizes.group, head * sizes.queries);
        let q = inputs.lhs.load_from(head, rows, features);
        let mut row_max = Block::column(rows, f32::min_value());
        let mut denominator = Block::column(rows, 0.0f32);
        let mut sum = Block::zeros(rows, at.cols);
        for keys in strip.key_steps(&*sizes, cut) {
            if is_live(&*sizes, key_head, rows, keys) {
                let place = Scores { key_head, head, queries: rows, keys, transposed: false };
                let scores = place.of(sizes, q.dot(inputs.rhs.load_from(matrix, keys, features).transpose()));
                let new_max = row_max.maximum(scores.row_max());
                let (rescale, weights) = ((row_max - new_max).fast_exp(), (scores - new_max).fast_exp());
                denominator *= rescale;
                denominator += weights.row_sum();
                sum *= rescale;
                let kept = place.kept(&*sizes, weights);
                sum += (if tensor_cores { kept.round_to::<E>() } else { kept })
                    .dot(v.load_from(matrix, keys, at.cols));
                row_max = new_max;
            }
        }
        if comptime!(sizes.has_sinks) {
            denominator += strip.sink_weights(&*sizes, row_max);
        }
        let factor = denominator.map::<f32>(|denominator, row, _| {
            sizes.normalizer(&sizes.visible(key_head, row, first_query + row), denominator)
        });
        out.store_to(head, rows, at.cols, sum * factor);
        if comptime!(sizes.records) {
            for cell in row_max.cells_with::<Const<1>>(denominator) {
                if at.cols.start() == 0 {
                    let visible = sizes.visible(key_head, cell.row, first_query + cell.row);
                    sizes.record(&visible, cell.values.extract(0usize), cell.others.extract(0usize));
                }
            }
        }
    }
}
