//! The threads on which launches are packed.
//!
//! A launch function is a plain call only on its client's own thread, which CubeCL makes poll every 150 µs. So each
//! packer is the thread of a recording client, kept inside one task of kiln's that sleeps until it has work.

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    time::Duration,
};

use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl_common::{
    device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId},
    device_handle::DeviceHandle,
};

use super::{Launches, RecordingClient, Unpacked, stored_id};
use crate::{
    Lock, catch_panic,
    cpu::is_pool_lent,
    process::{PerProcess, exit::CompilerUse, spin::spin_for},
};

/// How long either side polls before it sleeps. Waking a thread takes as long as packing ten jobs.
const SPIN_TIMEOUT: Duration = Duration::from_micros(200);

type Outcomes = Vec<crate::Result<Launches>>;

/// The packers of one device. There are as many as have ever been needed at once.
pub(crate) struct Packers {
    /// CubeCL's name for a GPU. The CPU has none.
    gpu: Option<ServiceId>,
    properties: DeviceProperties,
    target: TargetProperties,
    idle: Lock<Vec<Packer>>,
}

struct Packer {
    /// Each comes with the time for which the packer polls afterwards.
    requests: Sender<(Vec<Unpacked>, Duration)>,
    replies: Receiver<Outcomes>,
}

impl Packers {
    pub fn of(gpu: Option<ServiceId>, properties: &DeviceProperties, target: &TargetProperties) -> Arc<Self> {
        static ALL: PerProcess<Lock<Vec<Arc<Packers>>>> = PerProcess::new();
        let mut all = ALL.lock();
        all.iter().find(|packers| packers.gpu == gpu).cloned().unwrap_or_else(|| {
            let (properties, target) = (properties.clone(), target.clone());
            all.push(Arc::new(Self { gpu, properties, target, idle: Lock::default() }));
            all[all.len() - 1].clone()
        })
    }

    /// Packs each of `jobs`. The outer error is that no packer could be started.
    pub fn pack(&self, jobs: Vec<Unpacked>) -> Result<Outcomes, String> {
        let _permit = CompilerUse::begin();
        let idle = self.idle.lock().pop();
        let packer = idle.map_or_else(|| catch_panic(|| self.start()), Ok)?;
        // A lent pool polls on all the other cores, so the two sides take turns on this one.
        let timeout = if is_pool_lent() { Duration::ZERO } else { SPIN_TIMEOUT };
        let outcomes =
            packer.requests.send((jobs, timeout)).ok().and_then(|()| receive(&packer.replies, timeout));
        outcomes
            .inspect(|_| self.idle.lock().push(packer))
            .ok_or_else(|| "a packer's thread has ended".into())
    }

    fn start(&self) -> Packer {
        let recorder = RecordingClient::new("recording", self.properties.clone(), self.target.clone());
        let needs_stored_id = self.gpu.is_some() && stored_id::is_needed();
        let ((requests, inbox), (outbox, replies)) = (mpsc::channel::<(Vec<Unpacked>, _)>(), mpsc::channel());
        let thread = DeviceHandle::<Tenant>::new(recorder.client().service_id().device);
        thread.submit(move |_| {
            let mut timeout = SPIN_TIMEOUT;
            while let Some((jobs, next)) = receive(&inbox, timeout) {
                timeout = next;
                // The receiver lives as long as the sender of requests does.
                let _ =
                    outbox.send(jobs.into_iter().map(|job| job.pack(&recorder, needs_stored_id)).collect());
            }
        });
        thread.flush_queue();
        Packer { requests, replies }
    }
}

fn receive<T>(channel: &Receiver<T>, timeout: Duration) -> Option<T> {
    spin_for(timeout, || channel.try_recv().ok()).or_else(|| channel.recv().ok())
}

/// A second service on a recording client's thread. A task borrows its service, and launches borrow the client's.
struct Tenant;

impl DeviceService for Tenant {
    fn init(_: DeviceId) -> Self {
        Self
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        Arc::new(())
    }
}
