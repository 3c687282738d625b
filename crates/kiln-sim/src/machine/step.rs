//! All that an instruction can reach while some lanes of a warp execute it.

use rand::rngs::SmallRng;

use super::{Cluster, Lanes, Memory, Mode, Row, SharedAddress, Traffic, WarpState, clocks::Members};
use crate::{
    fault::{Result, ensure, fault},
    ptx::{Address, Register},
};

/// Where the state spaces lie among generic addresses. Each has 4 GiB, and global memory lies above them.
pub(crate) const SHARED_WINDOW: u64 = 1 << 32;
pub(crate) const LOCAL_WINDOW: u64 = 2 << 32;
/// Kernel parameters and a module's variables, which are read-only.
pub(crate) const CONSTANT_WINDOW: u64 = 3 << 32;

/// The state space that an instruction names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    /// Parameters and constants go by their generic addresses too.
    Generic,
    Global,
    /// Global, through the read-only cache.
    NonCoherent,
    Local,
    /// The block's own shared memory.
    Shared,
    /// That of any block of the cluster.
    SharedCluster,
}

pub(crate) struct Step<'a, 'k> {
    pub warp: &'a mut WarpState,
    pub cluster: &'a mut Cluster<'k>,
    pub memory: &'a mut Memory,
    pub constants: &'a [u8],
    pub rng: &'a mut SmallRng,
    /// The lanes that execute it.
    pub lanes: Lanes,
    pub pc: u32,
    /// The instructions that the launch has executed.
    pub time: u64,
    /// The time of the last store, copy or exit.
    pub progress: u64,
    /// Where it is counted. Lanes then stay together as they would on a GPU.
    pub traffic: Option<&'a mut Traffic>,
}

impl Step<'_, '_> {
    #[inline]
    pub fn row(&self, register: Register) -> &Row {
        &self.warp.registers[register.0 as usize]
    }

    #[inline]
    pub fn get(&self, register: Register, lane: usize) -> u64 {
        self.row(register)[lane]
    }

    /// An operand that must be the same in all lanes.
    pub fn uniform(&self, register: Register, mask: u64) -> Result<u64> {
        let value = self.get(register, self.lanes.first()) & mask;
        let is_uniform = self.lanes.iter().all(|lane| self.get(register, lane) & mask == value);
        ensure!(is_uniform, Undefined, "an operand differs between the lanes of a warp");
        Ok(value)
    }

    #[inline]
    pub fn set(&mut self, register: Register, lane: usize, value: u64) {
        self.warp.registers[register.0 as usize][lane] = value;
    }

    /// Writes the executing lanes of a register.
    #[inline]
    pub fn set_row(&mut self, register: Register, values: &Row) {
        let row = &mut self.warp.registers[register.0 as usize];
        if self.lanes == Lanes::ALL {
            *row = *values;
        } else {
            self.lanes.iter().for_each(|lane| row[lane] = values[lane]);
        }
    }

    /// A lane's number in its cluster.
    #[inline]
    pub fn thread(&self, lane: usize) -> usize {
        self.warp.first_thread + lane
    }

    pub fn members(&self) -> Members {
        (self.warp.first_thread, self.lanes)
    }

    pub fn require_full_warp(&self) -> Result<()> {
        ensure!(
            self.lanes == Lanes::ALL,
            Undefined,
            "only the lanes {:#010x} of a warp execute it",
            self.lanes.0
        );
        Ok(())
    }

    #[inline]
    pub fn address(&self, Address { base, offset }: Address, lane: usize) -> u64 {
        self.get(base, lane).wrapping_add(offset)
    }

    #[inline]
    pub fn shared_address(&self, space: Space, address: u64) -> Result<SharedAddress> {
        let (at, is_shared) =
            (SharedAddress::of(address), space != Space::Generic || address >> 32 == SHARED_WINDOW >> 32);
        ensure!(is_shared, OutOfBounds, "{address:#x} is no address of shared memory");
        ensure!(
            space != Space::Shared || at.rank == self.warp.rank,
            OutOfBounds,
            "{:#x} is outside the block's shared memory",
            address as u32
        );
        Ok(at)
    }

    /// `len` bytes that `lane` reads. They are aligned to their size, a power of two.
    #[inline]
    pub fn read(&mut self, space: Space, address: u64, len: usize, lane: usize, mode: Mode) -> Result<&[u8]> {
        ensure!(
            address as usize & (len - 1) == 0,
            OutOfBounds,
            "the address {address:#x} is no multiple of {len}"
        );
        match (space, address >> 32 << 32) {
            (Space::Generic | Space::Global | Space::NonCoherent, CONSTANT_WINDOW) => {
                let start = address as u32 as usize;
                self.constants
                    .get(start..start + len)
                    .ok_or_else(|| fault!(OutOfBounds, "{len} bytes at {start} in constant memory"))
            }
            (Space::Generic, SHARED_WINDOW | LOCAL_WINDOW)
            | (Space::Local | Space::Shared | Space::SharedCluster, _) => {
                self.on_chip(space, address, len, lane, mode).map(|bytes| &*bytes)
            }
            _ => self.memory.read(address, len, space != Space::NonCoherent),
        }
    }

    /// The same for bytes that it writes, or updates atomically.
    #[inline]
    pub fn write(
        &mut self,
        space: Space,
        address: u64,
        len: usize,
        lane: usize,
        mode: Mode,
    ) -> Result<&mut [u8]> {
        self.progress = if mode == Mode::Write { self.time } else { self.progress };
        ensure!(
            address as usize & (len - 1) == 0,
            OutOfBounds,
            "the address {address:#x} is no multiple of {len}"
        );
        match (space, address >> 32 << 32) {
            (Space::Generic, SHARED_WINDOW | LOCAL_WINDOW)
            | (Space::Local | Space::Shared | Space::SharedCluster, _) => {
                self.on_chip(space, address, len, lane, mode)
            }
            _ => self.memory.write(address, len),
        }
    }

    #[inline]
    fn on_chip(
        &mut self,
        space: Space,
        address: u64,
        len: usize,
        lane: usize,
        mode: Mode,
    ) -> Result<&mut [u8]> {
        if space == Space::Local || (space == Space::Generic && address >= LOCAL_WINDOW) {
            let (start, size) = (address as u32 as usize, self.cluster.kernel.local_bytes);
            ensure!(
                start + len <= size,
                OutOfBounds,
                "{len} bytes at {} in {size} of local memory",
                start as i32
            );
            return Ok(&mut self.warp.local[lane * size + start..][..len]);
        }
        let range = self.cluster.range(self.shared_address(space, address)?, len, len)?;
        self.cluster.access(&range, mode, self.thread(lane), self.pc)
    }
}
