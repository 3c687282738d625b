//! Running jobs through CubeCL's own queue, on its device's thread.

use std::{
    borrow::Cow,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use cubecl::{client::Client, server::Handle};
use cubecl_runtime::memory_management::MemoryScope;

use super::{
    executor::{Executor, Launched},
    fence::Completion,
    flags::{Flags, GraphFlags},
    job::{Fault, Job},
};
use crate::{
    Error, Result,
    buffer::{Buffer, FlagSet, Memory, Outcome},
    cpu::try_vec,
    cubecl::{Packed, StreamOrder, Streams, allocate_dedicated, compiles, download, to_bytes},
};

/// After a pause this long, a pool that has more than [`SPARE_BYTES`] unused gives them back.
const PAUSE: Duration = Duration::from_secs(1);
const SPARE_BYTES: u64 = 128 << 20;

pub(super) struct Gpu {
    pub order: StreamOrder,
    pub flags: Flags,
    /// The graph whose jobs are being launched, if there is one.
    pub pass: Option<GraphPass>,
    last_batch: Instant,
}

/// One pass through the jobs of a graph.
#[derive(Default)]
pub(super) struct GraphPass {
    pub flags: GraphFlags,
    /// The slot of each flag of the job at hand.
    pub slots: Vec<usize>,
    /// The flags that the gate stands for, if none can have been raised since it was set.
    gated: FlagSet,
    pub scratch: Vec<Handle>,
}

impl GraphPass {
    pub fn new(flags: GraphFlags) -> Self {
        Self { flags, ..Self::default() }
    }
}

/// The first launch of `job` that must be guarded, and for each of its flags whether a launch from there on can raise it.
pub(super) fn guarded_from(job: &Job, launches: &[Packed]) -> (usize, Vec<bool>) {
    let first = job.first_write(launches, |output| output.is_state || output.buffer.is_shared());
    let (first, flags) = (first.unwrap_or(launches.len()), job.buffers().count() + job.kernels.scratch.len());
    let late = || launches[first..].iter().flat_map(|launch| &launch.bindings);
    (first, (0..job.kernels.faults().len()).map(|at| late().any(|to| to.buffer == flags + at)).collect())
}

impl Gpu {
    pub fn new(streams: Streams) -> Self {
        Self {
            order: StreamOrder::new(streams),
            flags: Flags::default(),
            pass: None,
            last_batch: Instant::now(),
        }
    }

    /// Gives spare memory back, if this batch comes after a pause. A framework's pool is its own affair.
    pub fn begin_batch(&mut self) {
        let (client, now) = (self.order.client(), Instant::now());
        if now - std::mem::replace(&mut self.last_batch, now) >= PAUSE && !self.order.streams.is_guest {
            let usage = client.memory_report(MemoryScope::Device).usage();
            if usage.bytes_reserved.saturating_sub(usage.bytes_in_use) > SPARE_BYTES {
                // If it fails, the memory only stays.
                let _ = client.memory_cleanup();
            }
        }
    }

    pub fn switch_to(&mut self, slot: usize) {
        if slot != self.order.slot() {
            // A stream's work must not wait for that stream's next batch.
            let _ = self.order.client().flush();
            // Every stream slot may raise flags, so they are cleared before there is a second.
            self.flags.handle(self.order.client(), 0);
            self.order.switch_to(slot);
        }
    }

    /// Resolves every pending mark.
    pub fn resolve(&mut self) {
        if self.flags.is_armed(FlagSet::MAX) {
            self.order.join(0);
            self.flags.resolve(self.order.client());
            self.order.join(0);
        }
    }

    /// The handle of `buffer`, once the current stream slot may use it.
    pub fn bind(&mut self, op: &'static str, buffer: &Buffer, writes: bool) -> Result<Handle> {
        let state = &mut *buffer.state();
        self.order.order(&mut state.uses, writes, buffer.is_shared());
        if let Memory::Unallocated = state.memory {
            state.memory = Memory::Device(self.order.client().empty(buffer.reference.padded_bytes()));
        }
        state.memory.handle().cloned().ok_or_else(|| Error::revoked(op))
    }

    /// The same for the inputs and the outputs of `job`.
    pub fn bind_all(&mut self, job: &Job) -> Result<Vec<Handle>> {
        job.buffers()
            .enumerate()
            .map(|(at, buffer)| self.bind(job.op, buffer, at >= job.inputs.len()))
            .collect()
    }

    /// The guard for a job that depends on the flags `pending`, if it needs one.
    fn guard(&mut self, pending: FlagSet) -> Option<Handle> {
        let client = self.order.client();
        (pending != 0).then(|| match &mut self.pass {
            Some(pass) => {
                let is_new = std::mem::replace(&mut pass.gated, pending) != pending;
                self.flags.graph_guard(client, &pass.flags, is_new.then_some(pending))
            }
            None => self.flags.guard(client, self.order.slot(), pending),
        })
    }

    /// A slot for each flag of `job`.
    fn arm(&mut self, job: &Job, damaging: &[bool], outcome: &mut Outcome) -> Vec<usize> {
        let slot = |(at, (fault, &is_damaging)): (usize, (&Fault, &bool))| {
            let causes = outcome.pending | outcome.damaging;
            let slot = match &mut self.pass {
                Some(pass) => {
                    pass.flags.add_causes(pass.slots[at], causes);
                    pass.gated = 0;
                    pass.slots[at]
                }
                None => self.flags.arm(fault.clone(), causes),
            };
            *(if is_damaging { &mut outcome.damaging } else { &mut outcome.pending }) |= 1 << slot;
            slot
        };
        job.kernels.faults().iter().zip(damaging).enumerate().map(slot).collect()
    }
}

impl Executor for Gpu {
    fn client(&self) -> Option<&Client> {
        Some(self.order.client())
    }

    fn launch(&mut self, job: &Job, outcome: &mut Outcome) -> Result<Launched> {
        let launches = job.kernels.launches()?;
        let (first_guarded, damaging) = match outcome.is_clean() && job.kernels.faults().is_empty() {
            true => (launches.len(), Vec::new()),
            false => guarded_from(job, launches),
        };
        let mut handles = self.bind_all(job)?;
        let (outputs, client) = (job.inputs.len()..handles.len(), self.order.client().clone());
        handles.extend(job.kernels.scratch.iter().map(|buffer| client.empty(buffer.padded_bytes())));
        if let Some(pass) = self.pass.as_mut().filter(|_| client.is_capturing()) {
            pass.scratch.extend_from_slice(&handles[outputs.end..]);
        }
        let slots = self.arm(job, &damaging, outcome);
        handles.extend(slots.iter().map(|&slot| self.flags.handle(&client, slot)));

        // CubeCL counts all that a failed launch would have written as lost.
        outcome.damaged_state = true;
        let (mut launched, mut guard) = (Launched::default(), None);
        for (at, launch) in launches.iter().enumerate() {
            if at == first_guarded {
                guard = self.guard(outcome.pending);
            }
            launched.kernels += 1;
            launched.compiles += usize::from(compiles(|| launch.launch(&client, &handles, guard.as_ref())));
            // A later launch would wipe CubeCL's record of a failure, so each is checked.
            if !client.is_capturing() {
                client.check(&handles[outputs.clone()]).map_err(|error| Error::device(job.op, error))?;
            }
        }
        if let Some(pass) = self.pass.as_mut().filter(|_| outcome.damaging != 0) {
            pass.gated = 0;
        }
        outcome.pending |= outcome.damaging;
        Ok(launched)
    }

    fn write(&mut self, op: &'static str, buffer: &Buffer, contents: Option<Cow<[u8]>>) -> Result<()> {
        let size = buffer.reference.padded_bytes();
        let padded = |contents: Cow<[u8]>| match contents {
            Cow::Owned(contents) if contents.capacity() >= size => Ok(contents),
            other => try_vec(op, size).map(|mut copy| {
                copy.extend_from_slice(&other);
                copy
            }),
        };
        let (contents, state) = (contents.map(padded).transpose()?, &mut *buffer.state());
        self.order.order(&mut state.uses, true, buffer.is_shared());
        let client = self.order.client();
        match (state.memory.handle(), contents) {
            (Some(handle), Some(contents)) => {
                client.write(handle, to_bytes(contents, handle.size_in_used() as usize))
            }
            (Some(_), None) => {}
            (None, _) if matches!(state.memory, Memory::Revoked) => return Err(Error::revoked(op)),
            (None, contents) => {
                state.memory = Memory::Device(allocate_dedicated(client, self.order.id(), size, contents));
            }
        }
        client.check(state.memory.handle()).map_err(|error| Error::device(op, error))
    }

    fn read(
        &mut self,
        op: &'static str,
        buffer: &Buffer,
        span: Range<usize>,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let handle = self.bind(op, buffer, false)?;
        if span.is_empty() {
            return Ok(());
        }
        download(self.order.client(), handle, span, read).map_err(|reason| Error::device(op, reason))
    }

    fn completion(&self) -> Completion {
        Completion::Later(self.order.client().sync())
    }

    fn export(&mut self, buffer: &Arc<Buffer>) -> Result<Handle> {
        let handle = self.bind("export", buffer, false)?;
        self.order.join(1);
        Ok(handle)
    }
}
