//! An event's place in the queue.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use cubecl::{
    client::Client,
    future::{DynFut, block_on},
    server::ServerError,
};

use crate::{Context, Result, runner::failed, storage::Storage};

/// A place between two jobs.
#[derive(Default)]
pub(crate) struct Mark(Mutex<Option<Passed>>);

/// What the queue leaves when it passes a mark.
struct Passed {
    /// An empty buffer that has the health of all the jobs since the last mark.
    summary: Arc<Storage>,
    /// When they had finished, if the queue waited for that.
    time: Option<Instant>,
    fence: DynFut<Result<(), ServerError>>,
}

impl Mark {
    /// Notes that all earlier jobs have been launched. If `synchronous`, it also waits for them.
    pub fn pass(&self, client: &Client, synchronous: bool, summary: Arc<Storage>) {
        let mut passed = Passed { summary, time: None, fence: client.sync() };
        if synchronous {
            passed.fence = Box::pin(std::future::ready(block_on(passed.fence)));
            passed.time = Some(Instant::now());
        }
        *self.passed() = Some(passed);
    }

    /// Waits for the jobs before it, and gives the time that they finished, or a failure of one since
    /// the last mark.
    pub fn wait(&self, context: &Context) -> Result<Instant> {
        if self.passed().is_none() {
            context.queue().reach(self)?;
        }
        let passed = self.passed().take();
        let Passed { summary, time, fence } = passed.ok_or_else(|| failed("event", "its batch was lost"))?;
        block_on(fence).map_err(|error| failed("event", error))?;
        let time = time.unwrap_or_else(Instant::now);
        if summary.health().suspects != 0 {
            context.queue().settle("event")?;
        }
        summary.health().failure.clone().map_or(Ok(time), Err)
    }

    fn passed(&self) -> MutexGuard<'_, Option<Passed>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
