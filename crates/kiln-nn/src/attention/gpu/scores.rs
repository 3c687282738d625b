//! A block of attention's scores, from the dot products of its queries and keys.

use cubecl::prelude::*;
use kiln_tile::{lang::*, math::minus_infinity};

use crate::attention::mask::Sizes;

/// Where a block of scores lies.
#[derive(CubeType)]
pub(crate) struct Scores {
    pub key_head: usize,
    /// The number of its query head, among those of all sequences.
    pub head: usize,
    pub queries: Extent,
    pub keys: Extent,
    /// Whether its rows are the keys.
    #[cube(comptime)]
    pub transposed: bool,
}

#[cube]
impl Scores {
    /// The scores of `products`, with minus infinity where a key is hidden. Only a block that the edge of the visible key range
    /// runs through is tested against that.
    pub fn of(&self, sizes: &mut Sizes, products: Block) -> Block {
        let key_head = self.key_head;
        let mut scores = if comptime!(sizes.reads_scores) {
            products.map::<f32>(|product, row, col| {
                let (query, key) = if comptime!(self.transposed) { (col, row) } else { (row, col) };
                let visible = sizes.visible(key_head, query, self.head * sizes.queries + query);
                sizes.adjust(product * sizes.scale, &visible, key)
            })
        } else if comptime!(sizes.is_capped) {
            (products * sizes.scale * (1.0f32 / sizes.cap())).tanh() * sizes.cap()
        } else {
            products * sizes.scale
        };
        let (lowest, highest) = sizes.diagonals(key_head);
        let nearest = self.keys.start() as i32 - self.queries.end() as i32 + 1;
        let farthest = self.keys.end() as i32 - self.queries.start() as i32 - 1;
        if nearest < lowest || farthest > highest {
            let (rows, cols) = (products.row_indices(), products.col_indices());
            let diagonals = if comptime!(self.transposed) { rows - cols } else { cols - rows };
            scores = (diagonals.ge(lowest) & diagonals.le(highest)).select::<f32>(scores, minus_infinity());
        }
        scores
    }

    /// `weights`, with zeros where dropout takes one.
    pub fn kept(&self, sizes: &Sizes, weights: Block) -> Block {
        if comptime!(sizes.drops) {
            weights.map::<f32>(|weight, row, col| {
                let (query, key) = if comptime!(self.transposed) { (col, row) } else { (row, col) };
                sizes.keep(
                    weight,
                    &sizes.visible(self.key_head, query, self.head * sizes.queries + query),
                    key,
                )
            })
        } else {
            weights
        }
    }
}
