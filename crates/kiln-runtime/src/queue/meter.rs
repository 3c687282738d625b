//! Telling an observer what ran, and timing it.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::{
    client::{Client, ProfileWindow},
    future::block_on,
    profile::ProfileDuration,
};

use super::{
    executor::Launched,
    job::{CallInfo, Cost, Job, ProblemId},
};
use crate::{catch_panic, cubecl::STREAM_SLOTS};

/// [`Timing::Sampled`] times one call in this many.
const SAMPLING: u32 = 64;

/// The most timestamps that are left unread. Metal has room for few.
const MOST_PENDING: usize = 24;

/// Which calls are timed. Timing one ends its overlap with its neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// One in 64, at random, and none inside a device graph.
    Sampled,
    /// All. Recordings then run as lists.
    Every,
}

/// What is told of each call that a stream group runs. It is called under the queue's lock, and must not use
/// the group.
pub trait Observer: Send + Sync {
    /// Notes one call. One that was timed is told once its time is known.
    fn ran(&self, call: &Ran);
}

/// A call that ran.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Ran {
    /// The operator.
    pub op: &'static str,
    /// Its variant.
    pub variant: &'static str,
    /// Its work.
    pub cost: Cost,
    /// Whether that is the real work, and not just the most.
    pub exact: bool,
    /// Its class, if an autotuner picked the variant.
    pub problem: Option<ProblemId>,
    /// Which of the device's streams it ran on.
    pub stream_slot: usize,
    /// The kernels that it launched. Those of a graph are not known.
    pub kernels: usize,
    /// How many of them had to be compiled.
    pub compiles: usize,
    /// When it began and how long it took, on the device if it was timed. If it compiled, this is always
    /// there, and is the time of that.
    pub span: Option<(Instant, Duration)>,
}

pub(super) struct Meter {
    observer: Arc<dyn Observer>,
    pub timing: Timing,
    /// The state of a xorshift generator. A fixed stride could fall in step with a model's layers.
    dice: u32,
    epoch: Instant,
    /// For each stream slot, when its last timed call began: on the host, and by the device since `epoch`. A device's
    /// clock may start anywhere.
    anchors: [Option<(Instant, Duration)>; STREAM_SLOTS],
    pending: VecDeque<(Ran, Instant, ProfileDuration)>,
}

/// A call that is being launched.
pub(super) struct Timer {
    start: Instant,
    clock: Clock,
}

enum Clock {
    Untimed,
    Host,
    Device(Client, ProfileWindow),
}

impl Meter {
    pub fn new(observer: Arc<dyn Observer>, timing: Timing) -> Self {
        let (anchors, pending) = Default::default();
        Self { observer, timing, dice: 0x9e37_79b9, epoch: Instant::now(), anchors, pending }
    }

    /// Starts a call, on the client of a GPU or else on the CPU.
    pub fn start(&mut self, gpu: Option<&Client>) -> Timer {
        let clock = match gpu {
            _ if !self.is_due() => Clock::Untimed,
            None => Clock::Host,
            Some(client) => match catch_panic(|| client.profile_start()) {
                Ok(Ok(window)) => Clock::Device(client.clone(), window),
                _ => Clock::Untimed,
            },
        };
        Timer { start: Instant::now(), clock }
    }

    /// Ends a call, and tells the observer if it has `launched`.
    pub fn finish(
        &mut self,
        Timer { start, clock }: Timer,
        job: &Job,
        slot: usize,
        launched: Option<Launched>,
    ) {
        let on_host = (start, start.elapsed());
        let on_device = match &clock {
            Clock::Device(client, window) => {
                catch_panic(|| client.profile_end(*window)).ok().and_then(Result::ok)
            }
            _ => None,
        };
        let Some(launched) = launched else { return };
        let ran = ran(job, slot, launched);
        match on_device {
            _ if launched.compiles > 0 => {
                self.observer.ran(&Ran { span: launched.compiling.or(Some(on_host)), ..ran })
            }
            Some(time) => self.pending.push_back((ran, start, time)),
            None => self.observer.ran(&Ran { span: matches!(clock, Clock::Host).then_some(on_host), ..ran }),
        }
        self.settle(MOST_PENDING);
    }

    /// Tells the observer of a job that ran in a graph.
    pub fn replayed(&self, job: &Job, slot: usize) {
        self.observer.ran(&ran(job, slot, Launched::default()));
    }

    /// Waits for all times but the last `left`.
    pub fn settle(&mut self, left: usize) {
        for (ran, queued, time) in self.pending.drain(..self.pending.len().saturating_sub(left)) {
            let ticks = catch_panic(|| block_on(time.resolve())).ok().flatten();
            let span = ticks.map(|ticks| {
                let start = ticks.start_duration_since(self.epoch);
                let anchor = &mut self.anchors[ran.stream_slot];
                let placed = anchor.map(|(host, device)| host + start.saturating_sub(device));
                // No call begins before it is queued, so each can only make the anchor truer.
                let placed = placed.map_or(queued, |placed| placed.max(queued));
                *anchor = Some((placed, start));
                (placed, ticks.duration())
            });
            self.observer.ran(&Ran { span, ..ran });
        }
    }

    fn is_due(&mut self) -> bool {
        self.dice ^= self.dice << 13;
        self.dice ^= self.dice >> 17;
        self.dice ^= self.dice << 5;
        self.timing == Timing::Every || self.dice.is_multiple_of(SAMPLING)
    }
}

fn ran(job: &Job, stream_slot: usize, Launched { kernels, compiles, .. }: Launched) -> Ran {
    let CallInfo { variant, cost, exact, problem } = job.info;
    Ran { op: job.op, variant, cost, exact, problem, stream_slot, kernels, compiles, span: None }
}
