//! [Burn](https://burn.dev) models on kiln's kernels. After `kiln_burn::install()?`, an unchanged model runs on them.
//!
//! The other functions call one fused kernel on Burn's tensors, with gradients, whether or not kiln is installed.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//!
//! let device = Device::cpu().autodiff();
//! let x = Tensor::<2>::from_data([[3.0, 4.0]], &device).require_grad();
//! let weight = Tensor::<1>::from_data([1.0, 1.0], &device).require_grad();
//! let y = kiln_burn::rms_norm(x, weight.clone(), 0.0)?;
//! let grad = weight.grad(&y.sum().backward()).unwrap().try_into_vec_as::<f32>()?;
//! assert!((grad[0] - 3.0 / 12.5f32.sqrt()).abs() < 1e-6);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! They take tensors on any of Burn's CubeCL devices, with any strides, and read them where they are. A result
//! has the order of dimensions in memory that its input has. Meaning, accuracy and limits are those of the
//! operators in [`kiln::ops`].
//!
//! # Errors and panics
//!
//! Anything wrong with a call is its error. Burn's backward pass has no way to return one, so if the device
//! fails there, as by running out of memory, it panics with kiln's message. And Burn panics when it is asked for
//! the buffer of a tensor that it failed to compute.

mod autodiff;
mod backends;
mod extension;
#[cfg(feature = "fusion")]
mod fusion;
mod layer;
mod paged;
mod quantized;
mod resident;
mod sparse;
mod tensors;

use burn::tensor::{Bool, Int, Tensor};
use extension::{Argument, call};
pub use kiln::{
    Error, Result,
    ops::{Pairing, Precision, Quantization},
};
use layer::{Layer, Scores};
pub use paged::{PagedCache, Sequence};
pub use quantized::{QuantizedWeight, quantized_linear};
pub use sparse::{SparsePattern, sddmm, spmm};
pub use tensors::session;
#[cfg(feature = "fusion")]
pub use {
    fusion::{explain, install},
    kiln_graph::Explanation,
};

/// `x @ weight + bias`, as in Burn's `Linear`: `weight` is [inputs, outputs].
pub fn linear<const D: usize>(x: Tensor<D>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Result<Tensor<D>> {
    call(Layer::Linear, x, [weight.into(), bias.into(), Argument::NONE])
}

/// `x / sqrt(mean(x^2) + eps) * weight` along the last dimension.
pub fn rms_norm<const D: usize>(x: Tensor<D>, weight: Tensor<1>, eps: f32) -> Result<Tensor<D>> {
    call(Layer::RmsNorm { eps }, x, [weight.into(), Argument::NONE, Argument::NONE])
}

/// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last dimension.
pub fn layer_norm<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    eps: f32,
) -> Result<Tensor<D>> {
    call(Layer::LayerNorm { eps }, x, [weight.into(), bias.into(), Argument::NONE])
}

/// The same over each of `groups` groups of the channels of `x`, which is [batch, channels, ..].
pub fn group_norm<const D: usize>(
    x: Tensor<D>,
    groups: usize,
    weight: Tensor<1>,
    bias: Option<Tensor<1>>,
    eps: f32,
) -> Result<Tensor<D>> {
    call(Layer::GroupNorm { groups, eps }, x, [weight.into(), bias.into(), Argument::NONE])
}

/// `silu(gate) * up`, for tensors of one shape.
pub fn swiglu<const D: usize>(gate: Tensor<D>, up: Tensor<D>) -> Result<Tensor<D>> {
    call(Layer::SwiGlu, gate, [up.into(), Argument::NONE, Argument::NONE])
}

/// Rotary position embedding of `x`, which is [batch, heads, length, dim]. Token `i` turns by row `i` of the
/// tables, which are [position, pair] and get no gradient. Burn's `RotaryEncoding` is [`Pairing::Interleaved`].
pub fn rope(x: Tensor<4>, cos: Tensor<2>, sin: Tensor<2>, pairing: Pairing) -> Result<Tensor<4>> {
    call(Layer::Rope { pairing }, x, [cos.into(), sin.into(), Argument::NONE])
}

/// The loss of each row of `logits`, which are [rows, classes]. A row whose target is -100 gives 0.
///
/// It waits for the device, so that a target that is no class is its error.
pub fn cross_entropy(logits: Tensor<2>, targets: Tensor<1, Int>) -> Result<Tensor<1>> {
    call(Layer::CrossEntropy, logits, [targets.into(), Argument::NONE, Argument::NONE])
}

/// `softmax(q @ k.T * scale) @ v` on [batch, heads, length, dim], in memory that is linear in the length both
/// forward and backward. `k` and `v` may have fewer heads than `q`.
pub fn attention(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>, options: AttentionOptions) -> Result<Tensor<4>> {
    call(Layer::Attention(options.scores), q, [k.into(), v.into(), options.mask])
}

/// The options of [`attention`]. By default every query sees every key, and the scale is `1 / sqrt(dim)`.
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    scores: Scores,
    mask: Argument,
}

impl AttentionOptions {
    /// A query sees only the keys up to its own. The last query lines up with the last key.
    pub fn causal(mut self) -> Self {
        self.scores.causal = true;
        self
    }

    /// Scales the scores by `scale`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scores.scale = Some(scale);
        self
    }

    /// Hides the keys that lie `window` or more before a query's own.
    pub fn window(mut self, window: usize) -> Self {
        self.scores.window = Some(window);
        self
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.scores.softcap = Some(cap);
        self
    }

    /// Drops each weight with probability `rate`. Give each call another `seed`.
    pub fn dropout(mut self, rate: f32, seed: u64) -> Self {
        self.scores.dropout = Some((rate, seed));
        self
    }

    /// A query sees only the keys where `visible` is true, which is the opposite of Burn's masks. It broadcasts
    /// to [batch, heads, queries, keys].
    pub fn visible(self, visible: Tensor<4, Bool>) -> Self {
        Self { mask: self.mask.once(visible.into()), ..self }
    }

    /// Adds `bias` to the scores, where minus infinity hides a key. It broadcasts in the same way, gets no
    /// gradient, and cannot be combined with [`visible`](Self::visible).
    pub fn bias(self, bias: Tensor<4>) -> Self {
        Self { mask: self.mask.once(bias.into()), ..self }
    }
}
