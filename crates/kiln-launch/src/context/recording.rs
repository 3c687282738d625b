//! A list of calls that is checked and planned once, and run many times.

use std::fmt;

use kiln_runtime::{Capture, Graph, Job};

use super::{Operands, Want};
use crate::{Context, DeviceKind, Op, Outputs, Result, Tensor};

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
    fn job(&self) -> &Job;

    /// Tells the chooser of the last replays, and says whether it has changed its mind.
    fn review(&mut self, context: &Context) -> Result<bool>;
}

struct Recorded<O: Op> {
    op: O,
    problem: O::Problem,
    outs: Outputs,
    job: Job,
}

impl<O: Op<Problem: Send + Sync> + Send + Sync> Call for Recorded<O> {
    fn job(&self) -> &Job {
        &self.job
    }

    fn review(&mut self, context: &Context) -> Result<bool> {
        let operands = Operands { inputs: self.op.inputs(), outs: self.outs.clone() };
        let planned = context.plan(&self.op, &self.problem, &operands, Want::Best { calls: REVIEW })?;
        if planned.info.variant == self.job.info.variant && self.job.choices.is_empty() {
            return Ok(false);
        }
        let job = context.job_for(REVIEW, &self.op, &self.problem, &planned.plan, planned.info, &operands)?;
        let changed = (job.info.variant, &job.choices) != (self.job.info.variant, &self.job.choices);
        if changed {
            self.job = job;
        }
        Ok(changed)
    }
}

enum Stage {
    /// Not yet replayed. A graph is not worth making for one replay.
    New,
    ReplayedOnce,
    List,
    Graph(Box<Graph>),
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
        O: Op<Problem: Send + Sync> + Send + Sync,
    {
        self.push_all(op, &[out])
    }

    /// Like [`push`](Self::push), for an operator with several results.
    pub fn push_all<O>(&mut self, op: O, outs: &[&Tensor]) -> Result<()>
    where
        O: Op<Problem: Send + Sync> + Send + Sync,
    {
        let (problem, operands) = self.context.check(&op, outs)?;
        let planned = self.context.plan(&op, &problem, &operands, Want::Best { calls: 1 })?;
        let (job, outs) =
            (self.context.job(&op, &problem, &planned.plan, planned.info, &operands)?, operands.outs);
        self.calls.push(Box::new(Recorded { op, problem, outs, job }));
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
        let (jobs, mut queue) = (self.calls.iter().map(|call| call.job()), context.queue("replay")?);
        let as_list = queue.times_every_job();
        match &self.stage {
            Stage::Graph(graph) if !as_list => queue.replay(graph)?,
            Stage::ReplayedOnce if !as_list => match queue.capture(jobs.cloned().collect())? {
                Capture::Done(graph) => self.stage = Stage::Graph(graph),
                Capture::Postponed => {}
                Capture::Refused => self.stage = Stage::List,
            },
            _ => {
                queue.push_all(jobs.clone().cloned())?;
                if let (Stage::New, DeviceKind::Gpu(_)) = (&self.stage, context.device().kind) {
                    let scratch: usize = jobs.map(|job| job.kernels.scratch_bytes()).sum();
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
