//! What ranks tell each other before a collective.

use std::fmt;

use kiln::{Error, Result};

use super::ReduceOp;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Call {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    AllGather,
    Broadcast(usize),
    Barrier,
}

impl Call {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce(_) => "all_reduce",
            Self::ReduceScatter(_) => "reduce_scatter",
            Self::AllGather => "all_gather",
            Self::Broadcast(_) => "broadcast",
            Self::Barrier => "barrier",
        }
    }

    /// Whether it replaces the tensor of `rank`.
    pub fn writes(self, rank: usize) -> bool {
        matches!(self, Self::AllReduce(_)) || matches!(self, Self::Broadcast(root) if root != rank)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllReduce(how) | Self::ReduceScatter(how) => write!(f, "{} ({how:?})", self.name()),
            Self::Broadcast(root) => write!(f, "broadcast from rank {root}"),
            _ => f.write_str(self.name()),
        }
    }
}

#[derive(Clone, PartialEq)]
pub(super) enum Header {
    /// It describes the call.
    Ready(String),
    Failed(String),
    Left,
}

impl Header {
    /// That of a rank which has got this far with a call.
    pub fn of<T>(description: &str, outcome: &Result<T>) -> Self {
        outcome
            .as_ref()
            .map_or_else(|error| Self::Failed(error.to_string()), |_| Self::Ready(description.into()))
    }
}

/// Requires all ranks to be ready for the same call.
pub(super) fn agree<'a>(call: Call, headers: impl IntoIterator<Item = &'a Header>) -> Result<()> {
    let mut first = None;
    for (rank, header) in headers.into_iter().enumerate() {
        let reason = match header {
            Header::Left => format!("rank {rank} has left"),
            Header::Failed(cause) => format!("rank {rank} failed: {cause}"),
            Header::Ready(own) => match *first.get_or_insert(own) {
                first if first == own => continue,
                first => format!("the ranks disagree: rank 0 calls {first}, and rank {rank} {own}"),
            },
        };
        return Err(Error::Ranks { op: call.name(), reason });
    }
    Ok(())
}
