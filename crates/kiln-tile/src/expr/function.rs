//! The functions of an expression, and their exact values on the host.

use serde::{Deserialize, Serialize};

use crate::{activation::Activation, order::host_winner};

/// A function of one value. NaN gives NaN, and so does a value outside the domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unary {
    Neg,
    Abs,
    Relu,
    Sqrt,
    Rsqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Erf,
    Tanh,
    Sigmoid,
    Silu,
    Gelu,
    GeluTanh,
}

/// A function of two values. NaN gives NaN, but compares as unequal to all, and `pow` follows C.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Maximum,
    Minimum,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

/// The types that a function is computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Domain {
    All,
    Floats,
    /// Not every device has it in `f64`.
    Single,
}

impl Unary {
    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Neg | Self::Abs | Self::Relu => Domain::All,
            Self::Sqrt | Self::Rsqrt => Domain::Floats,
            _ => Domain::Single,
        }
    }

    /// The exact value, on the host.
    pub fn reference(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Relu => Activation::Relu.reference(x),
            Self::Sqrt => x.sqrt(),
            Self::Rsqrt => x.sqrt().recip(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Erf => libm::erf(x),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => (1.0 + (-x).exp()).recip(),
            Self::Silu => Activation::Silu.reference(x),
            Self::Gelu => Activation::Gelu.reference(x),
            Self::GeluTanh => Activation::GeluTanh.reference(x),
        }
    }

    /// The exact slope at `x`, on the host.
    pub fn reference_slope(self, x: f64) -> f64 {
        use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, SQRT_2, TAU};
        let sigmoid = |x| Self::Sigmoid.reference(x);
        // Of `x * sigmoid(inner)`.
        let gated = |inner: f64, slope: f64| sigmoid(inner) * (1.0 + x * slope * sigmoid(-inner));
        match self {
            Self::Neg => -1.0,
            Self::Abs => f64::from(x > 0.0) - f64::from(x < 0.0),
            Self::Relu => f64::from(x > 0.0),
            Self::Sqrt => 0.5 / x.sqrt(),
            Self::Rsqrt => -0.5 / x.sqrt() / x,
            Self::Exp => x.exp(),
            Self::Log => x.recip(),
            Self::Sin => x.cos(),
            Self::Cos => -x.sin(),
            Self::Erf => FRAC_2_SQRT_PI * (-x * x).exp(),
            Self::Tanh => x.cosh().powi(-2),
            Self::Sigmoid => sigmoid(x) * sigmoid(-x),
            Self::Silu => gated(x, 1.0),
            Self::Gelu => libm::erfc(-x / SQRT_2) / 2.0 + x * (-x * x / 2.0).exp() / TAU.sqrt(),
            Self::GeluTanh => {
                let (linear, square) = (2.0 * FRAC_2_PI.sqrt(), 0.044715 * x * x);
                gated(linear * x * (1.0 + square), linear * (1.0 + 3.0 * square))
            }
        }
    }
}

impl Activation {
    /// The same function in an expression, unless it is the identity.
    pub fn unary(self) -> Option<Unary> {
        match self {
            Self::Identity => None,
            Self::Relu => Some(Unary::Relu),
            Self::Silu => Some(Unary::Silu),
            Self::Gelu => Some(Unary::Gelu),
            Self::GeluTanh => Some(Unary::GeluTanh),
        }
    }
}

impl Binary {
    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Div => Domain::Floats,
            Self::Pow => Domain::Single,
            _ => Domain::All,
        }
    }

    pub(super) fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }

    /// The exact value, on the host.
    pub fn reference(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Pow => a.powf(b),
            Self::Maximum => host_winner(a, b, true),
            Self::Minimum => host_winner(a, b, false),
            Self::Eq => f64::from(a == b),
            Self::Ne => f64::from(a != b),
            Self::Lt => f64::from(a < b),
            Self::Le => f64::from(a <= b),
            Self::Gt => f64::from(a > b),
            Self::Ge => f64::from(a >= b),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Unary::*;

    #[test]
    fn slopes_match_central_differences() {
        for function in
            [Neg, Abs, Relu, Sqrt, Rsqrt, Exp, Log, Sin, Cos, Erf, Tanh, Sigmoid, Silu, Gelu, GeluTanh]
        {
            for x in
                [-4.5, -1.25, -0.1, 0.3, 1.0, 5.5].into_iter().filter(|&x| !function.reference(x).is_nan())
            {
                let difference = (function.reference(x + 1e-5) - function.reference(x - 1e-5)) / 2e-5;
                let slope = function.reference_slope(x);
                assert!((slope - difference).abs() < 1e-7 * (1.0 + slope.abs()), "{function:?} at {x}");
            }
        }
    }
}
