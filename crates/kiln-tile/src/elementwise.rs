//! Elementwise kernels over strided, broadcast tensors.
//!
//! The tensors are cut into rows that are as long as their strides allow, and the rows into pieces.
//! A piece is a few pages for a core and one vector for a GPU's unit; its address is worked out
//! once.

use std::borrow::Cow;

use cubecl::prelude::*;
use kiln_launch::{Check, Cost, Error, Launch, Output, Result, Tensor, View, broadcast_shapes, launch};

use crate::spread::{Span, Spread, share};

/// The most elements in a core's piece.
const CORE_PIECE: usize = 2048;

/// Views of `tensors`, which have one shape, with as many trailing dimensions merged as all allow.
/// The first `keep` dimensions stay apart.
pub fn merge_rows<const K: usize>(tensors: [&Tensor; K], keep: usize) -> Result<[Cow<'_, Tensor>; K]> {
    let shape = tensors[0].shape();
    let (mut first, mut len, mut steps) = (shape.len(), 1, [0; K]);
    while first > keep {
        let strides = tensors.map(|tensor| tensor.layout().strides()[first - 1]);
        if len == 1 {
            steps = strides;
        } else if shape[first - 1] > 1 && strides != steps.map(|step| step * len) {
            break;
        }
        (first, len) = (first - 1, len * shape[first - 1]);
    }
    let mut views = tensors.map(Cow::Borrowed);
    if first + 1 != shape.len() {
        let merged = [&shape[..first], &[len]].concat();
        for view in &mut views {
            *view = Cow::Owned(view.reshape(&merged)?);
        }
    }
    Ok(views)
}

fn broadcast<'a>(x: &'a Tensor, like: &Tensor) -> Result<Cow<'a, Tensor>> {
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

/// A function of two elements.
#[cube]
pub trait Binary: Send + Sync + 'static {
    /// Its value in each lane.
    fn apply<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N>;
}

/// The checked arguments of a [`Binary`] function: floats of one type, whose shapes broadcast.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    /// The result.
    pub output: Output,
    input_bytes: usize,
}

impl Pair {
    /// Checks the named arguments of `op`.
    pub fn check(
        op: &'static str,
        (a_name, a): (&'static str, &Tensor),
        (b_name, b): (&'static str, &Tensor),
    ) -> Result<Self> {
        Check(op).float(a_name, a)?;
        Check(op).dtype(b_name, b, &[a.dtype()])?;
        let shape = broadcast_shapes(a.shape(), b.shape()).ok_or_else(|| {
            let (a, b) = (a.shape(), b.shape());
            let reason = format!("shapes {a:?} of `{a_name}` and {b:?} of `{b_name}` do not broadcast");
            Error::Shape { op, reason }
        })?;
        Ok(Self { output: Output::new(shape, a.dtype())?, input_bytes: a.bytes() + b.bytes() })
    }

    /// The cost, at `flops` for each element.
    pub fn cost(&self, flops: usize) -> Cost {
        Cost { flops: flops * self.output.numel(), bytes: self.input_bytes + self.output.bytes() }
    }

    /// `function` of each pair of elements, on the host.
    pub fn reference(&self, inputs: [&Tensor; 2], function: fn(f64, f64) -> f64) -> Result<Vec<f64>> {
        let [a, b] = inputs.map(|input| input.broadcast_to(&self.output.shape)?.to_f64());
        Ok(a?.into_iter().zip(b?).map(|(a, b)| function(a, b)).collect())
    }
}

/// Queues `out = F(a, b)`. `a` and `b` have the type of `out`, and broadcast to its shape.
pub fn zip<F: Binary>(launch: &mut Launch, spread: Spread, [a, b]: [&Tensor; 2], out: &Tensor) -> Result<()> {
    let (a, b) = (broadcast(a, out)?, broadcast(b, out)?);
    let [a, b, out] = merge_rows([&a, &b, out], 0)?;
    // SAFETY: the three views have one shape, and the kernel stays inside it.
    unsafe {
        launch!(
            launch,
            zip_kernel::launch_unchecked::<F>,
            launch.lanes(),
            launch.rows(&a),
            launch.rows(&b),
            launch.rows(&out),
            row_count(&out),
            spread,
            launch.elem(&out)?,
        );
    }
    Ok(())
}

/// The kernel of [`zip`], for `rows` rows.
#[cube(launch_unchecked, address_type = "dynamic")]
pub fn zip_kernel<F: Binary, E: Numeric, N: Size>(
    a: &View<E>,
    b: &View<E>,
    out: &mut View<E>,
    rows: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let items = pieces::<N>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, spread);
        let (a_row, b_row, out_row) = (a.start(piece.row), b.start(piece.row), out.start(piece.row));
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let value = F::apply::<N>(a.load::<N>(a_row, col), b.load::<N>(b_row, col));
            out.store::<f32, N>(out_row, col, value);
        }
    }
}

/// Queues `out = x`, converting to the type of `out`. `x` broadcasts to its shape.
pub fn copy(launch: &mut Launch, spread: Spread, x: &Tensor, out: &Tensor) -> Result<()> {
    let x = broadcast(x, out)?;
    let [x, out] = merge_rows([&x, out], 0)?;
    // SAFETY: the two views have one shape, and the kernel stays inside it.
    unsafe {
        launch!(
            launch,
            copy_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&x),
            launch.rows(&out),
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
    out: &mut View<O>,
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
    out: &mut View<O>,
    piece: &Piece,
) {
    let out_row = out.start(piece.row);
    for col in range_stepped(piece.start, piece.end, N::value()) {
        out.store::<E, N>(out_row, col, x.load_or::<E, N>(x_row, col, E::from_int(0)));
    }
}
