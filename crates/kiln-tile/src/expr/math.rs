//! The functions of an expression, on the device. `T` is `f32`, `f64`, `i32` or `i64`.

use std::f32::consts::FRAC_2_SQRT_PI;

use cubecl::{
    ir::{ElemType, FloatKind},
    prelude::*,
};

use super::{Binary, Unary};
use crate::{
    activation::{Activation, activate},
    order::{is_nan, winner},
};

#[cube]
pub(super) fn unary<T: Numeric, N: Size>(x: Vector<T, N>, #[comptime] function: Unary) -> Vector<T, N> {
    let elem = elem_type_of::<T>();
    if comptime!(function == Unary::Neg) {
        x * Vector::new(T::from_int(-1))
    } else if comptime!(function == Unary::Abs) {
        Vector::cast_from(x.abs())
    } else if comptime!(function == Unary::Relu) {
        select_many(is_nan::<T, N>(x), x, max(x, Vector::new(T::from_int(0))))
    } else if comptime!(elem == ElemType::Float(FloatKind::F64)) {
        let root = Vector::<f64, N>::cast_from(x).sqrt();
        Vector::cast_from(if comptime!(function == Unary::Sqrt) { root } else { Vector::new(1.0f64) / root })
    } else {
        Vector::cast_from(single::<N>(Vector::cast_from(x), function))
    }
}

#[cube]
fn single<N: Size>(x: Vector<f32, N>, #[comptime] function: Unary) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    match function {
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => one / x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => log::<N>(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Erf => erf::<N>(x),
        Unary::Tanh => tanh::<N>(x),
        Unary::Sigmoid => one / ((-x).exp() + one),
        Unary::Silu => activate::<N>(x, Activation::Silu),
        Unary::Gelu => activate::<N>(x, Activation::Gelu),
        Unary::GeluTanh => activate::<N>(x, Activation::GeluTanh),
        _ => x,
    }
}

#[cube]
pub(super) fn binary<T: Numeric, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    #[comptime] function: Binary,
) -> Vector<T, N> {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => Vector::cast_from(pow::<N>(Vector::cast_from(a), Vector::cast_from(b))),
        Binary::Maximum => winner::<T, N>(a, b, true),
        Binary::Minimum => winner::<T, N>(a, b, false),
        Binary::Eq => ordered::<T, N>(a.equal(&b), a, b),
        Binary::Ne => Vector::new(T::from_int(1)) - ordered::<T, N>(a.equal(&b), a, b),
        Binary::Lt => ordered::<T, N>(a.less_than(&b), a, b),
        Binary::Le => ordered::<T, N>(a.less_equal(&b), a, b),
        Binary::Gt => ordered::<T, N>(b.less_than(&a), a, b),
        Binary::Ge => ordered::<T, N>(b.less_equal(&a), a, b),
    }
}

/// One where `holds` and neither side is NaN, and else zero.
#[cube]
fn ordered<T: Numeric, N: Size>(holds: Vector<bool, N>, a: Vector<T, N>, b: Vector<T, N>) -> Vector<T, N> {
    let (zero, one) = (Vector::new(T::from_int(0)), Vector::new(T::from_int(1)));
    select_many(is_nan::<T, N>(a).or(is_nan::<T, N>(b)), zero, select_many(holds, one, zero))
}

#[cube]
fn bits<N: Size>(pattern: u32) -> Vector<f32, N> {
    Vector::new(f32::reinterpret(pattern))
}

/// `x * (c0 + c1 x^2 + ...)`.
#[cube]
fn odd_series<N: Size>(x: Vector<f32, N>, #[comptime] terms: [u32; 6]) -> Vector<f32, N> {
    let square = x * x;
    let mut sum = Vector::new(0.0f32);
    #[unroll]
    for at in 0..6usize {
        sum = fma(sum, square, Vector::new(comptime!(f32::from_bits(terms[5 - at]))));
    }
    x * sum
}

/// The hyperbolic tangent. Devices' own overflow, or lose small values.
#[cube]
pub fn tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let terms = comptime!(
        [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0, -1382.0 / 155_925.0].map(f32::to_bits)
    );
    let (one, size) = (Vector::new(1.0f32), x.abs());
    let fade = (size * Vector::new(-2.0f32)).exp();
    let far = with_sign::<N>((one - fade) / (one + fade), x);
    select_many(size.less_than(&Vector::new(0.3f32)), odd_series::<N>(x, terms), far)
}

/// CubeCL's has a small absolute error, which is a large relative one near zero.
#[cube]
fn erf<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let terms = comptime!(
        [1.0, -3.0, 10.0, -42.0, 216.0, -1320.0].map(|divisor: f32| (FRAC_2_SQRT_PI / divisor).to_bits())
    );
    select_many(x.abs().less_than(&Vector::new(0.5f32)), odd_series::<N>(x, terms), x.erf())
}

/// `size`, which is not negative, with the sign of `sign`.
#[cube]
fn with_sign<N: Size>(size: Vector<f32, N>, sign: Vector<f32, N>) -> Vector<f32, N> {
    let sign = Vector::<u32, N>::reinterpret(sign) & Vector::new(0x8000_0000u32);
    Vector::<f32, N>::reinterpret(Vector::<u32, N>::reinterpret(size) | sign)
}

/// The natural logarithm. Vulkan's has only an absolute bound near 1, and no defined special values.
#[cube]
pub fn log<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    // The bits of sqrt(1/2). The mantissa is brought between that and sqrt(2).
    let (low, one) = (Vector::new(0x3f35_04f3i32), Vector::new(1.0f32));
    let raw = Vector::<i32, N>::reinterpret(x);
    // A subnormal value is its bits times 2^-149.
    let is_tiny = raw.less_than(&Vector::new(0x0080_0000i32));
    let normal = select_many(is_tiny, Vector::<i32, N>::reinterpret(Vector::<f32, N>::cast_from(raw)), raw);
    // CubeCL's CPU backend shifts signed vectors as if they had no sign, so this one is kept positive.
    let doublings =
        ((normal - low + Vector::new(0x3f80_0000i32)) >> Vector::new(23i32)) - Vector::new(127i32);
    let mantissa = Vector::<f32, N>::reinterpret(normal - (doublings << Vector::new(23i32)));
    let doublings =
        Vector::<f32, N>::cast_from(select_many(is_tiny, doublings - Vector::new(149i32), doublings));
    let terms = comptime!([1.0, 3.0, 5.0, 7.0, 9.0, 11.0].map(|divisor: f32| (2.0 / divisor).to_bits()));
    let near = odd_series::<N>((mantissa - one) / (mantissa + one), terms);
    let finite = fma(doublings, Vector::new(std::f32::consts::LN_2), near);
    let positive = select_many(raw.greater_equal(&Vector::new(0x7f80_0000i32)), x, finite);
    let signed = select_many(raw.less_than(&Vector::new(0i32)), bits::<N>(0x7fc0_0000u32), positive);
    select_many(
        (raw & Vector::new(0x7fff_ffffi32)).equal(&Vector::new(0i32)),
        bits::<N>(0xff80_0000u32),
        signed,
    )
}

#[cube]
fn pow<N: Size>(base: Vector<f32, N>, exponent: Vector<f32, N>) -> Vector<f32, N> {
    let (one, half, nan) = (Vector::new(1.0f32), exponent * Vector::new(0.5f32), bits::<N>(0x7fc0_0000u32));
    let raw = Vector::<u32, N>::reinterpret(base);
    let size = raw & Vector::new(0x7fff_ffffu32);
    let power =
        select_many(size.equal(&Vector::new(0x3f80_0000u32)), one, (exponent * log::<N>(base.abs())).exp());
    let whole = select_many(half.floor().equal(&half), power, with_sign::<N>(power, base));
    // A negative base has no fractional power, unless it is zero or infinite.
    let is_negative = (raw - Vector::new(0x8000_0001u32)).less_than(&Vector::new(0x7f7f_ffffu32));
    let signed = select_many(exponent.floor().equal(&exponent), whole, select_many(is_negative, nan, power));
    let valid = select_many(is_nan::<f32, N>(base).or(is_nan::<f32, N>(exponent)), nan, signed);
    let is_zero = (Vector::<u32, N>::reinterpret(exponent) << Vector::new(1u32)).equal(&Vector::new(0u32));
    select_many(is_zero.or(raw.equal(&Vector::new(0x3f80_0000u32))), one, valid)
}
