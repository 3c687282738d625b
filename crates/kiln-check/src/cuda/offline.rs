//! A GPU that is not there.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kiln_launch::{
    Context, Device,
    runtime::{RecordedLaunch, RecordingClient},
};

use super::Arch;

/// A context that simulates a GPU. It runs nothing, and keeps what is launched on it.
pub struct Offline {
    context: Context,
    arch: Arch,
    recorder: RecordingClient,
}

/// The recording clients that are not in use. A client's thread never ends and wakes every 150 µs, so a new one
/// for each [`Offline`] would starve the compilers.
fn idle() -> MutexGuard<'static, Vec<(Arch, RecordingClient)>> {
    static IDLE: Mutex<Vec<(Arch, RecordingClient)>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Offline {
    /// One that simulates `arch`.
    pub fn new(arch: Arch) -> Self {
        let reused = idle().extract_if(.., |(idle_arch, _)| *idle_arch == arch).next();
        let recorder = reused.map_or_else(
            || RecordingClient::new(arch.properties(), Default::default()),
            |(_, recorder)| recorder,
        );
        Self {
            context: Context::new(recorder.client().clone(), Device::of(recorder.client())),
            arch,
            recorder,
        }
    }

    /// The context to run operators on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The launches since the last call, those still queued included.
    pub fn launches(&self) -> Vec<RecordedLaunch> {
        // A launch that failed is not among them, and its own event tells why.
        drop(self.context.sync());
        self.recorder.take()
    }
}

impl Drop for Offline {
    fn drop(&mut self) {
        self.launches();
        idle().push((self.arch, self.recorder.clone()));
    }
}
