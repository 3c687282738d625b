//! All of `candle_core::quantized`, with a stand-in for its matmul.

use std::{
    ops::Deref,
    sync::{Arc, OnceLock},
};

pub use candle_core::quantized::*;
use candle_core::{Error, Module, Result, Tensor, quantized as theirs};
use kiln::ops::{Precision, Quantization, Weight};

use crate::{Linear, bridge::session, linear::with_weight};

/// [`candle_core::quantized::QMatMul`] on kiln's kernels, with a gradient for its input. It derefs to that.
///
/// Quantized blocks never change, so the first call puts a copy of them in the order that kiln reads. As in candle, the
/// activations may be [rounded to int8](Precision::Reduced). Q8_1 and Q8_K stay with candle.
#[derive(Clone, Debug)]
pub struct QMatMul {
    layer: theirs::QMatMul,
    packed: Arc<OnceLock<Option<Weight>>>,
}

impl QMatMul {
    /// `qtensor` is [outputs, inputs].
    pub fn from_arc(qtensor: Arc<QTensor>) -> Result<Self> {
        theirs::QMatMul::from_arc(qtensor).map(Into::into)
    }

    /// The same.
    pub fn from_qtensor(qtensor: QTensor) -> Result<Self> {
        Self::from_arc(Arc::new(qtensor))
    }

    fn packed(&self, blocks: &QTensor) -> Result<Option<&Weight>> {
        if self.packed.get().is_none() {
            let pack = |format| {
                Weight::quantized(session()?, &blocks.data()?, format, blocks.shape().dims())
                    .map_err(Error::wrap)
            };
            let is_taken = blocks.device().is_cpu() && blocks.rank() == 2 && blocks.shape().elem_count() > 0;
            let weight = format(blocks.dtype()).filter(|_| is_taken).map(pack).transpose()?;
            self.packed.get_or_init(|| weight);
        }
        Ok(self.packed.get().and_then(Option::as_ref))
    }
}

fn format(dtype: GgmlDType) -> Option<Quantization> {
    Some(match dtype {
        GgmlDType::Q4_0 => Quantization::Q4_0,
        GgmlDType::Q4_1 => Quantization::Q4_1,
        GgmlDType::Q5_0 => Quantization::Q5_0,
        GgmlDType::Q5_1 => Quantization::Q5_1,
        GgmlDType::Q8_0 => Quantization::Q8_0,
        GgmlDType::Q2K => Quantization::Q2_K,
        GgmlDType::Q3K => Quantization::Q3_K,
        GgmlDType::Q4K => Quantization::Q4_K,
        GgmlDType::Q5K => Quantization::Q5_K,
        GgmlDType::Q6K => Quantization::Q6_K,
        GgmlDType::F32 | GgmlDType::F16 | GgmlDType::BF16 | GgmlDType::Q8_1 | GgmlDType::Q8K => return None,
    })
}

impl From<theirs::QMatMul> for QMatMul {
    fn from(layer: theirs::QMatMul) -> Self {
        Self { layer, packed: Arc::default() }
    }
}

impl Deref for QMatMul {
    type Target = theirs::QMatMul;

    fn deref(&self) -> &Self::Target {
        &self.layer
    }
}

impl Module for QMatMul {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let blocks = match &self.layer {
            theirs::QMatMul::QTensor(blocks) => blocks,
            theirs::QMatMul::Tensor(weight) if x.device().is_cpu() => {
                return Linear::new(weight.clone(), None).forward(x);
            }
            _ => return self.layer.forward(x),
        };
        match self
            .packed(blocks)?
            .map(|weight| with_weight(x, weight, None, Precision::Reduced))
            .transpose()?
            .flatten()
        {
            Some(result) => Ok(result),
            None if x.track_op() => {
                x.broadcast_matmul(&blocks.dequantize(x.device())?.to_dtype(x.dtype())?.t()?)
            }
            None => self.layer.forward(x),
        }
    }
}
