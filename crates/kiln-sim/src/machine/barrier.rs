//! The barriers that count warps or threads: a block's sixteen, and a cluster's one.

use super::clocks::{Clock, Clocks, Members};

#[derive(Clone, Default)]
pub(crate) struct Barrier {
    arrived: usize,
    /// The arrivals that complete it. Otherwise it takes all that have not exited.
    count: Option<usize>,
    arriving: Vec<u32>,
    /// The number of times that it has completed.
    pub generation: u32,
    /// What those who last completed it had done.
    pub clock: Clock,
}

impl Barrier {
    /// Adds arrivals. Those of `members` release what they have done.
    pub fn arrive(&mut self, arrivals: usize, count: Option<usize>, members: Members, clocks: &mut Clocks) {
        if self.arrived == 0 {
            self.arriving = clocks.zero();
        }
        clocks.release(members, &mut self.arriving);
        (self.arrived, self.count) = (self.arrived + arrivals, count);
    }

    /// Completes it if all have arrived, of `live` that have not exited.
    pub fn try_complete(&mut self, live: usize) -> bool {
        let is_complete = self.arrived > 0 && self.arrived >= self.count.unwrap_or(live);
        if is_complete {
            (self.arrived, self.generation, self.clock) =
                (0, self.generation + 1, self.arriving.as_slice().into());
        }
        is_complete
    }
}
