//! The launch queue: the one place that hands work to CubeCL.
//!
//! Operators are collected on the caller's thread and submitted in batches *on the device's
//! own thread*, while the caller sleeps. That closes three traps at once:
//!
//! - A panic in a backend's compiler is seen, where it would otherwise leave stale data behind.
//! - The calling thread does not choose the stream. CubeCL's streams are per thread, and unordered.
//! - On the CPU, the caller does not spin on a core that the kernels need.
//!
//! On the CPU a batch leaves out the steps that wait for a compile. A caller that needs one of those waits with
//! neither the queue nor the device's thread in its hands, and then submits again.

use std::{ops::Range, sync::Arc, time::Duration};

use cubecl::{client::Client, server::Handle};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    Error, Result, Timing, catch_panic,
    cores::Program,
    exit,
    job::{Job, Swaps},
    lanes::Lanes,
    mark::Mark,
    meter::Meter,
    runner::{Captured, Runner, failed},
    shared::Shared,
    step::{Action, Hazards, Step},
    storage::{Health, Storage},
    stream::Track,
};

/// A batch for a GPU is submitted when it has this many operators...
const BATCH_JOBS: usize = 64;
/// ...or touches this many bytes, so that the GPU works while the caller queues more.
const BATCH_BYTES: usize = 32 << 20;
/// The operators in a batch for the CPU. Nothing overlaps there, and each hand-over costs about
/// 0.2 ms, so this only bounds memory.
const CPU_BATCH_JOBS: usize = 1024;

/// An upload of at most this many bytes waits for the next batch, like an operator.
const SMALL_UPLOAD: usize = 4096;

/// The work of sibling streams, in the order of the calls.
pub(crate) struct Backlog {
    runner: Runner,
    /// Whether a batch must finish before the caller goes on, because they compete for cores.
    synchronous: bool,
    steps: Vec<Step>,
    /// The number of the next step.
    count: u64,
    bytes: usize,
    shared: Shared,
}

/// A backlog, locked for one stream.
pub(crate) struct Queue<'a> {
    backlog: MutexGuard<'a, Backlog>,
    track: &'a Arc<Track>,
}

impl Backlog {
    pub fn new(lanes: Lanes, synchronous: bool, track: Arc<Track>) -> Self {
        let runner = Runner::new(lanes, track);
        Self { runner, synchronous, steps: Vec::new(), count: 0, bytes: 0, shared: Shared::default() }
    }

    /// Runs every step that waits for no compile. Of the others, it gives a program for which the first that is
    /// `needed` waits.
    fn advance(&mut self, needed: impl Fn(&Step) -> bool) -> Option<Arc<Program>> {
        self.bytes = 0;
        let mut steps = std::mem::take(&mut self.steps);
        // All compiles start before the first kernel runs.
        for step in &mut steps {
            if let Action::Run(job) = &mut step.action {
                self.runner.load(job);
            }
        }
        let (mut hazards, mut awaited) = (Hazards::default(), None);
        for step in steps {
            match hazards.delay(&step) {
                Some(program) => {
                    awaited = awaited.or(needed(&step).then_some(program));
                    self.steps.push(step);
                }
                None => self.run(step),
            }
        }
        awaited
    }

    fn run(&mut self, Step { track, action, .. }: Step) {
        let runner = &mut self.runner;
        runner.switch_to(&track);
        match action {
            Action::Run(job) => _ = runner.run(job),
            Action::Upload(storage, contents) => {
                storage.health().failure = runner.allocate(&storage, Some(contents)).err();
            }
            Action::Write(storage, contents) => {
                let failure = runner.write(&storage, contents).err();
                *storage.health() = Health { failure, suspects: 0 };
            }
            Action::Revoke(storage, error) => storage.health().failure = Some(error),
            Action::Follow(lane) => runner.lanes.follow(lane),
            Action::Pass(mark) => {
                let summary = std::mem::replace(&mut runner.summary, Storage::new(0));
                // The waiter reports a mark that was never passed.
                let _ = catch_panic(|| mark.pass(runner.client(), self.synchronous, summary));
            }
        }
    }
}

impl<'a> Queue<'a> {
    pub fn lock(backlog: &'a Mutex<Backlog>, track: &'a Arc<Track>) -> Self {
        exit::watch_this_thread();
        Self { backlog: backlog.lock(), track }
    }

    /// The client of this stream.
    pub fn client(&self) -> Client {
        self.backlog.runner.lanes.client_of(self.track.lane).clone()
    }

    /// Puts what this stream queues from now on after what `lane` has so far.
    pub fn follow(&mut self, lane: usize) -> Result<()> {
        self.add("wait", Action::Follow(lane), 0)
    }

    pub fn push(&mut self, job: Job) -> Result<()> {
        let bytes = job.effect.note.cost.bytes;
        self.add(job.effect.op, Action::Run(job), bytes)
    }

    /// Queues `jobs`, with no other thread's between them.
    pub fn push_all(&mut self, jobs: Vec<Job>) -> Result<()> {
        if !self.backlog.synchronous {
            return jobs.into_iter().try_for_each(|job| self.push(job));
        }
        jobs.into_iter().for_each(|job| self.append(Action::Run(job)));
        self.make_room("replay")
    }

    fn add(&mut self, op: &'static str, action: Action, bytes: usize) -> Result<()> {
        self.append(action);
        self.backlog.bytes = self.backlog.bytes.saturating_add(bytes);
        self.make_room(op)
    }

    fn append(&mut self, action: Action) {
        let backlog = &mut *self.backlog;
        backlog.steps.push(Step { number: backlog.count, track: self.track.clone(), action });
        backlog.count += 1;
    }

    fn make_room(&mut self, op: &'static str) -> Result<()> {
        let Backlog { synchronous, steps, bytes, .. } = &*self.backlog;
        let full = match synchronous {
            true => steps.len() >= CPU_BATCH_JOBS,
            false => steps.len() >= BATCH_JOBS || *bytes >= BATCH_BYTES,
        };
        if full { self.flush(op) } else { Ok(()) }
    }

    /// [`Runner::capture`], after what is queued.
    pub fn capture(&mut self, jobs: Vec<Job>, twins: Vec<Job>) -> Result<Option<Captured>> {
        self.submit("replay", all, |runner| Ok(runner.capture(jobs, twins)))
    }

    /// [`Runner::replay`], after what is queued.
    pub fn replay(&mut self, captured: &Captured) -> Result<()> {
        self.submit("replay", all, |runner| {
            runner.replay(captured);
            Ok(())
        })
    }

    /// Queues a mark. A GPU gets it at once, so that its waiter needs no turn at this queue.
    pub fn mark(&mut self) -> Arc<Mark> {
        let mark = Arc::new(Mark::default());
        self.append(Action::Pass(mark.clone()));
        if !self.backlog.synchronous {
            // The waiter reports a mark that a failed batch never passed.
            let _ = self.flush("event");
        }
        mark
    }

    /// Hands over what is queued, up to `mark` at least.
    pub fn reach(&mut self, mark: &Mark) -> Result<()> {
        let is_it = |step: &Step| matches!(&step.action, Action::Pass(other) if std::ptr::eq(&**other, mark));
        self.submit("event", is_it, |_| Ok(()))
    }

    /// Makes the jobs that are queued from now on fail with `error`, if they use `storage`.
    pub fn revoke(&mut self, storage: Arc<Storage>, error: Error) {
        self.append(Action::Revoke(storage, error));
    }

    /// Runs `job`, and gives its failure in place of showing it to events.
    pub fn aside(&mut self, job: Job) -> Result<Option<Error>> {
        let (op, inputs) = (job.effect.op, job.effect.inputs.clone());
        let jobs = self.compile(op, vec![job])?;
        let run = |runner: &mut Runner| jobs.into_iter().all(|job| runner.run(job));
        self.submit(op, writing(&inputs), |runner| Ok(runner.aside(run).1))
    }

    /// [`Runner::rehearse`] with the buffers of `swaps`, after what is queued for those.
    pub fn rehearse(&mut self, op: &'static str, jobs: Vec<Job>, swaps: &Swaps) -> Result<Duration> {
        let jobs: Vec<_> = self.compile(op, jobs)?.into_iter().map(|job| job.on(swaps)).collect();
        let buffers: Vec<_> = jobs.iter().take(1).flat_map(|job| job.effect.buffers().cloned()).collect();
        self.submit(op, writing(&buffers), |runner| runner.rehearse(op, jobs))
    }

    /// [`Runner::load`] for each of `jobs`.
    pub fn load(&mut self, op: &'static str, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
        if !self.backlog.runner.packs {
            return Ok(jobs);
        }
        self.submit(op, none, |runner| {
            jobs.iter_mut().for_each(|job| runner.load(job));
            Ok(jobs)
        })
    }

    /// Like [`load`](Self::load), and waits for them.
    fn compile(&mut self, op: &'static str, jobs: Vec<Job>) -> Result<Vec<Job>> {
        let jobs = self.load(op, jobs)?;
        while let Some(program) = jobs.iter().find_map(|job| job.kernels.unloaded()) {
            MutexGuard::unlocked(&mut self.backlog, || program.wait());
        }
        Ok(jobs)
    }

    /// Calls `change` on the device's thread, after what is queued.
    pub fn with_meter(&mut self, change: impl FnOnce(&mut Option<Meter>) -> Result<()> + Send) -> Result<()> {
        self.submit("counters", all, |runner| change(&mut runner.meter))
    }

    /// Whether every job must be launched by itself, to be timed.
    pub fn times_every_job(&self) -> bool {
        self.backlog.runner.meter.as_ref().is_some_and(|meter| meter.timing == Timing::Every)
    }

    /// Hands over what is queued, the newest step for certain.
    fn flush(&mut self, op: &'static str) -> Result<()> {
        let count = self.backlog.count;
        self.submit(op, |step| step.number + 1 == count, |_| Ok(()))
    }

    /// Clears or fails every suspect.
    pub fn settle(&mut self, op: &'static str) -> Result<()> {
        self.submit(op, none, |runner| {
            runner.resolve_faults();
            Ok(())
        })
    }

    /// Gives a new `storage` its memory, with `contents` if there are any.
    pub fn allocate(&mut self, storage: &Arc<Storage>, contents: Option<Vec<u8>>) -> Result<()> {
        match contents {
            Some(contents) if contents.len() <= SMALL_UPLOAD => {
                self.add("tensor", Action::Upload(storage.clone(), contents), storage.bytes)
            }
            _ => self.submit("tensor", none, |runner| runner.allocate(storage, contents)),
        }
    }

    /// Queues new `contents` for all of `storage`.
    pub fn write(&mut self, storage: &Arc<Storage>, contents: Vec<u8>) -> Result<()> {
        if contents.len() <= SMALL_UPLOAD {
            return self.add("write", Action::Write(storage.clone(), contents), storage.bytes);
        }
        self.append(Action::Write(storage.clone(), contents));
        self.flush("write")
    }

    /// The storage of `handle`, which is a whole allocation. Its first `used` bytes may hold elements.
    pub fn import(&mut self, handle: Handle, used: usize) -> Arc<Storage> {
        let storage = self.backlog.shared.storage(&handle, || Storage::of(handle.clone()));
        storage.share(used);
        storage
    }

    /// Hands over what is queued, and gives the buffer of `storage` or its failure.
    pub fn export(&mut self, storage: &Arc<Storage>) -> Result<Handle> {
        let is_settled = self.backlog.steps.is_empty() && !self.backlog.runner.lanes.are_several();
        if !is_settled || storage.handle().is_none() || storage.health().suspects != 0 {
            self.submit("export", all, |runner| runner.export(storage))?;
        }
        if let Some(failure) = &storage.health().failure {
            return Err(failure.clone());
        }
        let handle = storage.bound();
        self.backlog.shared.storage(&handle, || storage.clone());
        storage.share(0);
        Ok(handle)
    }

    /// Waits for this stream's work.
    pub fn sync(&mut self) -> Result<()> {
        self.submit("sync", on(self.track), |runner| runner.sync("sync"))
    }

    /// Waits for this stream's work and for all that writes `storage`, and gives the failure of that.
    pub fn wait(&mut self, storage: &Arc<Storage>) -> Result<()> {
        let (is_own, writes) = (on(self.track), writing(std::slice::from_ref(storage)));
        let wait = |runner: &mut Runner| runner.read::<u8>(storage, 0..0).and_then(|_| runner.sync("wait"));
        self.submit("wait", |step| is_own(step) || writes(step), wait)
    }

    /// Runs what is queued, and gives the address of `storage` if that is in the host's memory.
    pub fn address(&mut self, storage: &Arc<Storage>) -> Result<Option<usize>> {
        let Some(cores) = self.backlog.runner.cores else { return Ok(None) };
        self.submit("read", all, |runner| {
            runner.read::<u8>(storage, 0..0)?;
            cores.address(runner.client(), storage).map(Some).map_err(|reason| failed("read", reason))
        })
    }

    /// [`Runner::read`], after what is queued for `storage`.
    pub fn read<T: bytemuck::Pod + Send>(
        &mut self,
        storage: &Arc<Storage>,
        span: Range<usize>,
    ) -> Result<Vec<T>> {
        self.submit("read", writing(std::slice::from_ref(storage)), |runner| runner.read(storage, span))
    }

    /// Runs the queued steps and then `then`, on the device's thread. Steps that wait for a compile may stay
    /// behind, unless they are `needed`.
    fn submit<T: Send + 'static>(
        &mut self,
        op: &'static str,
        needed: impl Fn(&Step) -> bool + Sync,
        then: impl FnOnce(&mut Runner) -> Result<T> + Send,
    ) -> Result<T> {
        let (client, track, count) = (self.backlog.runner.client().clone(), self.track, self.backlog.count);
        let mut then = Some(then);
        loop {
            let backlog = &mut *self.backlog;
            let span = tracing::debug_span!("batch", cause = op, steps = backlog.steps.len());
            let batch = || {
                let _span = span.enter();
                if let Some(program) = backlog.advance(|step| step.number < count && needed(step)) {
                    return Err(program);
                }
                backlog.runner.switch_to(track);
                let result = then.take().expect("the loop ends with its call")(&mut backlog.runner);
                let flushed = if backlog.synchronous { backlog.runner.client().flush() } else { Ok(()) };
                Ok(flushed.map_err(|error| failed(op, error)).and(result))
            };
            match client.exclusive(batch).map_err(|error| failed(op, error))? {
                Ok(result) => return result,
                Err(program) => MutexGuard::unlocked(&mut self.backlog, || program.wait()),
            }
        }
    }
}

fn all(_: &Step) -> bool {
    true
}

fn none(_: &Step) -> bool {
    false
}

fn on(track: &Arc<Track>) -> impl Fn(&Step) -> bool {
    |step| Arc::ptr_eq(&step.track, track)
}

fn writing(buffers: &[Arc<Storage>]) -> impl Fn(&Step) -> bool {
    |step| step.writes().iter().any(|written| buffers.iter().any(|buffer| Arc::ptr_eq(buffer, written)))
}
