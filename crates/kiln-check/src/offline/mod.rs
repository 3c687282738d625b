//! A GPU that is not there.

mod plans;
mod wgpu;

use std::sync::{Mutex, MutexGuard, PoisonError};

use kiln_launch::{
    Context, Device,
    runtime::{RecordedLaunch, RecordingClient},
};

pub use self::plans::{Coverage, Finding};
pub(crate) use self::{plans::plans, wgpu::wgpu_properties};
use crate::{cuda::Arch, metal, vulkan::Family};

/// What an [`Offline`] GPU poses as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An NVIDIA GPU under CUDA.
    Cuda(Arch),
    /// Apple silicon under wgpu.
    Metal,
    /// Another GPU under wgpu.
    Vulkan(Family),
}

impl From<Arch> for Target {
    fn from(arch: Arch) -> Self {
        Self::Cuda(arch)
    }
}

/// A context that poses as a GPU. It runs nothing, and keeps what is launched on it.
pub struct Offline {
    context: Context,
    target: Target,
    recorder: RecordingClient,
}

/// The recording clients that are not in use. A client's thread never ends and wakes every 150 µs, so a new one
/// for each [`Offline`] would starve the compilers.
fn idle() -> MutexGuard<'static, Vec<(Target, RecordingClient)>> {
    static IDLE: Mutex<Vec<(Target, RecordingClient)>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Offline {
    /// One that poses as `target`.
    pub fn new(target: impl Into<Target>) -> Self {
        let target = target.into();
        let reused = idle().extract_if(.., |(idle, _)| *idle == target).next();
        let recorder = match (reused, target) {
            (Some((_, recorder)), _) => recorder,
            (None, Target::Cuda(arch)) => {
                RecordingClient::new("recording", arch.properties(), Default::default())
            }
            (None, Target::Metal) => metal::recorder(),
            (None, Target::Vulkan(family)) => family.recorder(),
        };
        Self {
            context: Context::new(recorder.client().clone(), Device::of(recorder.client())),
            target,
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
        idle().push((self.target, self.recorder.clone()));
    }
}
