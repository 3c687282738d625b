//! The end of a query's softmax: its sink, what its sums are divided by, and its log-sum-exp.

use cubecl::prelude::*;
use kiln_tile::{expr::log, math::minus_infinity};

use super::mask::{Sizes, SizesExpand, VisibleKeys};

/// A sink that lies further above all scores leaves them no weight to speak of, and its own would overflow.
pub const MAX_SINK_GAP: f32 = 80.0;

#[cube]
impl Sizes {
    fn sink(&self, query: usize) -> f32 {
        #[comptime]
        match &self.sinks {
            ComptimeOption::Some(sinks) => {
                let head = query / self.queries % self.heads;
                sinks.load::<f32, Const<1>>(sinks.start(0usize), head).extract(0usize)
            }
            ComptimeOption::None => minus_infinity(),
        }
    }

    /// What the sink of query number `query` adds to its denominator.
    pub fn sink_weight(&self, query: usize, row_max: f32) -> f32 {
        let gap = self.sink(query) - row_max;
        select(gap > MAX_SINK_GAP, MAX_SINK_GAP, gap).exp()
    }

    /// The whole denominator of a query whose keys' weights add up to `sum`. The methods below take this.
    pub fn denominator(&self, visible: &VisibleKeys, row_max: f32, sum: f32) -> f32 {
        if comptime!(self.has_sinks) { sum + self.sink_weight(visible.query, row_max) } else { sum }
    }

    /// One over the `denominator` of a query's weights, or zero if it sees no key.
    pub fn inverse(&self, visible: &VisibleKeys, denominator: f32) -> f32 {
        let blind = if comptime!(self.hides) {
            u32::reinterpret(denominator) == 0
        } else {
            visible.seen == visible.first
        };
        select(blind, 0.0f32, 1.0f32 / denominator)
    }

    /// What a query's accumulators are multiplied by.
    pub fn normalizer(&self, visible: &VisibleKeys, denominator: f32) -> f32 {
        self.inverse(visible, denominator) * self.boost()
    }

    /// Stores a query's log-sum-exp, if that is wanted.
    pub fn record(&mut self, visible: &VisibleKeys, row_max: f32, denominator: f32) {
        let has_sinks = comptime!(self.has_sinks);
        let sink = self.sink(visible.query);
        #[comptime]
        if let ComptimeOption::Some(lse) = &mut self.lse {
            let to = lse.start(visible.query);
            let mut value = row_max + log::<Const<1>>(Vector::new(denominator)).extract(0usize);
            if comptime!(has_sinks) {
                value = select(sink - row_max > MAX_SINK_GAP, sink, value);
            }
            lse.set::<f32>(to, 0usize, value);
        }
    }
}
