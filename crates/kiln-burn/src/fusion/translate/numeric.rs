//! Arithmetic, reductions and functions.

use burn::backend::ir::{
    BoolOperationIr, FloatOperationIr, IntOperationIr, NumericOperationIr, ReduceDimOpIr, TensorIr, UnaryOpIr,
};
use kiln::{
    Result,
    ops::{ArgMax, Binary, Cumprod, Cumsum, Reduction, Sort, Unary},
};
use kiln_graph::{Placement, Value};

use super::{Segment, lacks};

impl Segment<'_> {
    pub(super) fn numeric(&mut self, operation: &NumericOperationIr) -> Result<Value> {
        use NumericOperationIr as Ir;
        let division = |x: &TensorIr| if x.dtype.is_float() { Binary::Div } else { Binary::TruncDivide };
        match operation {
            Ir::Add(op) => self.binary(Binary::Add, op),
            Ir::Sub(op) => self.binary(Binary::Sub, op),
            Ir::Mul(op) => self.binary(Binary::Mul, op),
            Ir::Div(op) => self.binary(division(&op.lhs), op),
            Ir::Rem(op) => self.binary(Binary::Remainder, op),
            Ir::Greater(op) => self.binary(Binary::Gt, op),
            Ir::GreaterEqual(op) => self.binary(Binary::Ge, op),
            Ir::Lower(op) => self.binary(Binary::Lt, op),
            Ir::LowerEqual(op) => self.binary(Binary::Le, op),
            Ir::AddScalar(op) => self.binary_scalar(Binary::Add, op),
            Ir::SubScalar(op) => self.binary_scalar(Binary::Sub, op),
            Ir::MulScalar(op) => self.binary_scalar(Binary::Mul, op),
            Ir::DivScalar(op) => self.binary_scalar(division(&op.lhs), op),
            Ir::RemScalar(op) => self.binary_scalar(Binary::Remainder, op),
            Ir::PowiScalar(op) => self.binary_scalar(Binary::Pow, op),
            Ir::GreaterElem(op) => self.binary_scalar(Binary::Gt, op),
            Ir::GreaterEqualElem(op) => self.binary_scalar(Binary::Ge, op),
            Ir::LowerElem(op) => self.binary_scalar(Binary::Lt, op),
            Ir::LowerEqualElem(op) => self.binary_scalar(Binary::Le, op),
            Ir::Abs(op) => self.unary(Unary::Abs, op),
            Ir::Powi(op) => {
                let [base, power] = self.values([&op.lhs, &op.rhs])?;
                self.graph
                    .cast(power, self.graph.dtype(base))
                    .and_then(|power| self.graph.binary(Binary::Pow, base, power))
            }
            Ir::Clamp(op) => {
                let (x, [least, most]) =
                    (self.value(&op.tensor)?, [&op.min, &op.max].map(|bound| self.scalar(bound)));
                let raised = self.graph.binary_scalar(Binary::Maximum, x, least)?;
                self.graph.binary_scalar(Binary::Minimum, raised, most)
            }
            Ir::Full(op) => self.full(&op.out, self.scalar(&op.value)),
            Ir::Pad(op) => self.pad(op),
            Ir::Sum(op) => self.reduce(Reduction::Sum, &op.input, None),
            Ir::Mean(op) => self.reduce(Reduction::Mean, &op.input, None),
            Ir::Prod(op) => self.reduce(Reduction::Prod, &op.input, None),
            Ir::Max(op) => self.reduce(Reduction::Max, &op.input, None),
            Ir::Min(op) => self.reduce(Reduction::Min, &op.input, None),
            Ir::SumDims(op) => self.reduce(Reduction::Sum, &op.input, Some(&op.axes)),
            Ir::SumDim(op) => self.reduce(Reduction::Sum, &op.input, Some(&[op.axis])),
            Ir::MeanDim(op) => self.reduce(Reduction::Mean, &op.input, Some(&[op.axis])),
            Ir::ProdDim(op) => self.reduce(Reduction::Prod, &op.input, Some(&[op.axis])),
            Ir::MaxDim(op) => self.reduce(Reduction::Max, &op.input, Some(&[op.axis])),
            Ir::MinDim(op) => self.reduce(Reduction::Min, &op.input, Some(&[op.axis])),
            Ir::MaxAbs(op) => self.max_abs(&op.input, &Vec::from_iter(0..op.input.shape.rank())),
            Ir::MaxAbsDim(op) => self.max_abs(&op.input, &[op.axis]),
            Ir::ArgMax(op) => self.place_of(Reduction::Max, &op.input, op.axis),
            Ir::ArgMin(op) => self.place_of(Reduction::Min, &op.input, op.axis),
            Ir::TopK(ReduceDimOpIr { input, axis, accumulator_len, .. }) => {
                Ok(self.top(input, *axis, *accumulator_len)?[0])
            }
            Ir::ArgTopK(ReduceDimOpIr { input, axis, accumulator_len, .. }) => {
                Ok(self.top(input, *axis, *accumulator_len)?[1])
            }
            Ir::CumSum(op) => {
                let (x, dim) = (self.value(&op.input)?, op.axis as isize);
                self.graph.call(&[x], Placement::New, move |x| Ok(Cumsum::new(&x[0], dim)))
            }
            Ir::CumProd(op) => {
                let (x, dim) = (self.value(&op.input)?, op.axis as isize);
                self.graph.call(&[x], Placement::New, move |x| Ok(Cumprod::new(&x[0], dim)))
            }
            Ir::IntRandom(_) => lacks("Burn's generator"),
            _ => lacks("this operation"),
        }
    }

    /// Defines the two results of `operation`, if it is one that has two.
    pub(super) fn with_indices(&mut self, operation: &NumericOperationIr) -> Option<Result<()>> {
        let mut extreme = |reduction: Reduction, x: &TensorIr, dim: usize| {
            Ok([self.reduce(reduction, x, Some(&[dim]))?, self.place_of(reduction, x, dim)?])
        };
        let (results, out, indices) = match operation {
            NumericOperationIr::MaxDimWithIndices(op) => {
                (extreme(Reduction::Max, &op.tensor, op.dim), &op.out, &op.out_indices)
            }
            NumericOperationIr::MinDimWithIndices(op) => {
                (extreme(Reduction::Min, &op.tensor, op.dim), &op.out, &op.out_indices)
            }
            NumericOperationIr::TopKWithIndices(op) => {
                (self.top(&op.tensor, op.dim, op.k), &op.out, &op.out_indices)
            }
            _ => return None,
        };
        Some(results.and_then(|[values, places]| self.define([(out, values), (indices, places)])))
    }

    pub(super) fn float(&mut self, operation: &FloatOperationIr) -> Result<Value> {
        use FloatOperationIr as Ir;
        let (function, op) = match operation {
            Ir::Exp(op) => (Unary::Exp, op),
            Ir::Log(op) => (Unary::Log, op),
            Ir::Log1p(op) => (Unary::Log1p, op),
            Ir::Erf(op) => (Unary::Erf, op),
            Ir::Sqrt(op) => (Unary::Sqrt, op),
            Ir::Cos(op) => (Unary::Cos, op),
            Ir::Cosh(op) => (Unary::Cosh, op),
            Ir::Sin(op) => (Unary::Sin, op),
            Ir::Sinh(op) => (Unary::Sinh, op),
            Ir::Tan(op) => (Unary::Tan, op),
            Ir::Tanh(op) => (Unary::Tanh, op),
            Ir::ArcCos(op) => (Unary::Acos, op),
            Ir::ArcCosh(op) => (Unary::Acosh, op),
            Ir::ArcSin(op) => (Unary::Asin, op),
            Ir::ArcSinh(op) => (Unary::Asinh, op),
            Ir::ArcTan(op) => (Unary::Atan, op),
            Ir::ArcTanh(op) => (Unary::Atanh, op),
            Ir::Round(op) => (Unary::Round, op),
            Ir::Floor(op) => (Unary::Floor, op),
            Ir::Ceil(op) => (Unary::Ceil, op),
            Ir::Trunc(op) => (Unary::Trunc, op),
            Ir::ArcTan2(op) => return self.binary(Binary::Atan2, op),
            Ir::Powf(op) => return self.binary(Binary::Pow, op),
            Ir::Fmod(op) => return self.binary(Binary::Fmod, op),
            Ir::PowfScalar(op) => return self.binary_scalar(Binary::Pow, op),
            Ir::FmodScalar(op) => return self.binary_scalar(Binary::Fmod, op),
            Ir::IntoInt(op) => return self.value(&op.input),
            Ir::Matmul(op) => {
                return self.values([&op.lhs, &op.rhs]).and_then(|[a, b]| self.graph.matmul(a, b));
            }
            Ir::IsNan(op) => return self.value(&op.input).and_then(|x| self.graph.binary(Binary::Ne, x, x)),
            Ir::IsInf(op) => {
                return self
                    .unary(Unary::Abs, op)
                    .and_then(|size| self.graph.binary_scalar(Binary::Eq, size, f64::INFINITY));
            }
            Ir::Recip(op) => {
                let x = self.value(&op.input)?;
                return self
                    .graph
                    .scalar(1, self.graph.dtype(x))
                    .and_then(|one| self.graph.binary(Binary::Div, one, x));
            }
            Ir::GridSample2d(op) => return self.grid_sample(op),
            Ir::Random(_) => return lacks("Burn's generator"),
            Ir::Cross(_) | Ir::Hypot(_) | Ir::Quantize(_) | Ir::Dequantize(_) => {
                return lacks("this operation");
            }
        };
        self.unary(function, op)
    }

    pub(super) fn int(&mut self, operation: &IntOperationIr) -> Result<Value> {
        use IntOperationIr as Ir;
        match operation {
            Ir::IntoFloat(op) => self.value(&op.input),
            Ir::BitwiseNot(op) => self.unary(Unary::BitwiseNot, op),
            Ir::BitwiseAnd(op) => self.binary(Binary::BitwiseAnd, op),
            Ir::BitwiseOr(op) => self.binary(Binary::BitwiseOr, op),
            Ir::BitwiseXor(op) => self.binary(Binary::BitwiseXor, op),
            Ir::BitwiseLeftShift(op) => {
                self.values([&op.lhs, &op.rhs]).and_then(|both| self.shift(Binary::BitwiseLeftShift, both))
            }
            Ir::BitwiseRightShift(op) => {
                self.values([&op.lhs, &op.rhs]).and_then(|both| self.shift(Binary::BitwiseRightShift, both))
            }
            Ir::BitwiseAndScalar(op) => self.binary_scalar(Binary::BitwiseAnd, op),
            Ir::BitwiseOrScalar(op) => self.binary_scalar(Binary::BitwiseOr, op),
            Ir::BitwiseXorScalar(op) => self.binary_scalar(Binary::BitwiseXor, op),
            Ir::BitwiseLeftShiftScalar(op) => {
                self.with_scalar(op).and_then(|both| self.shift(Binary::BitwiseLeftShift, both))
            }
            Ir::BitwiseRightShiftScalar(op) => {
                self.with_scalar(op).and_then(|both| self.shift(Binary::BitwiseRightShift, both))
            }
            Ir::Matmul(op) => self.values([&op.lhs, &op.rhs]).and_then(|[a, b]| self.graph.matmul(a, b)),
        }
    }

    pub(super) fn bool(&mut self, operation: &BoolOperationIr) -> Result<Value> {
        match operation {
            BoolOperationIr::IntoFloat(op) | BoolOperationIr::IntoInt(op) => self.value(&op.input),
            BoolOperationIr::Not(op) => self.unary(Unary::BitwiseNot, op),
            BoolOperationIr::And(op) => self.binary(Binary::BitwiseAnd, op),
            BoolOperationIr::Or(op) => self.binary(Binary::BitwiseOr, op),
            BoolOperationIr::Xor(op) => self.binary(Binary::BitwiseXor, op),
        }
    }

    /// The amount wraps at the type's width.
    fn shift(&mut self, function: Binary, [x, amount]: [Value; 2]) -> Result<Value> {
        let wrapped = self.graph.binary_scalar(
            Binary::BitwiseAnd,
            amount,
            8 * self.graph.dtype(x).size() as i64 - 1,
        )?;
        self.graph.binary(function, x, wrapped)
    }

    fn unary(&mut self, function: Unary, op: &UnaryOpIr) -> Result<Value> {
        self.value(&op.input).and_then(|x| self.graph.unary(function, x))
    }

    /// Along `dims`, or else along all. The mean of integers is their sum in i64, divided towards zero.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        x: &TensorIr,
        dims: Option<&[usize]>,
    ) -> Result<Value> {
        let (value, shape) = (self.value(x)?, self.shape(x));
        let dims = dims.map_or((0..shape.len()).collect(), <[usize]>::to_vec);
        if reduction != Reduction::Mean || x.dtype.is_float() {
            return self.graph.reduce(reduction, value, &dims);
        }
        let wide = self.graph.cast(value, kiln::DType::I64)?;
        let (sum, count) =
            (self.graph.reduce(Reduction::Sum, wide, &dims)?, dims.iter().map(|&dim| shape[dim] as i64));
        self.graph.binary_scalar(Binary::TruncDivide, sum, count.product::<i64>().max(1))
    }

    fn max_abs(&mut self, x: &TensorIr, dims: &[usize]) -> Result<Value> {
        let sizes = self.value(x).and_then(|x| self.graph.unary(Unary::Abs, x))?;
        self.graph.reduce(Reduction::Max, sizes, dims)
    }

    fn place_of(&mut self, extreme: Reduction, x: &TensorIr, dim: usize) -> Result<Value> {
        let x = self.value(x)?;
        self.graph.call(&[x], Placement::New, move |x| {
            let greatest = ArgMax::new(&x[0], dim as isize);
            Ok(if extreme == Reduction::Min { greatest.least() } else { greatest })
        })
    }

    fn top(&mut self, x: &TensorIr, dim: usize, k: usize) -> Result<[Value; 2]> {
        let x = self.value(x)?;
        self.graph.call_all(&[x], Placement::New, move |x| Ok(Sort::top(&x[0], k, dim as isize)))
    }
}
