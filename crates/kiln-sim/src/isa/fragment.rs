//! Matrices in the registers of a warp, and their product.

use super::{
    Format,
    format::{Exact, Rounding},
};
use crate::{
    machine::{LANES, Step},
    ptx::{Register, Type},
};

/// The place of an element in its matrix, from its lane and its number among that lane's elements.
pub(super) type Layout = Box<dyn Fn(usize, usize) -> usize>;

/// A matrix that is spread over some registers of each lane, from the low bits of the first on.
pub(super) struct Fragment {
    pub registers: Vec<Register>,
    pub element: Type,
    /// For each lane in turn, the places of its elements.
    pub places: Vec<usize>,
}

/// `m`, `n` and `k` of a modifier such as `m16n8k8`.
pub(super) fn shape(name: &str) -> Option<[usize; 3]> {
    let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
    let (n, k) = rest.split_once('k')?;
    Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
}

/// The ISA's layout of A for `mma` and `wgmma`, in a matrix of `k` columns by rows. Each register holds neighbours in a
/// row. Four lanes make up 16 bytes of it, and every other register lies eight rows down.
pub(super) fn a_layout(element: Type, k: usize) -> Layout {
    let packed = 4 / element.bytes();
    Box::new(move |lane, at| {
        (lane / 4 + at / packed % 2 * 8) * k + (at / packed / 2 * 4 + lane % 4) * packed + at % packed
    })
}

/// That of B for `mma`, in a matrix of `n` columns by rows. Each register holds neighbours in a column.
pub(super) fn b_layout(element: Type, n: usize) -> Layout {
    let packed = 4 / element.bytes();
    Box::new(move |lane, at| ((at / packed * 4 + lane % 4) * packed + at % packed) * n + lane / 4)
}

/// That of the accumulators of both: two neighbours in a row, the two below them by eight, and so on across.
pub(super) fn accumulator_layout(n: usize) -> Layout {
    Box::new(move |lane, at| (lane / 4 + at / 2 % 2 * 8) * n + at / 4 * 8 + lane % 4 * 2 + at % 2)
}

/// The value of an element.
#[inline]
pub(super) fn value(element: Type, bits: u64) -> f64 {
    match element {
        Type::Float(format) => format.value(bits),
        _ => element.extender()(bits) as i64 as f64,
    }
}

impl Fragment {
    pub fn new(registers: Vec<Register>, element: Type, layout: Layout) -> Self {
        let each = registers.len() * 4 / element.bytes();
        Self {
            registers,
            element,
            places: (0..LANES * each).map(|at| layout(at / each, at % each)).collect(),
        }
    }

    /// Calls `visit` with the lane, the register, the shift and the place of each element.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(usize, Register, u32, usize)) {
        let mut places = self.places.iter();
        for lane in 0..LANES {
            for &register in &self.registers {
                for (shift, &place) in (0..32).step_by(self.element.bits() as usize).zip(&mut places) {
                    visit(lane, register, shift, place);
                }
            }
        }
    }

    /// The matrix, of `len` elements.
    pub fn read(&self, step: &Step, len: usize) -> Vec<f64> {
        let mut matrix = vec![f64::NAN; len];
        self.for_each(|lane, register, shift, place| {
            matrix[place] = value(self.element, step.get(register, lane) >> shift)
        });
        matrix
    }

    /// Fills the registers with the bits of each place, and their upper halves with `tag`.
    pub fn fill(&self, step: &mut Step, tag: u32, bits: impl Fn(usize) -> u64) {
        let mask = self.element.mask();
        self.for_each(|lane, register, shift, place| {
            let below = if shift == 0 { u64::from(tag) << 32 } else { step.get(register, lane) };
            step.set(register, lane, below | (bits(place) & mask) << shift);
        });
    }

    /// Writes accumulators. The ISA leaves their rounding open, and tensor cores are known to truncate.
    pub fn write(&self, step: &mut Step, tag: u32, matrix: &[f64]) {
        self.fill(step, tag, |place| match (self.element, matrix[place]) {
            (Type::Float(Format::F32), sum) if (sum as f32).is_normal() => {
                (f64::from_bits(sum.to_bits() >> 29 << 29) as f32).to_bits().into()
            }
            (Type::Float(format), sum) if sum.abs() > format.largest() => format.nearest(sum),
            (Type::Float(format), sum) => format.round(Exact(sum, 0.0), Rounding::Zero),
            (_, sum) => sum as i64 as u64,
        });
    }
}

/// `sums += a * b`, all by rows, where `b` has `n` columns.
pub(super) fn multiply_add(sums: &mut [f64], a: &[f64], b: &[f64], n: usize) {
    for (sums, a) in sums.chunks_exact_mut(n).zip(a.chunks_exact(b.len() / n)) {
        for (a, b) in a.iter().zip(b.chunks_exact(n)) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
}
