//! The kernel that draws a token.
//!
//! Nothing is sorted. A team finds the least logit that is kept a bit at a time, with a pass over its row for each,
//! and then halves the row until one token is left.

use cubecl::prelude::*;
use kiln_launch::{View, ViewMut};
use kiln_tile::{
    math::{Fold, counting, decay, minus_infinity},
    order::rank,
    sum::Sum,
    team::{self, Team},
};

/// A row of logits, and what turns one into a weight.
#[derive(CubeType)]
pub(super) struct Row {
    pub start: usize,
    row_max: f32,
    coldness: f32,
    #[cube(comptime)]
    team: Team,
}

#[cube]
impl Row {
    /// The row at `start`, whose greatest rank is `top`.
    pub fn new(start: usize, top: i32, coldness: f32, #[comptime] team: Team) -> Row {
        let size = f32::reinterpret(top.abs());
        Row { start, row_max: select(top < 0, -size, size), coldness, team }
    }

    /// The weights of `logits`, or else ones.
    pub fn weights<N: Size>(&self, logits: Vector<f32, N>, weighed: bool) -> Vector<f32, N> {
        let mut weights = Vector::<f32, N>::new(1.0f32);
        if weighed {
            weights =
                decay::<N>((logits - Vector::new(self.row_max)) * Vector::new(self.coldness), self.team);
            // Some devices keep subnormal weights, and others do not.
            let is_subnormal = weights.less_than(&Vector::new(1.175_494_4e-38f32));
            weights = select_many(is_subnormal, Vector::new(0.0f32), weights);
        }
        weights
    }

    /// The weight of the tokens from `low` up to `high` whose rank is at least `least`, or else their number.
    fn total<E: Numeric, N: Size>(
        &self,
        logits: &View<E>,
        least: i32,
        low: usize,
        high: usize,
        weighed: bool,
    ) -> f32 {
        let cols = team::columns::<N>(high, self.team);
        let mut sum = Sum::<f32, N>::new(true);
        for col in range_stepped(low / N::value() * N::value() + cols.start, high, cols.step) {
            let values = logits.load_or::<f32, N>(self.start, col, minus_infinity());
            let weights = self.weights::<N>(values, weighed);
            let inside =
                (counting::<N>(col) - Vector::new(low as u32)).less_than(&Vector::new((high - low) as u32));
            let likely = rank::<f32, i32, N>(values).greater_equal(&Vector::new(least));
            sum.add(select_many(inside.vec_and(likely), weights, Vector::new(0.0f32)));
        }
        team::reduce::<f32, N>(sum.value(), Fold::Sum, self.team)
    }

    /// The greatest rank from which on the [`total`](Self::total) of the row is still `wanted`.
    fn threshold<E: Numeric, N: Size>(&self, logits: &View<E>, wanted: f32, weighed: bool) -> i32 {
        let mut bits = 0u32;
        let mut bit = 0x8000_0000u32;
        while bit > 0 {
            let least = i32::reinterpret((bits | bit) ^ 0x8000_0000u32);
            bits |=
                select(self.total::<E, N>(logits, least, 0usize, logits.len, weighed) >= wanted, bit, 0u32);
            bit >>= 1;
        }
        i32::reinterpret(bits ^ 0x8000_0000u32)
    }

    /// The token from `first` up to `end` at which the weights of those whose rank is at least `least` pass `weight`.
    pub fn draw<E: Numeric, N: Size>(
        &self,
        logits: &View<E>,
        least: i32,
        first: usize,
        end: usize,
        weight: f32,
    ) -> usize {
        let mut low = first;
        let mut high = end;
        let mut rest = weight;
        while high - low > 1 {
            let middle = (low + high) / 2;
            let left = self.total::<E, N>(logits, least, low, middle, true);
            // However the sums round, no half without weight is taken.
            let right = self.total::<E, N>(logits, least, middle, high, true);
            if right == 0.0 || left > 0.0 && rest < left {
                high = middle;
            } else {
                rest -= left;
                low = middle;
            }
        }
        low
    }
}

/// The greatest rank from token `first` up to `end` of the row at `start`, and the first token that has it. Those are whole
/// vectors, but for the row's last.
#[cube]
pub(super) fn greatest<E: Numeric, N: Size>(
    logits: &View<E>,
    start: usize,
    first: usize,
    end: usize,
    #[comptime] team: Team,
) -> (i32, usize) {
    let cols = team::columns::<N>(end, team);
    let mut lane_max = Vector::<i32, N>::min_value();
    let mut tokens = Vector::<u32, N>::new(0u32);
    for col in range_stepped(first + cols.start, cols.end, cols.step) {
        let ranks = rank::<f32, i32, N>(logits.load_or::<f32, N>(start, col, minus_infinity()));
        tokens = select_many(ranks.greater_than(&lane_max), counting::<N>(col), tokens);
        lane_max = max(lane_max, ranks);
    }
    first_greatest::<N>(lane_max, tokens, team)
}

/// The greatest of the members' ranks, and the least of the `tokens` that have it.
#[cube]
pub(super) fn first_greatest<N: Size>(
    lane_max: Vector<i32, N>,
    tokens: Vector<u32, N>,
    #[comptime] team: Team,
) -> (i32, usize) {
    let row_max = team::reduce::<i32, N>(lane_max, Fold::Max, team);
    let holders = select_many(lane_max.equal(&Vector::new(row_max)), tokens, Vector::max_value());
    (row_max, team::reduce::<u32, N>(holders, Fold::Min, team) as usize)
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn sample_kernel<E: Numeric, N: Size>(
    logits: &View<E>,
    uniform: &ComptimeOption<View<f32>>,
    out: &mut ViewMut<i32>,
    coldness: f32,
    top_k: usize,
    top_p: f32,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let rows = team::rows(out.len, team);
    for index in range_stepped(rows.start, rows.end, rows.step) {
        let start = logits.start(index);
        let (top, first) = greatest::<E, N>(logits, start, 0usize, logits.len, team);
        let mut token = first;
        #[comptime]
        if let ComptimeOption::Some(uniform) = uniform {
            let row = Row::new(start, top, coldness, team);
            let mut least = i32::MIN.runtime();
            if top_k < logits.len {
                least = row.threshold::<E, N>(logits, f32::cast_from(top_k), false);
            }
            if top_p < 1.0 {
                let wanted = top_p * row.total::<E, N>(logits, least, 0usize, logits.len, true);
                least = row.threshold::<E, N>(logits, wanted, true);
            }
            let total = row.total::<E, N>(logits, least, 0usize, logits.len, true);
            token = row.draw::<E, N>(
                logits,
                least,
                0usize,
                logits.len,
                uniform.get::<f32>(uniform.start(0usize), index) * total,
            );
        }
        store_token(out, index, top, token, team);
    }
}

/// Writes the `token` of row number `index`, or -1 unless its greatest rank `top` is of a finite logit.
#[cube]
pub(super) fn store_token(
    out: &mut ViewMut<i32>,
    index: usize,
    top: i32,
    token: usize,
    #[comptime] team: Team,
) {
    if team::member(team) == 0 {
        let to = out.start(0usize);
        out.set::<i32>(to, index, select(top.abs() < 0x7f80_0000i32, token as i32, -1i32));
    }
}
