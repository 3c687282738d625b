//! The exponential, and the hyperbolic functions.

use std::f64::consts::LOG2_E;

use cubecl::prelude::*;

use super::real::{
    Lanes, Real, factorial, keep_nan, ldexp, ln_2, nearest, number, odd, polynomial, saturate,
};

/// An argument past which the exponential has overflowed or underflowed, and which [`ldexp`] still takes.
fn limit<F: Real>() -> f64 {
    F::either(170.0, 1400.0)
}

#[cube]
pub(crate) fn exp<F: Real>(x: Lanes<F>) -> Lanes<F> {
    keep_nan::<F>(x, exp_of_sum::<F>(saturate::<F>(x, comptime!(limit::<F>())), x, false))
}

/// `e^(high + low)`, where `high` is within the [`limit`]. `low` is a small correction, if there `is_low`.
#[cube]
pub(super) fn exp_of_sum<F: Real>(high: Lanes<F>, low: Lanes<F>, #[comptime] is_low: bool) -> Lanes<F> {
    let (mantissa, doublings) = exp_in_parts::<F>(high, low, is_low);
    ldexp::<F>(mantissa, doublings)
}

#[cube]
fn exp_in_parts<F: Real>(high: Lanes<F>, low: Lanes<F>, #[comptime] is_low: bool) -> (Lanes<F>, Lanes<F>) {
    let doublings = nearest::<F>(high * number::<F>(LOG2_E));
    let most = fma(doublings, number::<F>(comptime!(-ln_2::<F>()[0])), high);
    let mut rest = fma(doublings, number::<F>(comptime!(-ln_2::<F>()[1])), most);
    if comptime!(is_low) {
        rest += low;
    }
    (polynomial::<F>(rest, comptime!(F::terms([8, 14], |n| factorial(n).recip()))), doublings)
}

/// `e^x - 1`, which keeps a small `x`.
#[cube]
pub(crate) fn exp_m1<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let terms = comptime!(F::terms([8, 16], |n| factorial(n + 2).recip()));
    let near = fma(x * x, polynomial::<F>(x, terms), x);
    select_many(x.abs().less_than(&number::<F>(0.7)), near, exp::<F>(x) - number::<F>(1.0))
}

/// `e^|x| / 2`, which overflows later than the exponential.
#[cube]
fn half_exp<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let size = min(x.abs(), number::<F>(comptime!(limit::<F>())));
    let (mantissa, doublings) = exp_in_parts::<F>(size, size, false);
    ldexp::<F>(mantissa, doublings - number::<F>(1.0))
}

#[cube]
pub(crate) fn sinh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (half, square) = (half_exp::<F>(x), x * x);
    let terms = comptime!(F::terms([5, 9], |n| factorial(2 * n + 3).recip()));
    let near = fma(x * square, polynomial::<F>(square, terms), x);
    let far = odd::<F>(x, half - number::<F>(0.25) / half);
    keep_nan::<F>(x, select_many(square.less_than(&number::<F>(1.0)), near, far))
}

#[cube]
pub(crate) fn cosh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let half = half_exp::<F>(x);
    keep_nan::<F>(x, half + number::<F>(0.25) / half)
}

/// The coefficient of `x^(2n + 1)` in `tanh(x)`, which solves `y' = 1 - y^2`.
fn tanh_term(n: i32) -> f64 {
    let mut terms = vec![1.0];
    for n in 1..=n {
        let square: f64 = terms.iter().zip(terms.iter().rev()).map(|(a, b)| a * b).sum();
        terms.push(-square / f64::from(2 * n + 1));
    }
    terms[n as usize]
}

#[cube]
pub(crate) fn tanh<F: Real>(x: Lanes<F>) -> Lanes<F> {
    let (one, size) = (number::<F>(1.0), x.abs());
    let small = exp_of_sum::<F>(min(size, number::<F>(20.0)) * number::<F>(comptime!(-2.0)), one, false);
    let near = x * polynomial::<F>(x * x, comptime!(F::terms([6, 12], tanh_term)));
    let far = odd::<F>(x, (one - small) / (one + small));
    keep_nan::<F>(x, select_many(size.less_than(&number::<F>(0.3)), near, far))
}
