//! How well warps use memory, by the rules of the CUDA C++ Programming Guide.

use std::{collections::BTreeSet, ops};

use super::{LANES, SHARED_WINDOW, Space, Step};

/// The banks of shared memory, each a word wide, and the least that is read from global memory.
const BANKS: u64 = 32;
const WORD: u64 = 4;
const SECTOR: u64 = 32;

/// Counts of the memory instructions that warps have executed. TMA and `wgmma` are not among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The accesses to shared memory.
    pub shared_accesses: u64,
    /// The further passes that they took, since lanes wanted different words of one bank.
    pub bank_conflicts: u64,
    /// The loads from global memory.
    pub global_loads: u64,
    /// Those of them that touched more sectors than their bytes would fill.
    pub uncoalesced_loads: u64,
}

impl ops::Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            shared_accesses: self.shared_accesses - earlier.shared_accesses,
            bank_conflicts: self.bank_conflicts - earlier.bank_conflicts,
            global_loads: self.global_loads - earlier.global_loads,
            uncoalesced_loads: self.uncoalesced_loads - earlier.uncoalesced_loads,
        }
    }
}

/// The address of each lane that takes part.
type Addresses = [Option<u64>; LANES];

impl Traffic {
    /// A pass serves 128 bytes, so a half or a quarter of a warp whose lanes take 8 or 16.
    fn count_shared(&mut self, addresses: &Addresses, len: u64) {
        self.shared_accesses += 1;
        for lanes in addresses.chunks((BANKS * WORD / len.max(WORD)) as usize) {
            let words: BTreeSet<_> =
                lanes.iter().flatten().flat_map(|at| at / WORD..(at + len).div_ceil(WORD)).collect();
            let mut wanted = [0u64; BANKS as usize];
            words.iter().for_each(|word| wanted[(word % BANKS) as usize] += 1);
            self.bank_conflicts += wanted.into_iter().max().unwrap_or(0).saturating_sub(1);
        }
    }

    fn count_global(&mut self, addresses: &Addresses, len: u64) {
        let distinct =
            |unit: u64| addresses.iter().flatten().map(|at| at / unit).collect::<BTreeSet<_>>().len() as u64;
        self.global_loads += 1;
        self.uncoalesced_loads += u64::from(distinct(SECTOR) > (distinct(len) * len).div_ceil(SECTOR));
    }
}

impl Step<'_, '_> {
    /// Counts an access of `len` bytes by each executing lane that has an `address`, if traffic is counted.
    #[inline]
    pub fn count(
        &mut self,
        space: Space,
        len: usize,
        is_load: bool,
        address: impl Fn(&Self, usize) -> Option<u64>,
    ) {
        if self.traffic.is_none() {
            return;
        }
        let addresses: Addresses =
            std::array::from_fn(|lane| address(self, lane).filter(|_| self.lanes.has(lane)));
        let (Some(traffic), Some(first)) = (&mut self.traffic, addresses.iter().flatten().next()) else {
            return;
        };
        match (space, first >> 32 << 32) {
            (Space::Shared | Space::SharedCluster, _) | (Space::Generic, SHARED_WINDOW) => {
                traffic.count_shared(&addresses, len as u64)
            }
            (Space::Generic | Space::Global | Space::NonCoherent, window)
                if is_load && window > super::CONSTANT_WINDOW =>
            {
                traffic.count_global(&addresses, len as u64);
            }
            _ => {}
        }
    }
}
