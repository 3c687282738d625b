//! The linear layer.

use std::ops::Deref;

use candle_core::{Module, Result, Tensor, bail};
use kiln::ops::{self, Weight};

use crate::bridge::{borrow, call, loaders, on_candles_threads, session};

/// [`candle_nn::Linear`] on kiln's kernels. It derefs to that.
///
/// It reads its weight in place at every call, since candle can change a tensor with no sign of it.
#[derive(Clone, Debug)]
pub struct Linear {
    layer: candle_nn::Linear,
    packed: Option<Weight>,
}

impl Linear {
    /// `weight` is [outputs, inputs].
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        candle_nn::Linear::new(weight, bias).into()
    }

    /// Promises that the weight will not change, and keeps a packed copy of it, which is faster to read. On another device it does
    /// nothing. It is an error if the weight needs a gradient.
    pub fn freeze(self) -> Result<Self> {
        let weight = self.layer.weight().clone();
        if weight.track_op() {
            bail!("kiln: a weight that needs a gradient cannot be frozen; detach it");
        }
        if !weight.device().is_cpu() || weight.dtype() == candle_core::DType::F64 {
            return Ok(self);
        }
        let (session, (storage, layout)) = (session()?, weight.storage_and_layout());
        let packed =
            on_candles_threads(|| session.scope(|scope| Weight::pack(&borrow(scope, &storage, layout)?)))?;
        Ok(Self { packed: Some(packed), ..self })
    }
}

impl From<candle_nn::Linear> for Linear {
    fn from(layer: candle_nn::Linear) -> Self {
        Self { layer, packed: None }
    }
}

impl Deref for Linear {
    type Target = candle_nn::Linear;

    fn deref(&self) -> &Self::Target {
        &self.layer
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let result = match &self.packed {
            Some(weight) => with_weight(x, weight, self.bias(), ops::Precision::Full)?,
            None => {
                let operands: Vec<_> = [x, self.weight()].into_iter().chain(self.bias()).collect();
                let layer = |x: &[kiln::Tensor]| ops::Linear::new(&x[0], &x[1]).bias(x.get(2));
                call(
                    &operands,
                    &["grad_x", "grad_weight", "grad_bias"],
                    |x| Ok(layer(x)),
                    move |x, wanted| Ok(layer(&x[..x.len() - 1]).backward(&x[x.len() - 1]).only(wanted)),
                )?
            }
        };
        result.map_or_else(|| self.layer.forward(x), Ok)
    }
}

/// The layer with a weight of kiln's, which gets no gradient.
pub(crate) fn with_weight(
    x: &Tensor,
    weight: &Weight,
    bias: Option<&Tensor>,
    precision: ops::Precision,
) -> Result<Option<Tensor>> {
    let (operands, kept): (Vec<_>, _) = ([x].into_iter().chain(bias).collect(), weight.clone());
    let layer = |x: &[kiln::Tensor], weight: &Weight| ops::Linear::new(&x[0], weight).bias(x.get(1));
    call(
        &operands,
        &["grad_x", "grad_bias"],
        |x| Ok(layer(x, weight).precision(precision)),
        move |x, wanted| Ok(layer(&x[..x.len() - 1], &kept).backward(&x[x.len() - 1]).only(wanted)),
    )
}

loaders! { Linear:
    linear(in_dim: usize, out_dim: usize);
    linear_no_bias(in_dim: usize, out_dim: usize);
    linear_b(in_dim: usize, out_dim: usize, bias: bool);
}
