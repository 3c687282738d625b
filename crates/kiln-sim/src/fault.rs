//! What the simulator reports.

/// Why a kernel was refused or stopped.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind}: {reason}")]
pub struct Fault {
    /// Its class.
    pub kind: FaultKind,
    /// What happened, and in which thread and line of the PTX.
    pub reason: String,
}

/// The classes of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FaultKind {
    /// An instruction, modifier or directive that the simulator does not know.
    #[error("unknown PTX")]
    Unknown,
    /// A launch or a tensor map that the driver would refuse.
    #[error("invalid argument")]
    Invalid,
    /// An access outside an allocation, or a misaligned one.
    #[error("out of bounds")]
    OutOfBounds,
    /// Two accesses that nothing orders, of which one writes.
    #[error("race")]
    Race,
    /// Threads that wait or spin for ever.
    #[error("deadlock")]
    Deadlock,
    /// Anything else that the ISA leaves undefined, and `trap`.
    #[error("undefined behaviour")]
    Undefined,
}

pub(crate) type Result<T> = std::result::Result<T, Box<Fault>>;

/// A boxed [`Fault`] of a kind, with a formatted reason.
macro_rules! fault {
    ($kind:ident, $($reason:tt)+) => {
        Box::new($crate::Fault { kind: $crate::FaultKind::$kind, reason: format!($($reason)+) })
    };
}

/// Returns that fault unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err($crate::fault::fault!($($fault)+));
        }
    };
}

pub(crate) use {ensure, fault};
