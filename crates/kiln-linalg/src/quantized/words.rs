//! The host's side of the layout: from GGUF's blocks to a row of words, and from that to its values.

use half::f16;

use super::{Factors, GROUP, Header, QUADS, Quantization};

/// The lowest bit of each byte of a word.
pub(super) const ONES: u32 = 0x0101_0101;
const NIBBLES: u32 = 0x0f * ONES;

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
        // A signed factor of six bits, from its low nibble and the two bits above.
        let centred = |low: u32, high: u32| ((low & 15) | ((high & 3) << 4)).wrapping_sub(32) & 0xff;
        let byte = |at: usize| u32::from(block[at]);
        let (shared, own) = match self {
            Self::Q8_0 | Self::Q4_0 | Self::Q5_0 | Self::IQ4_NL => (0, half(block, 0)),
            Self::Q4_1 | Self::Q5_1 => (0, word(block, 0)),
            Self::MXFP4 => (0, byte(0)),
            Self::Q2_K => (word(block, 80), half(block, 2 * group)),
            Self::Q3_K => {
                let factor = |run: usize| {
                    centred(byte(96 + run % 8) >> (run / 8 * 4), byte(104 + run % 4) >> (run / 4 * 2))
                };
                (half(block, 108), factor(2 * group) | (factor(2 * group + 1) << 8))
            }
            Self::Q6_K => (half(block, 208), half(block, 192 + 2 * group)),
            Self::Q4_K | Self::Q5_K => {
                // Twelve bytes hold sixteen factors of six bits. The last eight borrow the top of the first.
                let [scale, offset, rest] = [4, 8, 12].map(|at| byte(at + group % 4));
                let [scale, offset] = match group {
                    0..4 => [scale & 63, offset & 63],
                    _ => [(rest & 15) | (scale >> 6 << 4), (rest >> 4) | (offset >> 6 << 4)],
                };
                (word(block, 0), scale | (offset << 8))
            }
            Self::IQ4_XS => {
                (half(block, 0), centred(word(block, 4) >> (4 * group), half(block, 2) >> (2 * group)))
            }
        };
        let (at, shift) = self.own_field(group);
        header[0] |= shared;
        header[at] |= own << shift;
    }

    /// The word of the header that has what is a group's own, and the first bit of that.
    fn own_field(self, group: usize) -> (usize, usize) {
        (
            usize::from(self.has_factors()) + group / self.sharers(),
            group % self.sharers() * 32 / self.sharers(),
        )
    }

    /// The quads of a group, from its block.
    fn quads(self, block: &[u8], group: usize) -> [u32; QUADS] {
        let nibbles = |at: usize, high: usize| (word(block, at) >> (4 * high)) & NIBBLES;
        let bits = |at: usize, shift: usize, mask: u32| (word(block, at) >> shift) & (mask * ONES);
        std::array::from_fn(|quad| {
            // Sixteen bytes have the first half of the group in their low nibbles.
            let folded = |at: usize| nibbles(at + quad % 4 * 4, quad / 4);
            // The product moves each of four bits to a byte of its own.
            let fifths = |at: usize| ((((word(block, at) >> (4 * quad)) & 15) * 0x0020_4081) & ONES) << 4;
            let pairs = |at: usize| bits(at + group / 4 * 32 + 4 * quad, group % 4 * 2, 3);
            match self {
                Self::Q8_0 => word(block, 2 + 4 * quad) ^ (0x80 * ONES),
                Self::MXFP4 => folded(1),
                Self::Q4_0 | Self::IQ4_NL => folded(2),
                Self::Q4_1 => folded(4),
                Self::Q5_0 => folded(6) | fifths(2),
                Self::Q5_1 => folded(8) | fifths(4),
                Self::IQ4_XS => folded(8 + 16 * group),
                Self::Q2_K => pairs(16),
                Self::Q3_K => pairs(32) | (bits(4 * quad, group, 1) << 2),
                Self::Q4_K => nibbles(16 + group / 2 * 32 + 4 * quad, group % 2),
                Self::Q5_K => {
                    nibbles(48 + group / 2 * 32 + 4 * quad, group % 2) | (bits(16 + 4 * quad, group, 1) << 4)
                }
                Self::Q6_K => {
                    nibbles(group / 4 * 64 + group % 2 * 32 + 4 * quad, group % 4 / 2) | (pairs(128) << 4)
                }
            }
        })
    }

    /// For each of its [planes](Self::planes), the word that has `quad`, its first bit there, its mask, and its first bit in a
    /// number.
    fn fields(self, quad: usize) -> impl Iterator<Item = (usize, usize, u32, usize)> {
        let [lower, upper] = self.planes();
        let planes = [(0, lower), (lower, upper)].into_iter().filter(|&(_, width)| width > 0);
        planes.map(move |(below, width)| {
            (below + quad % width, quad / width * width, ((1 << width) - 1) * ONES, below)
        })
    }

    fn pack(self, quads: [u32; QUADS], words: &mut [u32]) {
        for (at, quad) in quads.into_iter().enumerate() {
            self.fields(at)
                .for_each(|(word, shift, mask, below)| words[word] |= ((quad >> below) & mask) << shift);
        }
    }

    /// Whether the scales in a row of words keep every weight within the range of f16, whatever its number and its factors.
    pub(crate) fn fits_f16(self, words: &[u32]) -> bool {
        let largest = f16::from_f32(if self.has_factors() { 8.0 } else { 256.0 }).to_bits();
        words.iter().step_by(self.span_words()).all(|&scales| match self.header() {
            Header::Exponents => scales.to_le_bytes().iter().all(|&exponent| exponent <= 140),
            _ => [scales, scales >> 16].iter().all(|&bits| bits as u16 & 0x7fff <= largest),
        })
    }

    /// Weight number `at` of a row of words.
    pub(crate) fn value(self, words: &[u32], at: usize) -> f32 {
        let (group, run) = (at / GROUP % self.span_groups(), at % GROUP * self.runs() / GROUP);
        let span = &words[at / GROUP / self.span_groups() * self.span_words()..];
        let numbers = &span[self.header_words() + group * self.bits()..];
        let field = |(word, shift, mask, below): (usize, usize, u32, usize)| {
            ((numbers[word] >> shift) & mask) << below
        };
        let stored = self.fields(at % GROUP / 4).map(field).sum::<u32>().to_le_bytes()[at % 4];
        let number = self.table().map_or(stored, |table| table[usize::from(stored)]);
        let (word, shift) = self.own_field(group);
        let (own, half) = (span[word] >> shift, |bits: u32| f16::from_bits(bits as u16).to_f32());
        let (factor, [of_scales, of_offsets]) = (own.to_le_bytes()[run], [span[0], span[0] >> 16].map(half));
        let (scale, offset) = match self.header() {
            Header::Halves => (half(own), 0.0),
            Header::Affine => (of_scales, of_offsets),
            Header::Exponents => (2f64.powi(i32::from(factor) - 128) as f32, 0.0),
            Header::Factors(Factors::Scales) => (of_scales * f32::from(factor as i8), 0.0),
            Header::Factors(Factors::ScaleAndOffset) => {
                (of_scales * f32::from(factor), -of_offsets * f32::from((own >> 8) as u8))
            }
            Header::Factors(Factors::Nibbles) => {
                (of_scales * f32::from(factor & 15), -of_offsets * f32::from(factor >> 4))
            }
        };
        scale * (i32::from(number) - self.zero().unwrap_or(0)) as f32 + offset
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are of what `dequantize` of the Python package gguf gives for the same blocks.
    #[test]
    fn every_format_gives_the_bits_that_ggufs_own_reader_does() {
        let hashes: [u32; Quantization::ALL.len()] = [
            0x0ed3_bcc0,
            0x183e_3c00,
            0xeaaf_8600,
            0xe81c_a5c8,
            0x906b_7b6f,
            0x1146_6628,
            0x7439_4f14,
            0xa6ae_2a00,
            0x1efe_1300,
            0x35e4_eb40,
            0xe8ea_b3c0,
            0xd1b8_9732,
            0xd300_0000,
        ];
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
