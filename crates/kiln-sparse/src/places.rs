//! A pattern inside a kernel.
//!
//! Walk a matrix row by row, with a step for each entry and one for each row's end. That is its merge path. A
//! *tile* is [`TILE`] steps of it, so all tiles are the same work however the entries are spread.

use cubecl::prelude::*;
use kiln_launch::{Launch, View};

use crate::Pattern;

/// The steps in a tile.
pub(crate) const TILE: usize = 1024;

/// The lists of a [`Pattern`]. Each starts its buffer, and every index in them is in range.
#[derive(CubeType, CubeLaunch)]
pub struct Places {
    starts: View<i32>,
    columns: View<i32>,
    tops: View<i32>,
}

impl Pattern {
    pub(crate) fn places(&self, launch: &Launch) -> PlacesLaunch {
        let [starts, columns, tops] =
            [self.row_ptr(), self.col_idx(), self.tiles()].map(|list| launch.rows_of(list, 1));
        PlacesLaunch::new(starts, columns, tops)
    }

    pub(crate) fn tile_count(&self) -> usize {
        self.tiles().numel() - 1
    }
}

/// It has the entries `first..last`. The rows `top..bottom` end in it, and row `bottom`, if there is one, goes on.
#[derive(CubeType)]
pub struct Tile {
    pub top: usize,
    pub bottom: usize,
    pub first: usize,
    pub last: usize,
}

#[cube]
impl Places {
    pub fn rows(&self) -> usize {
        self.starts.len - 1
    }

    pub fn entries(&self) -> usize {
        self.columns.len
    }

    pub fn tiles(&self) -> usize {
        self.tops.len - 1
    }

    /// The first entry of `row`, which may be one past the last.
    pub fn start(&self, row: usize) -> usize {
        listed(&self.starts, row)
    }

    pub fn columns(&self) -> &[i32] {
        self.columns.buffer()
    }

    pub fn column(&self, entry: usize) -> usize {
        listed(&self.columns, entry)
    }

    /// The row that a tile starts in.
    pub fn top(&self, tile: usize) -> usize {
        listed(&self.tops, tile)
    }

    pub fn tile(&self, tile: usize) -> Tile {
        let (top, bottom) = (self.top(tile), self.top(tile + 1));
        let steps = min((tile + 1) * TILE, self.rows() + self.entries());
        Tile { top, bottom, first: tile * TILE - top, last: steps - bottom }
    }

    /// Where the part of `row` in `tile` ends.
    pub fn end_within(&self, row: usize, tile: &Tile) -> usize {
        min(self.start(min(row + 1, self.rows())), tile.last)
    }

    /// The first of the entries `first..last` whose column is at least `column`. Their columns must rise.
    pub fn find(&self, first: usize, last: usize, column: usize) -> usize {
        let mut low = first;
        let mut high = last;
        while low < high {
            let middle = (low + high) / 2;
            if self.column(middle) < column {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low
    }
}

/// Element `at` of a list that starts its buffer.
#[cube]
pub fn listed(list: &View<i32>, at: usize) -> usize {
    let all = list.buffer();
    all[at] as usize
}
