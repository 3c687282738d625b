//! The host's side of the layout: from GGUF's blocks to a row of words, and from that to its values.

use half::f16;

use super::{GROUP, QUADS, Quantization};

/// The lowest bit of each byte of a word.
pub(super) const ONES: u32 = 0x0101_0101;
pub(super) const NIBBLES: u32 = 0x0f * ONES;

fn word(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([block[at], block[at + 1], block[at + 2], block[at + 3]])
}

fn half(block: &[u8], at: usize) -> u32 {
    u16::from_le_bytes([block[at], block[at + 1]]).into()
}

impl Quantization {
    /// Writes the words of a row of `blocks`. They must be zeros so far.
    pub(crate) fn repack(self, blocks: &[u8], words: &mut [u32]) {
        let (header_words, bits) = (self.header_words(), self.bits());
        let span_bytes = self.block_bytes() * self.span_groups() * GROUP / self.block_len();
        for (blocks, span) in blocks.chunks(span_bytes).zip(words.chunks_mut(self.span_words())) {
            let (header, numbers) = span.split_at_mut(header_words);
            for (group, numbers) in numbers.chunks_mut(bits).enumerate() {
                let at = if self.has_factors() { 0 } else { group * self.block_bytes() };
                if at < blocks.len() {
                    self.note_scales(&blocks[at..], group, header);
                    self.pack(self.quads(&blocks[at..], group), numbers);
                }
            }
        }
    }

    /// Adds to `header` what a group of a span has in its block.
    fn note_scales(self, block: &[u8], group: usize, header: &mut [u32]) {
        let (first, own) = match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => return header[0] |= half(block, 0) << (16 * group),
            Self::Q6_K => (half(block, 208), half(block, 192 + 2 * group)),
            Self::Q4_K | Self::Q5_K => {
                // Twelve bytes hold sixteen factors of six bits. The last eight borrow the top of the first.
                let [scale, offset, rest] = [4, 8, 12].map(|at| u32::from(block[at + group % 4]));
                let [scale, offset] = match group {
                    0..4 => [scale & 63, offset & 63],
                    _ => [(rest & 15) | (scale >> 6 << 4), (rest >> 4) | (offset >> 6 << 4)],
                };
                (word(block, 0), scale | (offset << 8))
            }
        };
        header[0] = first;
        header[1 + group / 2] |= own << (group % 2 * 16);
    }

    /// The quads of a group, from its block.
    fn quads(self, block: &[u8], group: usize) -> [u32; QUADS] {
        let nibbles = |at: usize, high: usize| (word(block, at) >> (4 * high)) & NIBBLES;
        let bits = |at: usize, shift: usize, mask: u32| ((word(block, at) >> shift) & (mask * ONES)) << 4;
        std::array::from_fn(|quad| match self {
            Self::Q8_0 => word(block, 2 + 4 * quad) ^ (0x80 * ONES),
            Self::Q4_0 => nibbles(2 + quad % 4 * 4, quad / 4),
            Self::Q5_0 => {
                // The product moves each of four bits to a byte of its own.
                let fifths = (((word(block, 2) >> (4 * quad)) & 15) * 0x0020_4081) & ONES;
                nibbles(6 + quad % 4 * 4, quad / 4) | (fifths << 4)
            }
            Self::Q4_K => nibbles(16 + group / 2 * 32 + 4 * quad, group % 2),
            Self::Q5_K => nibbles(48 + group / 2 * 32 + 4 * quad, group % 2) | bits(16 + 4 * quad, group, 1),
            Self::Q6_K => {
                nibbles(group / 4 * 64 + group % 2 * 32 + 4 * quad, group % 4 / 2)
                    | bits(128 + group / 4 * 32 + 4 * quad, group % 4 * 2, 3)
            }
        })
    }

    /// Four words hold the low nibbles of quads, and any further ones the bits above those.
    fn pack(self, quads: [u32; QUADS], words: &mut [u32]) {
        let upper = self.bits() - 4;
        if upper == 4 {
            return words.copy_from_slice(&quads);
        }
        for (at, quad) in quads.into_iter().enumerate() {
            words[at % 4] |= (quad & NIBBLES) << (at / 4 * 4);
            if upper > 0 {
                words[4 + at * upper / 8] |= ((quad >> 4) & NIBBLES) << (at * upper % 8);
            }
        }
    }

    /// Whether the scales in a row of words keep every weight within the range of f16, whatever its number and its factors.
    pub(crate) fn fits_f16(self, words: &[u32]) -> bool {
        let largest = f16::from_f32(if self.has_factors() { 8.0 } else { 256.0 }).to_bits();
        words
            .iter()
            .step_by(self.span_words())
            .all(|&scales| [scales, scales >> 16].iter().all(|&bits| bits as u16 & 0x7fff <= largest))
    }

    /// Weight number `at` of a row of words.
    pub(crate) fn value(self, words: &[u32], at: usize) -> f32 {
        let (group, quad) = (at / GROUP % self.span_groups(), at % GROUP / 4);
        let span = &words[at / GROUP / self.span_groups() * self.span_words()..];
        let byte = |word: usize| span[self.header_words() + group * self.bits() + word].to_le_bytes()[at % 4];
        let number = match self.bits() - 4 {
            4 => byte(quad),
            0 => (byte(quad % 4) >> (quad / 4 * 4)) & 15,
            upper => {
                let above = (byte(4 + quad * upper / 8) >> (quad * upper % 8)) & ((1 << upper) - 1);
                ((byte(quad % 4) >> (quad / 4 * 4)) & 15) | (above << 4)
            }
        };
        let scale = |which: usize| f16::from_bits((span[0] >> (16 * which)) as u16).to_f32();
        let factor = |which: usize| f32::from(span[1 + group / 2].to_le_bytes()[group % 2 * 2 + which] as i8);
        let centred = (i32::from(number) - self.zero().unwrap_or(0)) as f32;
        match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 => scale(group) * centred,
            Self::Q4_K | Self::Q5_K => scale(0) * factor(0) * centred - scale(1) * factor(1),
            Self::Q6_K => scale(0) * factor(quad / 4) * centred,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are of what `dequantize` of the Python package gguf gives for the same blocks.
    #[test]
    fn every_format_gives_the_bits_that_ggufs_own_reader_does() {
        let hashes = [0x0ed3_bcc0, 0x183e_3c00, 0xeaaf_8600, 0xe81c_a5c8, 0x906b_7b6f, 0x1146_6628];
        for (&format, wanted) in Quantization::ALL.iter().zip(hashes) {
            let len = 3 * format.block_len();
            let mut words = vec![0; format.row_words(len)];
            format.repack(&format.scrambled(3), &mut words);
            // Adding zero takes the sign off a zero.
            let bits = (0..len).map(|at| (format.value(&words, at) + 0.0).to_bits());
            assert_eq!(
                bits.fold(0u32, |hash, bits| hash.wrapping_mul(31).wrapping_add(bits)),
                wanted,
                "{format}"
            );
        }
    }
}
