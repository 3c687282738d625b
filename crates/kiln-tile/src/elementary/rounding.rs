//! Rounding to whole numbers, and division with a remainder. All are exact.

use cubecl::prelude::*;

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
