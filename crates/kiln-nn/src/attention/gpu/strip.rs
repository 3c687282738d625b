//! The rows that a team takes in attention's kernels in blocks, and the steps that it makes across them.

use cubecl::prelude::*;
use kiln_tile::lang::*;

use crate::attention::mask::Sizes;

/// Neighbouring queries of one head, or keys of one key head. They are of one sequence.
#[derive(CubeType)]
pub(crate) struct Strip {
    /// The matrix that they are rows of.
    pub matrix: usize,
    pub key_head: usize,
    pub rows: Extent,
}

/// The tiles of the result for `matrices` matrices of `len` rows. Those of packed sequences are only numbered, as matrices of one row.
#[cube]
pub(crate) fn strips(sizes: &Sizes, cut: &Cut, matrices: usize, len: usize, cols: usize) -> Tiles {
    if comptime!(sizes.is_packed) {
        cut.tiles(matrices * sizes.tiles(len, comptime!(cut.sizes.rows)), 1usize, cols)
    } else {
        cut.tiles(matrices, len, cols)
    }
}

#[cube]
impl Strip {
    /// The queries of one of the [`strips`] of `q`.
    pub fn queries(sizes: &Sizes, cut: &Cut, at: &At) -> Strip {
        if comptime!(sizes.is_packed) {
            let height = comptime!(cut.sizes.rows);
            let each = sizes.tiles(sizes.queries, height);
            let matrix = at.matrix / each;
            let (key_head, top, len) =
                sizes.query_tile(matrix / sizes.group, each - 1 - at.matrix % each, height, 1usize);
            Strip { matrix, key_head, rows: cut.first(height, len).shifted(top) }
        } else {
            Strip { matrix: at.matrix, key_head: at.matrix / sizes.group, rows: at.rows }
        }
    }

    /// The keys of one of the [`strips`] of `k`.
    pub fn keys(sizes: &Sizes, cut: &Cut, at: &At) -> Strip {
        if comptime!(sizes.is_packed) {
            let height = comptime!(cut.sizes.rows);
            let each = sizes.tiles(sizes.keys, height);
            let (key_head, top, len) = sizes.key_tile(at.matrix / each, at.matrix % each, height);
            Strip { matrix: at.matrix / each, key_head, rows: cut.first(height, len).shifted(top) }
        } else {
            Strip { matrix: at.matrix, key_head: at.matrix, rows: at.rows }
        }
    }

    /// The steps over the keys that its queries see.
    pub fn key_steps(&self, sizes: &Sizes, cut: &Cut) -> StepExtents {
        let first = sizes.first_by(self.key_head, self.rows.start(), 1usize);
        self.steps(sizes, cut, first, sizes.seen_by(self.key_head, self.rows.end() - 1))
    }

    /// The steps over the queries of one head that see its keys.
    pub fn query_steps(&self, sizes: &Sizes, cut: &Cut) -> StepExtents {
        let (first, end) = sizes.watchers(self.key_head, self.rows.start(), self.rows.end());
        self.steps(sizes, cut, first, end)
    }

    /// They touch no other sequence.
    fn steps(&self, sizes: &Sizes, cut: &Cut, first: usize, end: usize) -> StepExtents {
        if comptime!(sizes.is_packed) {
            cut.steps(select(self.rows.len() > 0, end, 0usize)).starting_at(first)
        } else {
            cut.steps(end).from_index(first)
        }
    }

    /// What the sinks of its queries add to their denominators.
    pub fn sink_weights(&self, sizes: &Sizes, row_max: Block) -> Block {
        row_max.map::<f32>(|row_max, _, _| sizes.sink_weight(self.matrix * sizes.queries, row_max))
    }
}
