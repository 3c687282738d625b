//! Global memory. Allocations lie 64 GiB apart and no address is used twice, so a stray access hits nothing.

use std::ops::Range;

use super::POISON;
use crate::fault::{Result, ensure, fault};

const SLOT_BITS: u32 = 36;

/// A GPU's global memory.
#[derive(Default)]
pub struct Memory {
    allocations: Vec<Option<Allocation>>,
    /// The allocations that the running kernel has written to.
    written: Vec<usize>,
}

struct Allocation {
    bytes: Vec<u8>,
    /// A bit for each byte that the running kernel has written, or nothing.
    written: Vec<u8>,
}

impl Memory {
    /// The address of `len` new bytes of poison, if the host has them.
    pub fn allocate(&mut self, len: usize) -> Option<u64> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).ok().filter(|()| len < 1 << SLOT_BITS)?;
        bytes.resize(len, POISON);
        self.allocations.push(Some(Allocation { bytes, written: Vec::new() }));
        Some((self.allocations.len() as u64) << SLOT_BITS)
    }

    /// The `len` bytes at `address`, if they lie within one allocation.
    pub fn bytes(&mut self, address: u64, len: usize) -> Option<&mut [u8]> {
        self.find(address, len).ok().map(|(allocation, range)| &mut allocation.bytes[range])
    }

    pub(crate) fn free(&mut self, address: u64) -> Result<()> {
        ensure!(self.find(address, 0)?.1.start == 0, Invalid, "no allocation starts at {address:#x}");
        self.allocations[slot(address)] = None;
        Ok(())
    }

    #[inline]
    fn find(&mut self, address: u64, len: usize) -> Result<(&mut Allocation, Range<usize>)> {
        let allocation = self.allocations.get_mut(slot(address)).and_then(Option::as_mut);
        let allocation = allocation.ok_or_else(|| fault!(OutOfBounds, "no allocation holds {address:#x}"))?;
        let (start, size) = ((address & ((1 << SLOT_BITS) - 1)) as usize, allocation.bytes.len());
        ensure!(
            len <= size && start <= size - len,
            OutOfBounds,
            "{len} bytes at {start} in an allocation of {size}"
        );
        Ok((allocation, start..start + len))
    }

    /// Bytes for a kernel to read. A load that is not `coherent`, of up to 64 bytes, goes through a cache that no store
    /// updates. So what this kernel has written is poison to it.
    #[inline]
    pub(crate) fn read(&mut self, address: u64, len: usize, coherent: bool) -> Result<&[u8]> {
        let (Allocation { bytes, written }, range) = self.find(address, len)?;
        let is_fresh =
            coherent || written.is_empty() || range.clone().all(|at| written[at / 8] >> (at % 8) & 1 == 0);
        Ok(if is_fresh { &bytes[range] } else { &[POISON; 64][..len] })
    }

    /// Bytes for a kernel to write.
    #[inline]
    pub(crate) fn write(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        if self.find(address, len)?.0.written.is_empty() {
            self.written.push(slot(address));
        }
        let (Allocation { bytes, written }, range) = self.find(address, len)?;
        if written.is_empty() {
            *written = vec![0; bytes.len().div_ceil(8)];
        }
        range.clone().for_each(|at| written[at / 8] |= 1 << (at % 8));
        Ok(&mut bytes[range])
    }

    pub(super) fn end_kernel(&mut self) {
        for slot in self.written.drain(..) {
            self.allocations[slot].iter_mut().for_each(|allocation| allocation.written = Vec::new());
        }
    }
}

fn slot(address: u64) -> usize {
    ((address >> SLOT_BITS) as usize).wrapping_sub(1)
}
