//! How much a product may round its operands.

use serde::{Deserialize, Serialize};

/// How much a product may round its operands, for speed. Sums are in `f32` either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Not at all, but as [`Linear`](crate::Linear) says of half types on tensor cores.
    #[default]
    Full,
    /// Tensor cores may cut `f32` operands to TF32's 11 significant bits. Each term of a sum is then off
    /// by up to 2^-9 of its size.
    ///
    /// Against a quantized weight, an x86 processor, and a GPU for up to 8 rows, rounds each 32 neighbouring activations to int8, after any
    /// norm's weights. Each is then off by up to 1/254 of the largest among them, and an infinite one gives NaN.
    Reduced,
}
