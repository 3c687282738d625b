//! The choice among an operator's plans: by name, by its own guess, or by a [`Chooser`].

use std::{sync::Arc, time::Duration};

use crate::{
    Check, Context, Cost, Error, Fill, Op, Outputs, Plan, Result, Tensor, Variant, catch_panic, job::Job,
    meter::Note, runner::failed,
};

/// What picks a variant wherever a call names none and has several. `kiln-tune` has one.
#[doc(hidden)]
pub trait Chooser: Send + Sync {
    /// Picks one of the contest's variants, or leaves it to the operator's guess.
    fn choose(&self, contest: &Contest) -> Option<Choice>;
}

/// A chooser's name for a class of calls. An [`Observer`](crate::Observer) gets it back with each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub struct ProblemId(pub u64);

/// A chooser's answer.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Choice {
    /// The variant to run.
    pub variant: &'static str,
    /// The class of the call.
    pub problem: ProblemId,
}

/// A checked call that has several variants, with its types erased.
#[non_exhaustive]
#[doc(hidden)]
pub struct Contest<'a> {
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
    pub inputs: Vec<(&'static str, &'a Tensor)>,
    /// Its results.
    pub outs: &'a Outputs,
    /// The variants that can run it, best guess first.
    pub variants: Vec<&'static str>,
    /// [`Variant::UNPROVEN`].
    pub unproven: &'static [&'static str],
    /// [`Variant::BASELINES`].
    pub baselines: &'static [&'static str],
    /// The number of calls that this one stands for. A recording asks once for many.
    pub calls: usize,
    entrants: &'a dyn Entrants,
}

/// A buffer that takes the place of one of a call's.
#[doc(hidden)]
pub struct StandIn {
    /// Any view of the call's buffer.
    pub real: Tensor,
    /// Any view of another, of the same size.
    pub scratch: Tensor,
}

impl Contest<'_> {
    /// Whether it sees one imported buffer as two types, which no stand-in can be.
    fn puns_types(&self) -> bool {
        let all = || self.inputs.iter().copied().chain(self.outs.iter()).map(|(_, tensor)| tensor);
        all().any(|a| all().any(|b| a.dtype != b.dtype && Arc::ptr_eq(&a.storage, &b.storage)))
    }

    /// [`Op::sample`].
    pub fn sample(&self, input: &str) -> Option<Fill> {
        self.entrants.sample(input)
    }

    /// [`Op::slack`].
    pub fn slack(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64 {
        self.entrants.slack(variant, largest)
    }

    /// Starts to compile the kernels of `variants` in the background, if they are for the CPU. A failure shows when
    /// one is rehearsed.
    pub fn preload(&self, variants: &[&str]) {
        let jobs = variants
            .iter()
            .filter_map(|variant| catch_panic(|| self.entrants.job(variant)).ok()?.ok())
            .collect();
        let _ = self.context.queue().load(self.op, jobs);
    }

    /// Runs `variant` a number of times on `stand_ins`, which replace the buffer of each input and
    /// result, and gives the time that took. Lent values and frozen tensors are read where they are. Events and
    /// observers do not see it, and a panic is an error.
    pub fn rehearse(&self, variant: &str, stand_ins: &[StandIn], launches: usize) -> Result<Duration> {
        let check = Check(self.op);
        let swaps: Arc<[_]> =
            stand_ins.iter().map(|pair| (pair.real.storage.clone(), pair.scratch.storage.clone())).collect();
        stand_ins.iter().try_for_each(|pair| self.context.check_owned(self.op, "scratch", &pair.scratch))?;
        for (name, tensor) in self.inputs.iter().copied().chain(self.outs.iter()) {
            let swap = swaps.iter().find(|(real, _)| Arc::ptr_eq(real, &tensor.storage));
            check.argument(
                swap.map_or(tensor.is_frozen(), |(real, scratch)| real.bytes == scratch.bytes),
                || format!("`{name}` has no stand-in of its size"),
            )?;
        }
        let job = |_| {
            let job =
                catch_panic(|| self.entrants.job(variant)).map_err(|panic| failed(self.op, panic))??;
            check.argument(job.effect.outputs.len() == self.outs.0.len(), || {
                "running it would change a lent value".into()
            })?;
            Ok(job)
        };
        let jobs = (0..launches).map(job).collect::<Result<_>>()?;
        self.context.queue().rehearse(self.op, jobs, &swaps)
    }
}

/// The parts of a contest that need the operator's type.
trait Entrants {
    fn sample(&self, input: &str) -> Option<Fill>;
    fn slack(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64;
    fn job(&self, variant: &str) -> Result<Job>;
}

struct Field<'a, O: Op> {
    context: &'a Context,
    op: &'a O,
    problem: &'a O::Problem,
    plans: &'a [Plan<O::Variant>],
    outs: &'a Outputs,
}

impl<O: Op> Entrants for Field<'_, O> {
    fn sample(&self, input: &str) -> Option<Fill> {
        self.op.sample(self.problem, input)
    }

    fn slack(&self, variant: &str, largest: &dyn Fn(&str) -> f64) -> f64 {
        let index = find::<O>(self.plans, Some(variant));
        index.map_or(0.0, |index| O::slack(self.problem, &self.plans[index].variant, largest))
    }

    fn job(&self, variant: &str) -> Result<Job> {
        let plan = self.plans[find::<O>(self.plans, Some(variant))?].clone();
        self.context.job(self.op, self.problem, &Planned { plan, note: Note::default() }, self.outs)
    }
}

impl<O: Op> Field<'_, O> {
    fn contest(&self, calls: usize) -> Contest<'_> {
        Contest {
            context: self.context,
            op: O::NAME,
            revision: O::REVISION,
            error_floor: O::ERROR_FLOOR,
            cost: O::cost(self.problem),
            settings: O::settings(self.problem),
            inputs: self.op.inputs(),
            outs: self.outs,
            variants: self.plans.iter().map(|plan| plan.variant.name()).collect(),
            unproven: O::Variant::UNPROVEN,
            baselines: O::Variant::BASELINES,
            calls,
            entrants: self,
        }
    }
}

/// Which plan a caller wants.
#[derive(Clone, Copy)]
pub(crate) enum Want<'a> {
    Named(&'a str),
    /// The operator's own guess.
    Guess,
    /// The best, for [`Contest::calls`].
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
    pub note: Note,
}

impl Context {
    /// The one place where a plan is chosen.
    pub(crate) fn plan<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        outs: &Outputs,
        want: Want,
    ) -> Result<Planned<O::Variant>> {
        let mut plans = O::plans(problem, self.device());
        let (name, class) = match (want, self.0.chooser()) {
            (Want::Named(name), _) => (Some(name), None),
            (Want::Best { calls }, Some(chooser)) if plans.len() > 1 && !outs.hold_nothing() => {
                let field = Field { context: self, op, problem, plans: &plans, outs };
                let contest = Some(field.contest(calls)).filter(|contest| !contest.puns_types());
                let choice = contest.and_then(|contest| chooser.choose(&contest));
                choice.map(|choice| (choice.variant, choice.problem)).unzip()
            }
            _ => (None, None),
        };
        let plan = plans.swap_remove(find::<O>(&plans, name)?);
        Ok(Planned {
            note: Note {
                variant: plan.variant.name(),
                cost: O::cost(problem),
                exact: O::cost_is_exact(problem),
                problem: class,
            },
            plan,
        })
    }
}

/// The place of the plan called `name`, or of the first proven one.
fn find<O: Op>(plans: &[Plan<O::Variant>], name: Option<&str>) -> Result<usize> {
    let names = plans.iter().map(|plan| plan.variant.name());
    let wanted = |other| name.map_or(!O::Variant::UNPROVEN.contains(&other), |name| name == other);
    names.clone().position(wanted).ok_or_else(|| Error::UnsupportedVariant {
        op: O::NAME,
        variant: name.unwrap_or("any").to_string(),
        available: names.collect::<Vec<_>>().join(", "),
    })
}
