//! Flash attention on any GPU, for many queries, with or without tensor cores.
//!
//! A cube takes a tile of one head's result. A head of values that is wider than a tile has its scores computed for each.

use cubecl::prelude::*;
use kiln_launch::{
    Device, Gpu, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs, TileMap, TileMapMut, launch,
};
use kiln_tile::{lang::*, math::minus_infinity};

use crate::attention::{Attention, Kernel, Problem, mask::Sizes};

/// The longest head whose queries and accumulators fit the registers, on tensor cores.
const MAX_MMA_DIM: usize = 128;

/// The features of a head, with zeros after them.
fn padded(dim: usize) -> usize {
    dim.next_power_of_two().max(32)
}

fn plan(problem: &Problem, sizes: TileSizes, device: &Device) -> Option<Plan<TileSizes>> {
    sizes.plan_for(&problem.output, device).map(|plan| Plan { lanes: 1, ..plan })
}

pub(crate) fn fma_plan(problem: &Problem, device: &Device) -> Option<Plan<Kernel>> {
    let sizes =
        TileSizes { rows: 64, cols: padded(problem.value_dim).min(64), depth: 16, ..TileSizes::DEFAULT };
    Some(plan(problem, sizes, device)?.map(Kernel::Tiles))
}

pub(crate) fn mma_plan(problem: &Problem, device: &Device, gpu: Gpu) -> Option<Plan<Kernel>> {
    gpu.fragment(MmaInput::exact(problem.output.dtype)?).and(gpu.plane)?;
    let (cols, widest) = (padded(problem.value_dim), problem.dim.max(problem.value_dim));
    let depth = if gpu.capability.is_some() && widest <= 64 && problem.is_plain() { 64 } else { 32 };
    let sizes = TileSizes { rows: 64, cols, depth, ..TileSizes::DEFAULT };
    Some(plan(problem, sizes, device).filter(|_| widest <= MAX_MMA_DIM)?.map(Kernel::Mma))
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
    for at in out.tiles(cut) {
        let (key_head, first_query) = (at.matrix / sizes.group, at.matrix * sizes.queries);
        let (top, bottom) = (at.rows.start(), at.rows.end() - 1);
        let q = inputs.lhs.load(at.rows, features);
        let seen = Block::column(at.rows, 0i32).map::<i32>(|_, row, _| sizes.seen_by(key_head, row) as i32);
        let mut row_max = Block::column(at.rows, f32::min_value());
        let mut denominator = Block::column(at.rows, 0.0f32);
        let mut sum = Block::zeros(at.rows, at.cols);
        for keys in
            cut.steps(sizes.seen_by(key_head, bottom)).from_index(sizes.first_by(key_head, top, 1usize))
        {
            if is_live(&*sizes, key_head, at.rows, keys) {
                let mut scores =
                    q.dot(inputs.rhs.load_from(key_head, keys, features).transpose()) * sizes.scale;
                if comptime!(sizes.adjusts) {
                    scores = scores.map::<f32>(|score, row, key| {
                        let visible = sizes.visible(key_head, row, first_query + row);
                        sizes.adjust(score, &visible, key)
                    });
                }
                let scores = scores.col_indices().lt(seen).select::<f32>(scores, minus_infinity());
                let new_max = row_max.maximum(scores.row_max());
                let (rescale, weights) = ((row_max - new_max).exp(), (scores - new_max).exp());
                denominator *= rescale;
                denominator += weights.row_sum();
                sum *= rescale;
                let kept = if comptime!(sizes.drops) {
                    weights.map::<f32>(|weight, row, key| {
                        sizes.keep(weight, &sizes.visible(key_head, row, first_query + row), key)
                    })
                } else {
                    weights
                };
                sum += (if tensor_cores { kept.round_to::<E>() } else { kept })
                    .dot(v.load_from(key_head, keys, at.cols));
                row_max = new_max;
            }
        }
        let factor = denominator.map::<f32>(|denominator, row, _| {
            sizes.normalizer(&sizes.visible(key_head, row, first_query + row), denominator)
        });
        out.store(at.rows, at.cols, sum * factor);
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
