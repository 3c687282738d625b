//! The questions that patterns ask about a node.

use kiln::{
    DType,
    ops::{Binary, Reduction, Unary},
};
use smallvec::SmallVec;

use super::Rewriter;
use crate::node::{Op, Value, is_narrow_float};

/// The most factors that a product is searched for.
const MAX_FACTORS: usize = 8;

/// A product, taken apart.
pub(super) struct Product {
    pub scale: f64,
    pub factors: SmallVec<[Value; MAX_FACTORS]>,
}

impl Rewriter<'_> {
    /// `value`, if it has just so many users. A piece that is needed elsewhere would be computed twice.
    pub(super) fn used(&self, value: Value, uses: usize) -> Option<Value> {
        (self.uses[value.0] == uses).then_some(value)
    }

    pub(super) fn constant(&self, value: Value) -> Option<f64> {
        if let Op::Constant(scalar) = self.graph[value].op { Some(scalar.to_f64()) } else { None }
    }

    /// The operand of `value`, if that is a node which `is_it`.
    pub(super) fn operand(&self, value: Value, is_it: impl Fn(&Op) -> bool) -> Option<Value> {
        is_it(&self.graph[value].op).then(|| self.graph[value].operands[0])
    }

    pub(super) fn unary(&self, value: Value, function: Unary) -> Option<Value> {
        self.operand(value, |op| matches!(op, Op::Unary(own) if *own == function))
    }

    pub(super) fn binary(&self, value: Value, function: Binary) -> Option<[Value; 2]> {
        let node = &self.graph[value];
        matches!(node.op, Op::Binary(own) if own == function).then(|| [node.operands[0], node.operands[1]])
    }

    /// The operands of a commutative `function`, in both orders.
    pub(super) fn either(&self, value: Value, function: Binary) -> impl Iterator<Item = [Value; 2]> + use<> {
        self.binary(value, function).into_iter().flat_map(|[a, b]| [[a, b], [b, a]])
    }

    /// The other operand of a commutative `function` of a constant, and that constant.
    pub(super) fn with_constant(&self, value: Value, function: Binary) -> Option<(Value, f64)> {
        self.either(value, function).find_map(|[x, constant]| Some((x, self.constant(constant)?)))
    }

    /// What `value` is a constant multiple of, and that constant.
    pub(super) fn scaled(&self, value: Value) -> Option<(Value, f64)> {
        let quotient =
            || self.binary(value, Binary::Div).and_then(|[x, by]| Some((x, self.constant(by)?.recip())));
        self.with_constant(value, Binary::Mul).or_else(quotient).filter(|(_, scale)| scale.is_normal())
    }

    /// The factors of `value`. A cube counts as three.
    pub(super) fn product(&self, value: Value) -> Product {
        let mut product = Product { scale: 1.0, factors: [value].into_iter().collect() };
        let mut at = 0;
        for _ in 0..4 * MAX_FACTORS {
            let Some(&factor) = product.factors.get(at) else { break };
            let power =
                self.binary(factor, Binary::Pow).and_then(|[x, power]| Some((x, self.constant(power)?)));
            if let Some((x, scale)) = self.scaled(factor) {
                (product.factors[at], product.scale) = (x, product.scale * scale);
            } else if let Some([a, b]) = self.binary(factor, Binary::Mul) {
                product.factors[at] = a;
                product.factors.push(b);
            } else if let Some((x, power @ (2.0 | 3.0))) = power {
                product.factors[at] = x;
                product.factors.extend((1..power as usize).map(|_| x));
            } else {
                at += 1;
            }
        }
        product
    }

    /// What `value` is, but for conversions to f32, which change no value.
    pub(super) fn unwidened(&self, value: Value) -> Value {
        self.float_cast(value).filter(|_| self.graph.dtype(value) == DType::F32).unwrap_or(value)
    }

    /// The operand of a cast between f32, f16 and bf16.
    pub(super) fn float_cast(&self, value: Value) -> Option<Value> {
        let x = self.operand(value, |op| matches!(op, Op::Cast))?;
        [x, value].into_iter().all(|end| is_narrow_float(self.graph.dtype(end))).then_some(x)
    }

    /// A statistic, before it is broadcast, and rounded to the type of the values that it meets.
    pub(super) fn statistic(&self, value: Value) -> Value {
        let value = self.operand(value, |op| matches!(op, Op::Broadcast)).unwrap_or(value);
        self.float_cast(value).unwrap_or(value)
    }

    /// The operand of a `reduction` along one dimension, and that dimension.
    pub(super) fn reduced(&self, value: Value, reduction: Reduction) -> Option<(Value, usize)> {
        match &self.graph[value].op {
            Op::Reduce(own, dims) if *own == reduction && dims.len() == 1 => {
                Some((self.graph[value].operands[0], dims[0]))
            }
            _ => None,
        }
    }

    /// Whether a constant of a graph in `dtype` is `exact`, rounded to that type or written with seven digits.
    pub(super) fn is_near(found: f64, exact: f64, dtype: DType) -> bool {
        let is_rounded = dtype.round(exact) == found || dtype.round(exact.recip()).recip() == found;
        is_rounded || (found / exact - 1.0).abs() < 3e-7
    }
}
