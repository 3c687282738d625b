//! What differs between `f32` and `f64`, and the steps that work on their bits.

use cubecl::{intrinsic, prelude::*};

// One type stands for every vector width, so that Rust compiles each function once for each precision.
define_size!(pub(crate) Width);

/// A vector of the width that was last [bound](bind_width).
pub(crate) type Lanes<T> = Vector<T, Width>;

/// Makes [`Lanes`] as wide as `N`.
#[cube]
#[allow(clippy::extra_unused_type_parameters, reason = "only the expansion uses it")]
pub(crate) fn bind_width<N: Size>() {
    intrinsic!(|scope| scope.register_size::<Width>(N::__expand_value(scope)))
}

/// An IEEE format that kernels compute in.
pub(crate) trait Real: Float {
    /// The signed integer of its size.
    type Bits: Int;
    /// The stored bits of its mantissa.
    const FRACTION: i64;
    /// What its exponent is stored plus.
    const BIAS: i64;
    /// The bits of a [`head`]. The product of two is exact.
    const HEAD: i64 = (Self::FRACTION + 1) / 2;
    /// The bits of infinity.
    const INFINITE: i64 = (2 * Self::BIAS + 1) << Self::FRACTION;

    /// The one of the two that is meant for this format.
    fn either<T>(single: T, double: T) -> T {
        if Self::FRACTION == 23 { single } else { double }
    }

    /// The bits of a positive `value`.
    fn bits_of(value: f64) -> i64 {
        Self::either((value as f32).to_bits().into(), value.to_bits() as i64)
    }

    /// The first coefficients of a series: `counts` has their number in `f32` and in `f64`.
    fn terms(counts: [i32; 2], term: impl Fn(i32) -> f64) -> Vec<f64> {
        (0..Self::either(counts[0], counts[1])).map(term).collect()
    }
}

impl Real for f32 {
    type Bits = i32;
    const FRACTION: i64 = 23;
    const BIAS: i64 = 127;
}

impl Real for f64 {
    type Bits = i64;
    const FRACTION: i64 = 52;
    const BIAS: i64 = 1023;
}

/// A constant, given as an `f64` and what that leaves of it, as a head of `bits` bits and the rest.
pub(crate) fn split([value, rest]: [f64; 2], bits: i64) -> [f64; 2] {
    let scale = 2f64.powi(bits as i32 - libm::frexp(value).1);
    let head = (value * scale).round() / scale;
    [head, value - head + rest]
}

/// ln 2 as a short head, and the rest.
pub(crate) fn ln_2<F: Real>() -> [f64; 2] {
    split([std::f64::consts::LN_2, 2.319_046_813_846_299_6e-17], F::HEAD - 3)
}

pub(crate) fn factorial(n: i32) -> f64 {
    (1..=n).map(f64::from).product()
}

#[cube]
pub(crate) fn number<F: Real>(#[comptime] value: f64) -> Lanes<F> {
    // A device may have no `f64`, even for a constant.
    if comptime!(F::either(true, false)) {
        Vector::new(F::cast_from(comptime!(value as f32)))
    } else {
        Vector::new(F::cast_from(value))
    }
}

#[cube]
pub(crate) fn pattern<F: Real>(#[comptime] value: i64) -> Lanes<F::Bits> {
    Vector::new(F::Bits::new(value))
}

#[cube]
pub(crate) fn to_bits<F: Real>(x: Lanes<F>) -> Lanes<F::Bits> {
    Vector::reinterpret(x)
}

#[cube]
pub(crate) fn from_bits<F: Real>(bits: Lanes<F::Bits>) -> Lanes<F> {
    Vector::reinterpret(bits)
}

/// The bits of `x` without its sign. They order as the sizes do, with NaN past infinity.
#[cube]
pub(crate) fn size_bits<F: Real>(x: Lanes<F>) -> Lanes<F::Bits> {
    to_bits::<F>(x) & Vector::max_value()
}

/// Where the sign bit is set.
#[cube]
pub(crate) fn is_signed<F: Real>(x: Lanes<F>) -> Lanes<bool> {
    to_bits::<F>(x).less_than(&pattern::<F>(0))
}

#[cube]
pub(crate) fn infinity<F: Real>() -> Lanes<F> {
    Vector::new(F::reinterpret(F::Bits::new(comptime!(F::INFINITE))))
}

#[cube]
pub(crate) fn nan<F: Real>() -> Lanes<F> {
    Vector::new(F::reinterpret(F::Bits::new(comptime!(F::INFINITE | 1 << (F::FRACTION - 1)))))
}

/// `value`, but NaN where `x` is.
#[cube]
pub(crate) fn keep_nan<F: Real>(x: Lanes<F>, value: Lanes<F>) -> Lanes<F> {
    select_many(size_bits::<F>(x).greater_than(&pattern::<F>(comptime!(F::INFINITE))), x, value)
}

/// Horner's rule, with `terms` from the constant one up.
#[cube]
pub(crate) fn polynomial<F: Real>(x: Lanes<F>, #[comptime] terms: Vec<f64>) -> Lanes<F> {
    let degree = comptime!(terms.len() - 1);
    let mut sum = number::<F>(comptime!(terms[degree]));
    #[unroll]
    for at in 0..degree {
        sum = fma(sum, x, number::<F>(comptime!(terms[degree - 1 - at])));
    }
    sum
}

/// `x` rounded to [`Real::HEAD`] bits. Compilers cannot see through it, so it is also an optimization barrier.
#[cube]
pub(crate) fn head<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let last = comptime!(1i64 << (F::FRACTION + 1 - F::HEAD));
    from_bits::<F>((to_bits::<F>(x) + pattern::<F>(comptime!(last / 2))) & pattern::<F>(comptime!(-last)))
}

/// `value`, negated in the lanes where the top bit of `signs` is set.
#[cube]
pub(crate) fn flip_sign<F: Real>(value: Lanes<F>, signs: Lanes<F::Bits>) -> Lanes<F> {
    from_bits::<F>(to_bits::<F>(value) ^ signs ^ (signs & Vector::max_value()))
}

/// An odd function's `value` for the size of `x`, as its value for `x`.
#[cube]
pub(crate) fn odd<F: Real>(x: Lanes<F>, value: Lanes<F>) -> Lanes<F> {
    flip_sign::<F>(value, to_bits::<F>(x))
}

/// `value * 2^exponent`, for a whole exponent of up to twice the format's. Two steps reach the subnormal numbers and
/// infinity.
#[cube]
pub(crate) fn ldexp<F: Real>(value: Lanes<F>, exponent: Lanes<F>) -> Lanes<F> {
    let biased = Lanes::<F::Bits>::cast_from(exponent) + pattern::<F>(comptime!(2 * F::BIAS));
    let (half, shift) = (biased >> pattern::<F>(1), pattern::<F>(comptime!(F::FRACTION)));
    value * from_bits::<F>(half << shift) * from_bits::<F>((biased - half) << shift)
}

/// A positive finite `x` as a mantissa from `sqrt(1/2)` up to `sqrt(2)`, and its exponent.
#[cube]
pub(crate) fn frexp<F: Real>(x: Lanes<F>) -> (Lanes<F>, Lanes<F>) {
    let (raw, shift) = (to_bits::<F>(x), pattern::<F>(comptime!(F::FRACTION)));
    // A subnormal value is its bits times the least one.
    let is_tiny = raw.less_than(&pattern::<F>(comptime!(1i64 << F::FRACTION)));
    let normal = select_many(is_tiny, to_bits::<F>(Vector::cast_from(raw)), raw);
    let carry = pattern::<F>(comptime!(F::bits_of(1.0) - F::bits_of(std::f64::consts::FRAC_1_SQRT_2)));
    let exponent = ((normal + carry) >> shift) - pattern::<F>(comptime!(F::BIAS));
    let of_tiny = exponent - pattern::<F>(comptime!(F::BIAS + F::FRACTION - 1));
    (from_bits::<F>(normal - (exponent << shift)), Vector::cast_from(select_many(is_tiny, of_tiny, exponent)))
}

/// The nearest whole number.
#[cube]
pub(crate) fn nearest<F: Real>(x: Lanes<F>) -> Lanes<F> {
    (x + number::<F>(0.5)).floor()
}

/// `x`, or `limit` with its sign if it is larger. What NaN gives depends on the device.
#[cube]
pub(crate) fn saturate<F: Real>(x: Lanes<F>, #[comptime] limit: f64) -> Lanes<F> {
    min(max(x, number::<F>(comptime!(-limit))), number::<F>(limit))
}
