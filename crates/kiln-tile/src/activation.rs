//! Activation functions.

use cubecl::prelude::*;
use serde::{Deserialize, Serialize};

use crate::elementary::{exp, normal_cdf};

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
const GELU_LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
const GELU_CUBIC: f32 = GELU_LINEAR * 0.044715;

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
    match activation {
        Activation::Identity => x,
        Activation::Relu => {
            // Tested as bits: shader compilers turn a float comparison into a `max` that drops NaN.
            let past_sign = Vector::<u32, N>::reinterpret(x) ^ Vector::new(0x8000_0000u32);
            select_many(past_sign.less_equal(&Vector::new(0x7f80_0000u32)), Vector::new(0.0f32), x)
        }
        Activation::Silu => times_sigmoid::<N>(x, x),
        Activation::Gelu => x * normal_cdf::<N>(x),
        Activation::GeluTanh => {
            let slope = fma(x * x, Vector::new(GELU_CUBIC), Vector::new(GELU_LINEAR));
            times_sigmoid::<N>(x, x * slope)
        }
    }
}

#[cube]
fn times_sigmoid<N: Size>(x: Vector<f32, N>, of: Vector<f32, N>) -> Vector<f32, N> {
    x / (exp::<N>(-of) + Vector::new(1.0f32))
}
