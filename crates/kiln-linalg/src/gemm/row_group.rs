//! The few rows that `dots` and `panel_cubes` take at once.

use cubecl::prelude::*;
use kiln_launch::View;
use kiln_tile::team::Team;

use super::prologue::Prologue;

/// Where each row of a group starts in A, and its scale. If the rows run out, the
/// last one repeats.
#[derive(CubeType)]
pub(super) struct Group {
    pub starts: Array<usize>,
    pub scales: Array<f32>,
}

#[cube]
impl Group {
    /// A group of `size` rows, none of them chosen yet.
    pub fn new(#[comptime] size: usize) -> Group {
        Group { starts: Array::<usize>::new(size), scales: Array::<f32>::new(size) }
    }

    /// Makes it the `rows` rows from number `first` on. The whole team must call it.
    pub fn choose<E: Numeric, G: Numeric, N: Size>(
        &mut self,
        lhs: &View<E>,
        prologue: &Prologue<G>,
        first: usize,
        rows: usize,
        #[comptime] team: Team,
    ) {
        #[unroll]
        for row in 0..self.starts.len() {
            self.starts[row] = lhs.start(first + min(row.runtime(), rows - 1));
        }
        for row in 0..rows {
            self.scales[row] = prologue.scale::<E, N>(lhs, lhs.start(first + row), team);
        }
    }
}
