//! Elementwise kernels over strided, broadcast tensors.
//!
//! The tensors are cut into rows that are as long as their strides allow, and the rows into pieces.
//! A piece is a few pages for a core and one vector for a GPU's unit; its address is worked out
//! once.

mod transposed;

use std::borrow::Cow;

use cubecl::prelude::*;
use kiln_launch::{Launch, Result, Tensor, View, ViewMut, launch};

use crate::spread::{Span, Spread, share};

/// The most elements in a core's piece.
const CORE_PIECE: usize = 2048;

/// Views of `tensors`, which have one shape, with as many trailing dimensions merged as all allow.
/// The first `keep` dimensions stay apart.
pub fn merge_rows<const K: usize>(tensors: [&Tensor; K], keep: usize) -> Result<[Cow<'_, Tensor>; K]> {
    let mut views = tensors.map(Cow::Borrowed);
    merge_views(&mut views, keep).map(|()| views)
}

/// [`merge_rows`], in place and for any number.
pub(crate) fn merge_views(views: &mut [Cow<'_, Tensor>], keep: usize) -> Result<()> {
    let shape = views[0].shape();
    // The run that is merged so far steps as dimension `inner` does.
    let (mut first, mut len, mut inner) = (shape.len(), 1, 0);
    while first > keep {
        let goes_on =
            |view: &Cow<Tensor>| view.layout().strides()[first - 1] == view.layout().strides()[inner] * len;
        if len == 1 {
            inner = first - 1;
        } else if shape[first - 1] > 1 && !views.iter().all(goes_on) {
            break;
        }
        (first, len) = (first - 1, len * shape[first - 1]);
    }
    if first + 1 != shape.len() {
        let merged = [&shape[..first], &[len]].concat();
        for view in views {
            *view = Cow::Owned(view.reshape(&merged)?);
        }
    }
    Ok(())
}

pub(crate) fn broadcast<'a>(x: &'a Tensor, like: &Tensor) -> Result<Cow<'a, Tensor>> {
    Ok(if x.shape() == like.shape() { Cow::Borrowed(x) } else { Cow::Owned(x.broadcast_to(like.shape())?) })
}

/// The number of rows along the last dimension of a tensor that is not empty.
pub fn row_count(tensor: &Tensor) -> usize {
    tensor.numel() / tensor.shape().last().unwrap_or(&1)
}

/// The columns `start..end` of one row.
#[derive(CubeType)]
pub struct Piece {
    pub row: usize,
    pub start: usize,
    pub end: usize,
}

#[cube]
fn piece_len<N: Size>(#[comptime] spread: Spread) -> comptime_type!(usize) {
    let lanes = N::value();
    comptime!(if spread == Spread::Cores { CORE_PIECE } else { lanes })
}

/// This unit's share of the pieces of `rows` rows of `len` elements.
#[cube]
pub fn pieces<N: Size>(rows: usize, len: usize, #[comptime] spread: Spread) -> Span {
    let size = piece_len::<N>(spread);
    share(rows * len.div_ceil(size), spread)
}

/// The piece that an item of [`pieces()`] stands for.
#[cube]
pub fn piece<N: Size>(item: usize, len: usize, #[comptime] spread: Spread) -> Piece {
    let size = piece_len::<N>(spread);
    let in_row = len.div_ceil(size);
    let start = item % in_row * size;
    Piece { row: item / in_row, start, end: min(start + size, len) }
}

/// Queues `out = x`, converting to the type of `out`. `x` broadcasts to its shape.
pub fn copy(launch: &mut Launch, spread: Spread, x: &Tensor, out: &Tensor) -> Result<()> {
    let x = broadcast(x, out)?;
    if let Some([x, out]) = transposed::matrices(launch.device(), &x, out)? {
        return launch.scope(|launch| transposed::copy(launch, &x, &out));
    }
    let [x, out] = merge_rows([&x, out], 0)?;
    // SAFETY: the two views have one shape, and the kernel stays inside it.
    unsafe {
        launch!(
            launch,
            copy_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&x),
            launch.rows_mut(&out)?,
            row_count(&out),
            spread,
            [launch.elem(&x)?, launch.elem(&out)?],
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn copy_kernel<E: Numeric, O: Numeric, N: Size>(
    x: &View<E>,
    out: &mut ViewMut<O>,
    rows: usize,
    #[comptime] spread: Spread,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    let items = pieces::<N>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, spread);
        copy_piece::<E, O, N>(x, x.start(piece.row), out, &piece);
    }
}

/// Copies a piece of `out` from the row of `x` that starts at `x_row`.
#[cube]
pub fn copy_piece<E: Numeric, O: Numeric, N: Size>(
    x: &View<E>,
    x_row: usize,
    out: &mut ViewMut<O>,
    piece: &Piece,
) {
    let out_row = out.start(piece.row);
    for col in range_stepped(piece.start, piece.end, N::value()) {
        out.store::<E, N>(out_row, col, x.load_or::<E, N>(x_row, col, E::from_int(0)));
    }
}
