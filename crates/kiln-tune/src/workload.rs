//! The work that a device is chosen for.

use kiln_launch::{Case, Context, Cost, Listed, Operator, Result};

use crate::Figures;

/// The calls that a program will make, and the bytes that it will move.
///
/// An empty one stands for a mix: 1,000 calls of 100 MFLOP on 1 MB, 1,000 that read 10 MB, and 100 MB to or
/// from the host.
#[derive(Clone, Default)]
pub struct Workload {
    calls: Vec<(Operator, Case, usize)>,
    host_bytes: usize,
}

/// A workload, as plain numbers.
pub(crate) struct Demand {
    calls: Vec<(Cost, usize)>,
    host_bytes: usize,
}

impl Workload {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `count` calls of `O`. Only the types, shapes and attributes of `case` matter.
    pub fn calls<O: Listed>(mut self, count: usize, case: Case) -> Self {
        self.calls.push((Operator::of::<O>(), case, count));
        self
    }

    /// Adds bytes that are moved to or from the host.
    pub fn host_bytes(mut self, bytes: usize) -> Self {
        self.host_bytes = self.host_bytes.saturating_add(bytes);
        self
    }

    /// Its cost. Calls are checked on the device that `open` gives, which may not be able to hold them.
    pub(crate) fn demand(&self, mut open: impl FnMut() -> Result<Context>) -> Result<Demand> {
        if self.calls.is_empty() && self.host_bytes == 0 {
            let mix = [Cost { flops: 100_000_000, bytes: 1_000_000 }, Cost { flops: 0, bytes: 10_000_000 }];
            return Ok(Demand { calls: mix.map(|cost| (cost, 1000)).into(), host_bytes: 100_000_000 });
        }
        let cost = |(operator, case, count): &(Operator, Case, usize)| {
            Ok((operator.blank(&open()?, case)?.cost(), *count))
        };
        Ok(Demand { calls: self.calls.iter().map(cost).collect::<Result<_>>()?, host_bytes: self.host_bytes })
    }
}

impl Demand {
    /// The least time that a device takes for it.
    pub fn seconds(&self, figures: &Figures) -> f64 {
        let calls = self.calls.iter().map(|&(cost, count)| count as f64 * figures.seconds(cost));
        calls.sum::<f64>() + self.host_bytes as f64 / figures.transfer
    }
}
