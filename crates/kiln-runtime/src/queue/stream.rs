//! Streams: queues of jobs that share a device and its buffers, and whose work may overlap.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use cubecl::client::Client;
use cubecl_runtime::memory_management::MemoryScope;

use super::{
    event::{Event, Events},
    group::{Backend, StreamGroup},
    locked::Queue,
    step::{Action, StreamState},
};
use crate::{Lock, Result, cubecl::STREAM_SLOTS, error::guarded};

/// A stream of jobs.
pub struct Stream {
    group: Arc<StreamGroup>,
    state: Arc<StreamState>,
    events: Lock<Events>,
}

/// The memory of a device, over all sessions of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// The bytes in live buffers. Memory that has another owner does not count.
    pub bytes_in_use: u64,
    /// Those, and the bytes that are kept for later buffers.
    pub bytes_reserved: u64,
}

impl Stream {
    /// The first stream of a new group. On the CPU, a kernel runs on up to `threads` threads.
    pub fn new(backend: Backend, threads: usize) -> Self {
        Self::in_group(Arc::new(StreamGroup::new(backend, threads)), 0)
    }

    fn in_group(group: Arc<StreamGroup>, slot: usize) -> Self {
        Self { group, state: Arc::new(StreamState::new(slot)), events: Lock::default() }
    }

    /// A new stream in the same group.
    pub fn sibling(&self) -> Self {
        let slot = match self.group.backend.is_cpu {
            true => 0,
            false => 1 + self.group.further_streams.fetch_add(1, Relaxed) % (STREAM_SLOTS - 1),
        };
        Self::in_group(self.group.clone(), slot)
    }

    /// A number that it shares with its siblings alone.
    pub fn group_id(&self) -> u64 {
        self.group.id
    }

    /// Its device.
    pub fn backend(&self) -> &Backend {
        &self.group.backend
    }

    /// CubeCL's client, on this stream. For the CPU, the first call starts CubeCL's own runtime.
    pub fn client(&self) -> Client {
        self.backend().streams().clients[self.state.slot].clone()
    }

    /// The queue, for the method `op`. It is locked from its first use until it is dropped.
    pub fn queue(&self, op: &'static str) -> Result<Queue<'_>> {
        Queue::lock(op, &self.group, &self.state)
    }

    /// The memory of its device.
    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        self.group.generation.check("memory_usage")?;
        #[cfg(feature = "cpu")]
        if self.backend().is_cpu {
            let (in_use, cached) = crate::cpu::usage();
            return Ok(MemoryUsage { bytes_in_use: in_use as u64, bytes_reserved: (in_use + cached) as u64 });
        }
        let usage = guarded("memory_usage", || Ok(self.client().memory_report(MemoryScope::Device).usage()))?;
        Ok(MemoryUsage { bytes_in_use: usage.bytes_in_use, bytes_reserved: usage.bytes_reserved })
    }

    /// An event that completes when all that this stream has queued so far has run.
    pub fn event(&self) -> Event {
        match self.queue("event") {
            Ok(mut queue) => {
                let fence = queue.fence();
                self.events.lock().add(&self.group, &self.state, fence)
            }
            Err(error) => Event::failed(error),
        }
    }

    /// Puts this stream's later work after `event`. Its later events carry that one's failure.
    ///
    /// For an event of a sibling stream this only queues the wait. For any other it blocks.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let mut queue = self.queue("wait")?;
        match event.slot_in(self.group.id) {
            Some(_) if event.is_done() => {}
            Some(slot) => queue.add(Action::Follow(slot), 0)?,
            None => drop(event.outcome()),
        }
        self.events.lock().inherit(event);
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.state.is_closed.store(true, Relaxed);
    }
}
