//! An mbarrier object.

use super::{clocks::Clock, shared::Access};
use crate::fault::{Result, ensure};

/// The bound of each of its counts.
const LIMIT: i64 = 1 << 20;

pub(crate) struct Mbarrier {
    /// The number of completed phases.
    pub phase: u32,
    expected: i64,
    pending: i64,
    transactions: i64,
    /// Its number in vector clocks.
    pub agent: usize,
    pub init: Access,
    /// The generation of the cluster's barrier in which `fence.mbarrier_init` followed that.
    pub fenced_in: Option<u32>,
    /// What those who have arrived had done, and the same at the end of the last phase.
    pub arriving: Vec<u32>,
    pub clock: Clock,
    /// Whether a thread waits for the current phase.
    pub is_awaited: bool,
}

impl Mbarrier {
    pub fn new(count: u32, agent: usize, init: Access, zero: Vec<u32>) -> Result<Self> {
        let count = i64::from(count);
        ensure!((1..LIMIT).contains(&count), Undefined, "an mbarrier for {count} arrivals");
        let clock = zero.as_slice().into();
        Ok(Self {
            phase: 0,
            expected: count,
            pending: count,
            transactions: 0,
            agent,
            init,
            fenced_in: None,
            arriving: zero,
            clock,
            is_awaited: false,
        })
    }

    /// Adds to the pending arrivals and to the tx-count, and says whether that completes the phase.
    pub fn add(&mut self, arrivals: i64, transactions: i64) -> Result<bool> {
        (self.pending, self.transactions) = (self.pending + arrivals, self.transactions + transactions);
        ensure!(
            (0..LIMIT).contains(&self.pending),
            Undefined,
            "an mbarrier has {} arrivals pending",
            self.pending
        );
        ensure!(
            self.transactions.abs() < LIMIT,
            Undefined,
            "an mbarrier's tx-count is {}",
            self.transactions
        );
        let is_complete = self.pending == 0 && self.transactions == 0;
        if is_complete {
            (self.phase, self.pending, self.is_awaited) = (self.phase + 1, self.expected, false);
            self.arriving[self.agent] = self.phase;
            self.clock = self.arriving.as_slice().into();
        }
        Ok(is_complete)
    }
}
