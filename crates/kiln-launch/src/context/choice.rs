//! The choice among an operator's plans: by name, by its own guess, or by a [`Chooser`].

use std::{sync::Arc, time::Duration};

use kiln_runtime::{CallInfo, Job};

use super::Operands;
use crate::{
    Check, Context, Cost, Device, Error, Fill, Op, Outputs, Plan, ProblemId, Result, Tensor, Variant,
    catch_panic,
};

/// What picks a variant wherever a call names none and has several. `kiln-tune` has one.
#[doc(hidden)]
pub trait Chooser: Send + Sync {
    /// Picks one of the candidates, or leaves it to the operator's guess.
    fn choose(&self, candidates: &Candidates) -> Option<Choice>;
}

/// A chooser's answer.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Choice {
    /// The variant to run.
    pub variant: &'static str,
    /// The class of the call.
    pub problem: ProblemId,
}

/// The variants that can run a checked call, with the operator's type erased.
#[non_exhaustive]
#[doc(hidden)]
pub struct Candidates<'a> {
    /// Where it will run.
    pub context: &'a Context,
    /// [`Op::NAME`].
    pub op: &'static str,
    /// [`Op::REVISION`].
    pub revision: u32,
    /// [`Op::ERROR_FLOOR`].
    pub error_floor: f64,
    /// [`Op::cost`].
    pub cost: Cost,
    /// [`Op::settings`].
    pub settings: Vec<(&'static str, usize)>,
    /// [`Op::inputs`].
    pub inputs: &'a [(&'static str, &'a Tensor)],
    /// Its results.
    pub outs: &'a Outputs,
    /// The variants that can run it, best guess first.
    pub variants: Vec<&'static str>,
    /// [`Variant::is_proven`].
    pub is_proven: fn(&str, &Device) -> bool,
    /// [`Variant::BASELINES`].
    pub baselines: &'static [&'static str],
    /// The number of calls that this one stands for. A recording asks once for many.
    pub calls: usize,
    call: &'a dyn Erased,
}

/// A buffer that takes the place of one of a call's.
#[doc(hidden)]
pub struct Placeholder {
    /// Any view of the call's buffer.
    pub real: Tensor,
    /// Any view of another, of the same size.
    pub scratch: Tensor,
}

impl Candidates<'_> {
    /// Whether it sees one imported buffer as two types, which no placeholder can be.
    fn puns_types(&self) -> bool {
        let all = || self.inputs.iter().copied().chain(self.outs.iter()).map(|(_, tensor)| tensor);
        all().any(|a| all().any(|b| a.dtype != b.dtype && Arc::ptr_eq(&a.buffer, &b.buffer)))
    }

    /// [`Op::sample`].
    pub fn sample(&self, input: &str) -> Option<Fill> {
        self.call.sample(input)
    }

    /// [`Op::extra_tolerance`].
    pub fn extra_tolerance(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64 {
        self.call.extra_tolerance(variant, largest)
    }

    /// Starts to compile the kernels of `variants` in the background, if they are for the CPU. A failure shows in a
    /// trial run.
    pub fn preload(&self, variants: &[&str]) {
        let job = |variant: &&str| catch_panic(|| self.call.job(variant)).ok()?.ok();
        let mut jobs: Vec<_> = variants.iter().filter_map(job).collect();
        let _ = self.context.queue(self.op).map(|mut queue| queue.preload(&mut jobs));
    }

    /// Runs `variant` a number of times on `placeholders`, which replace the buffer of each input and
    /// result, and gives the time that took. Lent values and frozen tensors are read where they are. Events and
    /// observers do not see it, and a panic is an error.
    pub fn trial_run(
        &self,
        variant: &str,
        placeholders: &[Placeholder],
        launches: usize,
    ) -> Result<Duration> {
        let check = Check(self.op);
        let find = |buffer| placeholders.iter().find(|pair| Arc::ptr_eq(&pair.real.buffer, &buffer));
        placeholders
            .iter()
            .try_for_each(|pair| self.context.check_owned(self.op, "scratch", &pair.scratch))?;
        for (name, tensor) in self.inputs.iter().copied().chain(self.outs.iter()) {
            let fits = |pair: &Placeholder| pair.scratch.buffer.bytes() == tensor.buffer.bytes();
            check.argument(find(tensor.buffer.clone()).map_or(tensor.is_frozen(), fits), || {
                format!("`{name}` has no placeholder of its size")
            })?;
        }
        let mut job =
            catch_panic(|| self.call.job(variant)).map_err(|panic| Error::device(self.op, panic))??;
        check.argument(job.outputs.len() == self.outs.0.len(), || {
            "running it would change a lent value".into()
        })?;
        for access in job.inputs.iter_mut().chain(&mut job.outputs) {
            if let Some(pair) = find(access.buffer.clone()) {
                access.buffer = pair.scratch.buffer.clone();
            }
        }
        self.context.queue(self.op)?.trial_run(&mut vec![job; launches])
    }
}

/// The parts of [`Candidates`] that need the operator's type.
trait Erased {
    fn sample(&self, input: &str) -> Option<Fill>;
    fn extra_tolerance(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64;
    fn job(&self, variant: &str) -> Result<Job>;
}

struct Typed<'a, O: Op> {
    context: &'a Context,
    op: &'a O,
    problem: &'a O::Problem,
    plans: &'a [Plan<O::Variant>],
    operands: &'a Operands<'a>,
}

impl<O: Op> Erased for Typed<'_, O> {
    fn sample(&self, input: &str) -> Option<Fill> {
        self.op.sample(self.problem, input)
    }

    fn extra_tolerance(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64 {
        let index = find::<O>(self.plans, Some(variant), self.context.device());
        index.map_or(0.0, |index| O::extra_tolerance(self.problem, &self.plans[index].variant, largest))
    }

    fn job(&self, variant: &str) -> Result<Job> {
        let plan = &self.plans[find::<O>(self.plans, Some(variant), self.context.device())?];
        self.context.job_for(0, self.op, self.problem, plan, CallInfo::default(), self.operands)
    }
}

impl<O: Op> Typed<'_, O> {
    fn candidates(&self, calls: usize) -> Candidates<'_> {
        Candidates {
            context: self.context,
            op: O::NAME,
            revision: O::REVISION,
            error_floor: O::ERROR_FLOOR,
            cost: O::cost(self.problem),
            settings: O::settings(self.problem),
            inputs: &self.operands.inputs,
            outs: &self.operands.outs,
            variants: self.plans.iter().map(|plan| plan.variant.name()).collect(),
            is_proven: O::Variant::is_proven,
            baselines: O::Variant::BASELINES,
            calls,
            call: self,
        }
    }
}

/// Which plan a caller wants.
#[derive(Clone, Copy)]
pub(crate) enum Want<'a> {
    Named(&'a str),
    /// The best, for [`Candidates::calls`].
    Best {
        calls: usize,
    },
}

impl<'a> From<Option<&'a str>> for Want<'a> {
    fn from(variant: Option<&'a str>) -> Self {
        variant.map_or(Self::Best { calls: 1 }, Self::Named)
    }
}

/// A plan, and what observers are told of its calls.
pub(crate) struct Planned<V> {
    pub plan: Plan<V>,
    pub info: CallInfo,
}

impl Context {
    /// Lets `chooser` pick variants, on this stream and its siblings. It is an error if there is one already.
    #[doc(hidden)]
    pub fn choose_with(&self, chooser: Arc<dyn Chooser>) -> Result<()> {
        let first = self.chooser_slot().set(Box::new(chooser)).is_ok();
        Check("choose_with").argument(first, || "this context has a chooser already".into())
    }

    pub(crate) fn plan<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        operands: &Operands,
        want: Want,
    ) -> Result<Planned<O::Variant>> {
        let mut plans = O::plans(problem, self.device());
        let (at, info) = self.choose(op, problem, &plans, operands, want)?;
        Ok(Planned { plan: plans.swap_remove(at), info })
    }

    /// The one place where a plan is chosen.
    pub(super) fn choose<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        plans: &[Plan<O::Variant>],
        operands: &Operands,
        want: Want,
    ) -> Result<(usize, CallInfo)> {
        let chooser = self.chooser_slot().get().and_then(|any| any.downcast_ref::<Arc<dyn Chooser>>());
        let (name, class) = match (want, chooser) {
            (Want::Named(name), _) => (Some(name), None),
            (Want::Best { calls }, Some(chooser)) if plans.len() > 1 && !operands.outs.hold_nothing() => {
                let call = Typed { context: self, op, problem, plans, operands };
                let candidates = Some(call.candidates(calls)).filter(|candidates| !candidates.puns_types());
                let choice = candidates.and_then(|candidates| chooser.choose(&candidates));
                choice.map(|choice| (choice.variant, choice.problem)).unzip()
            }
            _ => (None, None),
        };
        let at = find::<O>(plans, name, self.device())?;
        let (variant, cost, exact) = (plans[at].variant.name(), O::cost(problem), O::cost_is_exact(problem));
        Ok((at, CallInfo { variant, cost, exact, problem: class }))
    }
}

/// The place of the plan called `name`, or of the first proven one.
fn find<O: Op>(plans: &[Plan<O::Variant>], name: Option<&str>, device: &Device) -> Result<usize> {
    let names = plans.iter().map(|plan| plan.variant.name());
    let wanted = |other| name.map_or(O::Variant::is_proven(other, device), |name| name == other);
    names.clone().position(wanted).ok_or_else(|| Error::UnsupportedVariant {
        op: O::NAME,
        variant: name.unwrap_or("any").to_string(),
        available: names.collect::<Vec<_>>().join(", "),
    })
}
