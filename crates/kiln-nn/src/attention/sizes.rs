//! What all of attention's kernels agree on: how rows are numbered, and which keys each one sees.

use cubecl::prelude::*;

use super::Problem;

/// The sizes of a problem.
///
/// The *rows* of a key head are the queries of all the heads in its group, in order of position.
/// Neighbouring rows so share their keys and see nearly the same number of them.
#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    pub key_heads: usize,
    pub rows: usize,
    pub scale: f32,
    group: usize,
    queries: usize,
    keys: usize,
    /// How many keys past its own position a query sees, plus `queries`.
    reach: usize,
}

impl Problem {
    pub(super) fn sizes(&self) -> SizesLaunch {
        let Self { key_heads, scale, group, queries, keys, .. } = *self;
        let reach = keys + if self.causal { 1 } else { queries };
        SizesLaunch::new(key_heads, self.rows(), scale, group, queries, keys, reach)
    }
}

#[cube]
impl Sizes {
    /// The number, among all the rows of `q` and of the result, of `row` of `key_head`.
    pub fn query(&self, key_head: usize, row: usize) -> usize {
        (key_head * self.group + row % self.group) * self.queries + row / self.group
    }

    /// The number of keys that `row` sees, from the first.
    pub fn seen(&self, row: usize) -> usize {
        min(max(row / self.group + self.reach, self.queries) - self.queries, self.keys)
    }

    /// What the sums of `row` are multiplied by, given the total of its weights.
    pub fn normalizer(&self, row: usize, total: f32) -> f32 {
        select(self.seen(row) == 0, 0.0f32, 1.0f32 / total)
    }
}
