//! A stream's turn at its group's queue: adding steps, and handing them over.

use std::{
    sync::{Arc, MutexGuard, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use super::{
    backlog::{Backlog, Batch, Progress},
    fence::Fence,
    graph::{Capture, Graph},
    group::StreamGroup,
    job::Job,
    meter::{Meter, Observer, Timing},
    runner::Runner,
    step::{Action, Step, StreamState},
};
use crate::{
    Error, Result,
    buffer::{Buffer, Origin},
    error::guarded,
    process::exit,
};

/// A batch for a GPU is submitted when it has this many steps...
const BATCH_STEPS: usize = 64;
/// ...or touches this many bytes, so that the GPU works while the caller queues more.
const BATCH_BYTES: usize = 32 << 20;
/// The most steps that a stream of the CPU queues. A long batch lets many kernels compile side by side.
const CPU_BATCH_STEPS: usize = 1024;

/// A group's queue, locked for one stream. Its errors name the method that locked it.
pub struct Queue<'a> {
    pub(super) op: &'static str,
    pub(super) group: &'a StreamGroup,
    pub(super) stream: &'a Arc<StreamState>,
    /// There is none only while it waits.
    guard: Option<MutexGuard<'a, Backlog>>,
}

impl<'a> Queue<'a> {
    pub(super) fn lock(
        op: &'static str,
        group: &'a StreamGroup,
        stream: &'a Arc<StreamState>,
    ) -> Result<Self> {
        group.generation.check(op)?;
        exit::watch_this_thread();
        Ok(Self { op, group, stream, guard: None })
    }

    pub(super) fn backlog(&mut self) -> &mut Backlog {
        let group = self.group;
        self.guard.get_or_insert_with(|| {
            group.backlog.try_lock().unwrap_or_else(|| {
                group.waiters.fetch_add(1, Relaxed);
                let guard = group.backlog.lock();
                group.waiters.fetch_sub(1, Relaxed);
                group.turns.fetch_add(1, Relaxed);
                guard
            })
        })
    }

    fn unlock(&mut self) {
        let retired = self.guard.take().map(|mut backlog| std::mem::take(&mut backlog.retired));
        drop(retired);
    }

    /// Queues `job`.
    pub fn push(&mut self, job: Job) -> Result<()> {
        let bytes = job.info.cost.bytes;
        self.add(Action::Run(job, None), bytes)
    }

    /// Queues `jobs` as one replay, with no other thread's between them.
    pub fn push_all(&mut self, jobs: impl Iterator<Item = Job>) -> Result<()> {
        let replay = Some(self.backlog().count);
        for job in jobs {
            let (bytes, action) = (job.info.cost.bytes, Action::Run(job, replay));
            // Only the CPU lets go of the lock during a batch.
            if self.group.backend.is_cpu { self.append(action) } else { self.add(action, bytes)? }
        }
        self.make_room()
    }

    /// Makes the jobs that are queued from now on fail with `error`, if they read `buffer`.
    pub fn fail(&mut self, buffer: Arc<Buffer>, error: Error) {
        self.append(Action::Fail(buffer, error));
    }

    pub(super) fn add(&mut self, action: Action, bytes: usize) -> Result<()> {
        self.append(action);
        let backlog = self.backlog();
        backlog.bytes = backlog.bytes.saturating_add(bytes);
        self.make_room()
    }

    fn append(&mut self, action: Action) {
        let stream = self.stream;
        self.backlog().push(stream, action);
    }

    fn make_room(&mut self) -> Result<()> {
        let is_full = match self.group.backend.is_cpu {
            true => self.stream.queued.load(Relaxed) >= CPU_BATCH_STEPS,
            false => self.backlog().steps.len() >= BATCH_STEPS || self.backlog().bytes >= BATCH_BYTES,
        };
        if is_full { self.flush() } else { Ok(()) }
    }

    /// Hands over what is queued, the newest step for certain.
    fn flush(&mut self) -> Result<()> {
        let count = self.backlog().count;
        self.submit(&|step| step.number + 1 == count, |_| Ok(()))
    }

    /// Waits for this stream's work.
    pub fn sync(&mut self) -> Result<()> {
        let (op, stream) = (self.op, self.stream);
        self.submit(&|step| Arc::ptr_eq(&step.stream, stream), |runner| runner.sync(op))
    }

    /// Queues a fence. A GPU gets it at once, so that its waiter needs no turn at this queue.
    pub(super) fn fence(&mut self) -> Arc<Fence> {
        let fence = Arc::new(Fence::default());
        self.append(Action::Signal(fence.clone()));
        if !self.group.backend.is_cpu {
            // The waiter reports a fence that a failed batch never reached.
            let _ = self.flush();
        }
        fence
    }

    /// Hands over what is queued, up to `fence` at least.
    pub(super) fn reach(&mut self, fence: &Arc<Fence>) -> Result<()> {
        self.submit(
            &|step| matches!(&step.action, Action::Signal(other) if Arc::ptr_eq(other, fence)),
            |_| Ok(()),
        )
    }

    /// Resolves every pending error.
    pub(super) fn resolve(&mut self) -> Result<()> {
        self.submit(&|_| false, |runner| {
            runner.resolve();
            Ok(())
        })
    }

    fn next_replay(&mut self) -> Origin {
        let step = self.backlog().next_number();
        Origin { step, replay: Some(step) }
    }

    /// Runs `jobs` as one replay, and makes a graph of them if it can. It is only for a GPU.
    pub fn capture(&mut self, mut jobs: Vec<Job>) -> Result<Capture> {
        self.backlog().load(&mut jobs);
        let (stream, origin) = (self.stream, self.next_replay());
        self.submit(&|_| true, |runner| Ok(runner.capture(jobs, stream, origin)))
    }

    /// Runs `graph`, which this stream captured.
    pub fn replay(&mut self, graph: &Graph) -> Result<()> {
        let (stream, origin) = (self.stream, self.next_replay());
        self.submit(&|_| true, |runner| {
            runner.replay(graph, stream, origin);
            Ok(())
        })
    }

    /// Starts to load or compile the code of `jobs`, if they are for the CPU.
    pub fn preload(&mut self, jobs: &mut [Job]) {
        self.backlog().load(jobs);
    }

    /// Calls `run` once the code of `jobs` is there, and what is queued for their buffers has run.
    fn run_now<T: Send>(
        &mut self,
        jobs: &mut [Job],
        run: impl FnOnce(&mut Runner, &[Job]) -> Result<T> + Send,
    ) -> Result<T> {
        self.preload(jobs);
        let jobs = &*jobs;
        for program in jobs.iter().flat_map(|job| &job.programs).filter(|program| !program.is_ready()) {
            self.unlock();
            program.wait();
        }
        let is_used =
            |buffer| jobs.iter().take(1).flat_map(Job::buffers).any(|own| Arc::as_ptr(own) == buffer);
        self.submit(&|step| step.writes().any(is_used), |runner| run(runner, jobs))
    }

    /// Runs `job`, and gives its failure in place of showing it to events.
    pub fn run_aside(&mut self, job: &mut Job) -> Result<Option<Error>> {
        let slot = self.stream.slot;
        self.run_now(std::slice::from_mut(job), |runner, jobs| Ok(runner.run_aside(jobs, slot)))
    }

    /// Runs `jobs`, which all have the same buffers, where neither events nor an observer see them. It gives the time
    /// that they took.
    pub fn trial_run(&mut self, jobs: &mut [Job]) -> Result<Duration> {
        let (op, slot) = (self.op, self.stream.slot);
        self.run_now(jobs, |runner, jobs| runner.trial_run(op, jobs, slot))
    }

    /// Tells `observer` of every job that is queued from now on, on any stream of the group. It is an error if there
    /// is an observer already.
    pub fn observe(&mut self, observer: Arc<dyn Observer>, timing: Timing) -> Result<()> {
        let op = self.op;
        self.submit(&|_| true, |runner| match &mut runner.meter {
            Some(_) => Err(Error::Argument { op, reason: "this session has counters already".into() }),
            none => {
                *none = Some(Meter::new(observer, timing));
                Ok(())
            }
        })
    }

    /// Hands over what is queued, and returns when the observer knows of all of it. If `is_last`, it is then dropped.
    pub fn inform_observer(&mut self, is_last: bool) -> Result<()> {
        self.submit(&|_| true, |runner| {
            runner.meter.iter_mut().for_each(|meter| meter.settle(0));
            runner.meter.take_if(|_| is_last);
            Ok(())
        })
    }

    /// Whether every job must be launched by itself, to be timed.
    pub fn times_every_job(&mut self) -> bool {
        self.backlog().runner.meter.as_ref().is_some_and(|meter| meter.timing == Timing::Every)
    }

    /// Runs the queued steps, and then `then`. On the CPU some may stay behind, unless they are `needed`; and other
    /// threads get the lock while this one waits for a compile, and between kernels.
    pub(super) fn submit<T: Send>(
        &mut self,
        needed: &(dyn Fn(&Step) -> bool + Sync),
        then: impl FnOnce(&mut Runner) -> Result<T> + Send,
    ) -> Result<T> {
        let (op, group) = (self.op, self.group);
        let batch = Batch { stream: self.stream, end: self.backlog().count, needed, waiters: &group.waiters };
        let (mut then, mut result) = (Some(then), None);
        loop {
            let backlog = self.backlog();
            let span = tracing::debug_span!("batch", cause = op, steps = backlog.steps.len());
            backlog.load_queued();
            let client = backlog.runner.device.executor().client().cloned();
            let mut advance = || {
                let _span = span.enter();
                let progress = backlog.advance(&batch);
                if let Some(then) = then.take_if(|_| matches!(progress, Progress::Done)) {
                    backlog.runner.switch_to(batch.stream);
                    result = Some(guarded(op, || then(&mut backlog.runner)));
                }
                progress
            };
            let progress = match client {
                Some(client) => client.exclusive(advance).map_err(|error| Error::device(op, error))?,
                None => advance(),
            };
            if let Some(result) = result {
                return result;
            }
            let turns = group.turns.load(Relaxed);
            self.unlock();
            match progress {
                Progress::Compiling(program) => program.wait(),
                // The lock is not fair, so this thread stands back until a waiter has had it.
                _ => {
                    while group.waiters.load(Relaxed) > 0 && group.turns.load(Relaxed) == turns {
                        thread::yield_now();
                    }
                }
            }
        }
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        self.unlock();
    }
}
