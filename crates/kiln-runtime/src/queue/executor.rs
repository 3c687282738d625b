//! What a kind of device must do for the queue.

use std::{
    borrow::Cow,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::{client::Client, server::Handle};

use super::{fence::Completion, job::Job};
use crate::{
    Result,
    buffer::{Buffer, Outcome},
};

/// What a job has launched.
#[derive(Clone, Copy, Default)]
pub(super) struct Launched {
    pub kernels: usize,
    pub compiles: usize,
    /// When the first compile began and how long all took, if they ran on other threads.
    pub compiling: Option<(Instant, Duration)>,
}

/// Each `op` is the name for an error.
pub(super) trait Executor: Send {
    /// The client on whose own thread all the other methods must be called, if there is one.
    fn client(&self) -> Option<&Client>;

    /// Starts to load the code of a packed job.
    fn load(&self, _job: &mut Job) {}

    /// Launches a job whose inputs are not known to have failed. It adds its own flags to `outcome`, and on an error
    /// says there whether state was written.
    fn launch(&mut self, job: &Job, outcome: &mut Outcome) -> Result<Launched>;

    /// Gives a long-lived buffer its memory if it has none, and `contents` if there are any.
    fn write(&mut self, op: &'static str, buffer: &Buffer, contents: Option<Cow<[u8]>>) -> Result<()>;

    /// Calls `read` with the bytes in `span`.
    fn read(
        &mut self,
        op: &'static str,
        buffer: &Buffer,
        span: Range<usize>,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()>;

    /// The end of the current stream's work so far.
    fn completion(&self) -> Completion;

    /// Notes that it shares buffers with `client`, which is on the first stream slot.
    fn share_with(&mut self, _client: &Client) {}

    /// Readies `buffer` for work on the first stream slot that is not kiln's.
    fn export(&mut self, buffer: &Arc<Buffer>) -> Result<Handle>;
}
