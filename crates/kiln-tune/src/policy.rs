//! When the tuner may spend time.

use std::{str::FromStr, time::Duration};

use kiln_launch::{Error, Result};

/// When variants are measured. A budget is for one problem, and is looked at between steps: a compile or a
/// launch is never cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// Always the operator's guess.
    Heuristic,
    /// Always the operator's guess, and from the environment also a device that does not depend on
    /// measurements. One build on one machine then gives the same bits on every run.
    Deterministic,
    /// What the cache holds, else the guess. Nothing is measured.
    Cached,
    /// As `Cached`, but a problem is measured once it has proved hot. This is the default.
    Hot {
        /// The time that its calls must have taken, going by the device's roofline.
        after: Duration,
        /// The time that measuring it may take.
        budget: Duration,
    },
    /// As `Cached`, but any other problem is measured at its first call.
    Measure {
        /// The time that measuring it may take.
        budget: Duration,
    },
    /// Times every variant in full, for each exact shape, and leaves the cache alone. It is the yardstick
    /// for the others.
    Exhaustive,
}

impl Default for Policy {
    fn default() -> Self {
        Self::Hot { after: Duration::from_secs(2), budget: Duration::from_millis(500) }
    }
}

impl Policy {
    /// The one that `KILN_TUNE` names, or else the default.
    pub fn from_env() -> Result<Self> {
        let name = std::env::var_os("KILN_TUNE").filter(|name| !name.is_empty());
        name.map_or(Ok(Self::default()), |name| name.to_string_lossy().parse())
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = [
            ("hot", Self::default()),
            ("heuristic", Self::Heuristic),
            ("deterministic", Self::Deterministic),
            ("cached", Self::Cached),
            ("measure", Self::Measure { budget: Duration::from_secs(10) }),
            ("exhaustive", Self::Exhaustive),
        ];
        all.iter().find(|(other, _)| *other == name).map(|&(_, policy)| policy).ok_or_else(|| {
            let names = all.map(|(name, _)| name).join(", ");
            Error::Argument {
                op: "KILN_TUNE",
                reason: format!("there is no policy `{name}`; choose from {names}"),
            }
        })
    }
}
