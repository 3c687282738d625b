//! A list of jobs as a device graph.
//!
//! A graph cannot leave out a job, so it runs only on inputs that are known to be sound, and otherwise its jobs run as
//! a list. Within it, an update of state is guarded by the flags that it depends on.

use std::sync::Arc;

use super::{
    executor::Executor,
    flags::GraphFlags,
    gpu::{Gpu, GraphPass, guarded_from},
    job::{Fault, Job},
    runner::{Runner, inherit},
    step::StreamState,
};
use crate::{
    Error, Lock,
    buffer::{Access, Failure, FlagSet, Origin, Outcome},
    catch_panic,
    error::guarded,
    process::PerProcess,
};

/// Jobs as a device graph. It keeps all their buffers alive.
pub struct Graph {
    graph: cubecl::client::Graph,
    /// Each job with its pending flags, and the damaging ones among them.
    jobs: Vec<(Job, FlagSet, FlagSet)>,
    pass: GraphPass,
}

/// What came of an attempt to make a graph.
pub enum Capture {
    /// The graph.
    Done(Box<Graph>),
    /// An input had failed or the device was busy, so the next replay may try again.
    Postponed,
    /// The device cannot make a graph of these jobs.
    Refused,
}

/// Whether no input of `jobs` has failed, nor can turn out to have. Flags of an earlier run are read first.
fn is_sound<'a>(gpu: &mut Gpu, jobs: impl Iterator<Item = &'a Job> + Clone, flags: &GraphFlags) -> bool {
    let is_clean = || jobs.clone().all(|job| inherit(job, Origin::default()).is_clean());
    if gpu.flags.is_armed(flags.all()) || gpu.flags.is_full() || !is_clean() {
        gpu.resolve();
        return is_clean();
    }
    true
}

/// The slots of the flags of each of `jobs`, if there are enough. Jobs that make the same check of the same indices
/// share a slot, as the layers of a model do, and so do those with the same checked kernels.
fn lease_flags(gpu: &mut Gpu, jobs: &[Job]) -> Option<(GraphFlags, Vec<Vec<usize>>)> {
    let (mut flags, mut checks, mut slots) = (GraphFlags::default(), Vec::new(), Vec::new());
    for (at, job) in jobs.iter().enumerate() {
        let (_, damaging) = guarded_from(job, job.kernels.launches().ok()?);
        let version = |input: &Access| {
            let mut earlier = jobs[..at].iter().map(|job| &job.outputs);
            let writer =
                earlier.rposition(|outs| outs.iter().any(|out| Arc::ptr_eq(&out.buffer, &input.buffer)));
            (input.buffer.reference, input.region, writer)
        };
        let slot = |(fault, is_damaging): (&Fault, _)| {
            let is_index = matches!(fault, Fault::Index { .. });
            let indices = job.inputs.iter().filter(|input| is_index && input.has_integers);
            let indices: Vec<_> = indices.map(version).collect();
            let is_shareable = !indices.is_empty() || matches!(fault, Fault::Checked { .. });
            let check = (fault.clone(), is_damaging, indices);
            match checks.iter().find(|(other, _)| is_shareable && *other == check) {
                Some(&(_, slot)) => Some(slot),
                None => Some(checks.push_mut((check, gpu.flags.keep(&mut flags, fault.clone())?)).1),
            }
        };
        slots.push(job.kernels.faults().iter().zip(damaging).map(slot).collect::<Option<_>>()?);
    }
    Some((flags, slots))
}

impl Runner {
    fn run_list<'a>(&mut self, jobs: impl Iterator<Item = &'a Job>, stream: &StreamState, origin: Origin) {
        jobs.for_each(|job| _ = self.run(job, stream, origin));
    }

    fn gpu(&mut self) -> &mut Gpu {
        self.device.gpu().expect("only a GPU has graphs")
    }

    /// Runs `jobs`, and makes a graph of them if the device can.
    pub(super) fn capture(&mut self, jobs: Vec<Job>, stream: &StreamState, origin: Origin) -> Capture {
        let gpu = self.gpu();
        let (client, own) = (gpu.order.client().clone(), gpu.order.id());
        // One device's preparations would invalidate another's capture.
        static CAPTURING: PerProcess<Lock<()>> = PerProcess::new();
        let (_turn, flags) = (CAPTURING.lock(), lease_flags(gpu, &jobs));
        let is_sound = flags
            .as_ref()
            .is_none_or(|(flags, _)| is_sound(gpu, jobs.iter(), flags) && gpu.order.quiet_collector());
        let Some((flags, slots)) = flags.filter(|_| is_sound && client.graph_prepare().is_ok()) else {
            self.run_list(jobs.iter(), stream, origin);
            return if is_sound { Capture::Refused } else { Capture::Postponed };
        };
        // The run makes the very launches that are captured, so that all are compiled.
        gpu.pass = Some(GraphPass::new(flags));
        let (mut ran, mut inherited) = (true, Vec::new());
        for (job, slots) in jobs.iter().zip(&slots) {
            self.gpu().pass.iter_mut().for_each(|pass| pass.slots.clone_from(slots));
            inherited.push(inherit(job, origin).pending);
            ran &= self.run(job, stream, origin);
        }

        let gpu = self.gpu();
        let flags = gpu.pass.take().unwrap_or_default().flags;
        gpu.flags.arm_graph(&flags);
        // CUDA cannot capture a launch on a buffer that another stream allocated.
        let mut buffers = jobs.iter().flat_map(Job::buffers);
        let is_own = (flags.all() == 0 || gpu.flags.handle(&client, 0).stream == own)
            && buffers.all(|buffer| buffer.state().memory.handle().is_none_or(|handle| handle.stream == own));
        let started = ran && is_own && client.start_capture().is_ok();
        gpu.pass = Some(GraphPass::new(flags));
        let record = |(job, (slots, pending)): (&Job, _)| {
            let mut outcome = Outcome::default();
            (gpu.pass.as_mut()?.slots, outcome.pending) = (slots, pending);
            guarded(job.op, || gpu.launch(job, &mut outcome)).ok()?;
            Some((job.clone(), outcome.pending, outcome.damaging))
        };
        let recorded: Option<Vec<_>> = started
            .then(|| jobs.iter().zip(slots.into_iter().zip(inherited)).map(record).collect())
            .flatten();
        let pass = gpu.pass.take().unwrap_or_default();
        // This also ends a capture that was only prepared.
        match (client.stop_capture(), recorded) {
            (Ok(graph), Some(jobs)) => return Capture::Done(Box::new(Graph { graph, jobs, pass })),
            (Err(error), _) if started => {
                // CubeCL now counts all that the captured launches would have written as lost.
                for job in &jobs {
                    self.record(job, stream, &lost(Outcome::at(origin), Error::device(job.op, &error)));
                }
            }
            _ => {}
        }
        Capture::Refused
    }

    pub(super) fn replay(
        &mut self,
        Graph { graph, jobs, pass }: &Graph,
        stream: &StreamState,
        origin: Origin,
    ) {
        let (gpu, list) = (self.gpu(), jobs.iter().map(|(job, ..)| job));
        if !is_sound(gpu, list.clone(), &pass.flags) || !list.clone().all(|job| gpu.bind_all(job).is_ok()) {
            self.run_list(list, stream, origin);
            return;
        }
        gpu.flags.arm_graph(&pass.flags);
        // SAFETY: `jobs` and `pass` keep every buffer of the graph alive, and `bind_all` has waited for the other stream
        // slots that use them.
        let replayed = catch_panic(|| unsafe { graph.replay() }.map_err(|error| error.to_string())).flatten();
        for (job, pending, damaging) in jobs {
            let mut outcome = inherit(job, origin);
            (outcome.pending, outcome.damaging) = (outcome.pending | pending, *damaging);
            match (&replayed, &self.meter) {
                (Err(reason), _) => outcome = lost(outcome, Error::device(job.op, reason)),
                (Ok(()), Some(meter)) => meter.replayed(job, stream.slot),
                (Ok(()), None) => {}
            }
            self.record(job, stream, &outcome);
        }
    }
}

/// `outcome`, with a failure that spares no output.
fn lost(mut outcome: Outcome, error: Error) -> Outcome {
    (outcome.failure, outcome.damaged_state) = (Some(Failure::new(error)), true);
    outcome
}
