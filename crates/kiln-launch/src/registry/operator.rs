//! Operators with their types erased, so that one list can hold them all.

use std::{cell::Cell, collections::BTreeMap};

use serde_json::{Map, Value};

use crate::{
    Args, Case, Context, Cost, DType, Device, Draw, DynOp, Fill, Input, Listed, Op, Output, Outputs, Result,
    Rounded, Tensor, Variant, context::Want,
};

/// An entry in a list of operators: all that tests, benchmarks and replay need of an [`Op`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Operator {
    /// [`Op::NAME`].
    pub name: &'static str,
    /// [`Listed::VARIANTS`].
    pub variants: &'static [&'static str],
    /// [`Listed::ALIASES`].
    pub aliases: &'static [&'static str],
    /// [`Variant::UNPROVEN`].
    pub unproven: &'static [&'static str],
    /// [`Variant::is_proven`].
    pub is_proven: fn(&str, &Device) -> bool,
    /// [`Variant::CLAIMS`].
    pub claims: &'static [(&'static str, &'static [&'static str])],
    /// [`Op::ERROR_FLOOR`].
    pub error_floor: f64,
    /// [`Op::IN_PLACE`].
    pub in_place: &'static [&'static str],
    /// [`Listed::MODERATE`].
    pub moderate: &'static [&'static str],
    /// [`Listed::UNREACHED`].
    pub unreached: &'static [(&'static str, &'static str)],
    /// [`Listed::long_cases`].
    pub long_cases: fn() -> Vec<Case>,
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
            aliases: O::ALIASES,
            unproven: O::Variant::UNPROVEN,
            is_proven: O::Variant::is_proven,
            claims: O::Variant::CLAIMS,
            error_floor: O::ERROR_FLOOR,
            in_place: O::IN_PLACE,
            moderate: O::MODERATE,
            unreached: O::UNREACHED,
            long_cases: O::long_cases,
            cases: O::cases,
            arbitrary: O::arbitrary,
            benchmarks: O::benchmarks,
            bind: |args| {
                let op = O::from_args(args)?;
                Ok(Box::new(Checked { problem: crate::op::describe(&op, &op.inputs())?, op }))
            },
        }
    }

    /// The call with these named tensors and attributes, once they are checked.
    #[doc(hidden)]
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

    /// The call of `case`, to ask for its cost and its plans. Its tensors have unspecified contents, but for
    /// indices that the case spells out.
    #[doc(hidden)]
    pub fn blank(&self, context: &Context, case: &Case) -> Result<Box<dyn Call>> {
        let blank = |Input { name, dtype, shape, fill }: &Input| {
            let tensor = match (fill, dtype) {
                (Fill::Values(values), DType::I32 | DType::I64) => {
                    context.tensor_from_f64(&super::case::repeated(values, shape), shape, *dtype)
                }
                _ => context.unallocated(shape, *dtype),
            };
            Ok((name.to_string(), tensor?))
        };
        self.call(case.inputs.iter().map(blank).collect::<Result<_>>()?, case.attrs.clone())
    }
}

type Repeat<'a> = Box<dyn Fn() -> Result<()> + 'a>;

/// A checked call of some operator.
#[doc(hidden)]
pub trait Call {
    /// The operator itself.
    fn into_op(self: Box<Self>) -> Box<dyn DynOp>;
    /// Its results, by name.
    fn outputs(&self) -> Vec<(&'static str, Output)>;
    /// [`Op::cost`].
    fn cost(&self) -> Cost;
    /// The names of the variants that can run it on `device`, best guess first.
    fn variants(&self, device: &Device) -> Vec<&'static str>;
    /// Those variants with their block sizes, as text.
    fn blocks(&self, device: &Device) -> Vec<String>;
    /// [`Op::extra_tolerance`] of the variant of this name.
    fn extra_tolerance(&self, device: &Device, variant: &str) -> Result<f64>;
    /// [`Context::run_all`].
    fn run(&self, context: &Context, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs>;
    /// What runs it into `outs` again and again, through a [`KernelHandle`](crate::KernelHandle).
    fn prepare<'a>(&'a self, context: &Context, outs: &'a [&Tensor], variant: &str) -> Result<Repeat<'a>>;
    /// The variant that [`run`](Self::run) would take if it were given none. Choosing it may tune.
    fn choice(&self, context: &Context) -> Result<&'static str>;
    /// [`Op::reference`].
    fn reference(&self) -> Result<Vec<f64>>;
    /// [`Op::rounded_reference`] of the variant of this name.
    fn rounded_reference(&self, device: &Device, variant: &str) -> Result<Option<Rounded>>;
}

struct Checked<O: Op> {
    op: O,
    problem: O::Problem,
}

impl<O: Op> Checked<O> {
    fn variant(&self, device: &Device, name: &str) -> Option<O::Variant> {
        O::plans(&self.problem, device)
            .into_iter()
            .map(|plan| plan.variant)
            .find(|variant| variant.name() == name)
    }
}

impl<O: Op> Call for Checked<O> {
    fn into_op(self: Box<Self>) -> Box<dyn DynOp> {
        Box::new(self.op)
    }

    fn outputs(&self) -> Vec<(&'static str, Output)> {
        crate::op::results::<O>(&self.problem)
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

    fn extra_tolerance(&self, device: &Device, variant: &str) -> Result<f64> {
        let failure = Cell::new(None);
        let largest = |name: &str| {
            let inputs = self.op.inputs().into_iter().filter(|(input, _)| *input == name);
            let values =
                inputs.flat_map(|(_, input)| input.to_f64().map_err(|error| failure.set(Some(error))));
            values.flatten().fold(0.0, |largest, value| value.abs().max(largest))
        };
        let extra_tolerance = self
            .variant(device, variant)
            .map_or(0.0, |variant| O::extra_tolerance(&self.problem, &variant, &largest));
        failure.take().map_or(Ok(extra_tolerance), Err)
    }

    fn run(&self, context: &Context, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs> {
        context.run_all(&self.op, outs, variant)
    }

    fn prepare<'a>(&'a self, context: &Context, outs: &'a [&Tensor], variant: &str) -> Result<Repeat<'a>> {
        let handle = context.prepare(&self.op, Some(variant))?;
        Ok(Box::new(move || handle.run_all(&self.op, outs).map(drop)))
    }

    fn choice(&self, context: &Context) -> Result<&'static str> {
        let (problem, operands) = context.check(&self.op, &[])?;
        Ok(context.plan(&self.op, &problem, &operands, Want::Best { calls: 1 })?.info.variant)
    }

    fn reference(&self) -> Result<Vec<f64>> {
        match self.outputs().iter().map(|(_, output)| output.numel()).sum() {
            0usize => Ok(Vec::new()),
            _ => self.op.reference(&self.problem),
        }
    }

    fn rounded_reference(&self, device: &Device, variant: &str) -> Result<Option<Rounded>> {
        let has_results = self.outputs().iter().any(|(_, output)| output.numel() > 0);
        let variant = self.variant(device, variant).filter(|_| has_results);
        variant.map_or(Ok(None), |variant| self.op.rounded_reference(&self.problem, &variant))
    }
}
