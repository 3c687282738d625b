//! Rounding to whole numbers, and division with a remainder. All are exact.

use cubecl::prelude::*;
use kiln_launch::DType;

use super::real::{
    Lanes, Real, Width, frexp, from_bits, head, is_signed, keep_nan, ldexp, nan, number, odd, pattern,
    size_bits, to_bits,
};
use crate::math::{Fold, fold_lanes};

#[cube]
pub(crate) fn trunc<F: Real>(x: Lanes<F>) -> Lanes<F> {
    odd::<F>(x, x.abs().floor())
}

/// Ties go to the even neighbour. Vulkan leaves that open.
#[cube]
pub(crate) fn round<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (half, below) = (number::<F>(0.5), x.abs().floor());
    let (excess, above) = (x.abs() - below, below + number::<F>(1.0));
    let even = select_many((below * half).floor().equal(&(below * half)), below, above);
    odd::<F>(x, select_many(excess.equal(&half), even, select_many(excess.greater_than(&half), above, below)))
}

/// The nearest value of `dtype`, with ties to even. It works on the bits, so a device need not have the type.
#[cube]
pub(crate) fn round_to(x: Lanes<f32>, #[comptime] dtype: DType) -> Lanes<f32> {
    if comptime!(dtype == DType::F32) {
        x
    } else {
        let dropped = comptime!(if dtype == DType::F16 { 13u32 } else { 16u32 });
        let size = Lanes::<u32>::reinterpret(x) & Vector::new(0x7fff_ffffu32);
        let last = (size >> Vector::new(dropped)) & Vector::new(1u32);
        let raised = size + last + Vector::new(comptime!((1u32 << (dropped - 1)) - 1));
        let mut kept = raised & Vector::new(comptime!(u32::MAX << dropped));
        if comptime!(dtype == DType::F16) {
            // Below 2^-14 its values are multiples of 2^-24, and from 2^16 on it has none.
            let steps = round::<f32>(Lanes::<f32>::reinterpret(size) * number::<f32>(16_777_216.0));
            let small = Lanes::<u32>::reinterpret(steps * number::<f32>(5.960_464_477_539_063e-8));
            kept = select_many(size.less_than(&Vector::new(0x3880_0000u32)), small, kept);
            kept =
                select_many(kept.less_than(&Vector::new(0x4780_0000u32)), kept, Vector::new(0x7f80_0000u32));
        }
        let signed = kept | (Lanes::<u32>::reinterpret(x) & Vector::new(0x8000_0000u32));
        select_many(size.greater_than(&Vector::new(0x7f80_0000u32)), x, Lanes::<f32>::reinterpret(signed))
    }
}

/// What is left of `a` by a division towards zero, with C's special values. It is a long division of the mantissas,
/// whose digits are short enough for exact products.
#[cube]
pub(crate) fn fmod<F: Real>(a: Lanes<F>, b: Lanes<F>) -> Lanes<F> {
    let (zero, one, infinite) = (number::<F>(0.0), number::<F>(1.0), pattern::<F>(comptime!(F::INFINITE)));
    let (above, below) = (size_bits::<F>(a), size_bits::<F>(b));
    let (is_invalid, is_kept) =
        (above.greater_equal(&infinite).or(below.equal(&pattern::<F>(0))), above.less_than(&below));
    let is_idle = is_invalid.or(is_kept);
    let (mantissa, exponent) = frexp::<F>(select_many(is_idle, one, from_bits::<F>(above)));
    let (divisor, scale) = frexp::<F>(select_many(is_idle, one, from_bits::<F>(below)));
    let (top, digit) = (head::<F>(divisor), number::<F>(comptime!((F::HEAD - 2) as f64)));
    let (mut rest, mut gap) = (mantissa, exponent - scale);
    loop {
        let shift = min(gap, digit);
        gap -= shift;
        rest = ldexp::<F>(rest, shift);
        let quotient = (rest / divisor).floor();
        rest = settled::<F>(rest - quotient * top) - quotient * settled::<F>(divisor - top);
        // The quotient may be off by one.
        rest = select_many(rest.less_than(&zero), rest + divisor, rest);
        rest = select_many(rest.greater_equal(&divisor), rest - divisor, rest);
        if fold_lanes::<F, Width>(gap, Fold::Max) <= F::from_int(0) {
            break;
        }
    }
    let left = select_many(is_kept, a, odd::<F>(a, ldexp::<F>(rest.abs(), scale)));
    keep_nan::<F>(b, select_many(is_invalid, nan::<F>(), left))
}

/// `x`, in a form that keeps a shader compiler from merging the steps around it.
#[cube]
fn settled<F: Real>(x: Lanes<F>) -> Lanes<F> {
    select_many(size_bits::<F>(x).equal(&pattern::<F>(0)), number::<F>(0.0), x)
}

/// Where rounding a quotient down is not rounding it towards zero, given what the latter has `left`.
#[cube]
fn borrows<F: Real>(left: Lanes<F>, b: Lanes<F>) -> Lanes<bool> {
    let differs = is_signed::<F>(from_bits::<F>(to_bits::<F>(left) ^ to_bits::<F>(b)));
    differs.vec_and(size_bits::<F>(left).not_equal(&pattern::<F>(0)))
}

/// What is left of `a` by a division that rounds down.
#[cube]
pub(crate) fn remainder<F: Real>(a: Lanes<F>, b: Lanes<F>) -> Lanes<F> {
    let left = fmod::<F>(a, b);
    select_many(borrows::<F>(left, b), left + b, left)
}

/// The exact quotient, rounded down, as in Python: `1 // 0.1` is 9.
#[cube]
pub(crate) fn floor_divide<F: Real>(a: Lanes<F>, b: Lanes<F>) -> Lanes<F> {
    let left = fmod::<F>(a, b);
    let quotient =
        round::<F>((a - left) / b) - select_many(borrows::<F>(left, b), number::<F>(1.0), number::<F>(0.0));
    select_many(size_bits::<F>(b).equal(&pattern::<F>(0)), a / b, quotient)
}
