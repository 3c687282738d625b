//! Powers, as `2^(y log2(x))` in pairs of floats: a head of half the precision, and a tail.
//!
//! Before its last rounding an `f32` is within a quarter of an ulp wherever it holds the exact power, so that power
//! comes out. So do the whole logarithms to the bases 2 and 10.

use std::f64::consts::{LN_2, LOG2_E, LOG10_2};

use cubecl::prelude::*;

use super::{
    logarithm::with_special_values,
    real::{
        Lanes, Real, factorial, frexp, from_bits, head, infinity, is_signed, keep_nan, ldexp, ln_2, nan,
        nearest, number, odd, pattern, polynomial, saturate, size_bits, split, to_bits,
    },
};

/// Each as an `f64`, and what that leaves.
const TWO_LOG2_E: [f64; 2] = [2.0 * LOG2_E, 4.071_054_748_186_206_6e-17];
const LOG10_OF_2: [f64; 2] = [LOG10_2, -2.803_728_127_785_170_4e-18];
const THIRD: [f64; 2] = [1.0 / 3.0, 1.850_371_707_708_594e-17];

/// `(high + low) * factor`, as an exact product and a tail. `high` is a [`head`].
#[cube]
fn times<F: Real>(high: Lanes<F>, low: Lanes<F>, #[comptime] factor: [f64; 2]) -> (Lanes<F>, Lanes<F>) {
    let parts = comptime!(split(factor, F::HEAD));
    (
        high * number::<F>(comptime!(parts[0])),
        fma(high, number::<F>(comptime!(parts[1])), low * number::<F>(comptime!(factor[0]))),
    )
}

/// `log2(x)` of a positive finite `x`, as a head and a tail.
#[cube]
fn log2_in_parts<F: Real>(x: Lanes<F>) -> (Lanes<F>, Lanes<F>) {
    let (mantissa, exponent) = frexp::<F>(x);
    let (excess, sum) = (mantissa - number::<F>(1.0), mantissa + number::<F>(1.0));
    // `excess / (2 + excess)`, with the remainder of the division from exact products.
    let (ratio, top) = (head::<F>(excess / sum), head::<F>(excess));
    let remainder = excess - (ratio + ratio) - ratio * top - ratio * (excess - top);
    // The series is of `ratio` alone, whose square is exact: `atanh(a) - atanh(b) = atanh((a - b) / (1 - a b))`.
    let (square, correction) = (ratio * ratio, remainder / (sum - ratio * excess));
    let (cube, third) = (square * ratio, comptime!(split(THIRD, F::FRACTION + 1)));
    let terms =
        comptime!(F::terms([6, 12], |n| if n == 0 { third[1] } else { f64::from(2 * n + 3).recip() }));
    let second = cube * number::<F>(comptime!(third[0]));
    let rest = fma(cube, polynomial::<F>(square, terms), correction);
    let atanh = head::<F>(ratio + second + rest);
    let (high, low) = times::<F>(atanh, ratio - atanh + second + rest, TWO_LOG2_E);
    let result = head::<F>(exponent + high);
    (result, exponent - result + high + low)
}

#[cube]
pub(crate) fn log2<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (high, low) = log2_in_parts::<F>(x);
    with_special_values::<F>(x, high + low)
}

#[cube]
pub(crate) fn log10<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (high, low) = log2_in_parts::<F>(x);
    let (high, low) = times::<F>(high, low, LOG10_OF_2);
    with_special_values::<F>(x, high + low)
}

/// `2^(high + low)`, where `high` is exact and `low` at most about a thousandth of it.
#[cube]
fn exp2_of_sum<F: Real>(high: Lanes<F>, low: Lanes<F>) -> Lanes<F> {
    let (one, bounded) = (number::<F>(1.0), saturate::<F>(high, comptime!(F::either(200.0, 1400.0))));
    let low = select_many(bounded.equal(&high), low, number::<F>(0.0));
    let doublings = nearest::<F>(bounded + low);
    let fraction = head::<F>(bounded - doublings + low);
    let fraction_tail = bounded - doublings - fraction + low;
    let (power, power_tail) = (
        fraction * number::<F>(comptime!(ln_2::<F>()[0])),
        fma(fraction, number::<F>(comptime!(ln_2::<F>()[1])), fraction_tail * number::<F>(LN_2)),
    );
    let (whole, top) = (power + power_tail, head::<F>(one + power));
    let terms = comptime!(F::terms([7, 13], |n| factorial(n + 2).recip()));
    let tail = fma(whole * whole, polynomial::<F>(whole, terms), head::<F>(one - top) + power + power_tail);
    ldexp::<F>(top + tail, doublings)
}

#[cube]
pub(crate) fn exp2<F: Real>(x: Lanes<F>) -> Lanes<F> {
    keep_nan::<F>(x, exp2_of_sum::<F>(x, number::<F>(0.0)))
}

/// `base` to the power `exponent`, with C's special values.
#[cube]
pub(crate) fn pow<F: Real>(base: Lanes<F>, exponent: Lanes<F>) -> Lanes<F> {
    let (zero, one, size) = (number::<F>(0.0), number::<F>(1.0), size_bits::<F>(base));
    let (log, log_tail) = log2_in_parts::<F>(from_bits::<F>(size));
    // A larger exponent overflows or underflows with any base but 1.
    let factor = saturate::<F>(exponent, comptime!(F::either(1e12, 1e25)));
    let top = head::<F>(factor);
    let finite = exp2_of_sum::<F>(top * log, fma(factor, log_tail, (factor - top) * log));

    let (is_zero, is_infinite) =
        (size.equal(&pattern::<F>(0)), size.equal(&pattern::<F>(comptime!(F::INFINITE))));
    let inverts = is_signed::<F>(exponent);
    let (of_zero, of_infinity) =
        (select_many(inverts, infinity::<F>(), zero), select_many(inverts, zero, infinity::<F>()));
    let power = select_many(is_zero, of_zero, select_many(is_infinite, of_infinity, finite));

    let half = exponent * number::<F>(0.5);
    let whole = select_many(half.floor().equal(&half), power, odd::<F>(base, power));
    // A negative base has no fractional power, unless it is zero or infinite.
    let fractional =
        select_many(is_zero.or(is_infinite), power, select_many(is_signed::<F>(base), nan::<F>(), power));
    let signed = select_many(exponent.floor().equal(&exponent), whole, fractional);
    let is_one =
        size_bits::<F>(exponent).equal(&pattern::<F>(0)).or(to_bits::<F>(base).equal(&to_bits::<F>(one)));
    select_many(is_one, one, keep_nan::<F>(base, keep_nan::<F>(exponent, signed)))
}
