//! What all of attention's kernels agree on: how rows are numbered, and which keys each one sees.

use cubecl::prelude::*;
use kiln_launch::{IndexFault, Launch, Result, View};

use super::{Attention, Problem};

/// The sizes of a problem.
///
/// The *rows* of a key head are the queries of all the heads in its group, in order of position.
/// Neighbouring rows so share their keys and see nearly the same number of them.
#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    pub key_heads: usize,
    pub rows: usize,
    pub scale: f32,
    pub group: usize,
    pub queries: usize,
    keys: usize,
    /// How many keys past its own position a query sees, plus `queries`, less the number of keys.
    reach: usize,
    lengths: ComptimeOption<Lengths>,
}

/// The number of keys of each sequence, where that is on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Lengths {
    values: View<i32>,
    fault: IndexFault,
}

impl Attention {
    pub(super) fn sizes(&self, launch: &mut Launch, problem: &Problem) -> Result<SizesLaunch> {
        let Problem { key_heads, scale, group, queries, keys, causal, .. } = *problem;
        let lengths = match &self.lengths {
            Some(lengths) => Some(LengthsLaunch::new(
                launch.rows(lengths).scalar(),
                launch.index_fault("lengths", keys + 1)?,
            )),
            None => None,
        };
        let reach = if causal { 1 } else { queries };
        Ok(SizesLaunch::new(key_heads, problem.rows(), scale, group, queries, keys, reach, lengths.into()))
    }
}

#[cube]
impl Sizes {
    /// Reports any length that is out of range. Every unit must call it.
    pub fn verify(&mut self) {
        #[comptime]
        if let ComptimeOption::Some(lengths) = &mut self.lengths {
            for at in range_stepped(ABSOLUTE_POS, lengths.values.len, CUBE_COUNT * CUBE_DIM as usize) {
                lengths.fault.checked::<i32>(lengths.values.get::<i32>(lengths.values.start(0usize), at), at);
            }
        }
    }

    /// Whether sequences have lengths of their own.
    pub fn is_ragged(&self) -> bool {
        let mut ragged = false;
        #[comptime]
        if let ComptimeOption::Some(_lengths) = &self.lengths {
            ragged = true;
        }
        ragged
    }

    /// The number, among all the rows of `q` and of the result, of `row` of `key_head`.
    pub fn query(&self, key_head: usize, row: usize) -> usize {
        (key_head * self.group + row % self.group) * self.queries + row / self.group
    }

    /// The number of keys that `row` of `key_head` sees, from the first.
    pub fn seen(&self, key_head: usize, row: usize) -> usize {
        self.seen_by(key_head, row / self.group)
    }

    /// The number of keys that the queries at `position` see.
    pub fn seen_by(&self, key_head: usize, position: usize) -> usize {
        let mut keys = self.keys;
        #[comptime]
        if let ComptimeOption::Some(lengths) = &self.lengths {
            let sequence = key_head / (self.key_heads / lengths.values.len);
            let length = lengths.values.get::<i32>(lengths.values.start(0usize), sequence);
            keys = min(max(length, 0i32) as usize, keys);
        }
        min(max(position + keys + self.reach, self.queries) - self.queries, keys)
    }

    /// What the sums of `row` of `key_head` are multiplied by, given the total of its weights.
    pub fn normalizer(&self, key_head: usize, row: usize, total: f32) -> f32 {
        select(self.seen(key_head, row) == 0, 0.0f32, 1.0f32 / total)
    }
}
