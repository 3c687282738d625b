//! The error function, and the normal distribution's, whose lower tail keeps its relative accuracy.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use cubecl::prelude::*;

use super::{
    exponential::exp_of_sum,
    real::{Lanes, Real, factorial, head, keep_nan, number, odd, polynomial},
};

/// `erfc(z) = exp(-z^2) t P(t)` with `t = 1 / (1 + 3z / 8)`. This `P` is a minimax fit for `z` up to 10.5, with a
/// relative error of 3e-8.
const SINGLE_TAIL: [f32; 9] = [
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

/// The same in powers of `t - 1/2`: a Chebyshev fit for `z` up to 28, with a relative error of 7e-17.
const DOUBLE_TAIL: [f64; 23] = [
    0.398_145_261_987_731_26,
    0.625_756_803_204_537,
    0.755_128_685_603_923,
    0.655_562_282_452_484_8,
    0.333_795_374_608_114_65,
    -0.009_467_381_548_916_326,
    -0.141_748_839_013_672_1,
    -0.047_831_545_703_774_48,
    0.061_518_123_736_453_57,
    0.035_629_500_209_606_28,
    -0.035_944_338_366_322_826,
    -0.021_370_685_460_461_253,
    0.027_479_905_934_541_016,
    0.009_717_305_350_407_556,
    -0.023_433_554_575_130_747,
    0.000_399_564_460_432_114_95,
    0.018_777_035_113_806_562,
    -0.008_694_270_540_511_636,
    -0.011_149_870_014_331_23,
    0.012_349_794_192_193_27,
    0.001_542_065_712_084_896_5,
    -0.007_923_855_542_964_459,
    0.003_383_758_524_629_072,
];

/// `erfc(z) * exp(z^2)` for `z = size * scale`.
#[cube]
fn scaled_erfc<F: Real>(size: Lanes<F>, #[comptime] scale: f64) -> Lanes<F> {
    let one = number::<F>(1.0);
    let t = one / fma(size, number::<F>(comptime!(0.375 * scale)), one);
    if comptime!(F::either(true, false)) {
        t * polynomial::<F>(t, comptime!(SINGLE_TAIL.map(f64::from).to_vec()))
    } else {
        t * polynomial::<F>(t - number::<F>(0.5), comptime!(DOUBLE_TAIL.to_vec()))
    }
}

#[cube]
pub(crate) fn erf<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let terms = comptime!(
        F::terms([6, 12], |n| FRAC_2_SQRT_PI * (-1f64).powi(n) / (factorial(n) * f64::from(2 * n + 1)))
    );
    let (one, size) = (number::<F>(1.0), min(x.abs(), number::<F>(6.5)));
    let far = one - exp_of_sum::<F>(-(size * size), one, false) * scaled_erfc::<F>(size, 1.0);
    let near = x * polynomial::<F>(x * x, terms);
    keep_nan::<F>(x, select_many(size.less_than(&number::<F>(0.5)), near, odd::<F>(x, far)))
}

/// `(1 + erf(x / sqrt(2))) / 2`. What NaN gives depends on the device.
#[cube]
pub(crate) fn normal_cdf<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (size, half) =
        (min(x.abs(), number::<F>(comptime!(F::either(15.0, 39.0)))), number::<F>(comptime!(-0.5)));
    // The square in two parts, since the exponential would magnify its rounding.
    let top = head::<F>(size);
    let density = exp_of_sum::<F>(top * top * half, (size - top) * (size + top) * half, true);
    let tail = density * (scaled_erfc::<F>(size, FRAC_1_SQRT_2) * number::<F>(0.5));
    select_many(x.less_than(&number::<F>(0.0)), tail, number::<F>(1.0) - tail)
}
