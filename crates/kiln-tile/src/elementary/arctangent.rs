//! The inverse trigonometric functions, all as the angle of a point.

use std::f64::consts::{FRAC_PI_4, SQRT_2};

use cubecl::prelude::*;

use super::real::{
    Lanes, Real, from_bits, is_signed, keep_nan, nan, number, odd, pattern, polynomial, size_bits, split,
    to_bits,
};

/// The angle of the point `(x, y)`, with C's special values.
#[cube]
pub(crate) fn atan2<F: Real>(y: Lanes<F>, x: Lanes<F>) -> Lanes<F> {
    let (zero, one, across, up) = (number::<F>(0.0), number::<F>(1.0), size_bits::<F>(x), size_bits::<F>(y));
    let (low, high) = (min(across, up), max(across, up));
    // A GPU's reciprocal of a huge divisor underflows.
    let scale =
        select_many(high.greater_than(&pattern::<F>(comptime!(F::bits_of(1e30)))), number::<F>(0.25), one);
    let ratio = (from_bits::<F>(low) * scale) / (from_bits::<F>(high) * scale);
    let ratio = select_many(low.equal(&pattern::<F>(0)), zero, select_many(low.equal(&high), one, ratio));
    // The angle is some eighths of a turn, plus or minus that of a slope of at most `tan(pi / 8)`.
    let is_diagonal = ratio.greater_than(&number::<F>(comptime!(SQRT_2 - 1.0)));
    let slope = select_many(is_diagonal, (ratio - one) / (ratio + one), ratio);
    let (square, terms) =
        (slope * slope, comptime!(F::terms([8, 19], |n| -(-1f64).powi(n) / f64::from(2 * n + 3))));
    let mut rest = fma(slope * square, polynomial::<F>(square, terms), slope);
    let mut eighths = select_many(is_diagonal, one, zero);
    let (is_steep, is_behind) = (up.greater_than(&across), is_signed::<F>(x));
    eighths = select_many(is_steep, number::<F>(2.0) - eighths, eighths);
    eighths = select_many(is_behind, number::<F>(4.0) - eighths, eighths);
    rest = select_many(is_steep, -rest, rest);
    rest = select_many(is_behind, -rest, rest);
    let eighth = comptime!(split([FRAC_PI_4, 3.061_616_997_868_383e-17], F::FRACTION - 2));
    let low = fma(eighths, number::<F>(comptime!(eighth[1])), rest);
    keep_nan::<F>(x, keep_nan::<F>(y, odd::<F>(y, fma(eighths, number::<F>(comptime!(eighth[0])), low))))
}

/// `asin(x)`, or `acos(x)` for the `cosine`.
#[cube]
pub(crate) fn arcsine<F: Real>(x: Lanes<F>, #[comptime] cosine: bool) -> Lanes<F> {
    let one = number::<F>(1.0);
    let other = ((one - x) * (one + x)).sqrt();
    let angle = if comptime!(cosine) { atan2::<F>(other, x) } else { atan2::<F>(x, other) };
    select_many(size_bits::<F>(x).greater_than(&to_bits::<F>(one)), nan::<F>(), angle)
}
