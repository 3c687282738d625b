//! A linear layer whose result is `f32`, whatever the type of its operands.

use cubecl::prelude::*;
use kiln_array::Cast;
use kiln_launch::{
    DType, DeviceKind, Launch, Output, Result, Tensor, TensorMapInputs, TileMap, TileMapMut, launch,
};
use kiln_linalg::Linear;
use kiln_tile::lang::*;

const SIZES: TileSizes =
    TileSizes { rows: 64, cols: 128, depth: 32, stages: 3, warps_across: 2, ..TileSizes::DEFAULT };

/// Queues `x @ weight.T + bias`, for matrices, into a temporary.
pub(super) fn logits(
    launch: &mut Launch,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Result<Tensor> {
    let output = Output::new(vec![x.shape()[0], weight.shape()[0]], DType::F32)?;
    // Only tensor cores lose by widening `x`.
    if x.dtype() == DType::F32 || matches!(launch.device().kind, DeviceKind::Cpu(_)) {
        let wide = Cast::dense(launch, x, DType::F32)?;
        return launch.run(&Linear::new(&wide, weight).bias(bias), &[]);
    }
    let out = launch.temporary(&output.shape, output.dtype)?;
    launch.replan(&SIZES.plan_for(&output, launch.device()).expect("every GPU has cubes of this size"))?;
    let bias = bias.map(|bias| launch.map(bias)).transpose()?;
    // SAFETY: blocks stay inside their maps.
    unsafe {
        let (inputs, cut) = (launch.maps(x, weight)?, SIZES.cut_for(launch, x.shape()[1])?);
        launch!(
            launch,
            logits_kernel::launch_unchecked,
            inputs,
            bias.into(),
            launch.map_mut(&out)?,
            cut,
            launch.elem(x)?
        );
    }
    Ok(out)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn logits_kernel<E: Numeric>(
    inputs: &TensorMapInputs<E>,
    bias: &ComptimeOption<TileMap<E>>,
    out: &mut TileMapMut<f32>,
    cut: &Cut,
    #[define(E)] _elem: ElemType,
) {
    for at in cut.tiles(1usize, inputs.lhs.rows(), inputs.rhs.rows()) {
        let mut sum = Block::zeros(at.rows, at.cols);
        for depth in cut.steps(inputs.lhs.cols()) {
            sum += inputs.lhs.load(at.rows, depth).dot(inputs.rhs.load(at.cols, depth).transpose());
        }
        #[comptime]
        if let ComptimeOption::Some(bias) = bias {
            sum += bias.load_row(at.cols);
        }
        out.store(at.rows, at.cols, sum);
    }
}
