//! The launch queue: the one place that hands work to CubeCL.
//!
//! Operators are collected on the caller's thread and submitted in batches *on the device's
//! own thread*, while the caller sleeps. That closes three traps at once:
//!
//! - A panic in a backend's compiler is seen, where it would otherwise leave stale data behind.
//! - The calling thread does not choose the stream. CubeCL's streams are per thread, and unordered.
//! - On the CPU, the caller does not spin on a core that the kernels need.

use std::{ops::Range, sync::Arc, time::Duration};

use cubecl::{client::Client, server::Handle};

use crate::{
    Error, Result, Timing, catch_panic,
    job::{Job, Kernels},
    lanes::Lanes,
    mark::Mark,
    meter::Meter,
    runner::{Captured, Runner, failed},
    shared::Shared,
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

enum Step {
    Run(Job),
    Upload(Arc<Storage>, Vec<u8>),
    /// Replaces all of a buffer.
    Write(Arc<Storage>, Vec<u8>),
    Pass(Arc<Mark>),
    /// Fails a buffer from here on.
    Revoke(Arc<Storage>, Error),
    /// The steps from here on belong to this stream.
    Switch(Arc<Track>),
    /// The stream waits for what this lane has so far.
    Follow(usize),
}

pub(crate) struct Queue {
    runner: Runner,
    /// The stream of the last step.
    track: Arc<Track>,
    /// Whether a batch must finish before the caller goes on, because they compete for cores.
    synchronous: bool,
    steps: Vec<Step>,
    bytes: usize,
    shared: Shared,
}

impl Queue {
    pub fn new(lanes: Lanes, synchronous: bool, track: Arc<Track>) -> Self {
        let runner = Runner::new(lanes, track.clone());
        Self { runner, track, synchronous, steps: Vec::new(), bytes: 0, shared: Shared::default() }
    }

    /// The client of the current stream.
    pub fn client(&self) -> Client {
        self.runner.lanes.client_of(self.track.lane).clone()
    }

    /// Makes what is queued from now on belong to `track`.
    pub fn switch_to(&mut self, track: &Arc<Track>) {
        if !Arc::ptr_eq(&self.track, track) {
            self.track = track.clone();
            self.steps.push(Step::Switch(track.clone()));
        }
    }

    /// Puts what this stream queues from now on after what `lane` has so far.
    pub fn follow(&mut self, lane: usize) -> Result<()> {
        self.add("wait", Step::Follow(lane), 0)
    }

    pub fn push(&mut self, job: Job) -> Result<()> {
        let bytes = job.effect.note.cost.bytes;
        self.add(job.effect.op, Step::Run(job), bytes)
    }

    fn add(&mut self, op: &'static str, step: Step, bytes: usize) -> Result<()> {
        self.steps.push(step);
        self.bytes = self.bytes.saturating_add(bytes);
        let full = match self.synchronous {
            true => self.steps.len() >= CPU_BATCH_JOBS,
            false => self.steps.len() >= BATCH_JOBS || self.bytes >= BATCH_BYTES,
        };
        if full { self.flush(op) } else { Ok(()) }
    }

    /// [`Runner::capture`], after what is queued.
    pub fn capture(&mut self, jobs: Vec<Job>, twins: Vec<Job>) -> Result<Option<Captured>> {
        self.submit("replay", |runner| Ok(runner.capture(jobs, twins)))
    }

    /// [`Runner::replay`], after what is queued.
    pub fn replay(&mut self, captured: &Captured) -> Result<()> {
        self.submit("replay", |runner| {
            runner.replay(captured);
            Ok(())
        })
    }

    /// Queues a mark. A GPU gets it at once, so that its waiter needs no turn at this queue.
    pub fn mark(&mut self) -> Arc<Mark> {
        let mark = Arc::new(Mark::default());
        self.steps.push(Step::Pass(mark.clone()));
        if !self.synchronous {
            // The waiter reports a mark that a failed batch never passed.
            let _ = self.flush("event");
        }
        mark
    }

    /// Makes the jobs that are queued from now on fail with `error`, if they use `storage`.
    pub fn revoke(&mut self, storage: Arc<Storage>, error: Error) {
        self.steps.push(Step::Revoke(storage, error));
    }

    /// Runs `job`, and gives its failure in place of showing it to events.
    pub fn aside(&mut self, job: Job) -> Result<Option<Error>> {
        self.submit(job.effect.op, |runner| Ok(runner.aside(|runner| runner.run(job)).1))
    }

    /// [`Runner::rehearse`], after what is queued.
    pub fn rehearse(&mut self, op: &'static str, jobs: Vec<Job>) -> Result<Duration> {
        self.submit(op, |runner| runner.rehearse(op, jobs))
    }

    /// Calls `change` on the device's thread, after what is queued.
    pub fn with_meter(&mut self, change: impl FnOnce(&mut Option<Meter>) -> Result<()> + Send) -> Result<()> {
        self.submit("counters", |runner| change(&mut runner.meter))
    }

    /// Whether every job must be launched by itself, to be timed.
    pub fn times_every_job(&self) -> bool {
        self.runner.meter.as_ref().is_some_and(|meter| meter.timing == Timing::Every)
    }

    /// Hands over what is queued.
    pub fn flush(&mut self, op: &'static str) -> Result<()> {
        self.submit(op, |_| Ok(()))
    }

    /// Hands over what is queued, and clears or fails every suspect.
    pub fn settle(&mut self, op: &'static str) -> Result<()> {
        self.submit(op, |runner| {
            runner.resolve_faults();
            Ok(())
        })
    }

    /// Gives `storage` its memory, with `contents` if there are any.
    pub fn allocate(&mut self, storage: &Arc<Storage>, contents: Option<Vec<u8>>) -> Result<()> {
        match contents {
            Some(contents) if contents.len() <= SMALL_UPLOAD => {
                self.add("tensor", Step::Upload(storage.clone(), contents), storage.bytes)
            }
            _ => self.submit("tensor", |runner| runner.allocate(storage, contents)),
        }
    }

    /// Queues new `contents` for all of `storage`.
    pub fn write(&mut self, storage: &Arc<Storage>, contents: Vec<u8>) -> Result<()> {
        let is_small = contents.len() <= SMALL_UPLOAD;
        self.add("write", Step::Write(storage.clone(), contents), storage.bytes)?;
        if is_small { Ok(()) } else { self.flush("write") }
    }

    /// The storage of `handle`, which is a whole allocation. Its first `used` bytes may hold elements.
    pub fn import(&mut self, handle: Handle, used: usize) -> Arc<Storage> {
        let storage = self.shared.storage(&handle, || Storage::of(handle.clone()));
        storage.share(used);
        storage
    }

    /// Hands over what is queued, and gives the buffer of `storage` or its failure.
    pub fn export(&mut self, storage: &Arc<Storage>) -> Result<Handle> {
        let is_settled = self.steps.is_empty() && !self.runner.lanes.are_several();
        if !is_settled || storage.handle().is_none() || storage.health().suspects != 0 {
            self.submit("export", |runner| runner.export(storage))?;
        }
        if let Some(failure) = &storage.health().failure {
            return Err(failure.clone());
        }
        let handle = storage.bound();
        self.shared.storage(&handle, || storage.clone());
        storage.share(0);
        Ok(handle)
    }

    /// Waits for this stream's work.
    pub fn sync(&mut self) -> Result<()> {
        self.submit("sync", |runner| runner.sync("sync"))
    }

    /// Waits for this stream's work and for all that writes `storage`, and gives the failure of that.
    pub fn wait(&mut self, storage: &Arc<Storage>) -> Result<()> {
        self.submit("wait", |runner| runner.read::<u8>(storage, 0..0).and_then(|_| runner.sync("wait")))
    }

    /// Runs what is queued, and gives the address of `storage` if that is in the host's memory.
    pub fn address(&mut self, storage: &Arc<Storage>) -> Result<Option<usize>> {
        let Some(cores) = self.runner.cores else { return Ok(None) };
        self.submit("read", |runner| {
            runner.read::<u8>(storage, 0..0)?;
            cores.address(runner.client(), storage).map(Some).map_err(|reason| failed("read", reason))
        })
    }

    /// [`Runner::read`], after what is queued.
    pub fn read<T: bytemuck::Pod + Send>(
        &mut self,
        storage: &Arc<Storage>,
        span: Range<usize>,
    ) -> Result<Vec<T>> {
        self.submit("read", |runner| runner.read(storage, span))
    }

    /// Runs the queued jobs and then `then`, on the device's thread.
    fn submit<T: Send + 'static>(
        &mut self,
        op: &'static str,
        then: impl FnOnce(&mut Runner) -> Result<T> + Send,
    ) -> Result<T> {
        let client = self.runner.client().clone();
        let span = tracing::debug_span!("batch", cause = op, steps = self.steps.len());
        let batch = || {
            let _span = span.enter();
            self.bytes = 0;
            // An observer is told of each compile by the call that needs it.
            if let (Some(cores), None) = (self.runner.cores, &self.runner.meter) {
                cores.compile(self.steps.iter().flat_map(|step| match step {
                    Step::Run(Job { kernels: Kernels::Packed(packed), .. }) => &packed.all[..],
                    _ => &[],
                }));
            }
            for step in std::mem::take(&mut self.steps) {
                match step {
                    Step::Run(job) => {
                        self.runner.run(job);
                    }
                    Step::Upload(storage, contents) => {
                        storage.health().failure = self.runner.allocate(&storage, Some(contents)).err();
                    }
                    Step::Write(storage, contents) => {
                        let failure = self.runner.write(&storage, contents).err();
                        *storage.health() = Health { failure, suspects: 0 };
                    }
                    Step::Revoke(storage, error) => storage.health().failure = Some(error),
                    Step::Switch(track) => {
                        // A stream's work must not wait for that stream's next batch.
                        let _ = self.runner.client().flush();
                        self.runner.switch_to(track);
                    }
                    Step::Follow(lane) => self.runner.lanes.follow(lane),
                    Step::Pass(mark) => {
                        let summary = std::mem::replace(&mut self.runner.summary, Storage::new(0));
                        // The waiter reports a mark that was never passed.
                        let _ = catch_panic(|| mark.pass(self.runner.client(), self.synchronous, summary));
                    }
                }
            }
            let result = then(&mut self.runner);
            if self.synchronous {
                self.runner.client().flush().map_err(|error| failed(op, error))?;
            }
            result
        };
        client.exclusive(batch).map_err(|error| failed(op, error))?
    }
}
