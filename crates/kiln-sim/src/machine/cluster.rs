//! What the warps of a cluster share: its blocks' memory and barriers, and the copies in flight.

use std::{collections::BTreeMap, ops::Range};

use rand::{Rng, rngs::SmallRng};

use super::{
    LANES, Memory, Mode,
    barrier::Barrier,
    clocks::Clocks,
    mbarrier::Mbarrier,
    shared::{Access, Conflict, Shared},
};
use crate::{
    Kernel,
    fault::{Result, ensure, fault},
};

/// Shared memory below this address is the system's.
pub(super) const RESERVED_BYTES: usize = 1024;
/// The bits of a shared address from here up name a block of the cluster.
pub(super) const RANK_SHIFT: u32 = 24;
/// The most mbarriers that a block may initialize.
const MAX_MBARRIERS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SharedAddress {
    pub rank: usize,
    pub offset: usize,
}

impl SharedAddress {
    pub fn of(bits: u64) -> Self {
        Self { rank: (bits as u32 >> RANK_SHIFT) as usize, offset: bits as usize & ((1 << RANK_SHIFT) - 1) }
    }

    pub fn bits(self) -> u64 {
        ((self.rank as u64) << RANK_SHIFT) + self.offset as u64
    }
}

/// Bytes of the shared memory of one block, known to be in bounds.
#[derive(Clone)]
pub(crate) struct SharedRange {
    rank: usize,
    bytes: Range<usize>,
}

/// An asynchronous copy into shared memory.
pub(crate) struct Load {
    pub to: SharedRange,
    pub bytes: Vec<u8>,
    pub mode: Mode,
    pub pc: u32,
}

/// An asynchronous read of shared memory: by `wgmma`, or by a bulk copy with the runs of global memory that it writes.
pub(crate) struct Store {
    pub from: Vec<SharedRange>,
    pub runs: Vec<(u64, Vec<u8>)>,
    pub pc: u32,
}

/// Copies that an mbarrier tracks, with what their end adds to its pending arrivals and its tx-count.
struct Tracked {
    loads: Vec<Load>,
    barrier: SharedAddress,
    counts: (i64, i64),
}

pub(crate) struct Block {
    shared: Shared,
    pub barriers: [Barrier; 16],
    live_warps: usize,
    /// The registers that `setmaxnreg` has released, for each lane of one warp.
    pub spare_registers: u32,
}

pub(crate) struct Cluster<'k> {
    pub kernel: &'k Kernel,
    pub blocks: Vec<Block>,
    pub barrier: Barrier,
    mbarriers: BTreeMap<SharedAddress, Mbarrier>,
    /// The agents that threads and mbarriers have taken, and the number that there is room for.
    agents: Range<usize>,
    tracked: Vec<Tracked>,
    pub clocks: Clocks,
    live_threads: usize,
    /// The number of events that may have unblocked a thread.
    pub wakeups: u64,
}

impl<'k> Cluster<'k> {
    pub fn new(kernel: &'k Kernel, blocks: usize, threads: usize, shared_bytes: usize) -> Self {
        let live_warps = threads.div_ceil(LANES);
        let block = || Block {
            shared: Shared::new(shared_bytes),
            barriers: Default::default(),
            live_warps,
            spare_registers: 0,
        };
        let tracked_blocks = if shared_bytes > 0 { blocks } else { 0 };
        let agents =
            tracked_blocks * live_warps * LANES..tracked_blocks * (live_warps * LANES + MAX_MBARRIERS);
        Self {
            kernel,
            blocks: (0..blocks).map(|_| block()).collect(),
            barrier: Barrier::default(),
            mbarriers: BTreeMap::new(),
            tracked: Vec::new(),
            clocks: Clocks::new(agents.start, agents.end),
            agents,
            live_threads: blocks * threads,
            wakeups: 0,
        }
    }

    #[inline]
    pub fn range(
        &self,
        SharedAddress { rank, offset }: SharedAddress,
        len: usize,
        align: usize,
    ) -> Result<SharedRange> {
        let block =
            self.blocks.get(rank).ok_or_else(|| fault!(OutOfBounds, "the cluster has no block {rank}"))?;
        ensure!(block.live_warps > 0, Undefined, "block {rank} of the cluster has exited");
        let (start, size) = (offset as isize - RESERVED_BYTES as isize, block.shared.bytes.len());
        ensure!(
            start >= 0 && start as usize + len <= size,
            OutOfBounds,
            "{len} bytes at {start} in {size} of shared memory"
        );
        ensure!(
            offset & (align - 1) == 0,
            OutOfBounds,
            "the shared address {offset} is no multiple of {align}"
        );
        Ok(SharedRange { rank, bytes: start as usize..start as usize + len })
    }

    #[inline]
    pub fn bytes(&mut self, range: &SharedRange) -> &mut [u8] {
        &mut self.blocks[range.rank].shared.bytes[range.bytes.clone()]
    }

    #[inline]
    fn by(&self, thread: usize, mode: Mode, pc: u32) -> Access {
        Access { epoch: self.clocks.epoch(thread), pc, agent: thread as u16, mode, bytes: 0 }
    }

    #[inline]
    fn check(&self, range: &SharedRange, mode: Mode, thread: usize) -> Result<()> {
        self.blocks[range.rank].shared.check(range.bytes.clone(), mode, thread, &self.clocks).map_err(
            |Conflict(what, pc)| {
                fault!(
                    Race,
                    "shared memory at {} conflicts with {what} ({})",
                    range.bytes.start,
                    self.kernel.quote(pc as usize)
                )
            },
        )
    }

    /// The bytes of `range`, for `thread` to use now.
    #[inline]
    pub fn access(&mut self, range: &SharedRange, mode: Mode, thread: usize, pc: u32) -> Result<&mut [u8]> {
        let (access, shared) = (self.by(thread, mode, pc), &mut self.blocks[range.rank].shared);
        if mode != Mode::Read || !shared.read_ordered(range.bytes.clone(), access, self.clocks.of(thread)) {
            self.check(range, mode, thread)?;
            self.blocks[range.rank].shared.record(range.bytes.clone(), access);
        }
        Ok(self.bytes(range))
    }

    pub fn start_load(&mut self, load: &Load, thread: usize) -> Result<()> {
        self.check(&load.to, load.mode, thread)?;
        self.blocks[load.to.rank].shared.start(load.to.bytes.clone(), true, load.pc);
        Ok(())
    }

    /// Ends a copy that `thread` has waited for.
    pub fn finish_load(&mut self, load: Load, thread: usize) {
        let access = self.by(thread, load.mode, load.pc);
        self.land(load, access);
    }

    fn land(&mut self, load: Load, access: Access) {
        self.bytes(&load.to).copy_from_slice(&load.bytes);
        self.blocks[load.to.rank].shared.finish(load.to.bytes, access);
    }

    /// Starts an asynchronous read, and gives its bytes. Nothing may change them until it is finished.
    pub fn start_read(&mut self, range: &SharedRange, thread: usize, pc: u32) -> Result<&[u8]> {
        self.check(range, Mode::AsyncRead, thread)?;
        self.blocks[range.rank].shared.start(range.bytes.clone(), false, pc);
        Ok(self.bytes(range))
    }

    /// Ends the reads of a `store` that `thread` has waited for.
    pub fn finish_reads(&mut self, store: &mut Store, thread: usize) {
        for range in store.from.drain(..) {
            let access = self.by(thread, Mode::AsyncRead, store.pc);
            self.blocks[range.rank].shared.finish(range.bytes, access);
        }
    }

    pub fn init_mbarrier(&mut self, at: SharedAddress, count: u32, thread: usize, pc: u32) -> Result<()> {
        let range = self.range(at, 8, 8)?;
        self.invalidate_mbarrier(at)?;
        self.access(&range, Mode::Write, thread, pc)?;
        self.blocks[at.rank].shared.mark_mbarrier(range.bytes, true);
        let agent = self
            .agents
            .next()
            .ok_or_else(|| fault!(Unknown, "more than {MAX_MBARRIERS} mbarriers in a block"))?;
        self.mbarriers
            .insert(at, Mbarrier::new(count, agent, self.by(thread, Mode::Write, pc), self.clocks.zero())?);
        Ok(())
    }

    /// The mbarrier at `at`, whose initialization `thread` must have seen.
    pub fn mbarrier(&mut self, at: SharedAddress, thread: usize) -> Result<(&mut Mbarrier, &mut Clocks)> {
        self.range(at, 8, 8)?;
        let barrier = self.mbarriers.get_mut(&at);
        let is_seen = |barrier: &&mut Mbarrier| {
            self.clocks.has_seen(thread, barrier.init.agent.into(), barrier.init.epoch)
                || barrier.fenced_in.is_some_and(|generation| generation < self.barrier.generation)
        };
        let barrier = barrier
            .filter(is_seen)
            .ok_or_else(|| fault!(Race, "no barrier orders `mbarrier.init` before this use"))?;
        Ok((barrier, &mut self.clocks))
    }

    pub fn invalidate_mbarrier(&mut self, at: SharedAddress) -> Result<()> {
        let range = self.range(at, 8, 8)?;
        self.blocks[at.rank].shared.mark_mbarrier(range.bytes, false);
        self.mbarriers.remove(&at);
        Ok(())
    }

    /// Lets the cluster's next barrier show all threads the mbarriers that `thread` has initialized, even if it is relaxed.
    pub fn fence_mbarrier_init(&mut self, thread: usize) {
        for barrier in self.mbarriers.values_mut().filter(|barrier| usize::from(barrier.init.agent) == thread)
        {
            barrier.fenced_in.get_or_insert(self.barrier.generation);
        }
    }

    /// Leaves started `loads` to an mbarrier. Their end adds `counts` to its pending arrivals and its tx-count.
    pub fn track(&mut self, loads: Vec<Load>, barrier: SharedAddress, counts: (i64, i64)) {
        self.tracked.push(Tracked { loads, barrier, counts });
    }

    /// Ends one of the copies that a thread is waiting for, if there is any.
    pub fn finish_awaited(&mut self, rng: &mut SmallRng) -> Result<bool> {
        let is_awaited =
            |at: &usize| self.mbarriers.get(&self.tracked[*at].barrier).is_some_and(|it| it.is_awaited);
        let awaited: Vec<_> = (0..self.tracked.len()).filter(is_awaited).collect();
        if awaited.is_empty() {
            return Ok(false);
        }
        let Tracked { loads, barrier, counts } =
            self.tracked.swap_remove(awaited[rng.random_range(..awaited.len())]);
        let barrier = self.mbarriers.get_mut(&barrier).expect("it is awaited");
        let (agent, epoch) = (barrier.agent as u16, barrier.phase + 1);
        self.wakeups += u64::from(barrier.add(counts.0, counts.1)?);
        for load in loads {
            let access = Access { epoch, pc: load.pc, agent, mode: load.mode, bytes: 0 };
            self.land(load, access);
        }
        Ok(true)
    }

    /// Completes those barriers of block `rank` and of the cluster at which all have arrived.
    pub fn complete_barriers(&mut self, rank: usize) {
        let Block { barriers, live_warps, .. } = &mut self.blocks[rank];
        let completed = barriers.iter_mut().map(|barrier| u64::from(barrier.try_complete(*live_warps)));
        self.wakeups += completed.sum::<u64>() + u64::from(self.barrier.try_complete(self.live_threads));
    }

    /// Takes exited threads of block `rank` out of the barriers' counts.
    pub fn exit(&mut self, rank: usize, threads: usize, is_whole_warp: bool) -> Result<()> {
        self.live_threads -= threads;
        self.blocks[rank].live_warps -= usize::from(is_whole_warp);
        self.complete_barriers(rank);
        let mut loads = self.tracked.iter().flat_map(|tracked| &tracked.loads);
        match loads.find(|load| load.to.rank == rank && self.blocks[rank].live_warps == 0) {
            Some(load) => Err(fault!(
                Race,
                "the block exits during a copy into it ({})",
                self.kernel.quote(load.pc as usize)
            )),
            None => Ok(()),
        }
    }
}

impl Store {
    /// Writes its runs of global memory.
    pub fn finish_writes(self, memory: &mut Memory) -> Result<()> {
        self.runs.iter().try_for_each(|(address, bytes)| {
            memory.write(*address, bytes.len()).map(|to| to.copy_from_slice(bytes))
        })
    }
}
