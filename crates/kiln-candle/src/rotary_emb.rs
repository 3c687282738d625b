//! All of `candle_nn::rotary_emb`, with stand-ins for its three fused forms.
//!
//! The tables are [position, pair], or have a batch before that. Token `i` turns by row `i`.

use candle_core::{D, Result, Tensor};
use candle_nn::rotary_emb as theirs;
pub use candle_nn::rotary_emb::*;
use kiln::ops::{Pairing, Rope};

use crate::bridge::{any_tracked, call};

/// Rotates feature `i` with feature `i + pairs`, in `xs` of [batch, heads, length, dim].
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(Pairing::Halves, [xs, cos, sin], theirs::rope)
}

/// Rotates feature `2i` with feature `2i + 1`.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rotate(Pairing::Interleaved, [xs, cos, sin], theirs::rope_i)
}

/// Like [`rope`], for `xs` of [batch, length, heads, dim].
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    if !xs.device().is_cpu() && !any_tracked([xs, cos, sin]) {
        return theirs::rope_thd(xs, cos, sin);
    }
    rope(&xs.transpose(1, 2)?, cos, sin)?.transpose(1, 2)?.contiguous()
}

fn rotate(
    pairing: Pairing,
    operands: [&Tensor; 3],
    fused: fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let [xs, cos, sin] = operands;
    let (batch, _, length, dim) = xs.dims4()?;
    let fits = |table: &Tensor| match *table.dims() {
        [rows, pairs] => rows >= length && 2 * pairs == dim,
        [own, rows, pairs] => own == batch && rows >= length && 2 * pairs == dim,
        _ => false,
    };
    if !fits(cos) || !fits(sin) {
        return fused(xs, cos, sin);
    }
    let rows = |table: &Tensor| table.narrow(D::Minus2, 0, length);
    let (cos, sin) = (rows(cos)?, rows(sin)?);
    if xs.device().is_cpu() && batch > 1 && cos.rank() == 3 && sin.rank() == 3 {
        let each = (0..batch)
            .map(|at| rotate(pairing, [&xs.narrow(0, at, 1)?, &cos.get(at)?, &sin.get(at)?], fused));
        return Tensor::cat(&each.collect::<Result<Vec<_>>>()?, 0);
    }
    let op = move |x: &[kiln::Tensor]| {
        let table = |at: usize| x[at].reshape([length, dim / 2]);
        Ok(Rope::in_order(&x[0], &table(1)?, &table(2)?).pairing(pairing))
    };
    match call(&[xs, &cos, &sin], &["grad_x"], op, move |x, _| Ok(op(x)?.backward(&x[3])))? {
        Some(result) => Ok(result),
        None if any_tracked(operands) => in_pieces(pairing, xs, &cos, &sin),
        None => fused(&xs.contiguous()?, &cos.contiguous()?, &sin.contiguous()?),
    }
}

/// The form that candle can differentiate, in the tables too.
fn in_pieces(pairing: Pairing, xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let (batch, heads, length, dim) = xs.dims4()?;
    let (side, pairs) = match pairing {
        Pairing::Interleaved => (4, xs.reshape((batch, heads, length, dim / 2, 2))?),
        _ => (3, xs.reshape((batch, heads, length, 2, dim / 2))?),
    };
    let table = |table: &Tensor| table.reshape(((), 1, length, dim / 2))?.unsqueeze(side);
    let (a, b, cos, sin) = (pairs.narrow(side, 0, 1)?, pairs.narrow(side, 1, 1)?, table(cos)?, table(sin)?);
    let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
    Tensor::cat(&[first, (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?], side)?.reshape(xs.shape())
}
