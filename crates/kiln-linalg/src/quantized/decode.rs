//! The kernels' side of the layout. A lane holds one row of a panel.

use cubecl::{frontend::comptime::hardware_properties, prelude::*};
use half::f16;
use kiln_launch::View;

use kiln_tile::lookup::look_up;

use super::{Factors, Header, QUADS, Quantization, words::ONES};

/// One group of the rows from `col` on of a panel.
#[derive(CubeType)]
pub(crate) struct Group<N: Size> {
    /// The address of its first word of numbers.
    start: usize,
    col: usize,
    /// Those of its first run and of its last.
    scales: (Vector<f32, N>, Vector<f32, N>),
    offsets: (Vector<f32, N>, Vector<f32, N>),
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
        let (header, start) = addresses::<W>(words, top, index, format);
        let first = words.load_or::<u32, N>(header, col, 0u32);
        let factors = if comptime!(format.has_factors()) {
            words.load_or::<u32, N>(header + factors_word(index, format) * words.pitch, col, 0u32)
        } else {
            first
        };
        Group::<N>::with_header(first, factors, index, start, col, format)
    }

    /// `first` is the first word of its span's header, and `factors` the one that has its own.
    fn with_header(
        first: Vector<u32, N>,
        factors: Vector<u32, N>,
        index: usize,
        start: usize,
        col: usize,
        #[comptime] format: Quantization,
    ) -> Group<N> {
        let sharers = comptime!(format.sharers());
        let own = factors >> Vector::new((index % sharers * comptime!(32 / sharers)) as u32);
        let (scale, offset) = scale_and_offset::<N>(first, own, format);
        let (last_scale, last_offset) = scale_and_offset::<N>(first, own >> Vector::new(8u32), format);
        Group::<N> { start, col, scales: (scale, last_scale), offsets: (offset, last_offset), format }
    }

    /// Its quad number `quad`.
    pub fn quad<W: Numeric>(&self, words: &View<W>, quad: usize) -> Vector<u32, N> {
        let (lower, upper) = comptime!((self.format.planes()[0], self.format.planes()[1]));
        let low = self.word::<W>(words, quad % lower);
        let high = if comptime!(upper > 0) { self.word::<W>(words, lower + quad % upper) } else { low };
        quad_of::<N>(low, high, quad, comptime!(self.format))
    }

    /// The scale of quad number `quad`.
    pub fn scale(&self, quad: usize) -> Vector<f32, N> {
        if comptime!(self.format.runs() == 2) {
            select(quad < 4, self.scales.0, self.scales.1)
        } else {
            self.scales.0
        }
    }

    /// The offset of quad number `quad`.
    pub fn offset(&self, quad: usize) -> Vector<f32, N> {
        if comptime!(self.format.runs() == 2) {
            select(quad < 4, self.offsets.0, self.offsets.1)
        } else {
            self.offsets.0
        }
    }

    /// The weight in one byte of `numbers`, which is quad number `quad`.
    pub fn weight(&self, numbers: Vector<u32, N>, quad: usize, #[comptime] byte: usize) -> Vector<f32, N> {
        // A byte that stays in its place needs no shift, if its scale makes up for that.
        let hardware = hardware_properties();
        let is_cpu = comptime!(hardware.num_cpu_cores.is_some());
        let shift = comptime!((if is_cpu { byte / 3 * 24 } else { byte / 2 * 16 }) as u32);
        let place = comptime!(8 * byte as u32 - shift);
        let shifted = if comptime!(shift > 0) { numbers >> Vector::new(shift) } else { numbers };
        let number =
            if comptime!(shift == 24) { shifted } else { shifted & Vector::new(comptime!(0xffu32 << place)) };
        // Many GPUs convert integers at a quarter of the rate. Here the number becomes the low bits of 2^23.
        let value = if is_cpu {
            to_float::<N>(number)
        } else {
            Vector::<f32, N>::reinterpret(number | Vector::new(0x4b00_0000u32)) - Vector::new(8_388_608.0f32)
        };
        fma(value, self.scale(quad) * Vector::new(comptime!(0.5f32.powi(place as i32))), self.offset(quad))
    }

    fn word<W: Numeric>(&self, words: &View<W>, index: usize) -> Vector<u32, N> {
        words.load_or::<u32, N>(self.start + index * words.pitch, self.col, 0u32)
    }
}

/// A group with all of its words in registers.
#[derive(CubeType)]
pub(crate) struct HeldGroup<N: Size> {
    /// Those of its numbers, and then one or two of its header.
    words: Sequence<Vector<u32, N>>,
    pub group: Group<N>,
}

#[cube]
impl<N: Size> HeldGroup<N> {
    /// As [`Group::read`].
    pub fn read(
        words: &View<i32>,
        top: usize,
        col: usize,
        index: usize,
        #[comptime] format: Quantization,
    ) -> HeldGroup<N> {
        HeldGroup::<N>::of(HeldGroup::<N>::fetch(words, top, col, index, format), index, format)
    }

    fn fetch(
        words: &View<i32>,
        top: usize,
        col: usize,
        index: usize,
        #[comptime] format: Quantization,
    ) -> Sequence<Vector<u32, N>> {
        let (header, start) = addresses::<i32>(words, top, index, format);
        let mut held = Sequence::<Vector<u32, N>>::new();
        #[unroll]
        for at in 0..comptime!(format.bits()) {
            held.push(words.load_or::<u32, N>(start + at * words.pitch, col, 0u32));
        }
        held.push(words.load_or::<u32, N>(header, col, 0u32));
        if comptime!(format.has_factors()) {
            held.push(words.load_or::<u32, N>(header + factors_word(index, format) * words.pitch, col, 0u32));
        }
        held
    }

    fn of(words: Sequence<Vector<u32, N>>, index: usize, #[comptime] format: Quantization) -> HeldGroup<N> {
        let (first, last) = comptime!((format.bits(), format.bits() + usize::from(format.has_factors())));
        let group = Group::<N>::with_header(words[first], words[last], index, 0usize, 0usize, format);
        HeldGroup::<N> { words, group }
    }

    /// Its quad number `quad`.
    pub fn quad(&self, #[comptime] quad: usize) -> Vector<u32, N> {
        let (lower, upper) = comptime!((self.group.format.planes()[0], self.group.format.planes()[1]));
        let (low, high) =
            (self.words[comptime!(quad % lower)], self.words[comptime!(lower + quad % upper.max(1))]);
        quad_of::<N>(low, high, quad, comptime!(self.group.format))
    }

    /// The words of one row's group, for [`Block::decode`](kiln_tile::lang::Block::decode).
    pub fn fetch_words(
        words: &View<i32>,
        top: usize,
        col: usize,
        index: usize,
        #[comptime] format: Quantization,
    ) -> Sequence<u32> {
        let (held, mut plain) =
            (HeldGroup::<N>::fetch(words, top, col, index, format), Sequence::<u32>::new());
        #[unroll]
        for at in 0..held.len() {
            plain.push(held[at].extract(0usize));
        }
        plain
    }

    /// The weights in those.
    pub fn weights_of(
        plain: &Sequence<u32>,
        index: usize,
        #[comptime] format: Quantization,
    ) -> Sequence<f32> {
        let (mut words, mut weights) = (Sequence::<Vector<u32, N>>::new(), Sequence::<f32>::new());
        #[unroll]
        for at in 0..plain.len() {
            words.push(Vector::new(plain[at]));
        }
        let held = HeldGroup::<N>::of(words, index, format);
        #[unroll]
        for quad in 0..QUADS {
            let numbers = held.quad(quad);
            #[unroll]
            for byte in 0..4usize {
                weights.push(held.group.weight(numbers, quad, byte).extract(0usize));
            }
        }
        weights
    }
}

/// The addresses of the header of group number `index`, and of its first word of numbers.
#[cube]
fn addresses<W: Numeric>(
    words: &View<W>,
    top: usize,
    index: usize,
    #[comptime] format: Quantization,
) -> (usize, usize) {
    let (span, own) = (index / comptime!(format.span_groups()), index % comptime!(format.span_groups()));
    let header = top + span * comptime!(format.span_words()) * words.pitch;
    (header, header + (comptime!(format.header_words()) + own * comptime!(format.bits())) * words.pitch)
}

/// The word of that header which has the group's factors.
#[cube]
fn factors_word(index: usize, #[comptime] format: Quantization) -> usize {
    1 + index % comptime!(format.span_groups()) / comptime!(format.sharers())
}

/// Those of a run, from the `first` word of its span's header, and a word that starts with its `own` part of that.
#[cube]
fn scale_and_offset<N: Size>(
    first: Vector<u32, N>,
    own: Vector<u32, N>,
    #[comptime] format: Quantization,
) -> (Vector<f32, N>, Vector<f32, N>) {
    let header = comptime!(format.header());
    if comptime!(format.zero().is_some()) {
        let scale = if comptime!(header == Header::Halves) {
            low_half::<N>(own)
        } else if comptime!(header == Header::Exponents) {
            // The two least are subnormal.
            let (exponent, one) = (own & Vector::new(0xffu32), Vector::new(1u32));
            let (normal, tiny) =
                ((exponent - one) << Vector::new(23u32), (exponent + one) << Vector::new(21u32));
            Vector::<f32, N>::reinterpret(select_many(exponent.greater_than(&one), normal, tiny))
        } else {
            low_half::<N>(first) * low_byte::<N>(own)
        };
        (scale, scale * Vector::new(comptime!(-format.zero().unwrap_or(0) as f32)))
    } else {
        let (scale, offset) = (low_half::<N>(first), low_half::<N>(first >> Vector::new(16u32)));
        if comptime!(header == Header::Affine) {
            (scale, offset)
        } else {
            let width = comptime!(if header == Header::Factors(Factors::Nibbles) { 4u32 } else { 8u32 });
            let mask = Vector::new(comptime!((1u32 << width) - 1));
            (scale * to_float::<N>(own & mask), -offset * to_float::<N>((own >> Vector::new(width)) & mask))
        }
    }
}

/// Quad number `quad`, from the words that have it in the two planes.
#[cube]
fn quad_of<N: Size>(
    low: Vector<u32, N>,
    high: Vector<u32, N>,
    quad: usize,
    #[comptime] format: Quantization,
) -> Vector<u32, N> {
    let (lower, upper) = comptime!((format.planes()[0], format.planes()[1]));
    let mut numbers = if comptime!(lower == 8) { low } else { field::<N>(low, quad, lower) };
    if comptime!(upper > 0) {
        numbers |= field::<N>(high, quad, upper) << Vector::new(comptime!(lower as u32));
    }
    if comptime!(format.table().is_some()) {
        look_up::<N>(comptime!(format.table().unwrap()), numbers)
    } else {
        numbers
    }
}

#[cube]
fn field<N: Size>(word: Vector<u32, N>, quad: usize, #[comptime] width: usize) -> Vector<u32, N> {
    (word >> Vector::new((quad / width * width) as u32))
        & Vector::new(comptime!(((1u32 << width) - 1) * ONES))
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
