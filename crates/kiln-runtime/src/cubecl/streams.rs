//! CubeCL's streams, and the waits that keep work on them in order. kiln's streams share a few of them, the
//! *stream slots*.
//!
//! CubeCL orders a buffer's uses only against the stream that allocated it, and has no wait on the device. So every
//! buffer remembers the slots that used it, and before a job reads what another slot writes, or writes what that
//! uses, the device's thread waits for the other slot.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

use cubecl::{client::Client, future::block_on};
use cubecl_environment::stream::StreamId;

use super::GRANULE;

/// The longest that a capture waits for CubeCL's collector.
const COLLECTOR_TIMEOUT: Duration = Duration::from_secs(1);

/// The number of stream slots. Each has a memory pool of its own.
pub(crate) const STREAM_SLOTS: usize = 4;

/// All sessions use the same streams, and so the same pools.
static IDS: LazyLock<[StreamId; STREAM_SLOTS]> =
    LazyLock::new(|| [(); STREAM_SLOTS].map(|()| StreamId::allocate()));

/// A device's client on each stream slot.
#[derive(Clone)]
pub(crate) struct Streams {
    pub ids: [StreamId; STREAM_SLOTS],
    pub clients: [Client; STREAM_SLOTS],
    /// Whether the first slot is a framework's own stream.
    pub is_guest: bool,
}

impl Streams {
    /// If `is_guest`, the first slot is the stream that `client` has on this thread.
    pub fn new(client: &Client, is_guest: bool) -> Self {
        crate::process::note_cubecl_threads();
        let mut ids = *IDS;
        if is_guest {
            // A client does not tell its stream, but its buffers do.
            ids[0] = client.empty(1).stream;
        }
        let clients = ids.map(|id| {
            let mut client = client.clone();
            // SAFETY: `StreamOrder` makes a slot wait for the others that use the same buffers.
            unsafe { client.set_stream(id) };
            client
        });
        Self { ids, clients, is_guest }
    }
}

/// For each slot, one more than the number of times that it has been waited for.
type Epochs = [u64; STREAM_SLOTS];

/// The epochs in which each slot last wrote a buffer, and last read or wrote it.
#[derive(Default)]
pub(crate) struct Uses {
    written: Epochs,
    touched: Epochs,
}

/// The slot that work goes to, and what it must wait for.
pub(crate) struct StreamOrder {
    pub streams: Streams,
    current: usize,
    /// Uses are tracked only once there is work on a second slot.
    epochs: Option<Epochs>,
}

impl StreamOrder {
    pub fn new(streams: Streams) -> Self {
        Self { streams, current: 0, epochs: None }
    }

    pub fn slot(&self) -> usize {
        self.current
    }

    pub fn client(&self) -> &Client {
        &self.streams.clients[self.current]
    }

    pub fn id(&self) -> StreamId {
        self.streams.ids[self.current]
    }

    pub fn switch_to(&mut self, slot: usize) {
        if slot != self.current && self.epochs.is_none() {
            self.wait_for(self.current);
            self.epochs = Some([1; STREAM_SLOTS]);
        }
        self.current = slot;
    }

    /// Waits for the other slots whose work must come before this use of a buffer, and notes the use.
    pub fn order(&mut self, uses: &mut Uses, writes: bool, is_shared: bool) {
        let (Some(epochs), current) = (self.epochs, self.current) else { return };
        for slot in (0..STREAM_SLOTS).filter(|&slot| slot != current) {
            let last = if writes { uses.touched[slot] } else { uses.written[slot] };
            // The first slot also has the work of the framework that kiln shares buffers with.
            if last == epochs[slot] || slot == 0 && is_shared {
                self.wait_for(slot);
            }
        }
        uses.touched[current] = epochs[current];
        if writes {
            uses.written[current] = epochs[current];
        }
    }

    /// Whether a slot other than the first has had work.
    pub fn has_several(&self) -> bool {
        self.epochs.is_some()
    }

    /// Waits for all work on the slots from `first` on, unless only one slot has ever been used.
    pub fn join(&mut self, first: usize) {
        if self.has_several() {
            (first..STREAM_SLOTS).for_each(|slot| self.wait_for(slot));
        }
    }

    /// Puts all that follows on the current slot after what `slot` has so far.
    pub fn follow(&mut self, slot: usize) {
        if slot != self.current {
            self.wait_for(slot);
        }
    }

    /// Waits until CubeCL's thread that releases buffers across streams is idle, and says whether it is. That thread
    /// waits for events, which under CUDA invalidates a capture. It works in order, so it is idle once it has released
    /// one more buffer.
    pub fn quiet_collector(&self) -> bool {
        if self.client().name() != "cuda" {
            return true;
        }
        let last = self.streams.clients[(self.current + 1) % STREAM_SLOTS].empty(GRANULE);
        let deadline = self.client().read_one(last.clone()).ok().map(|_| Instant::now() + COLLECTOR_TIMEOUT);
        while last.memory.is_bound() && deadline.is_some_and(|deadline| Instant::now() < deadline) {
            std::thread::yield_now();
        }
        !last.memory.is_bound()
    }

    fn wait_for(&mut self, slot: usize) {
        // Only a lost device fails here, and then so does every read.
        let _ = block_on(self.streams.clients[slot].sync());
        if let Some(epochs) = &mut self.epochs {
            epochs[slot] += 1;
        }
    }
}
