//! Running jobs on the CPU: in the calling thread and the pool's, with no queue of CubeCL's between.

use std::{
    borrow::Cow,
    ops::Range,
    ptr, slice,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use cubecl::{client::Client, server::Handle};
use smallvec::SmallVec;

use super::{
    executor::{Executor, Launched},
    fence::Completion,
    job::{Job, MAX_FLAGS},
};
use crate::{
    Error, Result,
    buffer::{Buffer, Memory, Outcome},
    cpu::{Block, Program},
    cubecl::host,
};

pub(super) struct Cpu {
    threads: usize,
    /// CubeCL's client, once a buffer is shared. Jobs then run on its thread, so that none of its kernels can run
    /// beside them.
    client: Option<Client>,
}

impl Cpu {
    /// Threads beyond the cores would only take turns, so those are left out. That changes no result.
    pub fn new(threads: usize) -> Self {
        let cores = host::properties().hardware.num_cpu_cores.map_or(1, |cores| cores as usize);
        Self { threads: threads.min(cores), client: None }
    }

    /// The address of `buffer`, for a reader or a writer. It holds for as long as the queue stays locked.
    fn address(&self, op: &'static str, buffer: &Buffer, writes: bool) -> Result<*mut u8> {
        let (memory, bytes) = (&mut buffer.state().memory, buffer.bytes());
        if let (Memory::Unallocated, Some(client)) = (&*memory, &self.client)
            && buffer.is_shared()
        {
            *memory = Memory::Device(client.empty(buffer.reference.padded_bytes()));
        }
        let must_copy =
            if let Memory::Own(block) = memory { writes && Arc::get_mut(block).is_none() } else { false };
        let block = match memory {
            Memory::Own(block) if must_copy => {
                // SAFETY: the block has that many bytes, and no job runs.
                Block::copy_of(op, unsafe { slice::from_raw_parts(block.start(), bytes) })?
            }
            Memory::Own(block) => return Ok(block.start()),
            Memory::Foreign(block) => return Ok(block.start()),
            Memory::Unallocated => Block::new(op, bytes)?,
            Memory::Device(handle) | Memory::Pinned { handle, .. } => {
                // Each use asks again, since a kernel of CubeCL's may be writing it or have failed to.
                let (handle, block) = (handle.clone(), self.pin(op, handle)?);
                let start = block.start();
                *memory = Memory::Pinned { handle, _pin: block };
                return Ok(start);
            }
            Memory::Revoked => return Err(Error::revoked(op)),
        };
        let start = block.start();
        *memory = Memory::Own(Arc::new(block));
        Ok(start)
    }

    fn pin(&self, op: &'static str, handle: &Handle) -> Result<Block> {
        let client = self.client.as_ref().expect("a handle comes from a client");
        let (start, guard) = host::pin(client, handle).map_err(|reason| Error::device(op, reason))?;
        // SAFETY: the guard keeps the buffer where it is.
        Ok(unsafe { Block::from_raw_parts(start, handle.size() as usize, guard) })
    }
}

impl Executor for Cpu {
    fn client(&self) -> Option<&Client> {
        self.client.as_ref()
    }

    fn load(&self, job: &mut Job) {
        let (Ok(launches), mut known) = (job.kernels.launches(), job.kernels.programs.lock()) else { return };
        known.resize(launches.len(), Weak::new());
        let program = |(launch, known): (_, &mut Weak<Program>)| {
            known.upgrade().unwrap_or_else(|| {
                let program = Program::of(launch);
                *known = Arc::downgrade(&program);
                program
            })
        };
        job.programs = launches.iter().zip(known.iter_mut()).map(program).collect();
    }

    fn launch(&mut self, job: &Job, outcome: &mut Outcome) -> Result<Launched> {
        // All that can fail before the first kernel does so here, and leaves the state as it was.
        let (op, kernels) = (job.op, &*job.kernels);
        let launches = kernels.launches()?;
        job.programs
            .iter()
            .try_for_each(|program| program.check())
            .map_err(|reason| Error::device(op, reason))?;
        let mut addresses = SmallVec::<[*mut u8; 16]>::from_elem(ptr::null_mut(), job.inputs.len());
        // An output may move to a copy, so the inputs come second.
        for output in &job.outputs {
            addresses.push(self.address(op, &output.buffer, true)?);
        }
        for (input, address) in job.inputs.iter().zip(&mut addresses) {
            *address = self.address(op, &input.buffer, false)?;
        }
        let scratch = kernels.scratch.iter().map(|buffer| Block::scratch(op, buffer.padded_bytes()));
        let scratch = scratch.collect::<Result<SmallVec<[Block; 2]>>>()?;
        let flags = [const { AtomicU32::new(0) }; MAX_FLAGS];
        addresses.extend(scratch.iter().map(Block::start));
        addresses.extend(flags[..kernels.faults().len()].iter().map(|flag| flag.as_ptr().cast()));

        let mut launched = Launched::default();
        for (at, (launch, program)) in launches.iter().zip(&job.programs).enumerate() {
            let bound =
                launch.bindings.iter().map(|to| addresses[to.buffer].wrapping_add(to.offset as usize).cast());
            // SAFETY: these are the addresses of its bindings. The queue is locked, and no other can reach them.
            let ran = unsafe { program.run(launch, self.threads, &bound.collect::<SmallVec<[_; 16]>>()) };
            let raised =
                kernels.faults().iter().zip(&flags).find_map(|(fault, flag)| fault.error(flag.load(Relaxed)));
            let ran =
                ran.map_err(|reason| Error::device(op, reason)).and_then(|ran| raised.map_or(Ok(ran), Err));
            let compile = ran.inspect_err(|_| {
                outcome.damaged_state = job.first_write(&launches[..=at], |output| output.is_state).is_some();
            })?;
            launched.kernels += 1;
            if let Some((start, time)) = compile {
                launched.compiles += 1;
                launched.compiling.get_or_insert((start, Duration::ZERO)).1 += time;
            }
        }
        Ok(launched)
    }

    fn write(&mut self, op: &'static str, buffer: &Buffer, contents: Option<Cow<[u8]>>) -> Result<()> {
        let start = self.address(op, buffer, true)?;
        if let Some(contents) = contents {
            // SAFETY: the buffer has that many bytes, and no job runs.
            unsafe { start.copy_from(contents.as_ptr(), contents.len().min(buffer.bytes())) };
        }
        Ok(())
    }

    fn read(
        &mut self,
        op: &'static str,
        buffer: &Buffer,
        span: Range<usize>,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let start = self.address(op, buffer, false)?;
        // SAFETY: the buffer has that many bytes, and no job runs.
        read(&unsafe { slice::from_raw_parts(start, buffer.bytes()) }[span]);
        Ok(())
    }

    fn completion(&self) -> Completion {
        // A framework's own kernels are part of the stream.
        self.client.iter().for_each(|client| _ = client.flush());
        Completion::At(Instant::now())
    }

    fn share_with(&mut self, client: &Client) {
        self.client.get_or_insert_with(|| client.clone());
    }

    /// CubeCL cannot adopt memory, so a buffer that is already in kiln's moves, once.
    fn export(&mut self, buffer: &Arc<Buffer>) -> Result<Handle> {
        let start = self.address("export", buffer, false)?;
        let memory = &mut buffer.state().memory;
        if let (Memory::Own(_), Some(client)) = (&*memory, &self.client) {
            let handle = client.empty(buffer.reference.padded_bytes());
            let block = self.pin("export", &handle)?;
            // SAFETY: both have that many bytes, and no job runs.
            unsafe { block.start().copy_from_nonoverlapping(start, buffer.bytes()) };
            *memory = Memory::Pinned { handle, _pin: block };
        }
        let reason = "CubeCL cannot adopt borrowed memory; export a copy";
        memory.handle().cloned().ok_or_else(|| Error::Argument { op: "export", reason: reason.into() })
    }
}
