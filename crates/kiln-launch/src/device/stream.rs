//! A context as a stream: its device, its siblings and its events. `tensor` and `context` give it the rest.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use cubecl::client::Client;
use kiln_runtime::{Backend, Event, MemoryUsage, Observer, Queue, Result, Stream, Timing};

use super::{Device, DeviceKind};

/// A stream of work on a device, to create tensors and run operators on. Clones are the same stream.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    stream: Stream,
    group: Arc<Group>,
}

/// What sibling streams share.
struct Group {
    device: Device,
    chooser: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Context {
    /// A context that runs on `client` and plans for `device`, which is [`Device::of`] that client
    /// or a corrected copy.
    pub fn new(client: Client, device: Device) -> Self {
        Self::on(Backend::of(&client), device)
    }

    /// Like [`new`](Self::new), on any backend.
    #[doc(hidden)]
    pub fn on(backend: Backend, device: Device) -> Self {
        let threads = if let DeviceKind::Cpu(cpu) = device.kind { cpu.cores } else { 1 };
        let group = Arc::new(Group { device, chooser: OnceLock::new() });
        Self(Arc::new(Inner { stream: Stream::new(backend, threads), group }))
    }

    /// The properties that plans are made for.
    pub fn device(&self) -> &Device {
        &self.0.group.device
    }

    /// What it runs on.
    #[doc(hidden)]
    pub fn runtime(&self) -> &Backend {
        self.0.stream.backend()
    }

    /// CubeCL's client, on this stream. What is launched through it comes after this context's work only
    /// once that has been handed over, as by [`sync`](Self::sync).
    ///
    /// On the CPU this starts CubeCL's own runtime, whose thread polls for as long as the process lasts.
    pub fn client(&self) -> Client {
        self.0.stream.client()
    }

    /// The memory that all sessions of this process hold on its device.
    pub fn memory_usage(&self) -> Result<MemoryUsage> {
        self.0.stream.memory_usage()
    }

    /// A new stream on the same device. It takes the same tensors, and has its own events.
    ///
    /// Work on two streams may overlap, unless one writes a buffer that the other uses: then it runs
    /// in the order of the calls.
    pub fn stream(&self) -> Self {
        Self(Arc::new(Inner { stream: self.0.stream.sibling(), group: self.0.group.clone() }))
    }

    /// An event that completes when all that this stream has queued so far has run.
    pub fn event(&self) -> Event {
        self.0.stream.event()
    }

    /// Puts this stream's later work after `event`. Its later events carry that one's failure.
    ///
    /// For an event of a sibling stream this only queues the wait. For any other it blocks.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.0.stream.wait(event)
    }

    /// Waits until all of this stream's work has run. A failed operator is reported when its result is read,
    /// not here.
    pub fn sync(&self) -> Result<()> {
        self.queue("sync")?.sync()
    }

    /// Tells `observer` of every call that is queued from now on, on this stream or a sibling. It is an
    /// error if there is an observer already.
    #[doc(hidden)]
    pub fn observe(&self, observer: Arc<dyn Observer>, timing: Timing) -> Result<()> {
        self.queue("counters")?.observe(observer, timing)
    }

    /// Hands over what is queued, and returns when the observer knows of all of it.
    #[doc(hidden)]
    pub fn inform_observer(&self) -> Result<()> {
        self.queue("counters")?.inform_observer(false)
    }

    /// Drops the observer.
    #[doc(hidden)]
    pub fn stop_observing(&self) -> Result<()> {
        self.queue("counters")?.inform_observer(true)
    }

    /// A number that it shares with its siblings alone.
    pub(crate) fn group_id(&self) -> u64 {
        self.0.stream.group_id()
    }

    /// Where the group keeps its [`Chooser`](crate::Chooser).
    pub(crate) fn chooser_slot(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.0.group.chooser
    }

    pub(crate) fn queue(&self, op: &'static str) -> Result<Queue<'_>> {
        self.0.stream.queue(op)
    }
}
