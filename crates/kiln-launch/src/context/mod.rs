//! Running operators. A call is checked, described, planned and packed, and then queued.

mod cache;
mod choice;
mod copy;
mod dynamic;
mod handle;
mod recording;

use std::sync::Arc;

use choice::Planned;
pub(crate) use choice::Want;
pub use choice::{Candidates, Choice, Chooser, Placeholder};
pub use dynamic::DynOp;
pub use handle::KernelHandle;
use kiln_runtime::{CallInfo, Job, Kernels};
pub use recording::Recording;

use crate::{
    Context, Grid, Launch, Op, OpLaunch, Outputs, Plan, Result, Tensor, args::accesses, op::describe,
};

/// The tensors of a call, once they are checked.
pub(crate) struct Operands<'a> {
    inputs: Vec<(&'static str, &'a Tensor)>,
    outs: Outputs,
}

impl Operands<'_> {
    fn all(&self) -> impl Iterator<Item = (&'static str, &Tensor)> + Clone {
        self.inputs.iter().copied().chain(self.outs.iter())
    }

    /// Whether later calls on such tensors can share the kernels of `job`. They cannot if it also uses the buffers of a
    /// lent value, or if the chooser may yet change its mind about a nested operator.
    fn can_share(&self, job: &Job) -> bool {
        job.choices.is_empty()
            && (job.inputs.len(), job.outputs.len()) == (self.inputs.len(), self.outs.0.len())
    }

    /// The job that runs `kernels`, which are those of another call with the same layouts, on these.
    fn job(&self, op: &'static str, info: CallInfo, kernels: &Arc<Kernels>) -> Job {
        let (inputs, outputs) = accesses(&self.inputs, &self.outs.0);
        Job::new(op, info, inputs, outputs, kernels.clone())
    }
}

impl Context {
    /// Queues `op`, and gives its first result: `out` if there is one, else a new tensor. `variant` names
    /// the variant to use in place of the chooser's, or of the best guess.
    pub fn run<O: Op>(&self, op: &O, out: Option<&Tensor>, variant: Option<&str>) -> Result<Tensor> {
        self.run_all(op, out.as_slice(), variant).map(Outputs::into_first)
    }

    /// Like [`run`](Self::run), and gives every result. The first few go into `outs`.
    pub fn run_all<O: Op>(&self, op: &O, outs: &[&Tensor], variant: Option<&str>) -> Result<Outputs> {
        let (problem, operands) = self.check(op, outs)?;
        if cache::takes::<O>(&operands) {
            let job = cache::job(self, op, problem, &operands, variant.into())?;
            self.queue(O::NAME)?.push(job)?;
        } else {
            let planned = self.plan(op, &problem, &operands, variant.into())?;
            self.launch(op, &problem, &planned, &operands)?;
        }
        Ok(operands.outs)
    }

    /// Plans `op` and compiles its kernels, by running it once into a temporary. `variant` names the
    /// variant to use in place of the chooser's, or of the best guess.
    pub fn prepare<O: Op>(&self, op: &O, variant: Option<&str>) -> Result<KernelHandle<O>> {
        KernelHandle::prepare(self, op, variant)
    }

    /// Queues kernels that are no operator: they have no result, and work on lent values. `kernels`
    /// hands them to [`launch!`](crate::launch!).
    pub fn launch_on(
        &self,
        name: &'static str,
        grid: Grid,
        kernels: impl FnOnce(&mut Launch) -> Result<()>,
    ) -> Result<()> {
        let plan = Plan { variant: (), grid, lanes: 1, scratch: 0 };
        let mut launch = Launch::new(name, self, &plan, &[], &[])?;
        kernels(&mut launch)?;
        let job = launch.finish(CallInfo::default())?;
        self.queue(name)?.push(job)
    }

    /// Checks the arguments of a call, and gives its problem and its tensors.
    pub(crate) fn check<'a, O: Op>(&self, op: &'a O, outs: &[&Tensor]) -> Result<(O::Problem, Operands<'a>)> {
        let inputs = op.inputs();
        for (argument, tensor) in inputs.iter().copied().chain(outs.iter().map(|&out| ("out", out))) {
            self.check_owned(O::NAME, argument, tensor)?;
        }
        let problem = describe(op, &inputs)?;
        let outs = Outputs::of::<O>(&problem, &inputs, outs, |output| {
            self.unallocated(&output.shape, output.dtype)
        })?;
        Ok((problem, Operands { inputs, outs }))
    }

    /// The job of a checked call. Empty results take no kernel.
    fn job<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        plan: &Plan<O::Variant>,
        info: CallInfo,
        operands: &Operands,
    ) -> Result<Job> {
        self.job_for(1, op, problem, plan, info, operands)
    }

    /// The same, where it stands for so many `calls`.
    fn job_for<O: Op>(
        &self,
        calls: usize,
        op: &O,
        problem: &O::Problem,
        plan: &Plan<O::Variant>,
        info: CallInfo,
        Operands { inputs, outs }: &Operands,
    ) -> Result<Job> {
        let mut launch = Launch::new(O::NAME, self, plan, inputs, &outs.0)?;
        launch.calls = calls;
        if !outs.hold_nothing() {
            op.launch(&mut OpLaunch::new(&mut launch), problem, &plan.variant, outs.first())?;
        }
        launch.finish(info)
    }

    /// Queues a checked call.
    fn launch<O: Op>(
        &self,
        op: &O,
        problem: &O::Problem,
        planned: &Planned<O::Variant>,
        operands: &Operands,
    ) -> Result<()> {
        if operands.outs.hold_nothing() {
            return Ok(());
        }
        let job = self.job(op, problem, &planned.plan, planned.info, operands)?;
        self.queue(O::NAME)?.push(job)
    }
}

impl Launch<'_> {
    /// Queues another operator as a part of this one, and gives its first result. It is tuned like any other call. The
    /// first few results go into `outs`, which are views of this call's results or temporaries, and the rest into
    /// new temporaries. It may read those and this call's inputs.
    pub fn run<O: Op>(&mut self, op: &O, outs: &[&Tensor]) -> Result<Tensor> {
        let inputs = op.inputs();
        let problem = describe(op, &inputs)?;
        outs.iter().try_for_each(|out| self.check_writes(out))?;
        let outs =
            Outputs::of::<O>(&problem, &inputs, outs, |output| self.temporary(&output.shape, output.dtype))?;
        let operands = Operands { inputs, outs };
        if !operands.outs.hold_nothing() {
            let (plans, want) = (O::plans(&problem, self.device()), Want::Best { calls: self.calls });
            let (at, info) = self.context().choose(op, &problem, &plans, &operands, want)?;
            let plan = &plans[at];
            self.choices.extend((plans.len() > 1).then_some(info.variant));
            self.scope(|launch| {
                launch.set_outputs(&operands.outs.0);
                launch.replan(plan)?;
                op.launch(&mut OpLaunch::new(launch), &problem, &plan.variant, operands.outs.first())
            })?;
        }
        Ok(operands.outs.into_first())
    }
}
