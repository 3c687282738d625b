//! Activation functions.

use cubecl::prelude::*;
use serde::{Deserialize, Serialize};

use crate::elementary::{
    exponential::exp,
    gaussian::normal_cdf,
    real::{Lanes, Real, bind_width, number},
};

/// A function applied to each element. NaN gives NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    #[serde(rename = "copy")]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
}

/// The factors of `u` and `u^3` in the argument of the sigmoid that GELU's `tanh` form equals.
const GELU_LINEAR: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2;
const GELU_CUBIC: f64 = GELU_LINEAR * 0.044715;

impl Activation {
    /// The exact value, on the host.
    pub fn reference(self, x: f64) -> f64 {
        use std::f64::consts::{FRAC_2_PI, SQRT_2};
        match self {
            Self::Identity => x,
            Self::Relu if x < 0.0 => 0.0,
            Self::Relu => x,
            Self::Silu => x / (1.0 + (-x).exp()),
            Self::Gelu => x * libm::erfc(-x / SQRT_2) / 2.0,
            Self::GeluTanh => x / (1.0 + (-2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).exp()),
        }
    }
}

/// Applies `activation` to each lane.
#[cube]
pub fn activate<N: Size>(x: Vector<f32, N>, #[comptime] activation: Activation) -> Vector<f32, N> {
    bind_width::<N>();
    Vector::cast_from(activated::<f32>(Vector::cast_from(x), activation))
}

#[cube]
pub(crate) fn activated<F: Real>(x: Lanes<F>, #[comptime] activation: Activation) -> Lanes<F> {
    match activation {
        Activation::Identity => x,
        Activation::Relu => {
            // Tested as bits: shader compilers turn a float comparison into a `max` that drops NaN.
            let last = Vector::new(F::Bits::new(comptime!(-1i64 << F::FRACTION)));
            select_many(Lanes::<F::Bits>::reinterpret(x).less_equal(&last), number::<F>(0.0), x)
        }
        Activation::Silu => times_sigmoid::<F>(x, x),
        Activation::Gelu => x * normal_cdf::<F>(x),
        Activation::GeluTanh => {
            times_sigmoid::<F>(x, x * fma(x * x, number::<F>(GELU_CUBIC), number::<F>(GELU_LINEAR)))
        }
    }
}

#[cube]
pub(crate) fn times_sigmoid<F: Real>(x: Lanes<F>, of: Lanes<F>) -> Lanes<F> {
    x / (exp::<F>(-of) + number::<F>(1.0))
}
