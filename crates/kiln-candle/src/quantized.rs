//! All of `candle_core::quantized`, with a stand-in for its matmul.

use std::sync::Arc;

pub use candle_core::quantized::*;
use candle_core::{DType, Device, Error, Module, Result, Tensor, bail, quantized as theirs};
use kiln::ops::{Embedding, Precision, Quantization, Weight};

use crate::{
    Linear,
    bridge::{on_candles_threads, session},
    linear::with_weight,
};

/// [`candle_core::quantized::QMatMul`] on kiln's kernels, with a gradient for its input.
///
/// On the CPU it keeps the blocks in the order that kiln reads, in place of candle's. As in candle, the activations may be
/// [rounded to int8](Precision::Reduced). Q8_1, Q8_K and stacks of experts stay with candle.
#[derive(Clone, Debug)]
pub struct QMatMul(Form);

#[derive(Clone, Debug)]
enum Form {
    Packed { weight: Box<Weight>, outputs: usize, inputs: usize },
    Theirs(theirs::QMatMul),
}

impl QMatMul {
    /// `qtensor` is [outputs, inputs].
    pub fn from_arc(qtensor: Arc<QTensor>) -> Result<Self> {
        match (format(qtensor.dtype()), qtensor.shape().dims()) {
            (Some(format), &[outputs @ 1..=usize::MAX, inputs @ 1..=usize::MAX])
                if qtensor.device().is_cpu() =>
            {
                let weight = Weight::quantized(session()?, &qtensor.data()?, format, &[outputs, inputs]);
                Ok(Self(Form::Packed { weight: Box::new(weight.map_err(Error::wrap)?), outputs, inputs }))
            }
            _ => theirs::QMatMul::from_arc(qtensor).map(Form::Theirs).map(Self),
        }
    }

    /// The same.
    pub fn from_qtensor(qtensor: QTensor) -> Result<Self> {
        Self::from_arc(Arc::new(qtensor))
    }

    /// The weight's rows `ids`, in f32.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        let (weight, inputs) = match &self.0 {
            Form::Packed { weight, inputs, .. } => (&**weight, *inputs),
            Form::Theirs(layer) => return layer.embedding(ids),
        };
        let (session, rows) = (session()?, ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?);
        let values = on_candles_threads(|| {
            session
                .run(&Embedding::new(weight, &session.tensor(&rows, [rows.len()])?, kiln::DType::F32))?
                .to_vec::<f32>()
        })?;
        Tensor::from_vec(values, [ids.dims(), &[inputs]].concat(), &Device::Cpu)
    }

    /// The weight, in f16.
    pub fn dequantize_f16(&self) -> Result<Tensor> {
        match &self.0 {
            Form::Packed { outputs, .. } => {
                self.embedding(&Tensor::arange(0, *outputs as i64, &Device::Cpu)?)?.to_dtype(DType::F16)
            }
            Form::Theirs(layer) => layer.dequantize_f16(),
        }
    }

    /// The product with that.
    pub fn forward_via_f16(&self, xs: &Tensor) -> Result<Tensor> {
        Linear::new(self.dequantize_f16()?, None).forward(&xs.to_dtype(DType::F16)?)?.to_dtype(xs.dtype())
    }

    /// candle's, for a stack of experts.
    pub fn indexed_moe_forward(&self, x: &Tensor, ids: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Form::Theirs(theirs::QMatMul::QTensor(experts)) => experts.indexed_moe_forward(x, ids),
            _ => bail!("kiln: the weight is no stack of quantized experts"),
        }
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

impl Module for QMatMul {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match &self.0 {
            Form::Packed { weight, outputs, inputs } => {
                match with_weight(x, weight, None, Precision::Reduced)? {
                    Some(result) => Ok(result),
                    None => bail!(
                        "kiln: a quantized weight of [{outputs}, {inputs}] takes f32, f16 or bf16 on the CPU, of [.., {inputs}], but is given {x:?}"
                    ),
                }
            }
            Form::Theirs(theirs::QMatMul::Tensor(weight)) if x.device().is_cpu() => {
                Linear::new(weight.clone(), None).forward(x)
            }
            Form::Theirs(theirs::QMatMul::QTensor(blocks)) if x.track_op() => {
                x.broadcast_matmul(&blocks.dequantize(x.device())?.to_dtype(x.dtype())?.t()?)
            }
            Form::Theirs(layer) => layer.forward(x),
        }
    }
}
