//! The backends that kiln can open by name.

use std::{fmt, str::FromStr};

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
    /// Every backend, in the order that [`Session::auto`](crate::Session::auto) prefers them in a tie.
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

    pub(crate) fn error(self, reason: impl Into<String>) -> Error {
        Error::Backend { backend: self.to_string(), reason: reason.into() }
    }

    pub(crate) fn check_linked(self) -> Result<()> {
        let reason = || format!("this build lacks kiln's cargo feature `{self}`; {}", choices());
        if self.is_linked() { Ok(()) } else { Err(self.error(reason())) }
    }
}

fn choices() -> String {
    let choice = |backend: &Backend| match backend.is_linked() {
        true => backend.to_string(),
        false => format!("{backend} (not linked)"),
    };
    let names: Vec<_> = Backend::ALL.iter().map(choice).collect();
    format!("choose from {}; each is linked by kiln's cargo feature of its name", names.join(", "))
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
            let reason = format!("there is none of that name; {}", choices());
            Error::Backend { backend: name.to_string(), reason }
        })
    }
}
