//! Logarithms, from the series of `log(m) = 2 atanh((m - 1) / (m + 1))`, and the inverse hyperbolic functions.

use std::f64::consts::LN_2;

use cubecl::prelude::*;

use super::real::{
    Lanes, Real, frexp, infinity, is_signed, keep_nan, nan, number, odd, pattern, polynomial, size_bits,
    to_bits,
};

/// `2 atanh(ratio)`, for a ratio of at most 0.18 in size.
#[cube]
fn series<F: Real>(ratio: Lanes<F>) -> Lanes<F> {
    ratio * polynomial::<F>(ratio * ratio, comptime!(F::terms([6, 11], |n| 2.0 / f64::from(2 * n + 1))))
}

/// A logarithm of `x`, given what it is if `x` is positive and `finite`.
#[cube]
pub(super) fn with_special_values<F: Real>(x: Lanes<F>, finite: Lanes<F>) -> Lanes<F> {
    let positive =
        select_many(to_bits::<F>(x).greater_equal(&pattern::<F>(comptime!(F::INFINITE))), x, finite);
    let signed = select_many(is_signed::<F>(x), nan::<F>(), positive);
    select_many(size_bits::<F>(x).equal(&pattern::<F>(0)), -infinity::<F>(), signed)
}

#[cube]
pub(crate) fn log<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (one, (mantissa, exponent)) = (number::<F>(1.0), frexp::<F>(x));
    let near = series::<F>((mantissa - one) / (mantissa + one));
    with_special_values::<F>(x, fma(exponent, number::<F>(LN_2), near))
}

#[cube]
pub(crate) fn log_1p<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (sum, is_near) = (x + number::<F>(1.0), x.abs().less_than(&number::<F>(0.3)));
    let (mantissa, exponent) = frexp::<F>(sum);
    let excess = select_many(is_near, x, mantissa - number::<F>(1.0));
    let near = series::<F>(excess / (excess + number::<F>(2.0)));
    // Half of a tiny value may underflow.
    let is_tiny = size_bits::<F>(x).less_than(&pattern::<F>(comptime!(F::bits_of(1e-20))));
    let far = with_special_values::<F>(sum, fma(exponent, number::<F>(LN_2), near));
    keep_nan::<F>(x, select_many(is_near, select_many(is_tiny, x, near), far))
}

/// `log(1 + excess)`, or `log(2 size)` where `size` is so large that `excess` may have overflowed.
#[cube]
fn area<F: Real>(size: Lanes<F>, excess: Lanes<F>) -> Lanes<F> {
    let is_huge = size.greater_than(&number::<F>(1e17));
    log_1p::<F>(select_many(is_huge, size, excess))
        + select_many(is_huge, number::<F>(LN_2), number::<F>(0.0))
}

#[cube]
pub(crate) fn asinh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (one, size, square) = (number::<F>(1.0), x.abs(), x * x);
    keep_nan::<F>(x, odd::<F>(x, area::<F>(size, size + square / (one + (one + square).sqrt()))))
}

#[cube]
pub(crate) fn acosh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let one = number::<F>(1.0);
    let value = area::<F>(x, (x - one) + ((x - one) * (x + one)).sqrt());
    keep_nan::<F>(x, select_many(x.less_than(&one), nan::<F>(), value))
}

#[cube]
pub(crate) fn atanh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (one, size) = (number::<F>(1.0), x.abs());
    let value = odd::<F>(x, log_1p::<F>((size + size) / (one - size)) * number::<F>(0.5));
    select_many(size_bits::<F>(x).greater_than(&to_bits::<F>(one)), nan::<F>(), value)
}
