//! Elementary functions in `f32`, with the same small error on every device and for every argument.
//!
//! Devices' own are accurate only near zero, or only in absolute terms, and leave special values undefined. These
//! use arithmetic and bit operations alone. They do not rely on `fma` being fused, which Vulkan does not promise: a
//! product that must be exact has factors of 12 bits.

mod exponential;
mod gaussian;
mod logarithm;
mod power;
mod trig;

use cubecl::prelude::*;
pub use exponential::{exp, tanh};
pub(crate) use gaussian::{erf, normal_cdf};
pub use logarithm::{log, log_1p};
pub(crate) use power::pow;
pub(crate) use trig::sine;

const SIGN: u32 = 0x8000_0000;
const INFINITY: u32 = 0x7f80_0000;
const NAN: u32 = 0x7fc0_0000;

/// ln 2 as a head of 9 bits, and the rest.
const LN_2_HEAD: f32 = 355.0 / 512.0;
const LN_2_TAIL: f32 = -2.121_944_4e-4;

/// A polynomial's coefficients from the constant term up, as bits, since a compile-time value must hash.
type Coefficients = Vec<u32>;

fn coefficients(values: impl IntoIterator<Item = f32>) -> Coefficients {
    values.into_iter().map(f32::to_bits).collect()
}

fn reciprocals(divisors: &[f32]) -> Coefficients {
    coefficients(divisors.iter().map(|divisor| divisor.recip()))
}

/// Horner's rule.
#[cube]
fn polynomial<N: Size>(x: Vector<f32, N>, #[comptime] terms: Coefficients) -> Vector<f32, N> {
    let degree = comptime!(terms.len() - 1);
    let mut sum = Vector::new(comptime!(f32::from_bits(terms[degree])));
    #[unroll]
    for at in 0..degree {
        sum = fma(sum, x, Vector::new(comptime!(f32::from_bits(terms[degree - 1 - at]))));
    }
    sum
}

#[cube]
fn from_bits<N: Size>(pattern: u32) -> Vector<f32, N> {
    Vector::new(f32::reinterpret(pattern))
}

/// `x` rounded to 12 bits. Compilers cannot see through it, so it is also an optimization barrier.
#[cube]
fn head<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let bits = Vector::<u32, N>::reinterpret(x) + Vector::new(0x800u32);
    Vector::<f32, N>::reinterpret(bits & Vector::new(0xffff_f000u32))
}

/// `value`, negated in the lanes where the top bit of `signs` is set.
#[cube]
fn flip_sign<N: Size>(value: Vector<f32, N>, signs: Vector<u32, N>) -> Vector<f32, N> {
    Vector::<f32, N>::reinterpret(Vector::<u32, N>::reinterpret(value) ^ (signs & Vector::new(SIGN)))
}

/// `value * 2^exponent`, for a whole exponent from -252 to 254. Two steps reach the subnormal numbers and infinity.
#[cube]
fn ldexp<N: Size>(value: Vector<f32, N>, exponent: Vector<f32, N>) -> Vector<f32, N> {
    let biased = Vector::<u32, N>::reinterpret(Vector::<i32, N>::cast_from(exponent) + Vector::new(254i32));
    let (half, shift) = (biased >> Vector::new(1u32), Vector::new(23u32));
    value
        * Vector::<f32, N>::reinterpret(half << shift)
        * Vector::<f32, N>::reinterpret((biased - half) << shift)
}

/// The nearest whole number.
#[cube]
fn nearest<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    (x + Vector::new(0.5f32)).floor()
}

/// `x`, or `limit` with its sign if it is larger. What NaN gives depends on the device.
#[cube]
fn saturate<N: Size>(x: Vector<f32, N>, limit: f32) -> Vector<f32, N> {
    min(max(x, Vector::new(-limit)), Vector::new(limit))
}
