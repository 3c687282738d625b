//! A packed or quantized weight as plain floats.

use std::ops::Range;

use cubecl::prelude::*;
use kiln_launch::{DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::spread::{Spread, share};

use crate::{
    Quantization,
    quantized::{GROUP, QUADS, decode::Group},
};

/// Queues a copy of some `inputs` of `panels` into `out`, which is [expert.., part, input, output]. The first is a multiple of
/// [`GROUP`].
pub(crate) fn expand(
    launch: &mut Launch,
    panels: &Tensor,
    format: Option<Quantization>,
    inputs: Range<usize>,
    out: &Tensor,
) -> Result<()> {
    let [count, parts, _, width] = std::array::from_fn(|dim| panels.shape()[panels.rank() - 4 + dim]);
    let lanes = if matches!(launch.device().kind, DeviceKind::Cpu(_)) { width } else { 1 };
    let matrices = out.numel() / (inputs.len() * out.shape()[out.rank() - 1]);
    launch.scope(|launch| {
        let spread = Spread::tasks(launch, out.numel().div_ceil(GROUP * lanes), out.numel(), lanes)?;
        // SAFETY: `out` has the weight's matrices and outputs, and a row for each of the inputs.
        unsafe {
            launch!(
                launch,
                expand_kernel::launch_unchecked,
                lanes,
                launch.matrices(panels),
                launch.matrices_mut(out)?,
                matrices,
                count,
                parts,
                inputs.start,
                inputs.len(),
                format,
                spread,
                [launch.elem(panels)?, launch.elem(out)?],
            );
        }
        Ok(())
    })
}

/// A task is a group of a vector of outputs. Neighbouring tasks have neighbouring outputs.
#[cube(launch_unchecked, address_type = "dynamic")]
fn expand_kernel<W: Numeric, E: Numeric, N: Size>(
    panels: &View<W>,
    out: &mut ViewMut<E>,
    matrices: usize,
    count: usize,
    parts: usize,
    first: usize,
    rows: usize,
    #[comptime] format: Option<Quantization>,
    #[comptime] spread: Spread,
    #[define(W, E)] _elems: [ElemType; 2],
) {
    let (vectors, groups) = (out.len.div_ceil(N::value()), rows.div_ceil(GROUP));
    let tasks = share(matrices * groups * vectors, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (col, row, matrix) =
            (task % vectors * N::value(), task / vectors % groups * GROUP, task / vectors / groups);
        let top = panels.start((matrix / parts * count + col / panels.len) * parts + matrix % parts);
        let (lane, to) = (col % panels.len, out.start(matrix) + row * out.pitch);
        if comptime!(format.is_some()) {
            let group =
                Group::<N>::read::<W>(panels, top, lane, (first + row) / GROUP, comptime!(format.unwrap()));
            for quad in 0..QUADS {
                let numbers = group.quad::<W>(panels, quad);
                #[unroll]
                for byte in 0..4usize {
                    out.store::<f32, N>(
                        to + (4 * quad + byte) * out.pitch,
                        col,
                        group.weight(numbers, quad, byte),
                    );
                }
            }
        } else {
            for at in 0..min(GROUP, rows - row) {
                out.store::<f32, N>(
                    to + at * out.pitch,
                    col,
                    panels.load::<N>(top + (first + row + at) * panels.pitch, lane),
                );
            }
        }
    }
}
