//! Running steps on either kind of device, and keeping track of what failed.

use std::{
    borrow::Cow,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::future::block_on;

#[cfg(feature = "cpu")]
use super::cpu::Cpu;
use super::{
    executor::Executor,
    fence::{Completion, Fence, Signal},
    gpu::Gpu,
    job::Job,
    meter::Meter,
    step::StreamState,
};
use crate::{
    Error, Result,
    buffer::{Access, Buffer, Failure, Origin, Outcome, Region},
    catch_panic,
    error::guarded,
};

pub(super) enum Device {
    #[cfg(feature = "cpu")]
    Cpu(Cpu),
    Gpu(Box<Gpu>),
}

impl Device {
    pub fn executor(&mut self) -> &mut dyn Executor {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu(cpu) => cpu,
            Self::Gpu(gpu) => &mut **gpu,
        }
    }

    pub fn gpu(&mut self) -> Option<&mut Gpu> {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu(_) => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }
}

pub(super) struct Runner {
    pub device: Device,
    pub meter: Option<Meter>,
}

/// What `job` inherits from its inputs.
pub(super) fn inherit(job: &Job, origin: Origin) -> Outcome {
    let mut outcome = Outcome::at(origin);
    job.inputs.iter().for_each(|input| input.buffer.state().errors.pass_on(&input.region, &mut outcome));
    outcome
}

impl Runner {
    /// Makes the work that follows belong to `stream`.
    pub fn switch_to(&mut self, stream: &StreamState) {
        self.device.gpu().into_iter().for_each(|gpu| gpu.switch_to(stream.slot));
    }

    /// Resolves every pending error.
    pub fn resolve(&mut self) {
        self.device.gpu().into_iter().for_each(Gpu::resolve);
    }

    /// Launches a packed job, unless an input has failed, and says whether all went well so far.
    pub fn run(&mut self, job: &Job, stream: &StreamState, origin: Origin) -> bool {
        if self.device.gpu().is_some_and(|gpu| gpu.flags.is_full() && gpu.pass.is_none()) {
            self.resolve();
        }
        let _span = tracing::trace_span!("launch", op = job.op, variant = job.info.variant).entered();
        let mut outcome = inherit(job, origin);
        if outcome.failure.is_none() {
            let timer =
                self.meter.as_mut().map(|meter| meter.start(self.device.gpu().map(|gpu| gpu.order.client())));
            let launched = guarded(job.op, || self.device.executor().launch(job, &mut outcome));
            if let Some((meter, timer)) = self.meter.as_mut().zip(timer) {
                meter.finish(timer, job, stream.slot, launched.as_ref().ok().copied());
            }
            outcome.failure = launched.err().map(Failure::new);
        }
        self.record(job, stream, &outcome);
        outcome.failure.is_none()
    }

    /// Passes `outcome` on to the outputs of `job`, and to the next event of `stream`.
    pub fn record(&mut self, job: &Job, stream: &StreamState, outcome: &Outcome) {
        let mut track =
            |buffer: &Arc<Buffer>| self.device.gpu().into_iter().for_each(|gpu| gpu.flags.track(buffer));
        for Access { buffer, region, is_state, .. } in &job.outputs {
            if buffer.state().errors.record(region, *is_state, outcome) {
                track(buffer);
            }
        }
        if !outcome.is_clean() {
            let summary = stream.summary.lock();
            if summary.state().errors.summarize(outcome) {
                track(&summary);
            }
        }
    }

    /// Runs `jobs` where no event sees them, and gives the first failure that is known by then.
    pub fn run_aside(&mut self, jobs: &[Job], slot: usize) -> Option<Error> {
        let aside = StreamState::new(slot);
        jobs.iter().all(|job| self.run(job, &aside, Origin::default()));
        aside.summary.lock().state().errors.first_error().cloned()
    }

    /// Runs `jobs` unobserved, with the device to themselves, and gives the time that they took.
    pub fn trial_run(&mut self, op: &'static str, jobs: &[Job], slot: usize) -> Result<Duration> {
        self.device.gpu().into_iter().for_each(|gpu| gpu.order.join(0));
        self.sync(op)?;
        let (meter, start) = (self.meter.take(), Instant::now());
        let failure = self.run_aside(jobs, slot);
        self.meter = meter;
        self.sync(op)?;
        failure.map_or(Ok(start.elapsed()), Err)
    }

    /// Waits for the current stream's work.
    pub fn sync(&mut self, op: &'static str) -> Result<()> {
        match self.device.executor().completion() {
            Completion::At(_) => Ok(()),
            Completion::Later(done) => block_on(done).map_err(|error| Error::device(op, error)),
        }
    }

    pub fn signal(&mut self, fence: &Fence, stream: &StreamState) {
        let summary = std::mem::replace(&mut *stream.summary.lock(), Buffer::new(0));
        // The waiter reports a fence that was never signalled.
        let completion = catch_panic(|| self.device.executor().completion());
        *fence.lock() = completion.ok().map(|completion| Signal { summary, completion });
    }

    /// Replaces all of `buffer`, and its errors too. If that fails on the host, the buffer is as it was.
    pub fn write(&mut self, op: &'static str, buffer: &Buffer, contents: Option<Cow<[u8]>>) -> Result<()> {
        let outcome = guarded(op, || self.device.executor().write(op, buffer, contents));
        let (errors, all) = (&mut buffer.state().errors, Region::dense(0..buffer.bytes()));
        match &outcome {
            Ok(()) => _ = errors.record(&all, false, &Outcome::default()),
            Err(Error::OutOfMemory { .. }) => {}
            Err(error) => errors.fail(&all, error.clone()),
        }
        outcome
    }

    /// The error for a read of `access` that comes after all steps below `step`.
    pub fn report(&mut self, access: &Access, step: u64) -> Result<()> {
        if access.buffer.state().errors.is_pending() {
            self.resolve();
        }
        access.buffer.state().errors.report(&access.region, step)
    }
}
