//! Which unit holds which elements of a block.

use crate::{
    lang::{
        cut::TileSizes,
        emit::{Cond, Ix, stepped},
        extent::Shape,
        lowering::Point,
    },
    plane::WARP,
};

/// The registers of a unit on any GPU, at most.
pub(super) const MAX_REGISTERS: usize = 256;

/// The rows of one `mma`, of which a unit holds two.
pub(super) const WARP_ROWS: usize = 16;

/// The units form a grid, `across` wide, which repeats over a block. Each has a vector of `lanes` in each repeat, which is a
/// *slot*. All units of a row of the grid hold a block of one column, and all of a column one of one row.
///
/// In a kernel that takes steps it is the layout of the accumulators of NVIDIA's `mma` and `wgmma`. A product can then be the next
/// one's operand with no move, and a row's reduction stays within four units. Otherwise neighbouring units have
/// neighbouring vectors of 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub units: usize,
    pub across: usize,
    pub lanes: usize,
    pub is_for_products: bool,
}

impl Layout {
    pub fn new(TileSizes { rows, cols, depth, warps, .. }: TileSizes, lanes: usize) -> Self {
        let units = warps * WARP;
        if depth > 0 {
            return Self { units, across: 4, lanes: 2, is_for_products: true };
        }
        let across = match cols {
            0 => (units / rows.next_power_of_two()).max(WARP),
            cols => cols.div_ceil(lanes).next_power_of_two().min(units),
        };
        Self { units, across, lanes, is_for_products: false }
    }

    /// The rows and columns of the least block that fills the layout.
    fn grains(self) -> [usize; 2] {
        [self.units / self.across * if self.is_for_products { 2 } else { 1 }, self.across * self.lanes]
    }

    /// The rows and columns that the slots of `shape` cover.
    pub fn covered(self, shape: Shape) -> [usize; 2] {
        let (sizes, grains) = (shape.sizes("a stored block"), self.grains());
        [0, 1].map(|axis| sizes[axis].next_multiple_of(grains[axis]))
    }

    /// A unit's rows of a block of `shape`, and its vectors in each.
    pub fn slots(self, shape: Shape) -> [usize; 2] {
        let [rows, cols] = self.covered(shape);
        let rows = shape.rows.map_or(1, |_| rows / (self.units / self.across));
        [rows, shape.cols.map_or(1, |_| cols / (self.across * self.lanes))]
    }

    pub fn width(self, shape: Shape) -> usize {
        shape.cols.map_or(1, |_| self.lanes)
    }

    /// Where a slot starts among a unit's registers. Those for one `mma` are neighbours.
    pub fn register(self, shape: Shape, [row, col]: [usize; 2]) -> usize {
        let cols = self.slots(shape)[1];
        let vector = match self.is_for_products && shape.rows.is_some() {
            true => (row / 2 * cols + col) * 2 + row % 2,
            false => row * cols + col,
        };
        vector * self.width(shape)
    }

    pub fn row(self, slot: usize) -> Ix {
        let (unit, down) = (Ix::unit(), self.units / self.across);
        match self.is_for_products {
            true => {
                unit / WARP * WARP_ROWS
                    + unit % WARP / self.across
                    + (slot / 2 * 2 * down + slot % 2 * WARP_ROWS / 2)
            }
            false => unit / self.across + slot * down,
        }
    }

    pub fn col(self, slot: usize) -> Ix {
        Ix::unit() % self.across * self.lanes + slot * self.across * self.lanes
    }

    /// Whether this unit is the first of those that hold its elements of `shape`.
    pub fn is_first_holder(self, shape: Shape) -> Cond {
        let first_row = shape.rows.map_or_else(|| Ix::unit().lt(self.across), |_| Cond::Known(true));
        first_row & shape.cols.map_or_else(|| (Ix::unit() % self.across).is_zero(), |_| Cond::Known(true))
    }

    pub fn sweep(self, shape: Shape, visit: &mut dyn FnMut(Point)) {
        (0..self.slots(Shape { cols: None, ..shape })[0]).for_each(|slot| self.sweep_row(shape, slot, visit));
    }

    /// Visits this unit's row number `slot`. A whole row of the tensor takes a loop.
    pub fn sweep_row(self, shape: Shape, slot: usize, visit: &mut dyn FnMut(Point)) {
        let (row, width) = (shape.rows.map_or(Ix::ZERO, |_| self.row(slot)), self.width(shape));
        let mut at = |col: Ix, own: usize| visit(Point { slot: [slot, own], ..Point::new(row, col, width) });
        match shape.cols {
            None => at(Ix::ZERO, 0),
            Some(cols) if cols.size.is_none() => {
                stepped(self.col(0), cols.len, self.across * width, |col| at(col, 0))
            }
            Some(_) => (0..self.slots(shape)[1]).for_each(|own| at(self.col(own), own)),
        }
    }
}
