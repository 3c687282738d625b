//! The error function, and the normal distribution's, whose lower tail keeps its relative accuracy.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cubecl::prelude::*;

use super::{coefficients, exponential::exp_of_sum, flip_sign, head, polynomial};
use crate::order::is_nan;

/// `erfc(z) = exp(-z^2) t P(t)` with `t = 1 / (1 + 3z / 8)`. This `P` is a minimax fit for `z` up to 10.5, with a
/// relative error of 3e-8.
const TAIL: [f32; 9] = [
    0.211_610_36,
    0.210_703_63,
    0.204_919_87,
    0.123_082_034,
    0.269_920_77,
    -0.223_746_31,
    0.427_295_06,
    -0.284_784_14,
    0.060_998_74,
];

/// `erfc(z) * exp(z^2)` for `z = size * scale`.
#[cube]
fn scaled_erfc<N: Size>(size: Vector<f32, N>, scale: f32) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    let t = one / fma(size, Vector::new(0.375f32 * scale), one);
    t * polynomial::<N>(t, comptime!(coefficients(TAIL)))
}

#[cube]
pub(crate) fn erf<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let terms =
        comptime!(coefficients([1.0, -3.0, 10.0, -42.0, 216.0, -1320.0].map(|by: f32| FRAC_2_SQRT_PI / by)));
    let (one, size) = (Vector::new(1.0f32), min(x.abs(), Vector::new(5.0f32)));
    let far = one - exp_of_sum::<N>(-(size * size), one, false) * scaled_erfc::<N>(size, 1.0f32);
    select_many(
        is_nan::<f32, N>(x).or(size.less_than(&Vector::new(0.5f32))),
        x * polynomial::<N>(x * x, terms),
        flip_sign::<N>(far, Vector::<u32, N>::reinterpret(x)),
    )
}

/// `(1 + erf(x / sqrt(2))) / 2`. What NaN gives depends on the device.
#[cube]
pub(crate) fn normal_cdf<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let (size, half) = (min(x.abs(), Vector::new(15.0f32)), Vector::new(-0.5f32));
    // The square in two parts, since the exponential would magnify its rounding.
    let top = head::<N>(size);
    let density = exp_of_sum::<N>(top * top * half, (size - top) * (size + top) * half, true);
    let tail = density * (scaled_erfc::<N>(size, FRAC_1_SQRT_2) * Vector::new(0.5f32));
    select_many(x.less_than(&Vector::new(0.0f32)), tail, Vector::new(1.0f32) - tail)
}
