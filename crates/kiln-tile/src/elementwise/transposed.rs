//! A CPU's copy between tensors that are dense along different dimensions. Squares are transposed in registers, so that both
//! sides move whole vectors.

use std::cmp::Reverse;

use cubecl::prelude::*;
use kiln_launch::{DType, Device, DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};

use crate::{
    spread::{Spread, share},
    square::transpose,
};

/// The side of a core's block, which stays in its cache.
const BLOCK: usize = 128;

/// The dimensions that matrices are listed over, so that one kernel serves nearly all shapes.
const LISTED: usize = 3;

/// The shortest side, and the fewest elements, for which it pays.
const LEAST_SIDE: usize = 8;
const LEAST_ELEMENTS: usize = 1 << 14;

/// Views of both as matrices with dense rows, of which `out` are the transposes, if they suit this copy.
pub(super) fn matrices(device: &Device, x: &Tensor, out: &Tensor) -> Result<Option<[Tensor; 2]>> {
    let dense = |tensor: &Tensor| {
        (0..tensor.rank()).find(|&dim| tensor.layout().strides()[dim] == 1 && tensor.shape()[dim] > 1)
    };
    let suits = matches!(device.kind, DeviceKind::Cpu(_))
        && out.numel() >= LEAST_ELEMENTS
        && [x, out].iter().all(|tensor| DType::FLOATS.contains(&tensor.dtype()));
    if !suits {
        return Ok(None);
    }
    let [x, out] = coalesced(x, out)?;
    let Some((along, across)) = dense(&x).zip(dense(&out)).filter(|(along, across)| along != across) else {
        return Ok(None);
    };
    if x.shape()[along].min(x.shape()[across]) < LEAST_SIDE {
        return Ok(None);
    }
    let mut others: Vec<_> = (0..x.rank()).filter(|dim| ![along, across].contains(dim)).collect();
    others.sort_by_key(|&dim| Reverse(x.layout().strides()[dim]));
    let ending = |ends: [usize; 2]| [&others[..], &ends].concat();
    Ok(Some([x.permute(ending([across, along]))?, out.permute(ending([along, across]))?]))
}

/// Views in which the dimensions that follow each other in both memories are one.
fn coalesced(x: &Tensor, out: &Tensor) -> Result<[Tensor; 2]> {
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.sort_by_key(|&dim| (x.shape()[dim] > 1, Reverse(out.layout().strides()[dim])));
    let follows = |&outer: &usize, &inner: &usize| {
        let strides = [x, out].map(|tensor| tensor.layout().strides());
        x.shape()[outer] == 1 || strides.iter().all(|own| own[outer] == own[inner] * x.shape()[inner])
    };
    let shape: Vec<usize> =
        order.chunk_by(follows).map(|run| run.iter().map(|&dim| x.shape()[dim]).product()).collect();
    Ok([x.permute(&order)?.reshape(&shape)?, out.permute(&order)?.reshape(&shape)?])
}

pub(super) fn copy(launch: &mut Launch, x: &Tensor, out: &Tensor) -> Result<()> {
    let [rows, cols] = [2, 1].map(|back| x.shape()[x.rank() - back]);
    let (tasks, lanes) = (
        x.numel() / (rows * cols) * rows.div_ceil(BLOCK) * cols.div_ceil(BLOCK),
        launch.device().vector_width,
    );
    Spread::tasks(launch, tasks, x.numel(), lanes)?;
    // SAFETY: each matrix of `out` has the shape of the transpose of one of `x`, and the kernel stays inside both.
    unsafe {
        let (from, to) = (launch.matrices(x).scalar(), launch.matrices_mut(out)?.scalar());
        let (from, to, elems) =
            (from.listed_over(LISTED), to.listed_over(LISTED), [launch.elem(x)?, launch.elem(out)?]);
        launch!(launch, transposing_kernel::launch_unchecked, lanes, from, to, tasks, elems);
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn transposing_kernel<E: Numeric, O: Numeric, N: Size>(
    x: &View<E>,
    out: &mut ViewMut<O>,
    tasks: usize,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    let (lanes, rows, cols, own) = (N::value(), out.len, x.len, share(tasks, Spread::Cores));
    let (down, across) = (rows.div_ceil(BLOCK), cols.div_ceil(BLOCK));
    let mut square = Array::<Vector<E, N>>::new(lanes);
    for task in own.start..own.end {
        let (matrix, top, left) =
            (task / (down * across), task / across % down * BLOCK, task % across * BLOCK);
        let (from, to) = (x.start(matrix), out.start(matrix));
        for row in range_stepped(top, min(top + BLOCK, rows), lanes) {
            for col in range_stepped(left, min(left + BLOCK, cols), lanes) {
                for at in 0..lanes {
                    square[at] =
                        x.load_or::<E, N>(from + min(row + at, rows - 1) * x.pitch, col, E::from_int(0));
                }
                transpose::<E, N>(&mut square);
                for at in 0..min(lanes.runtime(), cols - col) {
                    out.store::<E, N>(to + (col + at) * out.pitch, row, square[at]);
                }
            }
        }
    }
}
