//! The derivatives of expressions.

use std::{
    f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, LN_2, LOG2_E, LOG10_E, TAU},
    sync::Arc,
};

use kiln_launch::Tensor;

use super::{
    Binary, Expr, Node, Unary,
    function::{SELU_ALPHA, SELU_SCALE, SOFTPLUS_THRESHOLD},
};

impl Expr {
    /// The gradient of this input of `function`, given `grad` for its result. At 0, `abs` and `relu` have slope 0.
    pub fn backward(&self, function: Unary, grad: impl Into<Expr>) -> Self {
        let (x, grad) = (self, grad.into());
        // `sigmoid(x) * sigmoid(-x)`, in a form that keeps its tails.
        let bell = |x: &Expr| {
            let decay = (-x.abs()).exp();
            &decay / ((&decay + 1.0) * (&decay + 1.0))
        };
        let slope = match function {
            Unary::Neg => return -grad,
            Unary::Relu => return x.le(0.0).select(0.0, grad),
            Unary::Log => return grad / x,
            Unary::Abs => x.gt(0.0) - x.lt(0.0),
            Unary::Sqrt => x.rsqrt() * 0.5,
            Unary::Rsqrt => x.rsqrt() * -0.5 / x,
            Unary::Exp | Unary::Expm1 => x.exp(),
            Unary::Sin => x.cos(),
            Unary::Cos => -x.sin(),
            Unary::Erf => (-(x * x)).exp() * FRAC_2_SQRT_PI,
            Unary::Tanh => bell(&(x * 2.0)) * 4.0,
            Unary::Sigmoid => bell(x),
            Unary::Silu => {
                let gate = x.sigmoid();
                &gate * (x * (1.0 - &gate) + 1.0)
            }
            Unary::Gelu => {
                ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + x * (x * x * -0.5).exp() * TAU.sqrt().recip()
            }
            Unary::GeluTanh => {
                // The slope is 0 or 1 long before the cube overflows.
                let x = &x.maximum(-100.0).minimum(100.0);
                let (linear, square) = (2.0 * FRAC_2_PI.sqrt(), x * x * 0.044715);
                let gate = (x * (&square + 1.0) * linear).sigmoid();
                &gate * (x * (1.0 - &gate) * (square * 3.0 + 1.0) * linear + 1.0)
            }
            Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc | Unary::Sign | Unary::BitwiseNot => {
                return x.lt(x).select(grad, 0.0);
            }
            Unary::Exp2 => x.exp2() * LN_2,
            Unary::Log2 => LOG2_E / x,
            Unary::Log10 => LOG10_E / x,
            Unary::Log1p => return grad / (x + 1.0),
            Unary::Tan => x.tan() * x.tan() + 1.0,
            Unary::Asin => ((1.0 - x) * (x + 1.0)).rsqrt(),
            Unary::Acos => -((1.0 - x) * (x + 1.0)).rsqrt(),
            Unary::Atan => return grad / (x * x + 1.0),
            Unary::Sinh => x.cosh(),
            Unary::Cosh => x.sinh(),
            Unary::Asinh => (x * x + 1.0).rsqrt(),
            Unary::Acosh => ((x - 1.0) * (x + 1.0)).rsqrt(),
            Unary::Atanh => return grad / ((1.0 - x) * (x + 1.0)),
            Unary::Softplus => x.gt(SOFTPLUS_THRESHOLD).select(1.0, x.sigmoid()),
            Unary::LogSigmoid => (-x).sigmoid(),
            Unary::Mish => {
                // With `e = exp(x)`, the gate is `n / (n + 2)` for `n = e (e + 2)`.
                let x = &x.minimum(22.0);
                let e = &x.exp();
                let n = e * (e + 2.0);
                let share = 1.0 / (&n + 2.0);
                (n + x * (e * (e + 1.0) * &share) * 4.0) * share
            }
            Unary::Elu => x.gt(0.0).select(1.0, x.exp()),
            Unary::Selu => x.gt(0.0).select(SELU_SCALE, x.exp() * (SELU_ALPHA * SELU_SCALE)),
            Unary::Hardsigmoid => return x.abs().lt(3.0).select(grad * (1.0 / 6.0), 0.0),
            Unary::Hardswish => x.abs().ge(3.0).select(x.gt(0.0), x * (1.0 / 3.0) + 0.5),
        };
        grad * slope
    }

    /// Its derivative in `part`, which is one of the expressions that it was built from. Where the two sides of a maximum or
    /// a minimum are equal, each has half, as in PyTorch.
    pub fn slope(&self, part: &Expr) -> Self {
        self.slope_with(&mut vec![(Arc::as_ptr(&part.node), Some(1.0.into()))]).unwrap_or(0.0.into())
    }

    /// Its derivative in `tensor` at each element, wherever that is among its leaves.
    pub fn slope_in(&self, tensor: &Tensor) -> Self {
        let is_it = |part: &&Expr| matches!(&*part.node, Node::Tensor(own) if own.is(tensor));
        let seed = |part: &Expr| (Arc::as_ptr(&part.node), Some(1.0.into()));
        self.slope_with(&mut self.parts().into_iter().filter(is_it).map(seed).collect()).unwrap_or(0.0.into())
    }

    /// It, and all that it was built from.
    fn parts(&self) -> Vec<&Expr> {
        let (mut parts, mut at) = (vec![self], 0);
        while let Some(&part) = parts.get(at) {
            for operand in part.node.operands() {
                if !parts.iter().any(|other| Arc::ptr_eq(&other.node, &operand.node)) {
                    parts.push(operand);
                }
            }
            at += 1;
        }
        parts
    }

    /// It is none where it is surely zero. `done` has the nodes so far.
    fn slope_with(&self, done: &mut Vec<(*const Node, Option<Expr>)>) -> Option<Self> {
        if let Some((_, slope)) = done.iter().find(|(node, _)| *node == Arc::as_ptr(&self.node)) {
            return slope.clone();
        }
        let sum = |terms: [Option<Expr>; 2]| terms.into_iter().flatten().reduce(|a, b| a + b);
        let either = |slopes: [Option<Expr>; 2]| {
            slopes.iter().any(Option::is_some).then(|| slopes.map(|slope| slope.unwrap_or(0.0.into())))
        };
        let slope = match &*self.node {
            Node::Unary(function, x) => x.slope_with(done).map(|slope| x.backward(*function, slope)),
            Node::RoundTo(_, x) => x.slope_with(done),
            Node::Select([condition, a, b]) => {
                either([a, b].map(|side| side.slope_with(done))).map(|[da, db]| condition.select(da, db))
            }
            Node::Binary(function, [a, b]) => {
                let [da, db] = [a, b].map(|side| side.slope_with(done));
                match function {
                    Binary::Add => sum([da, db]),
                    Binary::Sub => sum([da, db.map(|db| -db)]),
                    Binary::Mul => sum([da.map(|da| da * b), db.map(|db| db * a)]),
                    Binary::Div => sum([da.map(|da| da / b), db.map(|db| -(db * self / b))]),
                    Binary::Pow => sum([
                        da.map(|da| b.eq(0).select(0.0, da * b * a.pow(b - 1))),
                        db.map(|db| a.eq(0).select(0.0, db * self * a.log())),
                    ]),
                    Binary::Maximum | Binary::Minimum => either([da, db])
                        .map(|[da, db]| a.eq(b).select((&da + &db) * 0.5, self.eq(a).select(&da, &db))),
                    Binary::Atan2 => {
                        sum([da.map(|da| da * b), db.map(|db| -(db * a))]).map(|both| both / (a * a + b * b))
                    }
                    Binary::Remainder => sum([da, db.map(|db| -(db * a.floor_divide(b)))]),
                    Binary::Fmod => sum([da, db.map(|db| -(db * a.trunc_divide(b)))]),
                    // The others are flat between their steps.
                    _ => None,
                }
            }
            _ => None,
        };
        done.push((Arc::as_ptr(&self.node), slope.clone()));
        slope
    }

    /// Each of its [lookups](Self::lookup) in `tensor`, with the number of the element that it reads, in row-major order.
    pub fn lookups(&self, tensor: &Tensor) -> Vec<(Expr, Expr)> {
        let place = |indices: &[Expr]| {
            indices
                .iter()
                .zip(tensor.shape())
                .fold(Expr::from(0), |place, (index, &len)| place * len as i64 + index)
        };
        let lookup = |part: &Expr| match &*part.node {
            Node::Lookup(own, indices) if own.is(tensor) => Some((part.clone(), place(indices))),
            _ => None,
        };
        self.parts().into_iter().filter_map(lookup).collect()
    }
}
