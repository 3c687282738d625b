//! LayerNorm and RMSNorm.

use candle_core::{Module, Result, Tensor};
pub use candle_nn::LayerNormConfig;

use crate::{
    bridge::{any_tracked, loaders, stand_in},
    ops::{layer_norm as biased, norm, rms_norm as uncentered},
};

stand_in!(LayerNorm);

impl LayerNorm {
    /// The arguments are those of candle's.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }

    /// The same, with no bias.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new_no_bias(weight, eps))
    }

    /// One that leaves the mean in.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::rms_norm(weight, eps))
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (weight, eps) = (self.weight(), self.eps() as f32);
        match (norm(self.remove_mean(), x, weight, self.bias(), eps)?, self.bias()) {
            (Some(result), _) => Ok(result),
            // Only here does candle take the form that has no gradient.
            (None, Some(bias)) if self.remove_mean() && any_tracked([x, weight, bias]) => {
                biased(x, weight, bias, eps)
            }
            (None, _) => self.0.forward(x),
        }
    }
}

stand_in!(RmsNorm);

impl RmsNorm {
    /// The arguments are those of candle's.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(candle_nn::RmsNorm::new(weight, eps))
    }

    /// It as a [`LayerNorm`] that leaves the mean in.
    pub fn into_inner(self) -> LayerNorm {
        self.0.into_inner().into()
    }

    /// The same as `forward`, which has gradients here.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        uncentered(x, self.weight(), self.eps() as f32)
    }
}

loaders! { LayerNorm: layer_norm_no_bias(size: usize, eps: f64); }
loaders! { RmsNorm: rms_norm(size: usize, eps: f64); }

/// [`candle_nn::layer_norm()`], for the stand-in.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: candle_nn::VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(Into::into)
}
