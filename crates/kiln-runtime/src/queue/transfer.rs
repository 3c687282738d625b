//! Moving contents between buffers and their users: the host, or a framework on CubeCL.

use std::{borrow::Cow, sync::Arc};

use cubecl::server::Handle;

use super::{
    locked::Queue,
    step::{Action, Step},
};
use crate::{
    Error, Result,
    buffer::{Access, Buffer, Memory},
    cpu::Block,
    process::check_cubecl_threads,
};

/// An upload of at most this many bytes does not hand the queue over.
const SMALL_UPLOAD: usize = 4096;

type Reader<'a> = &'a mut (dyn FnMut(&[u8]) + Send);

fn writing(buffer: &Arc<Buffer>) -> impl Fn(&Step) -> bool + Sync {
    |step| step.writes().any(|other| other == Arc::as_ptr(buffer))
}

fn using(buffer: &Arc<Buffer>) -> impl Fn(&Step) -> bool + Sync {
    |step| step.reads().chain(step.writes()).any(|other| other == Arc::as_ptr(buffer))
}

impl Queue<'_> {
    /// Makes way for a new buffer of `bytes` on the CPU. Queued jobs hold their inputs, so running them bounds memory.
    pub fn admit(&mut self, bytes: usize) -> Result<()> {
        if bytes <= SMALL_UPLOAD { Ok(()) } else { self.submit(&|_| false, |_| Ok(())) }
    }

    /// A new buffer of `bytes`, with `contents` if there are any.
    pub fn allocate(mut self, bytes: usize, contents: Option<Cow<[u8]>>) -> Result<Arc<Buffer>> {
        let (op, is_small) = (self.op, contents.is_some() && bytes <= SMALL_UPLOAD);
        if self.group.backend.is_cpu {
            self.admit(bytes)?;
            drop(self);
            return contents
                .map_or_else(|| Block::new(op, bytes), |all| Block::copy_of(op, &all))
                .map(Buffer::owning);
        }
        let buffer = Buffer::new(bytes);
        match contents {
            Some(contents) if is_small => {
                self.add(Action::Write(op, buffer.clone(), contents.into()), bytes)?
            }
            _ => self.submit(&|_| false, |runner| runner.write(op, &buffer, contents))?,
        }
        Ok(buffer)
    }

    /// Replaces all of `buffer`.
    pub fn write(&mut self, buffer: &Arc<Buffer>, contents: &[u8]) -> Result<()> {
        let op = self.op;
        match contents.len() <= SMALL_UPLOAD {
            true => self.add(Action::Write(op, buffer.clone(), contents.into()), contents.len()),
            false => self.submit(&using(buffer), |runner| runner.write(op, buffer, Some(contents.into()))),
        }
    }

    /// Waits for all that writes `access`, and gives its error, or else calls `read` with the bytes of its span. It
    /// may leave that call out if there are none.
    pub fn read(&mut self, access: &Access, read: Reader) -> Result<()> {
        let (op, step) = (self.op, self.backlog().count);
        self.submit(&writing(&access.buffer), |runner| {
            runner.report(access, step)?;
            runner.device.executor().read(op, &access.buffer, access.region.span(), read)
        })
    }

    /// Waits for this stream's work and for all that uses `access`, and gives its error.
    pub fn wait(&mut self, access: &Access) -> Result<()> {
        let (op, stream, step, uses) = (self.op, self.stream, self.backlog().count, using(&access.buffer));
        self.submit(&|step| Arc::ptr_eq(&step.stream, stream) || uses(step), |runner| {
            runner.report(access, step)?;
            runner.device.executor().read(op, &access.buffer, 0..0, &mut |_| ())?;
            runner.sync(op)
        })
    }

    /// The block of `access` after all that is queued, if that is host memory which only kiln writes. Its contents
    /// stay as they are for as long as it is held: a later write goes to a copy.
    pub fn snapshot(&mut self, access: &Access) -> Result<Option<Arc<Block>>> {
        if !self.group.backend.is_cpu {
            return Ok(None);
        }
        self.read(access, &mut |_| ())?;
        Ok(if let Memory::Own(block) = &access.buffer.state().memory { Some(block.clone()) } else { None })
    }

    /// The address of the buffer of `access` after all that is queued, if that is host memory which nothing else can
    /// reach. It may be written for as long as this queue stays locked.
    pub fn exclusive_address(&mut self, access: &Access) -> Result<Option<*mut u8>> {
        self.submit(&using(&access.buffer), |_| Ok(()))?;
        let is_unshared = |block: &Arc<Block>| Arc::strong_count(block) == 2;
        Ok(self.snapshot(access)?.filter(is_unshared).map(|block| block.start()))
    }

    /// Runs all that uses `access`, which is all of a borrowed buffer, and takes its memory away. Any later use is an
    /// error. It gives the error of a read, after `last_read` has seen the contents.
    pub fn revoke(&mut self, access: &Access, last_read: Option<Reader>) -> Result<()> {
        let (op, step, buffer) = (self.op, self.backlog().count, &access.buffer);
        let outcome = self.submit(&using(buffer), |runner| {
            // A failure leaves the updates that did run, and the other views.
            let (reported, span) = (runner.report(access, step), access.region.span());
            reported
                .and(last_read.map_or(Ok(()), |read| runner.device.executor().read(op, buffer, span, read)))
        });
        // A failed batch may have let go of the lock.
        self.backlog();
        buffer.state().memory = Memory::Revoked;
        outcome
    }

    fn share(&mut self) -> Result<()> {
        check_cubecl_threads(self.op)?;
        let client = &self.group.backend.streams().clients[0];
        self.backlog().runner.device.executor().share_with(client);
        Ok(())
    }

    /// The buffer of `handle`, which is a whole allocation.
    pub fn import(&mut self, handle: Handle) -> Result<Arc<Buffer>> {
        self.share()?;
        if handle.service != self.group.backend.streams().clients[0].service_id() {
            return Err(Error::Argument {
                op: self.op,
                reason: "the buffer belongs to another device".into(),
            });
        }
        let new = || Buffer::with(handle.size() as usize, Memory::Device(handle.clone()));
        Ok(self.group.shared.lock().buffer(&handle, new))
    }

    /// Hands over all that is queued, and gives CubeCL's handle for the buffer of `access`, or its error.
    pub fn export(&mut self, access: &Access) -> Result<Handle> {
        self.share()?;
        let (buffer, backlog) = (&access.buffer, self.backlog());
        let (step, mut state) = (backlog.count, buffer.state());
        let is_settled = backlog.steps.is_empty()
            && !state.errors.is_pending()
            && backlog.runner.device.gpu().is_none_or(|gpu| !gpu.order.has_several());
        let ready = state.memory.handle().filter(|_| is_settled).cloned();
        let ready = ready.map(|handle| state.errors.report(&access.region, step).map(|()| handle));
        drop(state);
        // A result that is still queued now goes straight into CubeCL's memory.
        buffer.share();
        let handle = ready.unwrap_or_else(|| {
            self.submit(&|_| true, |runner| {
                runner.report(access, step)?;
                runner.device.executor().export(buffer)
            })
        })?;
        self.group.shared.lock().buffer(&handle, || buffer.clone());
        Ok(handle)
    }
}
