//! An event's place in the queue.

use std::{sync::Arc, time::Instant};

use cubecl::{future::DynFut, server::ServerError};

use crate::{Lock, buffer::Buffer};

/// A place between two jobs. The queue fills it when it gets there.
pub(super) type Fence = Lock<Option<Signal>>;

pub(super) struct Signal {
    /// The stream's summary of all jobs since its last fence.
    pub summary: Arc<Buffer>,
    pub completion: Completion,
}

/// The end of all the jobs that have been launched so far.
pub(super) enum Completion {
    #[cfg_attr(not(feature = "cpu"), expect(dead_code))]
    At(Instant),
    Later(DynFut<Result<(), ServerError>>),
}
