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

    /// The slope at `x`, by a central difference, so that it shares nothing with [`Expr::backward`](super::Expr::backward).
    #[doc(hidden)]
    pub fn reference_slope(self, x: f64) -> f64 {
        let step = if self.reference(-1.0).is_nan() { 1e-6 * x } else { 1e-5 };
        match self {
            Self::Relu => f64::from(x > 0.0),
            Self::Abs => f64::from(x > 0.0) - f64::from(x < 0.0),
            _ => (self.reference(x + step) - self.reference(x - step)) / (2.0 * step),
        }
    }
}

impl Activation {
    /// The same function in an expression, unless it is the identity.
    #[doc(hidden)]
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
