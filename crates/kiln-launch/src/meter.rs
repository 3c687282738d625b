//! Telling an observer what ran, and timing it.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::{client::Client, future::block_on, profile::ProfileDuration};

use crate::{Context, Cost, ProblemId, Result, catch_panic, job::Effect, lanes::LANES};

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

/// What is told of each call that a context runs. It is called on the device's thread, and must not use
/// the context.
#[doc(hidden)]
pub trait Observer: Send + Sync {
    /// Notes one call. One that was timed is told once its time is known.
    fn ran(&self, call: &Ran);
}

/// A call that ran.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(hidden)]
pub struct Ran {
    /// The operator.
    pub op: &'static str,
    /// Its variant.
    pub variant: &'static str,
    /// Its work.
    pub cost: Cost,
    /// [`Op::cost_is_exact`](crate::Op::cost_is_exact).
    pub exact: bool,
    /// Its class, if a chooser picked the variant.
    pub problem: Option<ProblemId>,
    /// Which of the device's streams it ran on.
    pub lane: usize,
    /// The kernels that it launched. Those of a graph are not known.
    pub kernels: usize,
    /// How many of them had to be compiled.
    pub compiles: usize,
    /// When it began and how long it took, on the device if it was timed. If it compiled, this is always
    /// there, and is the time of that.
    pub span: Option<(Instant, Duration)>,
}

/// What a job carries for the observer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Note {
    pub variant: &'static str,
    pub cost: Cost,
    pub exact: bool,
    pub problem: Option<ProblemId>,
}

/// A job's launches.
#[derive(Clone, Copy, Default)]
pub(crate) struct Launched {
    pub kernels: usize,
    pub compiles: usize,
    /// When the first compile began and how long all took, if they ran on other threads.
    pub compiling: Option<(Instant, Duration)>,
}

thread_local! {
    static BUILT: Cell<bool> = const { Cell::new(false) };
}

/// Notes that a kernel's arguments are being declared, which a GPU's thread does only to compile it.
pub(crate) fn note_compile() {
    BUILT.set(true);
}

impl Launched {
    /// Counts the kernel that `launch` launches.
    pub fn count<T>(&mut self, launch: impl FnOnce() -> T) -> T {
        BUILT.set(false);
        let outcome = launch();
        self.kernels += 1;
        self.compiles += usize::from(BUILT.get());
        outcome
    }

    /// Counts a kernel that ran on the CPU, with its compile if it had one.
    #[cfg(feature = "cpu")]
    pub fn add(&mut self, compile: Option<(Instant, Duration)>) {
        self.kernels += 1;
        if let Some((start, time)) = compile {
            self.compiles += 1;
            self.compiling.get_or_insert((start, Duration::ZERO)).1 += time;
        }
    }
}

pub(crate) struct Meter {
    observer: Arc<dyn Observer>,
    pub timing: Timing,
    /// The state of a xorshift generator. A fixed stride could fall in step with a model's layers.
    dice: u32,
    epoch: Instant,
    /// For each lane, when its last timed call began: on the host, and by the device since `epoch`. A device's
    /// clock may start anywhere.
    anchors: [Option<(Instant, Duration)>; LANES],
    pending: VecDeque<(Ran, Instant, ProfileDuration)>,
}

impl Meter {
    /// Calls `launch`, and tells the observer unless it fails.
    pub fn measure(
        &mut self,
        client: &Client,
        effect: &Effect,
        lane: usize,
        launch: impl FnOnce() -> Result<Launched, String>,
    ) -> Result<(), String> {
        let window = self.is_due().then(|| catch_panic(|| client.profile_start()).ok()?.ok()).flatten();
        let start = Instant::now();
        let outcome = launch();
        let compiled = outcome.as_ref().ok().filter(|launched| launched.compiles > 0);
        let compiling = compiled.map(|launched| launched.compiling.unwrap_or((start, start.elapsed())));
        let time = window.and_then(|window| catch_panic(|| client.profile_end(window)).ok()?.ok());
        let ran = ran(effect, lane, outcome?);
        match (compiling, time) {
            (None, Some(time)) => self.pending.push_back((ran, start, time)),
            _ => self.observer.ran(&Ran { span: compiling, ..ran }),
        }
        self.settle(MOST_PENDING);
        Ok(())
    }

    /// Tells the observer of a job that ran in a graph.
    pub fn replayed(&self, effect: &Effect, lane: usize) {
        self.observer.ran(&ran(effect, lane, Launched::default()));
    }

    /// Waits for all times but the last `left`.
    pub fn settle(&mut self, left: usize) {
        for (ran, queued, time) in self.pending.drain(..self.pending.len().saturating_sub(left)) {
            let ticks = catch_panic(|| block_on(time.resolve())).ok().flatten();
            let span = ticks.map(|ticks| {
                let start = ticks.start_duration_since(self.epoch);
                let anchor = &mut self.anchors[ran.lane];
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

fn ran(effect: &Effect, lane: usize, Launched { kernels, compiles, .. }: Launched) -> Ran {
    let Note { variant, cost, exact, problem } = effect.note;
    Ran { op: effect.op, variant, cost, exact, problem, lane, kernels, compiles, span: None }
}

impl Context {
    /// Tells `observer` of every call that is queued from now on, on this stream or a sibling. It is an
    /// error if there is an observer already.
    #[doc(hidden)]
    pub fn observe(&self, observer: Arc<dyn Observer>, timing: Timing) -> Result<()> {
        let meter = Meter {
            observer,
            timing,
            dice: 0x9e37_79b9,
            epoch: Instant::now(),
            anchors: [None; LANES],
            pending: VecDeque::new(),
        };
        self.queue().with_meter(|slot| {
            crate::Check("counters")
                .argument(slot.is_none(), || "this session has counters already".into())?;
            *slot = Some(meter);
            Ok(())
        })
    }

    /// Hands over what is queued, and returns when the observer knows of all of it.
    #[doc(hidden)]
    pub fn inform_observer(&self) -> Result<()> {
        self.queue().with_meter(|slot| {
            slot.iter_mut().for_each(|meter| meter.settle(0));
            Ok(())
        })
    }

    /// Drops the observer.
    #[doc(hidden)]
    pub fn stop_observing(&self) -> Result<()> {
        self.queue().with_meter(|slot| {
            slot.take().iter_mut().for_each(|meter| meter.settle(0));
            Ok(())
        })
    }
}
