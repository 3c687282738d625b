//! A list of calls that is checked and planned once, and run many times.

use std::{fmt, sync::Arc};

use crate::{
    Context, DeviceKind, Op, Outputs, Result, Tensor,
    choice::{Planned, Want},
    job::{Effect, Job},
    packed::Launches,
    runner::Captured,
};

/// After each so many replays, the chooser is asked again.
const REVIEW: usize = 64;

/// The most scratch memory of a graph. A list reuses that from call to call, where a graph holds all at once.
const MAX_GRAPH_SCRATCH: usize = 256 << 20;

/// Calls on fixed tensors, to be replayed as their contents change.
///
/// From its second replay on, it is a device graph where CubeCL has one, and otherwise a prepared
/// list. It keeps its tensors alive. Every 64 replays it takes up what the tuner has found since.
pub struct Recording {
    context: Context,
    calls: Vec<Box<dyn Call>>,
    replays: usize,
    stage: Stage,
}

/// One of its calls, with the types erased.
trait Call: Send + Sync {
    fn job(&self, context: &Context) -> Result<Job>;

    /// Tells the chooser of the last replays, and says whether it has changed its mind.
    fn review(&mut self, context: &Context) -> Result<bool>;
}

struct Recorded<O: Op> {
    op: O,
    problem: O::Problem,
    outs: Outputs,
    planned: Planned<O::Variant>,
    packed: Option<(Effect, Arc<Launches>)>,
}

impl<O: Op<Problem: Send + Sync, Variant: Send + Sync> + Send + Sync> Call for Recorded<O> {
    fn job(&self, context: &Context) -> Result<Job> {
        match &self.packed {
            Some((effect, packed)) => Ok(Job::packed(effect.again(), packed)),
            None => context.job(&self.op, &self.problem, &self.planned, &self.outs),
        }
    }

    fn review(&mut self, context: &Context) -> Result<bool> {
        let planned = context.plan(&self.op, &self.problem, &self.outs, Want::Best { calls: REVIEW })?;
        let changed = planned.note.variant != self.planned.note.variant;
        if changed {
            self.packed = context.job(&self.op, &self.problem, &planned, &self.outs)?.pack(&context.client());
            self.planned = planned;
        }
        Ok(changed)
    }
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
        Recording { context: self.clone(), calls: Vec::new(), replays: 0, stage: Stage::New }
    }
}

impl Recording {
    /// Checks and plans `op` into `out`, and adds it to the list. Nothing runs yet.
    pub fn push<O>(&mut self, op: O, out: &Tensor) -> Result<()>
    where
        O: Op<Problem: Send + Sync, Variant: Send + Sync> + Send + Sync,
    {
        self.push_all(op, &[out])
    }

    /// Like [`push`](Self::push), for an operator with several results.
    pub fn push_all<O>(&mut self, op: O, outs: &[&Tensor]) -> Result<()>
    where
        O: Op<Problem: Send + Sync, Variant: Send + Sync> + Send + Sync,
    {
        let (problem, outs) = self.context.check(&op, outs)?;
        let planned = self.context.plan(&op, &problem, &outs, Want::Best { calls: 1 })?;
        // Some calls are refused only when their job is built, and that must not wait for a replay.
        let packed = self.context.job(&op, &problem, &planned, &outs)?.pack(&self.context.client());
        self.calls.push(Box::new(Recorded { op, problem, outs, planned, packed }));
        self.stage = Stage::New;
        Ok(())
    }

    /// Queues every call, in order.
    pub fn replay(&mut self) -> Result<()> {
        let context = &self.context;
        self.replays += 1;
        if self.replays.is_multiple_of(REVIEW) {
            for call in &mut self.calls {
                if call.review(context)? {
                    self.stage = Stage::New;
                }
            }
        }
        let jobs = || self.calls.iter().map(|call| call.job(context)).collect::<Result<Vec<_>>>();
        let as_list = context.queue().times_every_job();
        match &self.stage {
            Stage::Graph(captured) if !as_list => context.queue().replay(captured)?,
            Stage::ReplayedOnce if !as_list => {
                let (jobs, twins) = (jobs()?, jobs()?);
                self.stage = context.queue().capture(jobs, twins)?.map_or(Stage::List, Stage::Graph);
            }
            _ => {
                let jobs = jobs()?;
                let scratch: usize =
                    jobs.iter().flat_map(|job| &job.effect.scratch).map(|buffer| buffer.bytes).sum();
                context.queue().push_all(jobs)?;
                if let (Stage::New, DeviceKind::Gpu(_)) = (&self.stage, context.device().kind) {
                    self.stage = if scratch <= MAX_GRAPH_SCRATCH { Stage::ReplayedOnce } else { Stage::List };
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
