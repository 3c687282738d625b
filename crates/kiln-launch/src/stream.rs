//! Streams: contexts that share a device and its tensors, and whose work may overlap.

use std::sync::{
    Arc, Mutex, MutexGuard, OnceLock, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::{
    Check, Chooser, Context, Device, DeviceKind, Event, Result,
    event::Events,
    lanes::{LANES, Lanes},
    queue::{Backlog, Queue},
    storage::Storage,
};

pub(crate) struct Stream {
    family: Arc<Family>,
    track: Arc<Track>,
    events: Mutex<Events>,
}

/// What sibling streams share.
struct Family {
    device: Device,
    backlog: parking_lot::Mutex<Backlog>,
    chooser: OnceLock<Arc<dyn Chooser>>,
    further_streams: AtomicUsize,
}

/// A stream, as the queue knows it.
pub(crate) struct Track {
    pub lane: usize,
    /// Its [`Runner::summary`](crate::runner::Runner::summary), while another stream's jobs run.
    summary: Mutex<Arc<Storage>>,
}

impl Track {
    fn new(lane: usize) -> Arc<Self> {
        Arc::new(Self { lane, summary: Mutex::new(Storage::new(0)) })
    }

    pub fn summary(&self) -> MutexGuard<'_, Arc<Storage>> {
        lock(&self.summary)
    }
}

impl Stream {
    pub fn first(lanes: Lanes, device: Device) -> Self {
        let track = Track::new(0);
        let backlog = Backlog::new(lanes, matches!(device.kind, DeviceKind::Cpu(_)), track.clone()).into();
        let family = Arc::new(Family {
            device,
            backlog,
            chooser: OnceLock::new(),
            further_streams: AtomicUsize::new(0),
        });
        Self { family, track, events: Mutex::default() }
    }

    pub fn device(&self) -> &Device {
        &self.family.device
    }

    pub fn chooser(&self) -> Option<&dyn Chooser> {
        self.family.chooser.get().map(Arc::as_ref)
    }

    pub fn is_sibling(&self, other: &Stream) -> bool {
        Arc::ptr_eq(&self.family, &other.family)
    }

    /// The queue, ready for this stream's work.
    pub fn queue(&self) -> Queue<'_> {
        Queue::lock(&self.family.backlog, &self.track)
    }
}

impl Context {
    /// Lets `chooser` pick variants, on this stream and its siblings. It is an error if there is one already.
    #[doc(hidden)]
    pub fn choose_with(&self, chooser: Arc<dyn Chooser>) -> Result<()> {
        let first = self.0.family.chooser.set(chooser).is_ok();
        Check("choose_with").argument(first, || "this context has a chooser already".into())
    }

    /// A new stream on the same device. It takes the same tensors, and has its own events.
    ///
    /// Work on two streams may overlap, unless one writes a buffer that the other uses: then it runs
    /// in the order of the calls.
    pub fn stream(&self) -> Self {
        let family = self.0.family.clone();
        let lane = match family.device.kind {
            // One kernel already has every core.
            DeviceKind::Cpu(_) => 0,
            DeviceKind::Gpu { .. } => 1 + family.further_streams.fetch_add(1, Relaxed) % (LANES - 1),
        };
        Self(Arc::new(Stream { family, track: Track::new(lane), events: Mutex::default() }))
    }

    /// An event that completes when all that this stream has queued so far has run.
    pub fn event(&self) -> Event {
        let mut queue = self.queue();
        lock(&self.0.events).add(self, queue.mark())
    }

    /// Puts this stream's later work after `event`. Its later events carry that one's failure.
    ///
    /// For an event of a sibling stream this only queues the wait. For any other it blocks.
    pub fn wait(&self, event: &Event) -> Result<()> {
        match event.stream().filter(|stream| stream.is_sibling(&self.0)) {
            Some(_) if event.is_done() => {}
            Some(sibling) => self.queue().follow(sibling.track.lane)?,
            None => drop(event.outcome()),
        }
        lock(&self.0.events).inherit(event);
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
