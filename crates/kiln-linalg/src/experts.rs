//! The weights of a mixture of experts.

use std::sync::Arc;

use kiln_launch::{Context, DType, Result, Tensor};

use crate::{Quantization, Weight};

/// A [`Weight`] for each expert, for [`Linear::experts`](crate::Linear::experts). It is [experts, outputs, inputs], or for a
/// gated layer [experts, 2, outputs, inputs].
#[derive(Clone, Debug)]
pub struct Experts(pub(crate) Weight);

impl Experts {
    /// As [`Weight::pack`].
    pub fn pack(weights: &Tensor) -> Result<Self> {
        Weight::packed(weights, true).map(Self)
    }

    /// As [`Weight::quantized`].
    pub fn quantized(
        context: &Context,
        blocks: &[u8],
        format: Quantization,
        shape: &[usize],
    ) -> Result<Self> {
        Weight::of_blocks(context, blocks, format, shape, true).map(Self)
    }

    /// As [`Weight::from_mapped`].
    pub fn from_mapped<F: AsRef<[u8]> + Send + Sync + ?Sized + 'static>(
        context: &Context,
        bytes: &Arc<F>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        Weight::of_bytes(context, bytes, dtype, shape, true).map(Self)
    }

    /// As [`Weight::cast`].
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.0.cast(dtype).map(Self)
    }

    /// The type of their floats, unless they are quantized.
    pub fn dtype(&self) -> Option<DType> {
        self.0.dtype()
    }

    /// Their size on the device, in bytes.
    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }
}

impl From<&Tensor> for Experts {
    fn from(tensor: &Tensor) -> Self {
        Self(Weight::plain(tensor, true))
    }
}

impl From<&Experts> for Experts {
    fn from(experts: &Experts) -> Self {
        experts.clone()
    }
}
