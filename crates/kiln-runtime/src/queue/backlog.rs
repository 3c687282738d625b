//! The queued steps of a stream group, and working them off.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    job::{Job, Kernels},
    runner::Runner,
    step::{Action, Hazards, Step, StreamState, select},
};
use crate::{
    buffer::{Buffer, Origin, Region},
    cpu::Program,
    cubecl::Packers,
};

/// How long the CPU works on a batch while other threads may be waiting, if its kernels are shorter.
const TIME_SLICE: Duration = Duration::from_micros(200);

/// The same on CubeCL's thread, which serves other sessions too, and does not say when they wait. Each turn there wakes two
/// threads, on cores that the kernels are using.
const LENT_TIME_SLICE: Duration = Duration::from_millis(50);

/// The work of sibling streams, in the order of the calls.
pub(super) struct Backlog {
    pub runner: Runner,
    packers: Arc<Packers>,
    pub steps: VecDeque<Step>,
    /// The number of the next step.
    pub count: u64,
    /// The number of the first step whose code has not been asked for.
    loaded: u64,
    /// The bytes that the steps since the last batch touch.
    pub bytes: usize,
    /// Buffers of finished steps whose owners' `drop` must run outside the lock.
    pub retired: Vec<Buffer>,
}

/// What a caller asks of a batch.
pub(super) struct Batch<'a> {
    pub stream: &'a Arc<StreamState>,
    /// The number of the first step that came after the call.
    pub end: u64,
    /// The steps that must run even if that takes a compile.
    pub needed: &'a (dyn Fn(&Step) -> bool + Sync),
    /// The number of threads that wait for the queue's lock.
    pub waiters: &'a AtomicUsize,
}

pub(super) enum Progress {
    Done,
    /// A step that is needed waits for this.
    Compiling(Arc<Program>),
    /// Others should get a turn.
    Paused,
}

impl Backlog {
    pub fn new(runner: Runner, packers: Arc<Packers>) -> Self {
        Self { runner, packers, steps: VecDeque::new(), count: 0, loaded: 0, bytes: 0, retired: Vec::new() }
    }

    /// Takes the number of a step.
    pub fn next_number(&mut self) -> u64 {
        self.count += 1;
        self.count - 1
    }

    pub fn push(&mut self, stream: &Arc<StreamState>, action: Action) {
        let number = self.next_number();
        stream.queued.fetch_add(1, Relaxed);
        self.steps.push_back(Step { number, stream: stream.clone(), action });
    }

    /// Packs `jobs`, and starts to load their code.
    pub fn load(&mut self, jobs: &mut [Job]) {
        Kernels::pack(jobs.iter().map(|job| &*job.kernels), &self.packers);
        jobs.iter_mut().for_each(|job| self.runner.device.executor().load(job));
    }

    /// The same for the queued jobs. So all their compiles start before the first kernel runs.
    pub fn load_queued(&mut self) {
        let first = self.steps.partition_point(|step| step.number < self.loaded);
        let kernels = self.steps.range(first..).filter_map(|step| match &step.action {
            Action::Run(job, _) => Some(&*job.kernels),
            _ => None,
        });
        Kernels::pack(kernels, &self.packers);
        for step in self.steps.range_mut(first..) {
            if let Action::Run(job, _) = &mut step.action {
                self.runner.device.executor().load(job);
            }
        }
        self.loaded = self.count;
    }

    /// Runs loaded steps. A GPU gets all. The CPU runs those of the batch's stream and those that are needed, with
    /// what they depend on, but for any that wait for a compile.
    pub fn advance(&mut self, batch: &Batch) -> Progress {
        self.bytes = 0;
        let is_cpu = self.runner.device.gpu().map(|gpu| gpu.begin_batch()).is_none();
        let (is_lent, start) = (self.runner.device.executor().client().is_some(), Instant::now());
        let is_own = |step: &Step| Arc::ptr_eq(&step.stream, batch.stream);
        let selected = (is_cpu && batch.stream.queued.load(Relaxed) < self.steps.len()).then(|| {
            select(&self.steps, |step| step.number < batch.end && (is_own(step) || (batch.needed)(step)))
        });

        let (mut hazards, mut left, mut progress) = (Hazards::default(), Vec::new(), Progress::Done);
        for at in 0.. {
            let Some(step) = self.steps.pop_front_if(|step| step.number < batch.end) else { break };
            if selected.as_ref().is_some_and(|selected| !selected[at]) {
                left.push(step);
            } else if let Some(program) = hazards.delay(&step) {
                if matches!(progress, Progress::Done) && (batch.needed)(&step) {
                    progress = Progress::Compiling(program);
                }
                left.push(step);
            } else {
                self.run(step);
                let slice = (batch.waiters.load(Relaxed) > 0)
                    .then_some(TIME_SLICE)
                    .or(is_lent.then_some(LENT_TIME_SLICE));
                if is_cpu && slice.is_some_and(|slice| start.elapsed() > slice) {
                    progress = Progress::Paused;
                    break;
                }
            }
        }
        left.into_iter().rev().for_each(|step| self.steps.push_front(step));
        progress
    }

    fn run(&mut self, Step { number, stream, action }: Step) {
        let runner = &mut self.runner;
        runner.switch_to(&stream);
        stream.queued.fetch_sub(1, Relaxed);
        let fail =
            |buffer: &Buffer, error| buffer.state().errors.fail(&Region::dense(0..buffer.bytes()), error);
        let mut retire = |buffer: Arc<Buffer>| {
            if buffer.has_other_owner {
                self.retired.extend(Arc::into_inner(buffer));
            }
        };
        match action {
            Action::Run(job, replay) => {
                runner.run(&job, &stream, Origin { step: number, replay });
                job.inputs.into_iter().chain(job.outputs).for_each(|access| retire(access.buffer));
            }
            Action::Write(op, buffer, contents) => {
                if let Err(error) = runner.write(op, &buffer, Some(contents.into())) {
                    fail(&buffer, error);
                }
                retire(buffer);
            }
            Action::Fail(buffer, error) => fail(&buffer, error),
            Action::Signal(fence) => runner.signal(&fence, &stream),
            Action::Follow(slot) => runner.device.gpu().into_iter().for_each(|gpu| gpu.order.follow(slot)),
        }
    }
}
