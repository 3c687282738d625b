//! GroupNorm.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use kiln::ops;

use crate::bridge::call;

/// [`candle_nn::GroupNorm`] on kiln's kernels.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    layer: candle_nn::GroupNorm,
    weight: Tensor,
    bias: Tensor,
    groups: usize,
    eps: f32,
}

impl GroupNorm {
    /// The arguments are those of candle's.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        let layer = candle_nn::GroupNorm::new(weight.clone(), bias.clone(), num_channels, num_groups, eps)?;
        Ok(Self { layer, weight, bias, groups: num_groups, eps: eps as f32 })
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self { groups, eps, .. } = *self;
        let layer =
            move |x: &[kiln::Tensor]| ops::GroupNorm::new(&x[0], groups, eps).weight(&x[1]).bias(&x[2]);
        let backward = move |x: &[kiln::Tensor], wanted: &[&str]| Ok(layer(x).backward(&x[3]).only(wanted));
        let result = call(
            &[x, &self.weight, &self.bias],
            &["grad_x", "grad_weight", "grad_bias"],
            |x| Ok(layer(x)),
            backward,
        )?;
        result.map_or_else(|| self.layer.forward(x), Ok)
    }
}

/// [`candle_nn::group_norm()`], for the stand-in.
pub fn group_norm(num_groups: usize, num_channels: usize, eps: f64, vb: VarBuilder) -> Result<GroupNorm> {
    let row = |name: &str, value: f64| vb.get_with_hints(num_channels, name, Init::Const(value));
    GroupNorm::new(row("weight", 1.0)?, row("bias", 0.0)?, num_channels, num_groups, eps)
}
