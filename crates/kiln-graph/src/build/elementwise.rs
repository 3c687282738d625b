//! Elementwise nodes.

use kiln::{
    DType, Error, Result,
    ops::{Binary, Expr, Map, Unary},
};
use kiln_launch::{Check, Op as _, broadcast_shapes};
use smallvec::SmallVec;

use super::Graph;
use crate::node::{Dims, Op, Value};

impl Graph {
    /// `function` of `x`. Integers take only functions with whole results, and bools only `BitwiseNot`.
    pub fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        let dtype = self.dtype(x);
        let is_taken = function.takes(dtype) && (dtype != DType::Bool || function == Unary::BitwiseNot);
        Check(function.name()).argument(is_taken, || format!("it takes no {dtype}"))?;
        self.elementwise(Op::Unary(function), &[x], dtype)
    }

    /// `function` of `a` and `b`, which broadcast. Integers divide with `TruncDivide` or `FloorDivide`, and bools take
    /// comparisons, `Maximum`, `Minimum` and the logical functions.
    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        use Binary::{BitwiseAnd, BitwiseOr, BitwiseXor, Maximum, Minimum};
        let check = Check(function.name());
        let dtype = self.common_dtype(check, &[a, b])?;
        let is_logical = matches!(function, BitwiseAnd | BitwiseOr | BitwiseXor | Maximum | Minimum);
        let is_taken =
            function.takes(dtype) && (dtype != DType::Bool || is_logical || function.is_comparison());
        check.argument(is_taken, || format!("it takes no {dtype}"))?;
        self.elementwise(
            Op::Binary(function),
            &[a, b],
            if function.is_comparison() { DType::Bool } else { dtype },
        )
    }

    /// `function` of `a` and a [`scalar`](Self::scalar) of its type.
    pub fn binary_scalar(
        &mut self,
        function: Binary,
        a: Value,
        b: impl Into<crate::Scalar>,
    ) -> Result<Value> {
        let b = self.scalar(b, self.dtype(a))?;
        self.binary(function, a, b)
    }

    /// `a` where `condition`, a bool, is true, and else `b`. All three broadcast.
    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Result<Value> {
        let (check, given) = (Check("where"), self.dtype(condition));
        check.argument(given == DType::Bool, || format!("the condition is {given}, but must be bool"))?;
        let dtype = self.common_dtype(check, &[a, b])?;
        self.elementwise(Op::Select, &[condition, a, b], dtype)
    }

    /// `x` as `dtype`, by the rules of [`Cast`](kiln::ops::Cast).
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype { Ok(x) } else { self.elementwise(Op::Cast, &[x], dtype) }
    }

    /// The values of `expr`, which has no tensor, but [positions](Expr::position) or [random numbers](Expr::uniform).
    pub fn generate(&mut self, expr: Expr, shape: &[usize], dtype: DType) -> Result<Value> {
        let map = Map::new(&expr).shape(shape).dtype(dtype);
        Check("generate").argument(map.inputs().is_empty(), || "its expression has a tensor".into())?;
        map.problem()?;
        self.add(Op::Generate(expr), &[], shape, dtype)
    }

    /// Operands but constants get the result's rank, so that equal element counts mean equal shapes.
    fn elementwise(&mut self, op: Op, operands: &[Value], dtype: DType) -> Result<Value> {
        let mut shape = self[operands[0]].shape.clone();
        for &operand in &operands[1..] {
            let other = self.shape(operand);
            if !other.is_empty() && *other != *shape {
                let both = broadcast_shapes(&shape, other).ok_or_else(|| Error::Shape {
                    op: op.name().unwrap_or_default(),
                    reason: format!("shapes {shape:?} and {other:?} do not broadcast"),
                })?;
                shape = Dims::from_slice(&both);
            }
        }
        let mut ranked = SmallVec::<[Value; 3]>::new();
        for &operand in operands {
            let is_constant = matches!(self[operand].op, Op::Constant(_));
            ranked.push(if is_constant { operand } else { self.with_rank(operand, shape.len())? });
        }
        self.add(op, &ranked, &shape, dtype)
    }
}
