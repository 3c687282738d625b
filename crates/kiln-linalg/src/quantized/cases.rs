//! Quantized weights for tests and benchmarks.

use kiln_launch::{Args, Case, Check, DType, Fill, Result};

use super::Quantization;
use crate::Weight;

/// The most blocks that a case lists. A larger weight repeats them.
const MOST_LISTED: usize = 10_007;

impl Quantization {
    /// Blocks with every bit scrambled, but for scales that keep the weights below one. Some are subnormal.
    pub(super) fn scrambled(self, blocks: usize) -> Vec<u8> {
        let mut state = 1u32;
        let mut next = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        };
        let (scales, exponents): (&[usize], _) = match self {
            Self::Q8_0 => (&[1], 0x1f),
            Self::Q4_0 | Self::Q5_0 => (&[1], 0x2b),
            Self::Q4_K | Self::Q5_K => (&[1, 3], 0x0f),
            Self::Q6_K => (&[209], 0x0b),
            Self::Q4_1 | Self::Q5_1 => (&[1, 3], 0x23),
            Self::Q2_K => (&[81, 83], 0x23),
            Self::Q3_K => (&[109], 0x1b),
            Self::IQ4_NL => (&[1], 0x1f),
            Self::IQ4_XS => (&[1], 0x0b),
            Self::MXFP4 => (&[], 0),
        };
        let mut bytes: Vec<u8> = (0..blocks * self.block_bytes()).map(|_| next()).collect();
        for block in bytes.chunks_mut(self.block_bytes()) {
            scales.iter().for_each(|&at| block[at] &= 0x80 | exponents);
            if self == Self::MXFP4 {
                block[0] = 117 + block[0] % 8;
            }
        }
        bytes
    }

    /// Adds the blocks of a weight of `shape` to `case`.
    pub(crate) fn case(self, case: Case, shape: &[usize]) -> Case {
        let mut shape = shape.to_vec();
        let (blocks, last) = (shape.iter().product::<usize>() / self.block_len(), shape.len() - 1);
        shape[last] = shape[last] / self.block_len() * self.block_bytes();
        let fill = Fill::Values(self.scrambled(blocks.min(MOST_LISTED)).into_iter().map(f64::from).collect());
        case.filled("blocks", DType::U8, shape, fill).attr("format", self.to_string())
    }
}

/// Words that the tuner can put anywhere in a weight: each half is a small f16, or each byte a small exponent. If a half
/// type must hold the weights `exactly`, few bits are set.
pub(crate) fn sample_words(format: Quantization, exactly: bool) -> Fill {
    let word = |at: u32| match at.wrapping_mul(0x9e37_79b9) {
        bits if format == Quantization::MXFP4 => (bits & 0x0303_0303 | 0x7878_7878) as i32,
        bits if exactly && format.table().is_some() => [0x2000, 0x0800][bits as usize >> 31],
        bits if exactly && format == Quantization::Q2_K => [0x2048, 0x0848][bits as usize >> 31],
        bits if exactly => [0x2040, 0x0840][bits as usize >> 31],
        bits => (bits & 0x8fff_8fff) as i32,
    };
    Fill::Values((0..1009).map(|at| word(at).into()).collect())
}

impl Weight {
    /// Takes the tensor `blocks`, whose last dimension is bytes, and the attribute `format`, if they are there.
    pub(crate) fn from_block_args(check: Check, args: &mut Args, is_stack: bool) -> Result<Option<Self>> {
        let Some(blocks) = args.optional_tensor("blocks") else { return Ok(None) };
        let (format, mut shape): (Quantization, _) = (args.attr("format")?, blocks.shape().to_vec());
        check.dtype("blocks", &blocks, &[DType::U8, DType::I8])?;
        if let Some(len) = shape.last_mut() {
            check.shape(len.is_multiple_of(format.block_bytes()), || {
                format!(
                    "a row of `blocks` has {len} bytes, but a {format} block has {}",
                    format.block_bytes()
                )
            })?;
            *len = *len / format.block_bytes() * format.block_len();
        }
        Self::of_blocks(blocks.context(), &blocks.to_bytes()?, format, &shape, is_stack).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gemm::gpu::normalize::round;

    #[test]
    fn both_half_types_hold_the_weights_of_the_tuners_exact_words() {
        for &format in Quantization::ALL {
            let Fill::Values(words) = sample_words(format, true) else { panic!("they are listed") };
            let words: Vec<_> = words.into_iter().map(|word| word as u32).collect();
            let weights: Vec<_> = (0..3072).map(|at| format.value(&words, at)).collect();
            assert!(weights.iter().filter(|&&weight| weight != 0.0).count() > 100, "{format}");
            for dtype in [DType::F16, DType::BF16] {
                assert!(
                    weights.iter().all(|&weight| round(weight, dtype) == f64::from(weight)),
                    "{format} in {dtype}"
                );
            }
        }
    }
}
