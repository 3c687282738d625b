//! Quantized weights: GGUF's formats, and the one layout that kernels read them in.
//!
//! A row is cut into *groups* of 32 weights. In every format a weight is `scale * number + offset`, where the
//! number is unsigned. It is stored in 2 to 8 bits, or as an index of 4 bits into a table. The layout is made of 32-bit
//! words, and holds a row as *spans*: a [`Header`] with the scales of some groups, and then their numbers, in one word for
//! each bit.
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
    /// 5 bits, with an offset for each 32 weights.
    Q4_1,
    /// 6 bits, likewise.
    Q5_1,
    /// 2.6 bits, with a scale and an offset for each 16 weights.
    Q2_K,
    /// 3.4 bits, with a scale for each 16 weights.
    Q3_K,
    /// 4.5 bits, on levels that lie closer near zero.
    IQ4_NL,
    /// 4.25 bits, on the same levels.
    IQ4_XS,
    /// 4.25 bits: floats of 4 bits, with a power of two for each 32.
    MXFP4,
}

/// How a span holds its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Header {
    /// An f16 for each of two groups.
    Halves,
    /// An f16 scale and an f16 offset, for one group.
    Affine,
    /// A byte `e` for each of four groups, whose scale is `2^(e - 128)`.
    Exponents,
    /// An f16 for the scales of eight groups and one for their offsets, and then words of such factors.
    Factors(Factors),
}

/// The factors of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Factors {
    /// A byte for its scale, and one for its offset.
    ScaleAndOffset,
    /// A signed byte for the scale of each run.
    Scales,
    /// A byte for each run, with the scale's in its low nibble and the offset's above.
    Nibbles,
}

/// What kernels know of a format.
struct Description {
    block_bytes: usize,
    bits: usize,
    header: Header,
    runs: usize,
    levels: Option<[i8; 16]>,
}

/// The levels of `IQ4_NL`, and twice the values of a float with two bits of exponent and one of mantissa.
const NONLINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

impl Quantization {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Q8_0,
        Self::Q4_0,
        Self::Q5_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q4_1,
        Self::Q5_1,
        Self::Q2_K,
        Self::Q3_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
    ];

    fn description(self) -> Description {
        use {
            Factors::*,
            Header::{Affine, Exponents, Halves},
        };
        let (block_bytes, bits, header, runs, levels) = match self {
            Self::Q8_0 => (34, 8, Halves, 1, None),
            Self::Q4_0 => (18, 4, Halves, 1, None),
            Self::Q5_0 => (22, 5, Halves, 1, None),
            Self::Q4_1 => (20, 4, Affine, 1, None),
            Self::Q5_1 => (24, 5, Affine, 1, None),
            Self::Q2_K => (84, 2, Header::Factors(Nibbles), 2, None),
            Self::Q3_K => (110, 3, Header::Factors(Scales), 2, None),
            Self::Q4_K => (144, 4, Header::Factors(ScaleAndOffset), 1, None),
            Self::Q5_K => (176, 5, Header::Factors(ScaleAndOffset), 1, None),
            Self::Q6_K => (210, 6, Header::Factors(Scales), 2, None),
            Self::IQ4_NL => (18, 4, Halves, 1, Some(NONLINEAR)),
            Self::IQ4_XS => (136, 4, Header::Factors(Scales), 1, Some(NONLINEAR)),
            Self::MXFP4 => (17, 4, Exponents, 1, Some(E2M1)),
        };
        Description { block_bytes, bits, header, runs, levels }
    }

    /// The number of weights in a block.
    pub fn block_len(self) -> usize {
        if self.has_factors() { 8 * GROUP } else { GROUP }
    }

    /// The size of a block, in bytes.
    pub fn block_bytes(self) -> usize {
        self.description().block_bytes
    }

    /// The bits that a number is stored in, and so the words in a group.
    pub(crate) fn bits(self) -> usize {
        self.description().bits
    }

    /// Those are cut into two *planes* of these widths, of which the upper may be empty. A plane of width `w` has `w` words,
    /// and quad `q` lies in the bytes of word `q % w`, from bit `q / w * w` up.
    pub(crate) fn planes(self) -> [usize; 2] {
        let lower = 1 << self.bits().ilog2();
        [lower, self.bits() - lower]
    }

    /// The bits in a number.
    pub(crate) fn number_bits(self) -> usize {
        let largest =
            |levels: [i8; 16]| levels.into_iter().fold(0, |most, level| level.unsigned_abs().max(most));
        self.description().levels.map_or(self.bits(), |levels| largest(levels).ilog2() as usize + 2)
    }

    /// The number that each stored index stands for, if the numbers are not stored themselves.
    pub(crate) fn table(self) -> Option<[u8; 16]> {
        let zero = self.zero()?;
        self.description().levels.map(|levels| levels.map(|level| (i32::from(level) + zero) as u8))
    }

    /// The number that stands for zero, unless groups have offsets of their own.
    pub(crate) fn zero(self) -> Option<i32> {
        let has_offsets = matches!(
            self.header(),
            Header::Affine | Header::Factors(Factors::ScaleAndOffset | Factors::Nibbles)
        );
        (!has_offsets).then(|| 1 << (self.number_bits() - 1))
    }

    pub(crate) fn header(self) -> Header {
        self.description().header
    }

    /// Whether its header has bytes that multiply the f16 scales.
    pub(crate) fn has_factors(self) -> bool {
        matches!(self.header(), Header::Factors(_))
    }

    /// The parts of a group that have a scale each.
    pub(crate) fn runs(self) -> usize {
        self.description().runs
    }

    pub(crate) fn span_groups(self) -> usize {
        match self.header() {
            Header::Affine => 1,
            Header::Halves => 2,
            Header::Exponents => 4,
            Header::Factors(_) => 8,
        }
    }

    /// The groups that share the word of the header which has what is their own.
    pub(crate) fn sharers(self) -> usize {
        match self.header() {
            Header::Factors(Factors::ScaleAndOffset) => 2,
            Header::Factors(_) => 4 / self.runs(),
            _ => self.span_groups(),
        }
    }

    pub(crate) fn header_words(self) -> usize {
        usize::from(self.has_factors()) + self.span_groups() / self.sharers()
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
