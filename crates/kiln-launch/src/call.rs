//! Operators with their types erased, so that one list can hold them all.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{Args, Case, Context, Cost, DType, Device, Draw, Listed, Op, Output, Result, Tensor, Variant};

/// An entry in a list of operators: all that tests, benchmarks and replay need of an [`Op`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Operator {
    /// [`Op::NAME`].
    pub name: &'static str,
    /// [`Listed::VARIANTS`].
    pub variants: &'static [&'static str],
    /// [`Variant::UNPROVEN`].
    pub unproven: &'static [&'static str],
    /// [`Variant::CLAIMS`].
    pub claims: &'static [(&'static str, &'static [&'static str])],
    /// [`Op::ERROR_FLOOR`].
    pub error_floor: f64,
    /// [`Op::IN_PLACE`].
    pub in_place: &'static [&'static str],
    /// [`Listed::cases`].
    pub cases: fn(DType) -> Vec<Case>,
    /// [`Listed::arbitrary`].
    pub arbitrary: fn(DType, &mut Draw) -> Case,
    /// [`Listed::benchmarks`].
    pub benchmarks: fn(&Device) -> Vec<Case>,
    bind: fn(&mut Args) -> Result<Box<dyn Call>>,
}

impl Operator {
    /// The entry for `O`.
    pub const fn of<O: Listed>() -> Self {
        Self {
            name: O::NAME,
            variants: O::VARIANTS,
            unproven: O::Variant::UNPROVEN,
            claims: O::Variant::CLAIMS,
            error_floor: O::ERROR_FLOOR,
            in_place: O::IN_PLACE,
            cases: O::cases,
            arbitrary: O::arbitrary,
            benchmarks: O::benchmarks,
            bind: |args| {
                let op = O::from_args(args)?;
                Ok(Box::new(Checked { problem: op.problem()?, op }))
            },
        }
    }

    /// The call with these named tensors and attributes, once they are checked.
    pub fn call(
        &self,
        tensors: BTreeMap<String, Tensor>,
        attrs: Map<String, Value>,
    ) -> Result<Box<dyn Call>> {
        let mut args = Args::new(self.name, tensors, attrs);
        let call = (self.bind)(&mut args)?;
        args.finish()?;
        Ok(call)
    }
}

/// A checked call of some operator.
pub trait Call {
    /// [`Op::output`].
    fn output(&self) -> Output;
    /// [`Op::cost`].
    fn cost(&self) -> Cost;
    /// The names of the variants that can run it on `device`, best guess first.
    fn variants(&self, device: &Device) -> Vec<&'static str>;
    /// Those variants with their block sizes, as text.
    fn blocks(&self, device: &Device) -> Vec<String>;
    /// [`Op::slack`] of the variant of this name.
    fn slack(&self, device: &Device, variant: &str) -> Result<f64>;
    /// [`Context::run`].
    fn run(&self, context: &Context, out: Option<&Tensor>, variant: Option<&str>) -> Result<Tensor>;
    /// [`Op::reference`].
    fn reference(&self) -> Result<Vec<f64>>;
}

struct Checked<O: Op> {
    op: O,
    problem: O::Problem,
}

impl<O: Op> Call for Checked<O> {
    fn output(&self) -> Output {
        O::output(&self.problem)
    }

    fn cost(&self) -> Cost {
        O::cost(&self.problem)
    }

    fn variants(&self, device: &Device) -> Vec<&'static str> {
        O::plans(&self.problem, device).iter().map(|plan| plan.variant.name()).collect()
    }

    fn blocks(&self, device: &Device) -> Vec<String> {
        O::plans(&self.problem, device).iter().map(|plan| format!("{:?}", plan.variant)).collect()
    }

    fn slack(&self, device: &Device, variant: &str) -> Result<f64> {
        let plan = O::plans(&self.problem, device).into_iter().find(|plan| plan.variant.name() == variant);
        plan.map_or(Ok(0.0), |plan| self.op.slack(&self.problem, &plan.variant))
    }

    fn run(&self, context: &Context, out: Option<&Tensor>, variant: Option<&str>) -> Result<Tensor> {
        context.run(&self.op, out, variant)
    }

    fn reference(&self) -> Result<Vec<f64>> {
        match self.output().numel() {
            0 => Ok(Vec::new()),
            _ => self.op.reference(&self.problem),
        }
    }
}
