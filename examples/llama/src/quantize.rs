//! Quantizing a checkpoint as it loads, with llama.cpp's rounding.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use kiln::{DType, bf16, f16, ops::Quantization};
use kiln_hub::{Bytes, Encoding, Stored};

/// The weights in a block.
const LEN: usize = 32;

/// The formats that floats can be turned into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Quantize {
    /// 8.5 bits a weight
    #[value(name = "q8_0")]
    Q8_0,
    /// 4.5 bits a weight, but for the token tables, which get Q8_0
    #[value(name = "q4_0")]
    Q4_0,
}

impl Quantize {
    /// Its format.
    pub fn format(self) -> Quantization {
        match self {
            Self::Q8_0 => Quantization::Q8_0,
            Self::Q4_0 => Quantization::Q4_0,
        }
    }

    /// Quantizes a matrix whose rows have `inputs` floats.
    pub(crate) fn apply(self, stored: Stored, inputs: usize) -> Result<Stored> {
        let (format, from) = (self.format(), stored.encoding);
        ensure!(inputs.is_multiple_of(LEN), "its rows of {inputs} are no whole {format} blocks of {LEN}");
        let bytes = match from {
            Encoding::Floats(DType::F16) => {
                self.blocks(&stored.bytes, |bytes| f16::from_le_bytes(bytes).to_f32())
            }
            Encoding::Floats(DType::BF16) => {
                self.blocks(&stored.bytes, |bytes| bf16::from_le_bytes(bytes).to_f32())
            }
            Encoding::Floats(_) => self.blocks(&stored.bytes, f32::from_le_bytes),
            Encoding::Blocks(_) => anyhow::bail!("it is {from} already; leave out --quantize"),
        };
        Ok(Stored { encoding: Encoding::Blocks(format), bytes: Bytes::Owned(bytes?) })
    }

    fn blocks<const N: usize>(self, floats: &[u8], widen: impl Fn([u8; N]) -> f32) -> Result<Vec<u8>> {
        let floats = floats.as_chunks::<N>().0.as_chunks::<LEN>().0;
        let mut bytes = Vec::with_capacity(floats.len() * self.format().block_bytes());
        for block in floats {
            let values = block.map(&widen);
            // As bits, NaN is the largest.
            let size = values.iter().fold(0, |size, value| size.max(value.to_bits() as i32 & i32::MAX));
            let size = f32::from_bits(size as u32);
            let scale = match self {
                Self::Q8_0 => size / 127.0,
                // The first of the largest gets -8, which has no positive twin.
                Self::Q4_0 => values.iter().find(|value| value.abs() == size).unwrap_or(&size) / -8.0,
            };
            ensure!(f16::from_f32(scale).is_finite(), "it is damaged: it holds {size}");
            bytes.extend(f16::from_f32(scale).to_le_bytes());
            let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
            match self {
                Self::Q8_0 => bytes.extend(values.map(|value| {
                    toward_zero(value * inverse + 0.5f32.next_down().copysign(value * inverse))
                })),
                Self::Q4_0 => {
                    let numbers = values.map(|value| toward_zero(value * inverse + 8.5).min(15));
                    bytes.extend(std::array::from_fn::<_, { LEN / 2 }, _>(|at| {
                        numbers[at] | (numbers[at + LEN / 2] << 4)
                    }));
                }
            }
        }
        Ok(bytes)
    }
}

/// The low byte of the whole part of a `value` between -129 and 129.
fn toward_zero(value: f32) -> u8 {
    // SAFETY: it is finite, and far inside the range of an i32. Unlike `as`, this becomes a vector instruction.
    unsafe { value.to_int_unchecked::<i32>() as u8 }
}
