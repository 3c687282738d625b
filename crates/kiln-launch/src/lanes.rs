//! CubeCL's streams, here called lanes, and the waits that keep work on them in order.
//!
//! CubeCL orders a buffer's uses only against the stream that allocated it, and has no wait on the
//! device. So every buffer remembers the lanes that used it, and before a job reads what another lane
//! writes, or writes what it uses, the device's thread waits for that lane.

use std::sync::{Arc, LazyLock};

use cubecl::{client::Client, future::block_on};
use cubecl_environment::stream::StreamId;

use crate::storage::Storage;

/// The number of lanes. Each has a memory pool of its own, so further streams share them.
pub(crate) const LANES: usize = 4;

/// All sessions use the same lanes, and so the same pools. One inside a framework has that one's as its first.
static STREAMS: LazyLock<[StreamId; LANES]> = LazyLock::new(|| [(); LANES].map(|()| StreamId::allocate()));

/// For each lane, one more than the number of times that it has been waited for.
type Epochs = [u64; LANES];

/// The epochs in which each lane last wrote a buffer, and last read or wrote it.
#[derive(Default)]
pub(crate) struct Uses {
    written: Epochs,
    touched: Epochs,
}

pub(crate) struct Lanes {
    streams: [StreamId; LANES],
    clients: [Client; LANES],
    current: usize,
    /// Uses are tracked only once there is work on a second lane.
    epochs: Option<Epochs>,
}

impl Lanes {
    pub fn new(client: &Client, first: Option<StreamId>) -> Self {
        let mut streams = *STREAMS;
        streams[0] = first.unwrap_or(streams[0]);
        let clients = streams.map(|stream| {
            let mut client = client.clone();
            // SAFETY: `order` makes a lane wait for the others that use the same buffers.
            unsafe { client.set_stream(stream) };
            client
        });
        Self { streams, clients, current: 0, epochs: None }
    }

    /// The client of the current lane.
    pub fn client(&self) -> &Client {
        &self.clients[self.current]
    }

    pub fn client_of(&self, lane: usize) -> &Client {
        &self.clients[lane]
    }

    /// Whether `storage` is from the current lane's pool, or will be.
    pub fn allocated(&self, storage: &Storage) -> bool {
        storage.stream().is_none_or(|stream| stream == self.streams[self.current])
    }

    pub fn switch_to(&mut self, lane: usize) {
        if lane != self.current && self.epochs.is_none() {
            self.wait_for(self.current);
            self.epochs = Some([1; LANES]);
        }
        self.current = lane;
    }

    /// Waits for the other lanes whose work must come before a job with these buffers.
    pub fn order(&mut self, inputs: &[Arc<Storage>], outputs: &[Arc<Storage>]) {
        let Some(epochs) = self.epochs else { return };
        for lane in (0..LANES).filter(|&lane| lane != self.current).collect::<Vec<_>>() {
            let stale = inputs.iter().any(|input| input.uses().written[lane] == epochs[lane]);
            // The first lane also has the work of the framework that kiln shares buffers with.
            let shared = lane == 0 && inputs.iter().chain(outputs).any(|storage| storage.is_shared());
            if stale || shared || outputs.iter().any(|output| output.uses().touched[lane] == epochs[lane]) {
                self.wait_for(lane);
            }
        }
        let now = epochs[self.current];
        inputs.iter().chain(outputs).for_each(|storage| storage.uses().touched[self.current] = now);
        outputs.iter().for_each(|output| output.uses().written[self.current] = now);
    }

    /// Whether a lane other than the first has had work.
    pub fn are_several(&self) -> bool {
        self.epochs.is_some()
    }

    /// Puts all that follows on the first lane after all that came before on the others.
    pub fn gather(&mut self) {
        if self.are_several() {
            (1..LANES).for_each(|lane| self.wait_for(lane));
        }
    }

    /// Puts all that follows after all that came before, on whichever lanes.
    pub fn join(&mut self) {
        if self.epochs.is_some() {
            (0..LANES).for_each(|lane| self.wait_for(lane));
        }
    }

    /// Puts all that follows on the current lane after what `lane` has so far.
    pub fn follow(&mut self, lane: usize) {
        if lane != self.current {
            self.wait_for(lane);
        }
    }

    fn wait_for(&mut self, lane: usize) {
        // Only a lost device fails here, and then so does every read.
        let _ = block_on(self.clients[lane].sync());
        if let Some(epochs) = &mut self.epochs {
            epochs[lane] += 1;
        }
    }
}
