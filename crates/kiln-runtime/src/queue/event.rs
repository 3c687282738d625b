//! Events: points in a stream's work, which a waiter thread completes.

use std::{
    fmt,
    future::Future,
    pin::Pin,
    sync::{
        Arc, Condvar, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    task::{self, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use cubecl::future::block_on;

use super::{
    fence::{Completion, Fence, Signal},
    group::StreamGroup,
    locked::Queue,
    step::StreamState,
};
use crate::{Error, Lock, Result, catch_panic, error::guarded, process::Generation};

/// A point in a stream's work. Clones share it, and it can be `.await`ed.
///
/// It carries a failure of the work before it, unless an earlier event had already returned that
/// failure when this one was made.
#[derive(Clone)]
pub struct Event(Arc<State>);

struct State {
    /// Its stream's group and slot.
    place: Option<(u64, usize)>,
    generation: Generation,
    /// Its place among its stream's events, from 1.
    number: u64,
    /// The number of the last event of its stream whose failure has been returned.
    reported: Arc<AtomicU64>,
    progress: Lock<Progress>,
    done: Condvar,
}

#[derive(Default)]
struct Progress {
    outcome: Option<Result<Instant>>,
    wakers: Vec<Waker>,
}

impl Event {
    /// Whether the work before it has finished, well or not. It never blocks.
    pub fn is_done(&self) -> bool {
        self.check_process().is_err() || self.progress().outcome.is_some()
    }

    /// Blocks until the work before it has finished.
    pub fn wait(&self) -> Result<()> {
        self.time().map(drop)
    }

    /// Waits for both events, and gives the time from `earlier` to this one, by the host's clock.
    pub fn since(&self, earlier: &Event) -> Result<Duration> {
        let (start, end) = (earlier.time()?, self.time()?);
        let reason = || "`earlier` is the later of the two".into();
        end.checked_duration_since(start).ok_or_else(|| Error::Argument { op: "event", reason: reason() })
    }

    fn new(place: Option<(u64, usize)>, number: u64, reported: Arc<AtomicU64>) -> Self {
        let (generation, (progress, done)) = (Generation::current(), Default::default());
        Self(Arc::new(State { place, generation, number, reported, progress, done }))
    }

    pub(super) fn failed(error: Error) -> Self {
        let event = Self::new(None, 0, Arc::default());
        event.complete(Err(error));
        event
    }

    /// Its stream's slot, if that is in `group`.
    pub(super) fn slot_in(&self, group: u64) -> Option<usize> {
        self.0.place.filter(|place| place.0 == group).map(|(_, slot)| slot)
    }

    /// A forked child has no waiter.
    fn check_process(&self) -> Result<()> {
        self.0.generation.check("event")
    }

    /// Waits for the outcome, which does not count as returning it.
    pub(super) fn outcome(&self) -> Result<Instant> {
        self.check_process()?;
        let mut progress = self.progress();
        loop {
            match &progress.outcome {
                Some(outcome) => return outcome.clone(),
                None => progress = self.0.done.wait(progress).unwrap_or_else(PoisonError::into_inner),
            }
        }
    }

    fn time(&self) -> Result<Instant> {
        self.report(self.outcome())
    }

    /// The outcome, on its way to the caller.
    fn report(&self, outcome: Result<Instant>) -> Result<Instant> {
        outcome.inspect_err(|_| {
            self.0.reported.fetch_max(self.0.number, SeqCst);
        })
    }

    fn complete(&self, outcome: Result<Instant>) {
        let before =
            std::mem::replace(&mut *self.progress(), Progress { outcome: Some(outcome), wakers: Vec::new() });
        self.0.done.notify_all();
        before.wakers.into_iter().for_each(Waker::wake);
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.progress.lock()
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context) -> Poll<Result<()>> {
        self.check_process()?;
        let mut progress = self.progress();
        if let Some(outcome) = &progress.outcome {
            return Poll::Ready(self.report(outcome.clone()).map(drop));
        }
        if !progress.wakers.iter().any(|waker| waker.will_wake(task.waker())) {
            progress.wakers.push(task.waker().clone());
        }
        Poll::Pending
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Event({}, {})", self.0.number, if self.is_done() { "done" } else { "pending" })
    }
}

/// An event on its way to the waiter.
struct Request {
    event: Event,
    fence: Arc<Fence>,
    group: Arc<StreamGroup>,
    stream: Arc<StreamState>,
    /// [`State::reported`] when the event was made.
    reported: u64,
    /// The events that its stream has waited for since the last.
    awaited: Vec<Event>,
}

/// A stream's events. The waiter starts with the first, and ends with the stream.
#[derive(Default)]
pub(super) struct Events {
    count: u64,
    reported: Arc<AtomicU64>,
    awaited: Vec<Event>,
    waiter: Option<mpsc::Sender<Request>>,
}

impl Events {
    /// Makes the next event carry the failure of `event`.
    pub fn inherit(&mut self, event: &Event) {
        // One failure is enough, and finished events would otherwise pile up.
        let mut failed = false;
        self.awaited.retain(|earlier| {
            !earlier.is_done() || earlier.outcome().is_err() && !std::mem::replace(&mut failed, true)
        });
        self.awaited.push(event.clone());
    }

    /// The event for `fence`, the newest of `stream`.
    pub fn add(&mut self, group: &Arc<StreamGroup>, stream: &Arc<StreamState>, fence: Arc<Fence>) -> Event {
        self.count += 1;
        let event = Event::new(Some((group.id, stream.slot)), self.count, self.reported.clone());
        let (reported, awaited) = (self.reported.load(SeqCst), std::mem::take(&mut self.awaited));
        let (group, stream) = (group.clone(), stream.clone());
        if let Err(reason) =
            self.send(Request { event: event.clone(), fence, group, stream, reported, awaited })
        {
            event.complete(Err(Error::Device { op: "event", reason }));
        }
        event
    }

    fn send(&mut self, request: Request) -> Result<(), String> {
        let waiter = match &mut self.waiter {
            Some(waiter) => waiter,
            none => {
                let (sender, requests) = mpsc::channel();
                let thread = thread::Builder::new().name("kiln-events".into()).spawn(|| serve(requests));
                thread.map_err(|error| format!("cannot start a thread: {error}"))?;
                none.insert(sender)
            }
        };
        waiter.send(request).map_err(|error| error.to_string())
    }
}

fn serve(requests: mpsc::Receiver<Request>) {
    // The latest failure, and the number of the first event after it.
    let mut failure: Option<(u64, Error)> = None;
    for Request { event, fence, group, stream, reported, awaited } in requests {
        let own = guarded("event", || wait_for(&fence, &group, &stream));
        let reached = awaited.iter().try_for_each(|earlier| earlier.outcome().map(drop)).and(own);
        if let Err(error) = &reached {
            failure = Some((event.0.number, error.clone()));
        }
        let outcome = match &failure {
            Some((number, error)) if *number > reported => Err(error.clone()),
            _ => reached,
        };
        // A waker is the caller's code. If it panics, later events must still complete.
        let _ = catch_panic(|| event.complete(outcome));
    }
}

/// Waits for the jobs before `fence`, and gives the time that they finished, or a failure of one since the last fence.
fn wait_for(fence: &Arc<Fence>, group: &StreamGroup, stream: &Arc<StreamState>) -> Result<Instant> {
    let queue = || Queue::lock("event", group, stream);
    if fence.lock().is_none() {
        queue()?.reach(fence)?;
    }
    let signal = fence.lock().take();
    let Signal { summary, completion } =
        signal.ok_or_else(|| Error::device("event", "its batch was lost"))?;
    let time = match completion {
        Completion::At(time) => time,
        Completion::Later(done) => {
            crate::process::capture::ignore_others();
            block_on(done).map(|()| Instant::now()).map_err(|error| Error::device("event", error))?
        }
    };
    if summary.state().errors.is_pending() {
        queue()?.resolve()?;
    }
    summary.state().errors.first_error().cloned().map_or(Ok(time), Err)
}
