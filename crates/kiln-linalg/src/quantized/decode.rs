//! The kernels' side of the layout. A lane holds one row of a panel.

use cubecl::{frontend::comptime::hardware_properties, prelude::*};
use half::f16;
use kiln_launch::View;

use super::{
    Quantization,
    words::{NIBBLES, ONES},
};

/// One group of the rows from `col` on of a panel.
#[derive(CubeType)]
pub(crate) struct Group<N: Size> {
    /// The address of its first word of numbers.
    start: usize,
    col: usize,
    scale: Vector<f32, N>,
    /// The offset, or else the scale of its second run.
    other: Vector<f32, N>,
    #[cube(comptime)]
    format: Quantization,
}

#[cube]
impl<N: Size> Group<N> {
    /// Group number `index` of the panel that starts at `top`.
    pub fn read<W: Numeric>(
        words: &View<W>,
        top: usize,
        col: usize,
        index: usize,
        #[comptime] format: Quantization,
    ) -> Group<N> {
        let (span, own) = (index / comptime!(format.span_groups()), index % comptime!(format.span_groups()));
        let header = top + span * comptime!(format.span_words()) * words.pitch;
        let start =
            header + (comptime!(format.header_words()) + own * comptime!(format.bits())) * words.pitch;
        let (first, shift) = (words.load_or::<u32, N>(header, col, 0u32), Vector::new((own % 2 * 16) as u32));
        if comptime!(format.has_factors()) {
            let factors = words.load_or::<u32, N>(header + (1 + own / 2) * words.pitch, col, 0u32) >> shift;
            let other = if comptime!(format.runs() == 2) {
                low_half::<N>(first)
            } else {
                -low_half::<N>(first >> Vector::new(16u32))
            };
            let scale = low_half::<N>(first) * low_byte::<N>(factors);
            Group::<N> {
                start,
                col,
                scale,
                other: other * low_byte::<N>(factors >> Vector::new(8u32)),
                format,
            }
        } else {
            let scale = low_half::<N>(first >> shift);
            Group::<N> { start, col, scale, other: scale, format }
        }
    }

    /// Its quad number `quad`.
    pub fn quad<W: Numeric>(&self, words: &View<W>, quad: usize) -> Vector<u32, N> {
        let upper = comptime!(self.format.bits() - 4);
        if comptime!(upper == 4) {
            self.word::<W>(words, quad)
        } else {
            let low = self.word::<W>(words, quad % 4) >> Vector::new((quad / 4 * 4) as u32);
            let mut numbers = low & Vector::new(NIBBLES);
            if comptime!(upper > 0) {
                let above =
                    self.word::<W>(words, 4 + quad * upper / 8) >> Vector::new((quad * upper % 8) as u32);
                numbers |=
                    (above & Vector::new(comptime!(((1u32 << upper) - 1) * ONES))) << Vector::new(4u32);
            }
            numbers
        }
    }

    /// The scale of quad number `quad`.
    pub fn scale(&self, quad: usize) -> Vector<f32, N> {
        if comptime!(self.format.runs() == 2) { select(quad < 4, self.scale, self.other) } else { self.scale }
    }

    /// The offset of quad number `quad`.
    pub fn offset(&self, quad: usize) -> Vector<f32, N> {
        if comptime!(self.format.zero().is_some()) {
            self.scale(quad) * Vector::new(comptime!(-self.format.zero().unwrap_or(0) as f32))
        } else {
            self.other
        }
    }

    /// The weight in one byte of `numbers`, which is quad number `quad`.
    pub fn weight(&self, numbers: Vector<u32, N>, quad: usize, #[comptime] byte: usize) -> Vector<f32, N> {
        // A byte that stays in its place needs no shift, if its scale makes up for that.
        let (number, place) = if comptime!(byte == 3) {
            (numbers >> Vector::new(24u32), 1.0f32.runtime())
        } else {
            let place = comptime!(1.0f32 / (1u32 << (8 * byte)) as f32);
            (numbers & Vector::new(comptime!(0xffu32 << (8 * byte))), place.runtime())
        };
        fma(to_float::<N>(number), self.scale(quad) * Vector::new(place), self.offset(quad))
    }

    fn word<W: Numeric>(&self, words: &View<W>, index: usize) -> Vector<u32, N> {
        words.load_or::<u32, N>(self.start + index * words.pitch, self.col, 0u32)
    }
}

/// Words as signed numbers.
#[cube]
pub(crate) fn to_float<N: Size>(words: Vector<u32, N>) -> Vector<f32, N> {
    Vector::<f32, N>::cast_from(Vector::<i32, N>::reinterpret(words))
}

/// The lowest byte of each word, as a signed number.
#[cube]
fn low_byte<N: Size>(words: Vector<u32, N>) -> Vector<f32, N> {
    to_float::<N>(words << Vector::new(24u32)) * Vector::new(comptime!(0.5f32.powi(24)))
}

/// The lower half of each word, as an f16. A GPU may lack that type.
#[cube]
fn low_half<N: Size>(words: Vector<u32, N>) -> Vector<f32, N> {
    let hardware = hardware_properties();
    if comptime!(hardware.num_cpu_cores.is_some()) {
        Vector::<f32, N>::cast_from(Vector::<f16, N>::reinterpret(Vector::<u16, N>::cast_from(words)))
    } else {
        let size = words & Vector::new(0x7fffu32);
        let is_finite = size.less_than(&Vector::new(0x7c00u32));
        let rebias = select_many(is_finite, Vector::new(0x3800_0000u32), Vector::new(0x7000_0000u32));
        let subnormal =
            Vector::<u32, N>::reinterpret(to_float::<N>(size) * Vector::new(comptime!(0.5f32.powi(24))));
        let normal = (size << Vector::new(13u32)) + rebias;
        let bits = select_many(size.less_than(&Vector::new(0x400u32)), subnormal, normal);
        Vector::<f32, N>::reinterpret(bits | ((words & Vector::new(0x8000u32)) << Vector::new(16u32)))
    }
}
