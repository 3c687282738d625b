//! Logarithms, from the series of `log(m) = 2 atanh((m - 1) / (m + 1))`.

use cubecl::prelude::*;

use super::{INFINITY, NAN, SIGN, from_bits, polynomial, reciprocals};

/// A positive finite `x` as a mantissa from `sqrt(1/2)` up to `sqrt(2)`, and its exponent.
#[cube]
pub(super) fn frexp<N: Size>(x: Vector<f32, N>) -> (Vector<f32, N>, Vector<f32, N>) {
    let (root_of_half, raw) = (Vector::new(0x3f35_04f3i32), Vector::<i32, N>::reinterpret(x));
    // A subnormal value is its bits times 2^-149.
    let is_tiny = raw.less_than(&Vector::new(0x0080_0000i32));
    let normal = select_many(is_tiny, Vector::<i32, N>::reinterpret(Vector::<f32, N>::cast_from(raw)), raw);
    // CubeCL's CPU backend shifts signed vectors as if they had no sign, so this one is kept positive.
    let exponent =
        ((normal - root_of_half + Vector::new(0x3f80_0000i32)) >> Vector::new(23i32)) - Vector::new(127i32);
    (
        Vector::<f32, N>::reinterpret(normal - (exponent << Vector::new(23i32))),
        Vector::<f32, N>::cast_from(select_many(is_tiny, exponent - Vector::new(149i32), exponent)),
    )
}

/// `2 atanh(ratio)`, for a ratio of at most 0.18 in size.
#[cube]
fn series<N: Size>(ratio: Vector<f32, N>) -> Vector<f32, N> {
    ratio * polynomial::<N>(ratio * ratio, comptime!(reciprocals(&[0.5, 1.5, 2.5, 3.5, 4.5, 5.5])))
}

/// The natural logarithm. Vulkan's has only an absolute bound near 1, and no defined special values.
#[cube]
pub fn log<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let (one, raw) = (Vector::new(1.0f32), Vector::<i32, N>::reinterpret(x));
    let (mantissa, exponent) = frexp::<N>(x);
    let near = series::<N>((mantissa - one) / (mantissa + one));
    let finite = fma(exponent, Vector::new(std::f32::consts::LN_2), near);
    let positive = select_many(raw.greater_equal(&Vector::new(0x7f80_0000i32)), x, finite);
    let signed = select_many(raw.less_than(&Vector::new(0i32)), from_bits::<N>(NAN), positive);
    select_many(
        (raw & Vector::new(0x7fff_ffffi32)).equal(&Vector::new(0i32)),
        from_bits::<N>(comptime!(SIGN | INFINITY)),
        signed,
    )
}

/// `log(1 + x)`, which keeps a small `x`.
#[cube]
pub fn log_1p<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let near = series::<N>(x / (x + Vector::new(2.0f32)));
    select_many(x.abs().less_than(&Vector::new(0.3f32)), near, log::<N>(x + Vector::new(1.0f32)))
}
