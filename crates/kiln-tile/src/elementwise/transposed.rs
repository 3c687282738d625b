//! A CPU's copy between tensors that are dense along different dimensions. Squares are transposed in registers, so that both
//! sides move whole vectors.

use std::cmp::Reverse;

use cubecl::prelude::*;
use kiln_launch::{DType, Device, DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};

use super::merge_rows;
use crate::spread::{Spread, share};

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
    let Some((along, across)) = dense(x).zip(dense(out)).filter(|(along, across)| suits && along != across)
    else {
        return Ok(None);
    };
    let mut others: Vec<_> = (0..x.rank()).filter(|dim| ![along, across].contains(dim)).collect();
    others.sort_by_key(|&dim| Reverse(x.layout().strides()[dim]));
    let order = [&[across], &others[..], &[along]].concat();
    let (x, out) = (x.permute(&order)?, out.permute(&order)?);
    let [x, out] = merge_rows([&x, &out], 1)?;
    let last = x.rank() - 1;
    if x.shape()[0].min(x.shape()[last]) < LEAST_SIDE {
        return Ok(None);
    }
    let ending = |ends: [usize; 2]| (1..last).chain(ends).collect::<Vec<_>>();
    Ok(Some([x.permute(ending([0, last]))?, out.permute(ending([last, 0]))?]))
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

/// Each pass interleaves the first half of the rows with the second, which turns the bits of an element's position by one place.
#[cube]
fn transpose<E: Numeric, N: Size>(square: &mut Array<Vector<E, N>>) {
    let lanes = N::value();
    let mut before = Array::<Vector<E, N>>::new(lanes);
    for _ in 0..comptime!(lanes.ilog2() as usize) {
        #[unroll]
        for row in 0..lanes {
            before[row] = square[row];
        }
        #[unroll]
        for row in 0..lanes {
            let (a, b) = (before[comptime!(row / 2)], before[comptime!(row / 2 + lanes / 2)]);
            let mut mixed = Vector::<E, N>::empty();
            #[unroll]
            for lane in 0..comptime!(lanes / 2) {
                mixed.insert(comptime!(2 * lane), a.extract(comptime!(row % 2 * lanes / 2 + lane)));
                mixed.insert(comptime!(2 * lane + 1), b.extract(comptime!(row % 2 * lanes / 2 + lane)));
            }
            square[row] = mixed;
        }
    }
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
