//! A stream group: what sibling streams share.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use cubecl::{client::Client, ir::DeviceProperties};

use super::{
    backlog::Backlog,
    gpu::Gpu,
    runner::{Device, Runner},
    shared::SharedBuffers,
};
#[cfg(feature = "cpu")]
use crate::cubecl::host;
use crate::{
    Lock,
    cubecl::{Packers, Streams},
    process::Generation,
};

/// A device to run on.
#[derive(Clone)]
pub struct Backend {
    /// The CPU needs none until a buffer is shared.
    streams: OnceLock<Streams>,
    pub(super) is_cpu: bool,
}

impl Backend {
    /// The CPU.
    #[cfg(feature = "cpu")]
    pub fn cpu() -> Self {
        Self { streams: OnceLock::new(), is_cpu: true }
    }

    /// The device of `client`, on kiln's own streams.
    pub fn of(client: &Client) -> Self {
        Self::with(client, false)
    }

    /// The device of `client`, on the stream that it has on this thread.
    pub fn inside(client: &Client) -> Self {
        Self::with(client, true)
    }

    fn with(client: &Client, is_guest: bool) -> Self {
        let is_cpu = cfg_select! { feature = "cpu" => host::is_cpu(client), _ => false };
        Self { streams: Streams::new(client, is_guest).into(), is_cpu }
    }

    pub(super) fn streams(&self) -> &Streams {
        cfg_select! {
            feature = "cpu" => self.streams.get_or_init(|| Streams::new(&host::client(), false)),
            _ => self.streams.wait(),
        }
    }

    /// CubeCL's description of it.
    pub fn properties(&self) -> &DeviceProperties {
        #[cfg(feature = "cpu")]
        if self.is_cpu {
            return host::properties();
        }
        self.streams().clients[0].properties()
    }

    /// CubeCL's name for its runtime.
    pub fn name(&self) -> &'static str {
        if self.is_cpu { "cpu" } else { self.streams().clients[0].name() }
    }

    #[cfg_attr(not(feature = "cpu"), expect(unused_variables))]
    fn backlog(&self, threads: usize) -> Backlog {
        let runner = |device| Runner { device, meter: None };
        #[cfg(feature = "cpu")]
        if self.is_cpu {
            let packers = Packers::of(None, self.properties(), &host::target());
            return Backlog::new(runner(Device::Cpu(super::cpu::Cpu::new(threads))), packers);
        }
        let client = &self.streams().clients[0];
        let packers = Packers::of(Some(client.service_id()), client.properties(), client.target_properties());
        Backlog::new(runner(Device::Gpu(Box::new(Gpu::new(self.streams().clone())))), packers)
    }
}

pub(super) struct StreamGroup {
    pub id: u64,
    pub backend: Backend,
    pub generation: Generation,
    pub backlog: Lock<Backlog>,
    /// The number of threads that wait for `backlog`, and the number that have got it after waiting.
    pub waiters: AtomicUsize,
    pub turns: AtomicUsize,
    pub further_streams: AtomicUsize,
    pub shared: Lock<SharedBuffers>,
}

impl StreamGroup {
    pub fn new(backend: Backend, threads: usize) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: COUNT.fetch_add(1, Relaxed),
            backlog: Lock::new(backend.backlog(threads)),
            backend,
            generation: Generation::current(),
            waiters: 0.into(),
            turns: 0.into(),
            further_streams: 0.into(),
            shared: Lock::default(),
        }
    }
}
