//! All of `candle_nn::ops`, with stand-ins for its softmax, norms, activations and attention.

use candle_core::{D, Result, Tensor, shape::Dim};
use candle_nn::ops as theirs;
pub use candle_nn::ops::*;
use kiln::ops::{Expr, LayerNorm, Map, RmsNorm, Softmax, Unary, UnaryBackward};

use crate::{
    attention::Scores,
    bridge::{any_tracked, call},
};

/// The softmax along `dim`.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    let dim = dim.to_index(xs.shape(), "softmax")?;
    normalize(xs, dim, false)?.map_or_else(|| theirs::softmax(xs, dim), Ok)
}

/// Its logarithm.
pub fn log_softmax<D: Dim>(xs: &Tensor, d: D) -> Result<Tensor> {
    let dim = d.to_index(xs.shape(), "log-softmax")?;
    normalize(xs, dim, true)?.map_or_else(|| theirs::log_softmax(xs, dim), Ok)
}

/// The softmax along the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    match normalize(xs, xs.rank().saturating_sub(1), false)? {
        Some(result) => Ok(result),
        None if xs.track_op() => theirs::softmax(xs, D::Minus1),
        None => theirs::softmax_last_dim(&xs.contiguous()?),
    }
}

/// `xs / sqrt(mean(xs^2) + eps) * alpha` along the last dimension.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    match norm(false, xs, alpha, None, eps)? {
        Some(result) => Ok(result),
        None if any_tracked([xs, alpha]) || !xs.is_contiguous() => theirs::rms_norm_slow(xs, alpha, eps),
        None => theirs::rms_norm(xs, alpha, eps),
    }
}

/// `(xs - mean(xs)) / sqrt(var(xs) + eps) * alpha + beta` along the last dimension.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    match norm(true, xs, alpha, Some(beta), eps)? {
        Some(result) => Ok(result),
        None if any_tracked([xs, alpha, beta]) || !xs.is_contiguous() => {
            theirs::layer_norm_slow(xs, alpha, beta, eps)
        }
        None => theirs::layer_norm(xs, alpha, beta, eps),
    }
}

/// `xs * sigmoid(xs)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    unary(Unary::Silu, xs)?.map_or_else(|| theirs::silu(xs), Ok)
}

/// `1 / (1 + exp(-xs))`.
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    unary(Unary::Sigmoid, xs)?.map_or_else(|| theirs::sigmoid(xs), Ok)
}

/// `softmax(q @ k.T * scale + mask) @ v` on [batch, heads, length, dim]. `k` and `v` may have fewer heads. With `do_causal`, the
/// last query lines up with the last key. A `softcapping` of 1 is none.
///
/// candle has it only for Metal. Here it works on every device.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    if q.device().is_metal() && !any_tracked([q, k, v].into_iter().chain(mask)) {
        return theirs::sdpa(q, k, v, mask, do_causal, scale, softcapping);
    }
    Scores { scale, is_causal: do_causal, softcap: (softcapping != 1.0).then_some(softcapping) }
        .attend([q, k, v], mask)
}

fn normalize(xs: &Tensor, dim: usize, is_log: bool) -> Result<Option<Tensor>> {
    let op = move |x: &[kiln::Tensor]| {
        let softmax = Softmax::new(&x[0], dim as isize);
        if is_log { softmax.log() } else { softmax }
    };
    call(&[xs], &["grad_x"], |x| Ok(op(x)), move |x, _| Ok(op(x).backward(&x[1])))
}

pub(crate) fn norm(
    is_centered: bool,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    eps: f32,
) -> Result<Option<Tensor>> {
    let operands: Vec<_> = [x, weight].into_iter().chain(bias).collect();
    macro_rules! with {
        ($norm:ident) => {{
            let op = move |x: &[kiln::Tensor]| $norm::new(&x[0], eps).weight(&x[1]).bias(x.get(2));
            call(
                &operands,
                &["grad_x", "grad_weight", "grad_bias"],
                |x| Ok(op(x)),
                move |x, wanted| Ok(op(&x[..x.len() - 1]).backward(&x[x.len() - 1]).only(wanted)),
            )
        }};
    }
    if is_centered { with!(LayerNorm) } else { with!(RmsNorm) }
}

pub(crate) fn unary(function: Unary, xs: &Tensor) -> Result<Option<Tensor>> {
    let forward = |x: &[kiln::Tensor]| Ok(Map::new(Expr::from(&x[0]).unary(function)));
    call(&[xs], &[<UnaryBackward as kiln::Op>::OUTPUT], forward, move |x, _| {
        Ok(UnaryBackward::new(function, &x[0], &x[1]))
    })
}
