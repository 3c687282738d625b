//! Quantized weights: GGUF's formats, and the one layout that kernels read them in.
//!
//! A row is cut into *groups* of 32 weights. In every format a weight is `scale * number + offset`, where the
//! number is unsigned and has 4 to 8 bits. The layout is made of 32-bit words, and holds a row as *spans*: a
//! header with the scales of 2 or 8 groups, and then their numbers, in one word for each bit.
//!
//! | header word | `_0` formats | `Q4_K`, `Q5_K` | `Q6_K` |
//! |---|---|---|---|
//! | the first | an f16 for each group | an f16 for scales, one for offsets | an f16 for scales |
//! | the next four, a half for each group | | a factor for either | a signed factor for each 16 weights |
//!
//! Masks and shifts make a *quad* of those words: four neighbouring numbers in the bytes of one, which is what
//! a processor's dot product of bytes takes. The words of a *panel* of rows alternate, so the lanes of a vector, or
//! neighbouring units, have a row each.

pub(crate) mod cases;
pub(crate) mod decode;
pub(crate) mod int8;
pub(crate) mod words;

use std::fmt;

use serde::{Deserialize, Serialize};

/// The weights in a group.
pub(crate) const GROUP: usize = 32;

/// The quads in a group.
pub(crate) const QUADS: usize = GROUP / 4;

/// A format of GGUF's, in which a block of weights shares its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(non_camel_case_types, reason = "they are GGUF's names")]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits.
    Q4_0,
    /// 5.5 bits.
    Q5_0,
    /// 4.5 bits, with an offset for each 32 weights.
    Q4_K,
    /// 5.5 bits, likewise.
    Q5_K,
    /// 6.6 bits, with a scale for each 16 weights.
    Q6_K,
}

impl Quantization {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Q8_0, Self::Q4_0, Self::Q5_0, Self::Q4_K, Self::Q5_K, Self::Q6_K];

    /// The number of weights in a block.
    pub fn block_len(self) -> usize {
        if self.has_factors() { 8 * GROUP } else { GROUP }
    }

    /// The size of a block, in bytes.
    pub fn block_bytes(self) -> usize {
        match self {
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q5_0 => 22,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// The bits in a number, and so the words in a group.
    pub(crate) fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// The number that stands for zero, unless groups have offsets of their own.
    pub(crate) fn zero(self) -> Option<i32> {
        (!matches!(self, Self::Q4_K | Self::Q5_K)).then(|| 1 << (self.bits() - 1))
    }

    /// Whether its header has bytes that multiply the f16 scales.
    pub(crate) fn has_factors(self) -> bool {
        matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K)
    }

    /// The parts of a group that have a scale each.
    pub(crate) fn runs(self) -> usize {
        if self == Self::Q6_K { 2 } else { 1 }
    }

    pub(crate) fn span_groups(self) -> usize {
        if self.has_factors() { 8 } else { 2 }
    }

    pub(crate) fn header_words(self) -> usize {
        if self.has_factors() { 5 } else { 1 }
    }

    pub(crate) fn span_words(self) -> usize {
        self.header_words() + self.span_groups() * self.bits()
    }

    /// The words in a row of `len` weights.
    pub(crate) fn row_words(self, len: usize) -> usize {
        len.div_ceil(self.span_groups() * GROUP) * self.span_words()
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}
