//! Telling a user what ran where. Blocks run on a thread of Burn's, under the stream of the thread that queued them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::{
    backend::{StreamId, ir::OperationIr},
    tensor::Device,
};
use burn_cubecl::CubeDevice;
use kiln::{Error, Result};
use kiln_graph::Explanation;

use crate::tensors::cube_device;

type Stream = (CubeDevice, StreamId);

/// The explanations that are being made, the innermost last.
static WANTED: Mutex<Vec<(Stream, Explanation)>> = Mutex::new(Vec::new());

fn wanted() -> MutexGuard<'static, Vec<(Stream, Explanation)>> {
    WANTED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn take(stream: &Stream) -> Option<Explanation> {
    let mut wanted = wanted();
    wanted.iter().rposition(|(own, _)| own == stream).map(|at| wanted.remove(at).1)
}

/// Calls `work`, and tells which of the operations that it queued on `device` kiln fused, and which it left to Burn and
/// why. It waits for the device before and after.
///
/// Operations on quantized tensors, and those of other backend extensions, never reach kiln and are not listed.
pub fn explain<T>(device: &Device, work: impl FnOnce() -> T) -> Result<(T, Explanation)> {
    /// It withdraws the request if `work` panics.
    struct Request(Option<Stream>);
    impl Drop for Request {
        fn drop(&mut self) {
            self.0.iter().for_each(|stream| drop(take(stream)));
        }
    }
    let stream = (cube_device(device)?, StreamId::current());
    let sync = || device.sync().map_err(|error| Error::device("explain", error));
    sync()?;
    wanted().push((stream.clone(), Explanation::default()));
    let mut request = Request(Some(stream));
    let result = work();
    sync()?;
    Ok((result, request.0.take().and_then(|stream| take(&stream)).unwrap_or_default()))
}

/// The explanation that a block adds to, if one is wanted.
pub(super) struct Listener(Option<(Stream, Explanation)>);

impl Listener {
    pub fn of(device: &CubeDevice) -> Self {
        let stream = (device.clone(), StreamId::current());
        Self(take(&stream).map(|explanation| (stream, explanation)))
    }

    pub fn explanation(&mut self) -> Option<&mut Explanation> {
        self.0.as_mut().map(|(_, explanation)| explanation)
    }

    pub fn leave(&mut self, operation: &OperationIr, reason: &Error) {
        if let Some(explanation) = self.explanation() {
            // It prints as `Module(Conv2d(Conv2dOpIr { ..` or `Float(F32, Cross(CrossOpIr { ..`.
            let text = format!("{operation:?}");
            let outer = text.split('{').next().unwrap_or_default();
            explanation.leave(
                outer.rsplit('(').nth(1).and_then(|name| name.rsplit(' ').next()).unwrap_or(outer),
                reason,
            );
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        wanted().extend(self.0.take());
    }
}
