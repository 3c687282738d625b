//! Values of kiln's own that stay on a device between calls.

use burn::{backend::StreamId, tensor::Device};
use burn_cubecl::CubeDevice;
use kiln::{Result, Session};

use crate::tensors::{cube_device, session_on};

/// A value, and the session that it belongs to. That has the stream of the thread that made the value.
#[derive(Clone, Debug)]
pub struct Resident<T> {
    pub value: T,
    pub home: Home,
}

#[derive(Clone, Debug)]
pub struct Home {
    session: Session,
    stream: StreamId,
}

impl<T> Resident<T> {
    pub fn new(device: &Device, make: impl FnOnce(&Session) -> Result<T>) -> Result<Self> {
        let session = session_on(&cube_device(device)?)?;
        Ok(Self { value: make(&session)?, home: Home { session, stream: StreamId::current() } })
    }
}

impl Home {
    /// Calls `work` with the session, for tensors on `device`. From another stream, it waits for both streams.
    pub fn visit<R>(&self, device: &CubeDevice, work: impl FnOnce(&Session) -> Result<R>) -> Result<R> {
        if self.stream == StreamId::current() {
            return work(&self.session);
        }
        session_on(device)?.sync()?;
        work(&self.session).and_then(|result| self.session.sync().map(|()| result))
    }
}
