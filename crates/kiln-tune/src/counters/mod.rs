//! Counting what a session runs.

mod gpu;
mod processor;
mod report;
mod trace;

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, Write},
    sync::{Arc, Mutex},
    time::Instant,
};

pub use gpu::GpuReading;
use kiln_launch::{Context, Observer, Ran, Result, Timing};
pub use processor::ProcessorCounts;
pub use report::{OperatorCounts, Report};

use crate::{Figures, Tally, Tuner, lock};

/// The most timed calls that are kept for a trace. Past that, the oldest go.
const HISTORY: usize = 1 << 17;

/// Counts the calls of a session and of its streams, until it is dropped. Meanwhile the tuner is told their
/// times, and measures a problem again if its time changes for good.
pub struct PerformanceCounters {
    context: Context,
    ledger: Arc<Ledger>,
    start: Instant,
    tally: Tally,
    processor: processor::Events,
}

struct Ledger {
    tuner: Arc<Tuner>,
    figures: Figures,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    operators: BTreeMap<(&'static str, &'static str), OperatorCounts>,
    history: VecDeque<Ran>,
}

impl Observer for Ledger {
    fn ran(&self, call: &Ran) {
        let mut books = lock(&self.books);
        books.operators.entry((call.op, call.variant)).or_default().add(call, &self.figures);
        let Some((_, time)) = call.span else { return };
        if books.history.len() == HISTORY {
            books.history.pop_front();
        }
        books.history.push_back(*call);
        if call.compiles == 0 {
            self.tuner.observe(self.figures, call, time);
        }
    }
}

impl PerformanceCounters {
    /// Starts counting on `context`, whose chooser is `tuner`. It needs the device's [`Tuner::figures`].
    pub fn start(context: &Context, tuner: Arc<Tuner>, timing: Timing) -> Result<Self> {
        let (figures, tally) = (tuner.figures(context)?, tuner.tally());
        let ledger = Arc::new(Ledger { tuner, figures, books: Mutex::default() });
        context.observe(ledger.clone(), timing)?;
        let processor = processor::Events::start();
        Ok(Self { context: context.clone(), ledger, start: Instant::now(), tally, processor })
    }

    /// All that has been counted, with what is queued. It waits for the calls that are timed.
    pub fn report(&self) -> Result<Report> {
        self.context.inform_observer()?;
        let mut operators: Vec<_> = lock(&self.ledger.books).operators.values().cloned().collect();
        operators.sort_by(|a, b| b.seconds.unwrap_or(0.0).total_cmp(&a.seconds.unwrap_or(0.0)));
        let (now, then) = (self.ledger.tuner.tally(), self.tally);
        Ok(Report {
            seconds: self.start.elapsed().as_secs_f64(),
            figures: self.ledger.figures,
            operators,
            tuning: Tally {
                hits: now.hits - then.hits,
                misses: now.misses - then.misses,
                races: now.races - then.races,
                seconds: now.seconds - then.seconds,
                drifts: now.drifts - then.drifts,
            },
            processor: self.processor.read(),
            gpu: gpu::read(&self.context),
        })
    }

    /// Writes the last 131,072 timed calls and compiles as a trace in Chrome's JSON, which Perfetto opens.
    pub fn write_trace(&self, to: impl Write) -> io::Result<()> {
        self.context.inform_observer().map_err(io::Error::other)?;
        let history = lock(&self.ledger.books).history.clone();
        trace::write(to, &self.context.device().name, self.start, history)
    }
}

impl Drop for PerformanceCounters {
    fn drop(&mut self) {
        // Only a lost device fails here.
        let _ = self.context.stop_observing();
    }
}
