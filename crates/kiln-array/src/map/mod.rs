//! Any chain of elementwise steps, as one kernel.

mod backward;
mod cases;
mod unary_backward;

pub(crate) use backward::GRADS;
pub use backward::MapBackward;
pub use backward::{reference_gradient, sum_to};
use kiln_launch::{Check, DType, Op, OpLaunch, Output, Result, Steps, Summary, Tensor};
use kiln_tile::expr::{Expr, Formula, NUMBERED, map};
pub use unary_backward::UnaryBackward;

use crate::Cast;

/// The value of an [`Expr`] at every element, in one kernel.
///
/// The result has the shape that the tensors broadcast to, and the type that they promote to; a comparison gives
/// bools. It is rounded once. The manual's page on operators gives each function's error in ulps, which holds for every
/// argument. Any tensor of the expression may also be the output.
#[derive(Clone, Debug)]
pub struct Map {
    expr: Expr,
    formula: Formula,
    shape: Option<Vec<usize>>,
    dtype: Option<DType>,
}

impl Map {
    /// The value of `expr`.
    pub fn new(expr: impl Into<Expr>) -> Self {
        let expr = expr.into();
        Self { formula: Formula::new([&expr]), expr, shape: None, dtype: None }
    }

    /// The value of `expr`, with the shape and type of `out`.
    pub fn like(expr: impl Into<Expr>, out: &Tensor) -> Self {
        Self::new(expr).shape(out.shape()).dtype(out.dtype())
    }

    /// Gives the result this shape, to which the tensors must broadcast. Constants and random numbers need it.
    pub fn shape(self, shape: impl AsRef<[usize]>) -> Self {
        Self { shape: Some(shape.as_ref().to_vec()), ..self }
    }

    /// Converts the result to `dtype`. Floats go to integers towards zero and clamped, with NaN as 0. Integers
    /// wrap. All but zero is true.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// The result, and the type that it is computed in.
    fn types(&self) -> Result<(Output, DType)> {
        let check = Check(Self::NAME);
        self.formula.check_leaves(check, false, true)?;
        // With no number among its tensors it is computed in the result's type, unless that is too narrow.
        let wanted = self.dtype.filter(|dtype| dtype.size() > 1);
        let natural = self
            .formula
            .check(check, wanted.unwrap_or(DType::F32))
            .or_else(|_| self.formula.check(check, DType::F32))?;
        let shape = self.shape.clone().unwrap_or(natural.shape);
        self.formula
            .inputs()
            .try_for_each(|(name, tensor)| check.broadcast(name, tensor, &shape).map(drop))?;
        let dtype = self.dtype.unwrap_or(if self.formula.is_truth() { DType::Bool } else { natural.dtype });
        Ok((Output::new(shape, dtype)?, natural.dtype.arithmetic()))
    }

    /// The formula with the conversion to `dtype` spelled out, where devices' own differ.
    fn converted(&self, dtype: DType, arithmetic: DType) -> Option<Formula> {
        let x = &self.expr;
        if self.formula.is_truth() || dtype.is_float() {
            None
        } else if dtype == DType::Bool {
            Some(Formula::new([&x.ne(0)]))
        } else {
            // The store clamps the other end, which no float can name.
            let least = *dtype.range().start() as f64;
            arithmetic.is_float().then(|| Formula::new([&x.eq(x).select(x.maximum(least), 0.0)]))
        }
    }
}

impl Op for Map {
    const NAME: &str = "map";
    const FULLY_DESCRIBED: bool = true;
    const IN_PLACE: &[&str] = &NUMBERED;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.formula.inputs().collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (output, _) = self.types()?;
        let flops = self.formula.flops() * output.numel();
        Ok(Summary::new(output, flops).options((&self.formula, self.dtype)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (output, arithmetic) = self.types()?;
        let converted = self.converted(output.dtype, arithmetic);
        let formula = converted.as_ref().unwrap_or(&self.formula);
        formula.check(Check(Self::NAME), arithmetic)?;
        if formula.divides_integers(arithmetic) && formula.tensors().iter().any(|tensor| tensor.is(out)) {
            // A division by zero must leave the state as it was.
            let result = launch.temporary(out.shape(), out.dtype())?;
            map(launch, formula, &[&result], arithmetic)?;
            return Cast::store(launch, &result, out);
        }
        map(launch, formula, &[out], arithmetic)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (Output { shape, dtype }, arithmetic) = self.types()?;
        let converted = self.converted(dtype, arithmetic);
        let values = converted.as_ref().unwrap_or(&self.formula).reference(&shape, &[], arithmetic)?;
        let convert = |value: f64| match dtype {
            _ if dtype.is_float() => value,
            _ if arithmetic.is_float() => value.trunc().min(*dtype.range().end() as f64),
            _ => dtype.wrap(value as i64) as f64,
        };
        Ok(values.into_iter().map(convert).collect())
    }
}
