//! The backends that kiln can open by name, and how it finds their devices.

use std::{fmt, str::FromStr};

use cubecl::{
    Device,
    device::{DeviceUnavailable, WgpuDeviceKind},
};
use kiln_launch::{Error, Result};

/// A CubeCL runtime that a cargo feature of the same name links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// NVIDIA GPUs.
    Cuda,
    /// Any GPU, through Vulkan or Metal.
    Wgpu,
    /// The processor, through LLVM.
    Cpu,
}

impl Backend {
    /// Every backend, in the order that [`Session::auto`](crate::Session::auto) prefers them.
    pub const ALL: &[Backend] = &[Backend::Cuda, Backend::Wgpu, Backend::Cpu];

    /// Its name, which is also that of its cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Wgpu => "wgpu",
            Self::Cpu => "cpu",
        }
    }

    /// Whether this build links it.
    pub fn is_linked(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Wgpu => cfg!(feature = "wgpu"),
            Self::Cpu => cfg!(feature = "cpu"),
        }
    }

    /// Its best device that is real hardware.
    pub(crate) fn hardware(self) -> Result<Device> {
        use WgpuDeviceKind::{DiscreteGpu, IntegratedGpu, VirtualGpu};
        let found = match self {
            _ if !self.is_linked() => {
                return Err(self.error(format!("it is not linked; turn on kiln's cargo feature `{self}`")));
            }
            Self::Cuda => match &crate::cuda::missing()[..] {
                [] => Device::cuda(0),
                parts => return Err(self.error(format!("this machine lacks {}", parts.join(", ")))),
            },
            Self::Wgpu => adapter(DiscreteGpu(0))
                .or_else(|_| adapter(IntegratedGpu(0)))
                .or_else(|_| adapter(VirtualGpu(0))),
            Self::Cpu => Device::cpu(),
        };
        found.map_err(|_| self.error("this machine has no device or no driver for it"))
    }

    /// Its best device, which for wgpu may be a software adapter.
    pub(crate) fn device(self) -> Result<Device> {
        self.hardware().or_else(|error| match self {
            Self::Wgpu => adapter(WgpuDeviceKind::Cpu).map_err(|_| error),
            _ => Err(error),
        })
    }

    pub(crate) fn error(self, reason: impl Into<String>) -> Error {
        Error::Backend { backend: self.to_string(), reason: reason.into() }
    }
}

fn adapter(kind: WgpuDeviceKind) -> Result<Device, DeviceUnavailable> {
    if cfg!(target_vendor = "apple") { Device::metal_msl(kind) } else { Device::vulkan(kind) }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|backend| backend.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|backend| backend.name()).collect();
            let reason = format!("there is none of that name; choose from {}", names.join(", "));
            Error::Backend { backend: name.to_string(), reason }
        })
    }
}
