//! Stand-ins for [candle](https://github.com/huggingface/candle)'s layers, on kiln's CPU kernels and with gradients.
//!
//! This crate has all of `candle_nn`, under the same names. So a model changes only its imports.
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//! use kiln_candle::{Module, RmsNorm}; // in place of `candle_nn`
//!
//! let weight = Var::new(&[1.0f32, 1.0], &Device::Cpu)?;
//! let y = RmsNorm::new(weight.as_tensor().clone(), 0.0).forward(&Tensor::new(&[[3.0f32, 4.0]], &Device::Cpu)?)?;
//! let grads = y.sum_all()?.backward()?;
//! assert!((grads.get(&weight).unwrap().to_vec1::<f32>()?[0] - 3.0 / 12.5f32.sqrt()).abs() < 1e-6);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! A stand-in reads candle's memory where it is, with any strides, and runs on candle's threads. On another device, and for
//! what kiln refuses, such as f64, it calls candle's own: the form that has a gradient, if one is needed.

pub mod activation;
pub mod attention;
mod bridge;
pub mod conv;
pub mod group_norm;
pub mod layer_norm;
pub mod linear;
pub mod ops;
pub mod quantized;
pub mod rotary_emb;

pub use activation::Activation;
pub use bridge::session;
pub use candle_nn::*;
pub use conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use group_norm::{GroupNorm, group_norm};
pub use kiln::tune::Timing;
pub use layer_norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
