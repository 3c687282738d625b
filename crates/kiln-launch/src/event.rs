//! Events: points in a context's work, which a waiter thread completes.

use std::{
    fmt,
    future::Future,
    pin::Pin,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc,
    },
    task::{self, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use crate::{Check, Context, Error, Result, catch_panic, mark::Mark, runner::guarded, stream::Stream};

/// A point in a stream's work. Clones share it, and it can be `.await`ed.
///
/// It carries a failure of the work before it, unless an earlier event had already returned that
/// failure when this one was made.
#[derive(Clone)]
pub struct Event(Arc<State>);

struct State {
    stream: Weak<Stream>,
    /// Its place among its context's events, from 1.
    number: u64,
    /// The number of the last event of its context whose failure has been returned.
    reported: Arc<AtomicU64>,
    progress: Mutex<Progress>,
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
        self.progress().outcome.is_some()
    }

    /// Blocks until the work before it has finished.
    pub fn wait(&self) -> Result<()> {
        self.time().map(drop)
    }

    /// Waits for both events, and gives the time from `earlier` to this one, by the host's clock.
    pub fn since(&self, earlier: &Event) -> Result<Duration> {
        let (start, end) = (earlier.time()?, self.time()?);
        Check("event").argument(start <= end, || "`earlier` is the later of the two".into())?;
        Ok(end - start)
    }

    /// Its stream, unless all of that is over.
    pub(crate) fn stream(&self) -> Option<Arc<Stream>> {
        self.0.stream.upgrade()
    }

    /// Waits for the outcome, which does not count as returning it.
    pub(crate) fn outcome(&self) -> Result<Instant> {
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
        self.0.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context) -> Poll<Result<()>> {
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
    mark: Arc<Mark>,
    context: Context,
    /// [`State::reported`] when the event was made.
    reported: u64,
    /// The events that its stream has waited for since the last.
    awaited: Vec<Event>,
}

/// A context's events. The waiter starts with the first, and ends with the context.
#[derive(Default)]
pub(crate) struct Events {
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

    /// The event for `mark`, the newest in the queue of `context`.
    pub fn add(&mut self, context: &Context, mark: Arc<Mark>) -> Event {
        self.count += 1;
        let (progress, done) = Default::default();
        let (stream, reported) = (Arc::downgrade(&context.0), self.reported.clone());
        let event = Event(Arc::new(State { stream, number: self.count, reported, progress, done }));
        let (reported, awaited) = (self.reported.load(SeqCst), std::mem::take(&mut self.awaited));
        if let Err(reason) =
            self.send(Request { event: event.clone(), mark, context: context.clone(), reported, awaited })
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
    for Request { event, mark, context, reported, awaited } in requests {
        let own = guarded("event", || mark.wait(&context));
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
