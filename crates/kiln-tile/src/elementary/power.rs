//! Powers, as `2^(y log2(x))` in pairs of floats: a head of 12 bits, and a tail.
//!
//! Before its last rounding the result is within a quarter of an ulp wherever `f32` holds the exact power, so that
//! power comes out.

use std::f32::consts::LN_2;

use cubecl::prelude::*;

use super::{
    INFINITY, LN_2_HEAD, LN_2_TAIL, NAN, SIGN, coefficients, flip_sign, from_bits, head, ldexp,
    logarithm::frexp, nearest, polynomial, reciprocals, saturate,
};
use crate::order::is_nan;

/// `2 / ln 2`, and that as a head and a tail.
const SCALE: f64 = 2.0 * std::f64::consts::LOG2_E;
const SCALE_HEAD: f32 = 2955.0 / 1024.0;
const SCALE_TAIL: f32 = (SCALE - SCALE_HEAD as f64) as f32;

/// A third, and what its rounding leaves.
const THIRD: f32 = 1.0 / 3.0;
const THIRD_TAIL: f32 = (1.0 / 3.0 - THIRD as f64) as f32;

/// `log2(x)` of a positive finite `x`, as a head and a tail.
#[cube]
fn log2<N: Size>(x: Vector<f32, N>) -> (Vector<f32, N>, Vector<f32, N>) {
    let (mantissa, exponent) = frexp::<N>(x);
    let (excess, sum) = (mantissa - Vector::new(1.0f32), mantissa + Vector::new(1.0f32));
    // `excess / (2 + excess)`, with the remainder of the division from exact products.
    let (ratio, top) = (head::<N>(excess / sum), head::<N>(excess));
    let remainder = excess - (ratio + ratio) - ratio * top - ratio * (excess - top);
    // The series is of `ratio` alone, whose square is exact: `atanh(a) - atanh(b) = atanh((a - b) / (1 - a b))`.
    let (square, correction) = (ratio * ratio, remainder / (sum - ratio * excess));
    let cube = square * ratio;
    let terms =
        comptime!(coefficients([THIRD_TAIL, 1.0 / 5.0, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0, 1.0 / 13.0]));
    let (second, rest) = (cube * Vector::new(THIRD), fma(cube, polynomial::<N>(square, terms), correction));
    let atanh = head::<N>(ratio + second + rest);
    let tail = ratio - atanh + second + rest;
    let low = fma(atanh, Vector::new(SCALE_TAIL), tail * Vector::new(comptime!(SCALE as f32)));
    let high = atanh * Vector::new(SCALE_HEAD);
    let result = head::<N>(exponent + high);
    (result, exponent - result + high + low)
}

/// `2^(high + low)`, where `high` is exact and `low` about a thousandth of it.
#[cube]
fn exp2<N: Size>(high: Vector<f32, N>, low: Vector<f32, N>) -> Vector<f32, N> {
    let (one, bounded) = (Vector::new(1.0f32), saturate::<N>(high, 200.0f32));
    let low = select_many(bounded.equal(&high), low, Vector::new(0.0f32));
    let doublings = nearest::<N>(bounded + low);
    let fraction = head::<N>(bounded - doublings + low);
    let fraction_tail = bounded - doublings - fraction + low;
    let (power, power_tail) = (
        fraction * Vector::new(LN_2_HEAD),
        fma(fraction, Vector::new(LN_2_TAIL), fraction_tail * Vector::new(LN_2)),
    );
    let (whole, top) = (power + power_tail, head::<N>(one + power));
    let terms = comptime!(reciprocals(&[2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40320.0]));
    let tail = fma(whole * whole, polynomial::<N>(whole, terms), head::<N>(one - top) + power + power_tail);
    ldexp::<N>(top + tail, doublings)
}

/// `base` to the power `exponent`, with C's special values.
#[cube]
pub(crate) fn pow<N: Size>(base: Vector<f32, N>, exponent: Vector<f32, N>) -> Vector<f32, N> {
    let (zero, one, nan) = (Vector::new(0.0f32), Vector::new(1.0f32), from_bits::<N>(NAN));
    let (raw, raw_exponent) = (Vector::<u32, N>::reinterpret(base), Vector::<u32, N>::reinterpret(exponent));
    let size = raw & Vector::new(comptime!(!SIGN));
    let (log, log_tail) = log2::<N>(Vector::<f32, N>::reinterpret(size));
    // A larger exponent overflows or underflows with any base but 1.
    let factor = saturate::<N>(exponent, 1e12f32);
    let top = head::<N>(factor);
    let finite = exp2::<N>(top * log, fma(factor, log_tail, (factor - top) * log));

    let (is_zero, is_infinite) = (size.equal(&Vector::new(0u32)), size.equal(&Vector::new(INFINITY)));
    let inverts = raw_exponent.greater_equal(&Vector::new(SIGN));
    let (of_zero, of_infinity) = (
        select_many(inverts, from_bits::<N>(INFINITY), zero),
        select_many(inverts, zero, from_bits::<N>(INFINITY)),
    );
    let power = select_many(is_zero, of_zero, select_many(is_infinite, of_infinity, finite));

    let half = exponent * Vector::new(0.5f32);
    let whole = select_many(half.floor().equal(&half), power, flip_sign::<N>(power, raw));
    // A negative base has no fractional power, unless it is zero or infinite.
    let is_negative = (raw - Vector::new(0x8000_0001u32)).less_than(&Vector::new(0x7f7f_ffffu32));
    let signed = select_many(exponent.floor().equal(&exponent), whole, select_many(is_negative, nan, power));
    let valid = select_many(is_nan::<f32, N>(base).or(is_nan::<f32, N>(exponent)), nan, signed);
    let is_zeroth = (raw_exponent << Vector::new(1u32)).equal(&Vector::new(0u32));
    select_many(is_zeroth.or(raw.equal(&Vector::new(0x3f80_0000u32))), one, valid)
}
