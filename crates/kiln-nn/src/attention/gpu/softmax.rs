//! The online softmax of Hopper's attention, on scores that lie in registers as the accumulators of `wgmma` do.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;
use kiln_launch::convert;
use kiln_tile::{
    hopper::{SIDE, pair, sum_col, sum_row, two_to_the},
    math::{Fold, across, minus_infinity},
    sum::accumulators,
};

use crate::attention::mask::Sizes;

/// The units that share a row of accumulators.
const SHARERS: usize = 4;

/// Its state in the two rows that a unit has accumulators of.
#[derive(CubeType)]
pub(super) struct Rows {
    key_head: usize,
    /// The position of the consumer's first query, and this unit's place in the consumer.
    top: usize,
    unit: usize,
    /// The keys that all of the consumer's queries see.
    common_first: usize,
    common_end: usize,
    row_maxes: Array<f32>,
    /// What the last block has made of the earlier ones.
    rescale_factors: Array<f32>,
    /// This unit's part of the denominators.
    denominators: Array<f32>,
}

#[cube]
impl Rows {
    pub fn new(sizes: &Sizes, key_head: usize, top: usize, unit: usize) -> Rows {
        let mut row_maxes = Array::<f32>::new(2usize);
        row_maxes[0usize] = f32::min_value();
        row_maxes[1usize] = f32::min_value();
        Rows {
            key_head,
            top,
            unit,
            common_first: sizes.first_by(key_head, min(top + SIDE, sizes.queries) - 1, 1usize),
            common_end: sizes.seen_by(key_head, min(top, sizes.queries - 1)),
            row_maxes,
            rescale_factors: accumulators(2usize),
            denominators: accumulators(2usize),
        }
    }

    fn position(&self, #[comptime] row: usize) -> usize {
        self.top + sum_row(self.unit, 2 * row)
    }

    /// What makes scores of the values that the running maxes are of.
    fn scale(sizes: &Sizes) -> f32 {
        if comptime!(sizes.is_capped) { 1.0f32.runtime() } else { sizes.scale }
    }

    /// Turns the products with the keys from number `first` on into weights. Folding the scale into one multiply-add with the
    /// running max would overflow for large scores.
    pub fn weigh(&mut self, sizes: &Sizes, scores: &mut Array<f32>, first: usize) {
        let (len, scale) = (scores.len(), Rows::scale(sizes) * LOG2_E);
        if comptime!(sizes.is_capped) {
            #[unroll]
            for at in 0..len {
                scores[at] = sizes.capped::<Const<1>>(Vector::new(scores[at] * sizes.scale)).extract(0usize);
            }
        }
        if first < self.common_first || first + 2 * len > self.common_end {
            self.mask(sizes, scores, first);
        }
        #[unroll]
        for row in 0..2usize {
            let mut highest = minus_infinity();
            #[unroll]
            for at in 0..comptime!(len / 2) {
                highest = max(highest, scores[at / 2 * 4 + 2 * row + at % 2]);
            }
            let row_max = max(self.row_maxes[row], across(highest, SHARERS, Fold::Max));
            self.rescale_factors[row] = two_to_the((self.row_maxes[row] - row_max) * scale);
            let mut denominator = 0.0f32;
            #[unroll]
            for at in 0..comptime!(len / 2) {
                let index = comptime!(at / 2 * 4 + 2 * row + at % 2);
                scores[index] = two_to_the((scores[index] - row_max) * scale);
                denominator += scores[index];
            }
            self.row_maxes[row] = row_max;
            self.denominators[row] = fma(self.denominators[row], self.rescale_factors[row], denominator);
        }
    }

    /// Hides the keys that a row does not see.
    fn mask(&self, sizes: &Sizes, scores: &mut Array<f32>, first: usize) {
        let len = scores.len();
        #[unroll]
        for row in 0..2usize {
            let position = min(self.position(row), sizes.queries - 1);
            let start = sizes.first_by(self.key_head, position, 1usize);
            let count = max(sizes.seen_by(self.key_head, position), start) - start;
            #[unroll]
            for at in 0..comptime!(len / 2) {
                let index = comptime!(at / 2 * 4 + 2 * row + at % 2);
                // Before the start, the difference wraps.
                scores[index] = select(
                    first + sum_col(self.unit, index) - start < count,
                    scores[index],
                    minus_infinity(),
                );
            }
        }
    }

    /// Rescales what has been summed so far to the new running maxes.
    pub fn rescale(&self, acc: &mut Array<f32>) {
        #[unroll]
        for at in 0..acc.len() {
            acc[at] *= self.rescale_factors[at / 2 % 2];
        }
    }

    /// Makes operand A of `weights`.
    pub fn round<E: Numeric>(weights: &Array<f32>, pairs: &mut Array<Vector<E, Const<2>>>) {
        #[unroll]
        for at in 0..pairs.len() {
            pairs[at] = convert::<f32, E, Const<2>>(pair(weights, 2 * at));
        }
    }

    /// Records the log-sum-exp of the rows, which are of `head`, and gives what their accumulators are multiplied by.
    pub fn finish(&self, sizes: &mut Sizes, head: usize) -> Array<f32> {
        let mut factors = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            let position = min(self.position(row), sizes.queries - 1);
            let visible = sizes.visible(self.key_head, position, head * sizes.queries + position);
            let row_max = self.row_maxes[row] * Rows::scale(&*sizes);
            let denominator =
                sizes.denominator(&visible, row_max, across(self.denominators[row], SHARERS, Fold::Sum));
            factors[row] = sizes.normalizer(&visible, denominator);
            if self.unit.is_multiple_of(SHARERS) && position == self.position(row) {
                sizes.record(&visible, row_max, denominator);
            }
        }
        factors
    }
}
