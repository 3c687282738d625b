//! Linear layers with GGUF weights.

use burn::tensor::{Device, Tensor};
use kiln::{
    Result,
    ops::{Precision, Quantization, Weight},
};

use crate::{
    extension::{Argument, call},
    layer::Layer,
    resident::Resident,
};

/// The weight of a linear layer, in the blocks of a GGUF file. Clones share it, and it gets no gradient.
///
/// In a `Module`, its field takes `#[module(skip)]`.
#[derive(Clone, Debug)]
pub struct QuantizedWeight {
    weight: Resident<Weight>,
    precision: Precision,
}

impl QuantizedWeight {
    /// Uploads `blocks`, which has the rows of [outputs, inputs] byte for byte as in the file. They take about as much
    /// memory on `device`.
    pub fn new(blocks: &[u8], format: Quantization, shape: [usize; 2], device: &Device) -> Result<Self> {
        let weight = Resident::new(device, |session| Weight::quantized(session, blocks, format, &shape))?;
        Ok(Self { weight, precision: Precision::Full })
    }

    /// Chooses whether the forward pass may round its activations to int8, which is faster.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

/// `x @ weight.T + bias`, with gradients for `x` and `bias`.
pub fn quantized_linear<const D: usize>(
    x: Tensor<D>,
    weight: &QuantizedWeight,
    bias: Option<Tensor<1>>,
) -> Result<Tensor<D>> {
    call(
        Layer::QuantizedLinear(weight.weight.clone(), weight.precision),
        x,
        [bias.into(), Argument::NONE, Argument::NONE],
    )
}
