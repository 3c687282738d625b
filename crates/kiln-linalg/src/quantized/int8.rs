//! Rounding a group of activations to int8, in the same way on every device.

use cubecl::prelude::*;
use kiln_tile::math::{Fold, fold_lanes};

/// How one group is rounded.
#[derive(CubeType)]
pub(crate) struct Rounding {
    /// What a number stands for.
    pub scale: f32,
    inverse: f32,
}

/// That of the group whose largest [size](Rounding::sizes) is among `sizes`.
#[cube]
pub(crate) fn rounding<N: Size>(sizes: Vector<u32, N>) -> Rounding {
    // The least size that counts is 2^-119, whose inverse times 127 is finite.
    let bits = fold_lanes::<u32, N>(sizes, Fold::Max);
    // An infinity becomes NaN, since its own number has no meaning, and so no sign.
    let largest =
        f32::reinterpret(select(bits == 0x7f80_0000u32, bits | 0x0040_0000u32, max(bits, 0x0400_0000u32)));
    // Zeros are common, and that least scale times a weight's is subnormal, which Intel's cores take long over.
    Rounding {
        scale: select(bits == 0, 0.0f32, largest * comptime!(1.0f32 / 127.0)),
        inverse: 127.0f32 / largest,
    }
}

#[cube]
impl Rounding {
    /// The bits of the magnitudes of `values`. Compared so, NaN is the largest.
    pub fn sizes<N: Size>(values: Vector<f32, N>) -> Vector<u32, N> {
        Vector::<u32, N>::reinterpret(values) & Vector::new(0x7fff_ffffu32)
    }

    /// The bits of the signed numbers that stand for `values`.
    pub fn numbers<N: Size>(&self, values: Vector<f32, N>) -> Vector<u32, N> {
        // Adding 1.5 * 2^23 rounds to a whole number, and leaves that in the low bits.
        let rounded = fma(values, Vector::new(self.inverse), Vector::new(12_582_912.0f32));
        Vector::<u32, N>::reinterpret(rounded) - Vector::new(0x4b40_0000u32)
    }
}
