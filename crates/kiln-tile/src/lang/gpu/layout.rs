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

/// The side of a warp's square. A unit holds two vectors in each of two of its rows.
pub(super) const SQUARE: usize = 16;

/// The units form a grid, `across` wide, which repeats over a block. Each has a vector of `lanes` in each repeat, which is a
/// *slot*. All units of a row of the grid hold a block of one column, and all of a column one of one row.
///
/// In a kernel that takes steps, each warp has squares of 16 by 16 in the layout of the accumulators of NVIDIA's `mma` and `wgmma`,
/// and the warps form the grid. With one warp across, a product can be the next one's operand with no move, and a row's reduction
/// stays within four units. In other kernels neighbouring units have neighbouring vectors of 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub units: usize,
    pub across: usize,
    pub lanes: usize,
    pub warps_across: usize,
    pub is_for_products: bool,
}

impl Layout {
    pub fn new(TileSizes { rows, cols, depth, warps, warps_across, .. }: TileSizes, lanes: usize) -> Self {
        let units = warps * WARP;
        if depth > 0 {
            return Self { units, across: 4, lanes: 2, warps_across, is_for_products: true };
        }
        let across = match cols {
            0 => (units / rows.next_power_of_two()).max(WARP),
            cols => cols.div_ceil(lanes).next_power_of_two().min(units),
        };
        Self { units, across, lanes, warps_across: 1, is_for_products: false }
    }

    /// The rows and columns of the least block that fills the layout.
    pub fn grains(self) -> [usize; 2] {
        let [down, wide] = self.slot_sides();
        [down * if self.is_for_products { 2 } else { 1 }, wide * self.warps_across.min(2)]
    }

    /// The rows and columns that all units have in one slot each.
    pub fn slot_sides(self) -> [usize; 2] {
        let sharers = self.across * self.warps_across;
        [self.units / sharers, sharers * self.lanes]
    }

    /// The row and the column at which this warp's first square starts.
    pub fn warp_corner(self) -> [Ix; 2] {
        let warp = Ix::unit() / WARP;
        let col = if self.warps_across > 1 { warp % self.warps_across * SQUARE } else { Ix::ZERO };
        [warp / self.warps_across * SQUARE, col]
    }

    /// How far the square of a slot lies from that.
    pub fn square_offset(self, [row, col]: [usize; 2]) -> [usize; 2] {
        [row / 2 * self.grains()[0], col / 2 * SQUARE * self.warps_across]
    }

    /// The rows and columns that the slots of `shape` cover.
    pub fn covered(self, shape: Shape) -> [usize; 2] {
        let (sizes, grains) = (shape.sizes("a stored block"), self.grains());
        [0, 1].map(|axis| sizes[axis].next_multiple_of(grains[axis]))
    }

    /// A unit's rows of a block of `shape`, and its vectors in each.
    pub fn slots(self, shape: Shape) -> [usize; 2] {
        let ([rows, cols], [down, wide]) = (self.covered(shape), self.slot_sides());
        [shape.rows.map_or(1, |_| rows / down), shape.cols.map_or(1, |_| cols / wide)]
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
        match self.is_for_products {
            true => {
                let fixed = self.square_offset([slot, 0])[0] + slot % 2 * SQUARE / 2;
                self.warp_corner()[0] + Ix::unit() % WARP / self.across + fixed
            }
            false => Ix::unit() / self.across + slot * self.slot_sides()[0],
        }
    }

    pub fn col(self, slot: usize) -> Ix {
        let own = Ix::unit() % self.across * self.lanes;
        match self.is_for_products {
            true => own + self.warp_corner()[1] + (self.square_offset([0, slot])[1] + slot % 2 * SQUARE / 2),
            false => own + slot * self.slot_sides()[1],
        }
    }

    /// Whether this unit is the first of those that hold its elements of `shape`.
    pub fn is_first_holder(self, shape: Shape) -> Cond {
        let first_row = shape.rows.map_or_else(|| self.row(0).is_zero(), |_| Cond::Known(true));
        first_row & shape.cols.map_or_else(|| self.col(0).is_zero(), |_| Cond::Known(true))
    }

    /// The number of this unit's rows of a block of `shape`, which may span whole rows.
    pub fn own_rows(self, shape: Shape) -> usize {
        self.slots(Shape { cols: None, ..shape })[0]
    }

    pub fn sweep(self, shape: Shape, visit: &mut dyn FnMut(Point)) {
        (0..self.own_rows(shape)).for_each(|slot| self.sweep_row(shape, slot, visit));
    }

    /// Visits this unit's row number `slot`. A whole row of the tensor takes a loop.
    pub fn sweep_row(self, shape: Shape, slot: usize, visit: &mut dyn FnMut(Point)) {
        let (row, width) = (shape.rows.map_or(Ix::ZERO, |_| self.row(slot)), self.width(shape));
        let mut at = |col: Ix, own: usize| visit(Point { slot: [slot, own], ..Point::new(row, col, width) });
        match shape.cols {
            None => at(Ix::ZERO, 0),
            Some(cols) if cols.size.is_none() => {
                let first = self.warp_corner()[1] / 2 + Ix::unit() % self.across * width;
                stepped(first, cols.len, self.slot_sides()[1], |col| at(col, 0))
            }
            Some(_) => (0..self.slots(shape)[1]).for_each(|own| at(self.col(own), own)),
        }
    }
}
