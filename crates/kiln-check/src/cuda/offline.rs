//! A GPU that is not there.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kiln_launch::{
    Context, Device,
    runtime::{RecordedLaunch, RecordingClient},
};

use super::Arch;

/// A context that poses as a GPU. It runs nothing, and keeps what is launched on it.
pub struct Offline {
    context: Context,
    arch: Arch,
    tap: RecordingClient,
}

/// The taps that are not in use. A tap's thread never ends and wakes every 150 µs, so a new one for each
/// [`Offline`] would starve the compilers.
fn idle() -> MutexGuard<'static, Vec<(Arch, RecordingClient)>> {
    static IDLE: Mutex<Vec<(Arch, RecordingClient)>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Offline {
    /// One that poses as `arch`.
    pub fn new(arch: Arch) -> Self {
        let reused = idle().extract_if(.., |(posed, _)| *posed == arch).next();
        let tap = reused
            .map_or_else(|| RecordingClient::new(arch.properties(), Default::default()), |(_, tap)| tap);
        Self { context: Context::new(tap.client().clone(), Device::of(tap.client())), arch, tap }
    }

    /// The context to run operators on.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The launches since the last call, those still queued included.
    pub fn launches(&self) -> Vec<RecordedLaunch> {
        // A launch that failed is not among them, and its own event tells why.
        drop(self.context.sync());
        self.tap.take()
    }
}

impl Drop for Offline {
    fn drop(&mut self) {
        self.launches();
        idle().push((self.arch, self.tap.clone()));
    }
}
