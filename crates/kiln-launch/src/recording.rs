//! A list of calls that is checked and planned once, and run many times.

use std::fmt;

use crate::{
    Context, DeviceKind, Op, Result, Tensor,
    runner::{Captured, Job, Kernels},
};

/// Calls on fixed tensors, to be replayed as their contents change.
///
/// From its second replay on, it is a device graph where CubeCL has one, and otherwise a prepared
/// list. It keeps its tensors alive.
pub struct Recording {
    context: Context,
    calls: Vec<Call>,
    stage: Stage,
}

type MakeJob = dyn Fn(&Context) -> Result<Job> + Send + Sync;

struct Call {
    job: Box<MakeJob>,
    bytes: usize,
}

enum Stage {
    /// Not yet replayed. A graph is not worth making for one replay.
    New,
    ReplayedOnce,
    List,
    Graph(Captured),
}

impl Context {
    /// An empty recording.
    pub fn recording(&self) -> Recording {
        Recording { context: self.clone(), calls: Vec::new(), stage: Stage::New }
    }
}

impl Recording {
    /// Checks and plans `op` into `out`, and adds it to the list. Nothing runs yet.
    pub fn push<O>(&mut self, op: O, out: &Tensor) -> Result<()>
    where
        O: Op<Problem: Send + Sync, Variant: Send + Sync> + Send + Sync,
    {
        let (problem, out) = self.context.check(&op, Some(out))?;
        let plan = self.context.plan::<O>(&problem, None)?;
        // Some calls are refused only when their job is built, and that must not wait for a replay.
        let job = self.context.job(&op, &problem, &plan, &out)?;
        let bytes = O::cost(&problem).bytes;
        let job: Box<MakeJob> = match job.pack(&self.context.client()) {
            Some((effect, packed)) => Box::new(move |_| {
                Ok(Job {
                    effect: effect.again(),
                    watches: Vec::new(),
                    kernels: Kernels::Packed(packed.clone()),
                })
            }),
            None => Box::new(move |context| context.job(&op, &problem, &plan, &out)),
        };
        self.calls.push(Call { job, bytes });
        self.stage = Stage::New;
        Ok(())
    }

    /// Queues every call, in order.
    pub fn replay(&mut self) -> Result<()> {
        let context = &self.context;
        let jobs = || self.calls.iter().map(|call| (call.job)(context)).collect::<Result<Vec<_>>>();
        match &self.stage {
            Stage::Graph(captured) => context.queue().replay(captured)?,
            Stage::ReplayedOnce => {
                let (jobs, twins) = (jobs()?, jobs()?);
                self.stage = context.queue().capture(jobs, twins)?.map_or(Stage::List, Stage::Graph);
            }
            Stage::New | Stage::List => {
                let jobs = jobs()?;
                let mut queue = context.queue();
                jobs.into_iter().zip(&self.calls).try_for_each(|(job, call)| queue.push(job, call.bytes))?;
                if let (Stage::New, DeviceKind::Gpu(_)) = (&self.stage, context.device().kind) {
                    self.stage = Stage::ReplayedOnce;
                }
            }
        }
        Ok(())
    }

    /// Whether it has become a device graph.
    pub fn is_graph(&self) -> bool {
        matches!(self.stage, Stage::Graph(_))
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Recording({} calls)", self.calls.len())
    }
}
