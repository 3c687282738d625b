//! The exponential, and the hyperbolic tangent.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::{
    LN_2_HEAD, LN_2_TAIL, coefficients, flip_sign, ldexp, nearest, polynomial, reciprocals, saturate,
};
use crate::order::is_nan;

/// `e^x`. The error of Vulkan's own grows with `x`.
#[cube]
pub fn exp<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    select_many(
        is_nan::<f32, N>(x),
        x,
        exp_of_sum::<N>(saturate::<N>(x, 170.0f32), Vector::new(0.0f32), false),
    )
}

/// `e^(high + low)`, where `high` is at most 170 in size. `low` is a small correction, if there `is_low`.
#[cube]
pub(super) fn exp_of_sum<N: Size>(
    high: Vector<f32, N>,
    low: Vector<f32, N>,
    #[comptime] is_low: bool,
) -> Vector<f32, N> {
    let doublings = nearest::<N>(high * Vector::new(LOG2_E));
    let mut rest = fma(doublings, Vector::new(-LN_2_TAIL), fma(doublings, Vector::new(-LN_2_HEAD), high));
    if comptime!(is_low) {
        rest += low;
    }
    let terms = comptime!(reciprocals(&[1.0, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0]));
    ldexp::<N>(polynomial::<N>(rest, terms), doublings)
}

/// The hyperbolic tangent. Devices' own overflow, or lose small values.
#[cube]
pub fn tanh<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let terms = comptime!(coefficients([
        1.0,
        -1.0 / 3.0,
        2.0 / 15.0,
        -17.0 / 315.0,
        62.0 / 2835.0,
        -1382.0 / 155_925.0
    ]));
    let (one, size) = (Vector::new(1.0f32), x.abs());
    let small = exp_of_sum::<N>(min(size, Vector::new(20.0f32)) * Vector::new(-2.0f32), one, false);
    let far = flip_sign::<N>((one - small) / (one + small), Vector::<u32, N>::reinterpret(x));
    let is_near = is_nan::<f32, N>(x).or(size.less_than(&Vector::new(0.3f32)));
    select_many(is_near, x * polynomial::<N>(x * x, terms), far)
}
