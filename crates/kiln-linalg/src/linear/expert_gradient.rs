//! The gradient of each expert's weight: a GEMM whose K is that expert's tokens.

use cubecl::prelude::*;
use kiln_array::Map;
use kiln_launch::{Check, DeviceKind, Launch, Result, Tensor, TensorMapInputs, TileMapMut, launch};
use kiln_tile::lang::*;

use crate::gemm::routing::{Choice, Routing, routing};

const ON_CORES: TileSizes =
    TileSizes { hardware: Hardware::Cpu, rows: 264, cols: 512, depth: 128, ..TileSizes::DEFAULT };
const ON_CUBES: TileSizes =
    TileSizes { rows: 64, cols: 64, depth: 16, warps_across: 2, ..TileSizes::DEFAULT };

/// Queues `grad.T @ x` over the pairs of each expert. Both have a row for each pair, and one type.
pub(super) fn expert_gradient(
    launch: &mut Launch,
    choice: &Choice,
    x: &Tensor,
    grad: &Tensor,
    out: &Tensor,
) -> Result<()> {
    let pairs = choice.experts.numel();
    if pairs == 0 || out.numel() == 0 {
        return launch.run(&Map::like(0.0, out), &[out]).map(drop);
    }
    let sizes = if matches!(launch.device().kind, DeviceKind::Cpu(_)) { ON_CORES } else { ON_CUBES };
    // Each expert's pairs then start with a step.
    let choice = choice.sorted(launch, sizes.depth)?;
    let mut sorted = |rows: &Tensor| {
        let blocks = choice.gather(launch, rows)?;
        blocks.reshape([blocks.shape()[0] * sizes.depth, blocks.shape()[2]])
    };
    let (grad, x, plan) =
        (sorted(grad)?, sorted(x)?, sizes.plan_for(&kiln_launch::Output::like(out), launch.device()));
    Check("linear_backward").argument(plan.is_some(), || "the device has too few units in a cube".into())?;
    plan.iter().try_for_each(|plan| launch.replan(plan))?;
    let cut = sizes.cut_for(launch, pairs)?;
    let (inputs, elems) = (launch.maps(&grad.transpose(0, 1)?, &x)?, [launch.elem(&x)?, launch.elem(out)?]);
    // SAFETY: blocks stay inside their maps, and the table has each matrix of `out`.
    unsafe {
        launch!(
            launch,
            gradient_kernel::launch_unchecked,
            inputs,
            launch.map_mut(out)?,
            routing(launch, Some(&choice)),
            cut,
            elems
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn gradient_kernel<E: Numeric, O: Numeric>(
    inputs: &TensorMapInputs<E>,
    out: &mut TileMapMut<O>,
    routing: &Routing,
    cut: &Cut,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    for at in out.tiles(cut) {
        let ((first, end), mut sum) = (routing.slots(at.matrix), Block::zeros(at.rows, at.cols));
        for pairs in cut.steps(end).from_index(first) {
            sum += inputs
                .lhs
                .load_from(0usize, at.rows, pairs)
                .dot(inputs.rhs.load_from(0usize, pairs, at.cols));
        }
        out.store(at.rows, at.cols, sum);
    }
}
