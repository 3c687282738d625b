//! The launch queue: the one place that hands work to CubeCL.
//!
//! Operators are collected on the caller's thread and submitted in batches *on the device's
//! own thread*, while the caller sleeps. That closes three traps at once:
//!
//! - A panic in a backend's compiler is seen, where it would otherwise leave stale data behind.
//! - Everything runs on one stream. CubeCL's streams are per thread, and unordered.
//! - On the CPU, the caller and the device's thread do not spin on the cores that the kernels need.

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

use cubecl::client::Client;
use cubecl_environment::stream::StreamId;

use crate::{
    Element, Error, Result, catch_panic,
    event::Events,
    faults::{Faults, Slots},
    mark::Mark,
    storage::{GRANULE, Health, Storage},
};

/// A batch for a GPU is submitted when it has this many operators...
const BATCH_JOBS: usize = 64;
/// ...or touches this many bytes, so that the GPU works while the caller queues more.
const BATCH_BYTES: usize = 32 << 20;
/// The operators in a batch for the CPU. Nothing overlaps there, and each hand-over costs about
/// 0.2 ms, so this only bounds memory.
const CPU_BATCH_JOBS: usize = 1024;

/// All sessions share one stream, and so one memory pool for each device.
static STREAM: LazyLock<StreamId> = LazyLock::new(StreamId::allocate);

pub(crate) type Kernel = Box<dyn FnOnce(&Client) + Send>;

/// One operator call.
pub(crate) struct Job {
    pub op: &'static str,
    pub inputs: Vec<Arc<Storage>>,
    pub outputs: Vec<Arc<Storage>>,
    /// Whether it writes every element of `outputs`, so that an earlier failure there is void.
    pub overwrites: bool,
    pub scratch: Option<Arc<Storage>>,
    pub faults: Slots,
    pub kernels: Vec<Kernel>,
}

enum Step {
    Run(Job),
    Pass(Arc<Mark>),
    /// Fails a buffer from here on.
    Revoke(Arc<Storage>, Error),
}

pub(crate) struct Queue {
    client: Client,
    /// Whether a batch must finish before the caller goes on, because they compete for cores.
    synchronous: bool,
    steps: Vec<Step>,
    bytes: usize,
    /// An empty buffer that gathers the health of every job since the last mark.
    summary: Arc<Storage>,
    pub faults: Faults,
    pub events: Events,
}

impl Queue {
    pub fn new(client: Client, synchronous: bool) -> Self {
        let (summary, faults, events) = (Storage::new(0), Faults::new(), Events::default());
        Self { client, synchronous, steps: Vec::new(), bytes: 0, summary, faults, events }
    }

    /// Queues a job that touches `bytes` of memory.
    pub fn push(&mut self, job: Job, bytes: usize) -> Result<()> {
        let op = job.op;
        self.steps.push(Step::Run(job));
        self.bytes = self.bytes.saturating_add(bytes);
        let full = match self.synchronous {
            true => self.steps.len() >= CPU_BATCH_JOBS,
            false => self.steps.len() >= BATCH_JOBS || self.bytes >= BATCH_BYTES,
        };
        if self.faults.is_full() {
            self.settle(op)
        } else if full {
            self.flush(op)
        } else {
            Ok(())
        }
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

    /// Runs the jobs that `push` queues, and gives a failure of theirs in place of showing it to events.
    pub fn aside(
        &mut self,
        op: &'static str,
        push: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<Error>> {
        self.flush(op)?;
        let kept = std::mem::replace(&mut self.summary, Storage::new(0));
        let ran = push(self).and_then(|()| self.flush(op));
        let summary = std::mem::replace(&mut self.summary, kept);
        ran.map(|()| summary.health().failure.clone())
    }

    /// Hands over what is queued.
    pub fn flush(&mut self, op: &'static str) -> Result<()> {
        self.submit(op, |_| Ok(()))
    }

    /// Hands over what is queued, and clears or fails every suspect.
    pub fn settle(&mut self, op: &'static str) -> Result<()> {
        self.submit(op, |queue| {
            queue.resolve_faults();
            Ok(())
        })
    }

    /// Gives `storage` its memory now, with `contents` if there are any.
    pub fn allocate(&mut self, storage: &Storage, contents: Option<Vec<u8>>) -> Result<()> {
        self.submit("tensor", |queue| {
            let handle = storage.allocate_lasting(&queue.client, contents);
            queue.client.check([handle]).map_err(|error| failed("tensor", error))
        })
    }

    /// Waits for all queued work.
    pub fn sync(&mut self) -> Result<()> {
        self.submit("sync", |queue| {
            cubecl::future::block_on(queue.client.sync()).map_err(|error| failed("sync", error))
        })
    }

    /// The elements of `storage` in `span`, or the failure that kept them from being written.
    pub fn read<T: Element>(&mut self, storage: &Storage, span: Range<usize>) -> Result<Vec<T>> {
        self.submit("read", |queue| {
            queue.resolve_faults();
            if let Some(failure) = &storage.health().failure {
                return Err(failure.clone());
            }
            download(&queue.client, storage, span)
        })
    }

    fn resolve_faults(&mut self) {
        let client = &self.client;
        self.faults.prepare(client);
        self.faults.resolve(|flags| download(client, flags, 0..flags.bytes / size_of::<u32>()));
    }

    /// Runs the queued jobs and then `then`, on the device's thread.
    fn submit<T: Send + 'static>(
        &mut self,
        op: &'static str,
        then: impl FnOnce(&mut Self) -> Result<T> + Send,
    ) -> Result<T> {
        let client = self.client.clone();
        let batch = || {
            self.bytes = 0;
            for step in std::mem::take(&mut self.steps) {
                match step {
                    Step::Run(job) => self.run(job),
                    Step::Revoke(storage, error) => storage.health().failure = Some(error),
                    Step::Pass(mark) => {
                        let summary = std::mem::replace(&mut self.summary, Storage::new(0));
                        mark.pass(&self.client, self.synchronous, summary);
                    }
                }
            }
            let result = then(self);
            if self.synchronous {
                self.client.flush().map_err(|error| failed(op, error))?;
            }
            result
        };
        STREAM.executes(|| client.exclusive(batch)).map_err(|error| failed(op, error))?
    }

    /// Launches a job's kernels, unless an input has failed, and records the outcome on its outputs.
    fn run(&mut self, job: Job) {
        let Job { op, inputs, outputs, overwrites, scratch, faults, kernels } = job;
        let mut health = Health { failure: None, suspects: faults };
        for input in &inputs {
            health.merge(&input.health());
        }
        if !overwrites {
            outputs.iter().for_each(|output| health.merge(&output.health()));
        }
        if health.failure.is_none() {
            let client = &self.client;
            let launch = || {
                if faults != 0 {
                    self.faults.prepare(client);
                }
                for storage in inputs.iter().chain(&scratch) {
                    storage.allocate(client);
                }
                let handles: Vec<_> = outputs.iter().map(|output| output.allocate(client)).collect();
                // A later launch would wipe CubeCL's record of a failure, so each is checked.
                kernels.into_iter().try_for_each(|kernel| {
                    kernel(client);
                    client.check(handles.iter().copied()).map_err(|error| error.to_string())
                })
            };
            health.failure = catch_panic(launch).flatten().err().map(|error| failed(op, error));
        }
        if health.suspects != 0 {
            outputs.iter().for_each(|output| self.faults.track(output));
            if self.summary.health().suspects == 0 {
                self.faults.track(&self.summary);
            }
        }
        self.summary.health().merge(&health);
        outputs.iter().for_each(|output| output.health().clone_from(&health));
    }
}

fn download<T: bytemuck::Pod>(client: &Client, storage: &Storage, span: Range<usize>) -> Result<Vec<T>> {
    if span.is_empty() {
        return Ok(Vec::new());
    }
    let (start, end) = (span.start * size_of::<T>(), span.end * size_of::<T>());
    let skipped = start / GRANULE * GRANULE;
    let unread = storage.padded_bytes() - end.next_multiple_of(GRANULE);
    let handle = storage.allocate(client).clone();
    let handle = handle.offset_start(skipped as u64).offset_end(unread as u64);
    let bytes = client.read_one(handle).map_err(|error| failed("read", error))?;
    // On the CPU `bytes` is the live buffer, so it is copied before any other launch.
    Ok(bytemuck::pod_collect_to_vec(&bytes[start - skipped..end - skipped]))
}

pub(crate) fn failed(op: &'static str, reason: impl ToString) -> Error {
    Error::Device { op, reason: reason.to_string() }
}
