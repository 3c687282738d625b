//! Convolution on a CPU: the GEMM kernel, which packs A straight from the windows of
//! a padded image.

use kiln_array::{Cast, Map};
use kiln_launch::{Cpu, Launch, Result, Tensor};
use kiln_tile::expr::Formula;

use super::Planar;
use crate::{
    Activation, Precision,
    gemm::{Operands, Rhs},
};

/// `out` is [group, batch, height, width, outputs of the group].
pub(super) fn launch(
    launch: &mut Launch,
    cpu: Cpu,
    geometry: &Planar,
    then: Formula,
    out: &Tensor,
) -> Result<()> {
    let Planar { window, image, size, groups, .. } = geometry;
    let is_ready = window.0.iter().all(|slide| slide.padding == 0) && image.layout().strides()[3] == 1;
    let pad = |launch: &mut Launch| window.padded(launch, image, image.dtype(), 0.0);
    let padded = if is_ready { image.clone() } else { launch.generalize_rows(3, pad)? };
    let (windows, weight) =
        (geometry.by_group(&window.unfold(&padded, *size)?)?, geometry.by_group(&geometry.weight)?);
    let [_, down, across, each, outputs] = std::array::from_fn(|dim| weight.shape()[dim]);
    // The taps of a row are one run wherever their channels follow each other in memory.
    let merged = windows.reshape([&windows.shape()[..5], &[across * each]].concat());
    let (windows, runs) = merged.map_or((windows, down * across), |merged| (merged, down));
    let len = windows.shape()[windows.rank() - 1];

    let whole = len.next_multiple_of(launch.device().lanes());
    let rhs = match weight.reshape([*groups, runs * len, outputs]) {
        Ok(rhs) if whole == len && rhs.layout().strides()[1..].contains(&1) => rhs,
        _ => {
            let rows = launch.temporary(&[*groups, runs, whole, outputs], weight.dtype())?;
            let spare = rows.slice(2, len..whole)?;
            launch.generalize_rows(3, |launch| {
                launch.run(&Map::like(0, &spare), &[&spare])?;
                Cast::store(launch, &weight, &rows.slice(2, 0..len)?.reshape(weight.shape())?)
            })?;
            rows.reshape([*groups, runs * whole, outputs])?
        }
    };
    let lhs = geometry.by_group(&window.tap(&padded, *size, [0, 0])?)?;
    let (rhs, then, activation) = (Rhs::Matrices(rhs), Some(then), Activation::Identity);
    let operands = Operands {
        lhs,
        norm: None,
        scales: None,
        choice: None,
        rhs,
        parts: 1,
        bias: None,
        residual: None,
        then,
        activation,
        precision: Precision::Full,
    };
    operands.launch_unfolded(launch, cpu, &windows, runs, out)
}
