//! The exact values of functions and formulas, on the host.

use std::f64::consts::{FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, LOG10_E, SQRT_2, TAU};

use kiln_launch::{DType, Result};

use super::{
    Binary, Formula, Unary,
    formula::Step,
    function::{SELU_ALPHA, SELU_SCALE, SOFTPLUS_THRESHOLD},
    typing::Class,
};
use crate::{activation::Activation, order::host_winner, random::host_uniform};

impl Unary {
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
            // The system's own may be off by several ulps where the argument nearly cancels.
            Self::Sin => libm::sin(x),
            Self::Cos => libm::cos(x),
            Self::Erf => libm::erf(x),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => (1.0 + (-x).exp()).recip(),
            Self::Silu => Activation::Silu.reference(x),
            Self::Gelu => Activation::Gelu.reference(x),
            Self::GeluTanh => Activation::GeluTanh.reference(x),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
            Self::Trunc => x.trunc(),
            Self::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
            Self::Exp2 => x.exp2(),
            Self::Expm1 => x.exp_m1(),
            Self::Log2 => x.log2(),
            Self::Log10 => x.log10(),
            Self::Log1p => x.ln_1p(),
            Self::Tan => libm::tan(x),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Asinh => libm::asinh(x),
            Self::Acosh if x < 1.0 => f64::NAN,
            Self::Acosh => libm::acosh(x),
            Self::Atanh => libm::atanh(x),
            Self::Softplus if x > SOFTPLUS_THRESHOLD => x,
            Self::Softplus => x.exp().ln_1p(),
            Self::LogSigmoid => x.min(0.0) - (-x.abs()).exp().ln_1p(),
            Self::Mish => x * x.exp().ln_1p().tanh(),
            Self::Elu if x > 0.0 => x,
            Self::Elu => x.exp_m1(),
            Self::Selu => SELU_SCALE * if x > 0.0 { x } else { SELU_ALPHA * x.exp_m1() },
            Self::Hardsigmoid => (x + 3.0).clamp(0.0, 6.0) / 6.0,
            Self::Hardswish => x * Self::Hardsigmoid.reference(x),
            Self::BitwiseNot => -1.0 - x,
        }
    }

    /// The exact slope at `x`, on the host.
    pub fn reference_slope(self, x: f64) -> f64 {
        let sigmoid = |x| Self::Sigmoid.reference(x);
        // Of `x * sigmoid(inner)`.
        let gated = |inner: f64, slope: f64| sigmoid(inner) * (1.0 + x * slope * sigmoid(-inner));
        match self {
            Self::Neg => -1.0,
            Self::Abs => Self::Sign.reference(x),
            Self::Relu => f64::from(x > 0.0),
            Self::Sqrt => 0.5 / x.sqrt(),
            Self::Rsqrt => -0.5 / x.sqrt() / x,
            Self::Exp | Self::Expm1 => x.exp(),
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
            Self::Floor | Self::Ceil | Self::Round | Self::Trunc | Self::Sign | Self::BitwiseNot => 0.0,
            Self::Exp2 => x.exp2() * LN_2,
            Self::Log2 => LOG2_E / x,
            Self::Log10 => LOG10_E / x,
            Self::Log1p => (1.0 + x).recip(),
            Self::Tan => x.cos().powi(-2),
            Self::Asin => ((1.0 - x) * (1.0 + x)).sqrt().recip(),
            Self::Acos => -Self::Asin.reference_slope(x),
            Self::Atan => (1.0 + x * x).recip(),
            Self::Sinh => x.cosh(),
            Self::Cosh => x.sinh(),
            Self::Asinh => x.hypot(1.0).recip(),
            Self::Acosh => ((x - 1.0) * (x + 1.0)).sqrt().recip(),
            Self::Atanh => ((1.0 - x) * (1.0 + x)).recip(),
            Self::Softplus if x > SOFTPLUS_THRESHOLD => 1.0,
            Self::Softplus => sigmoid(x),
            Self::LogSigmoid => sigmoid(-x),
            Self::Mish => x.exp().ln_1p().tanh() + x * sigmoid(x) * x.exp().ln_1p().cosh().powi(-2),
            Self::Elu if x > 0.0 => 1.0,
            Self::Elu => x.exp(),
            Self::Selu => SELU_SCALE * if x > 0.0 { 1.0 } else { SELU_ALPHA * x.exp() },
            Self::Hardsigmoid => f64::from(x.abs() < 3.0) / 6.0,
            Self::Hardswish if x.abs() >= 3.0 => f64::from(x > 0.0),
            Self::Hardswish => x / 3.0 + 0.5,
        }
    }

    fn whole_reference(self, x: i64) -> i64 {
        match self {
            Self::Neg => x.wrapping_neg(),
            Self::Abs => x.wrapping_abs(),
            Self::Relu => x.max(0),
            Self::Sign => x.signum(),
            Self::BitwiseNot => !x,
            _ => x,
        }
    }
}

impl Binary {
    /// The exact value, on the host. Bit operations take their operands as `i64`.
    pub fn reference(self, a: f64, b: f64) -> f64 {
        let borrows = || a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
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
            Self::Atan2 => a.atan2(b),
            Self::FloorDivide if b == 0.0 => a / b,
            Self::FloorDivide => ((a - a % b) / b).round() - f64::from(borrows()),
            Self::TruncDivide => (a / b).trunc(),
            Self::Remainder if borrows() => a % b + b,
            Self::Remainder | Self::Fmod => a % b,
            Self::BitwiseAnd
            | Self::BitwiseOr
            | Self::BitwiseXor
            | Self::BitwiseLeftShift
            | Self::BitwiseRightShift => self.whole_reference(a as i64, b as i64) as f64,
        }
    }

    /// It wraps at 64 bits, and divides by 1 in place of 0.
    fn whole_reference(self, a: i64, b: i64) -> i64 {
        let divisor = if b == 0 { 1 } else { b };
        let (quotient, left) = (a.wrapping_div(divisor), a.wrapping_rem(divisor));
        let (borrows, shift) = (left != 0 && (left < 0) != (b < 0), u32::try_from(b).unwrap_or(u32::MAX));
        match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Pow if b < 0 && a.unsigned_abs() != 1 => 0,
            Self::Pow => (0..63).rev().fold(1i64, |power, bit| {
                power.wrapping_mul(power).wrapping_mul(if b >> bit & 1 == 1 { a } else { 1 })
            }),
            Self::Maximum => a.max(b),
            Self::Minimum => a.min(b),
            Self::FloorDivide => quotient - i64::from(borrows),
            Self::TruncDivide => quotient,
            Self::Remainder if borrows => left + b,
            Self::Remainder | Self::Fmod => left,
            Self::BitwiseAnd => a & b,
            Self::BitwiseOr => a | b,
            Self::BitwiseXor => a ^ b,
            Self::BitwiseLeftShift => a.unbounded_shl(shift),
            Self::BitwiseRightShift => a.unbounded_shr(shift),
            comparison => comparison.reference(a.cmp(&b) as i8 as f64, 0.0) as i64,
        }
    }
}

impl Formula {
    /// The first result over `shape` on the host, for a kernel that takes it as `arithmetic`. `product` has the values of
    /// [`Expr::product`](super::Expr::product).
    pub fn reference(&self, shape: &[usize], product: &[f64], arithmetic: DType) -> Result<Vec<f64>> {
        let read = |tensor: &kiln_launch::Tensor| tensor.broadcast_to(shape)?.to_f64();
        let (inputs, typing) =
            (self.tensors().iter().map(read).collect::<Result<Vec<_>>>()?, self.typing(arithmetic));
        // Each step as a float, and as an integer if it is one.
        let mut values = Vec::<(f64, i64)>::new();
        let element = |place: usize| {
            values.clear();
            for (at, &step) in self.program.steps.iter().enumerate() {
                let float = |value: f64| (value, value as i64);
                let whole = |value: i64| {
                    let value = match typing.classes[at] {
                        Class::Unsigned(most) => value & i64::from(most),
                        _ => typing.wholes.wrap(value),
                    };
                    (value as f64, value)
                };
                let takes_wholes = typing.takes_wholes(step, at);
                values.push(match step {
                    Step::Tensor(input) => float(inputs[input][place]),
                    Step::Constant(index) => {
                        let constant = self.constants[index];
                        (constant.value(), constant.whole(DType::I64).unwrap_or(0))
                    }
                    Step::Product => float(product[place]),
                    Step::Position => float(place as f64),
                    Step::Coordinate(_) | Step::Lookup(..) => float(f64::NAN),
                    Step::Uniform(index) => float(host_uniform(self.seed(index), place as u64)),
                    Step::Unary(function, x) if takes_wholes => whole(function.whole_reference(values[x].1)),
                    Step::Unary(function, x) => float(function.reference(values[x].0)),
                    Step::RoundTo(dtype, x) => float(dtype.round(DType::F32.round(values[x].0))),
                    Step::Binary(function, a, b) if takes_wholes => {
                        whole(function.whole_reference(values[a].1, values[b].1))
                    }
                    Step::Binary(function, a, b) => float(function.reference(values[a].0, values[b].0)),
                    Step::Select(condition, a, b) => {
                        let chosen = values[if values[condition].0 != 0.0 { a } else { b }];
                        if takes_wholes { whole(chosen.1) } else { chosen }
                    }
                });
            }
            values[self.program.roots[0]].0
        };
        Ok((0..shape.iter().product()).map(element).collect())
    }
}

#[cfg(test)]
mod tests {
    use kiln_launch::DType;

    use super::{Binary, Formula, Unary};
    use crate::expr::Expr;

    #[test]
    fn the_slopes_of_expressions_match_central_differences() {
        let value = |expr: Expr| Formula::new([&expr]).reference(&[], &[], DType::F64).unwrap()[0];
        for (&function, [a, b]) in
            Binary::OF_FLOATS.iter().flat_map(|f| [[1.7, 0.4], [0.3, -1.1]].map(|at| (f, at)))
        {
            let (x, y) = (Expr::from(a), Expr::from(b));
            for (part, [da, db]) in [(&x, [1e-5, 0.0]), (&y, [0.0, 1e-5])] {
                let difference =
                    (function.reference(a + da, b + db) - function.reference(a - da, b - db)) / 2e-5;
                let slope = value(x.binary(function, &y).slope(part));
                assert!((slope - difference).abs() < 1e-7 * (1.0 + slope.abs()), "{function:?} at {a}, {b}");
            }
        }
    }

    #[test]
    fn slopes_match_central_differences() {
        for &function in Unary::OF_FLOATS {
            let inside = |x: &f64| !function.reference(*x).is_nan();
            for x in [-4.4, -1.25, -0.1, 0.3, 1.1, 5.6].into_iter().filter(inside) {
                let difference = (function.reference(x + 1e-5) - function.reference(x - 1e-5)) / 2e-5;
                let slope = function.reference_slope(x);
                assert!((slope - difference).abs() < 1e-7 * (1.0 + slope.abs()), "{function:?} at {x}");
            }
        }
    }
}
