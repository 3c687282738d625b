//! Products on any tensor cores, by the device's own matrix fragments.
//!
//! Which unit holds which element of a fragment is the device's secret, so a product reaches a block's registers through shared
//! memory. Where a loop only adds products to a variable, they stay in their fragments until it ends.

use std::rc::Rc;

use cubecl::{
    ir::{
        ElemType,
        dialect::matrix::{FillOp, LoadOp, MultiplyAccumulateOp, StoreOp},
        prelude::Value,
        types::{MatrixIdent, MatrixLayout, MatrixScope, MatrixShape, matrix::MatrixType},
    },
    prelude::*,
};
use kiln_launch::{Fragment, MmaInput, PlaneSize};

use super::{
    Cube,
    layout::SQUARE,
    shared::{Role, Slab},
};
use crate::{
    expr::Binary,
    lang::{
        cut::Sums,
        emit::{Cond, Ix, Place, scope, sync},
        kernel::Kernel,
        lanes::{F32, Lanes, vector_type},
        lowering::{Lowering, Storage},
        variable::Variable,
    },
};

/// A grid of planes, which repeats over a result.
///
/// The cube may have a multiple of its planes: if the result is small, or the driver picks a smaller plane than it might. Those
/// copies of the grid take its repeats down the result in turns.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Grid {
    pub fragment: Fragment,
    plane: PlaneSize,
    units: usize,
    /// The planes down and across, and the repeats down and across.
    planes: [usize; 2],
    repeats: [usize; 2],
}

impl Grid {
    /// For a result of `sides`, if that is whole fragments. It has the most planes, and then the fewest loads.
    pub fn new(fragment: Fragment, plane: PlaneSize, units: usize, sides: [usize; 2]) -> Option<Self> {
        let powers =
            |most: usize| (0..usize::BITS).map(|bits| 1 << bits).take_while(move |&power| power <= most);
        let grids = powers(units / plane.max)
            .flat_map(|tall| powers(units / plane.max / tall).map(move |wide| [tall, wide]));
        let grid = |planes: [usize; 2]| {
            let own = [planes[0] * fragment.rows, planes[1] * fragment.cols];
            let repeats = [sides[0] / own[0], sides[1] / own[1]];
            (0..2).all(|axis| sides[axis].is_multiple_of(own[axis])).then_some(Self {
                fragment,
                plane,
                units,
                planes,
                repeats,
            })
        };
        grids
            .filter_map(grid)
            .min_by_key(|Self { repeats: [down, across], .. }| (down * across, down + across, *across))
    }

    fn sides(self) -> [usize; 2] {
        [self.planes[0] * self.fragment.rows, self.planes[1] * self.fragment.cols]
    }

    /// The fewest copies of the grid that the cube has.
    fn least_copies(self) -> usize {
        self.units / self.plane.max / (self.planes[0] * self.planes[1])
    }

    /// The repeat that this plane's row of fragments number `at` belongs to, and whether there is such a one. The driver knows
    /// the size of a plane, and so can drop the rows that no plane has.
    fn repeat(self, at: usize) -> (Ix, Cond) {
        let copies = match self.plane.min == self.plane.max {
            true => Ix::from(self.least_copies()),
            false => Ix::from(self.least_copies() * self.plane.max) / Ix::of_word(PLANE_DIM::expand(scope())),
        };
        let copy = if copies == Ix::Known(1) {
            Ix::ZERO
        } else {
            plane_number() / (self.planes[0] * self.planes[1])
        };
        let repeat = copies * at + copy;
        (repeat, (copies * at).lt(self.repeats[0]) & repeat.lt(self.repeats[0]))
    }

    /// Where this plane's fragment starts in the repeat `at`.
    fn corner(self, at: [Ix; 2]) -> [Ix; 2] {
        let ([tall, wide], sides) = (self.planes, self.sides());
        let own =
            [plane_number() / wide % tall * self.fragment.rows, plane_number() % wide * self.fragment.cols];
        [0, 1].map(|axis| own[axis] + at[axis] * sides[axis])
    }

    /// The type of an operand in shared memory.
    pub fn stored(self) -> ElemType {
        if self.fragment.input == MmaInput::TF32 { F32 } else { self.fragment.input.elems()[0] }
    }

    fn declare(self, ident: MatrixIdent, layout: MatrixLayout) -> Value {
        let Fragment { input, rows, cols, k_len, .. } = self.fragment;
        let elem = vector_type(input.elems()[usize::from(ident == MatrixIdent::Accumulator)], 1);
        let shape = MatrixShape { m: rows, n: cols, k: k_len };
        scope().create_local_mut(
            MatrixType::get(scope().ctx(), ident, shape, elem, layout, MatrixScope::Plane),
            None,
        )
    }

    fn load(self, ident: MatrixIdent, slab: Slab, corner: [Ix; 2]) -> Value {
        let layout = if slab.form.transposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor };
        let (matrix, from) = (self.declare(ident, layout), slab.memory.pointer(slab.place(corner)));
        scope().register(&LoadOp::new(scope().ctx_mut(), matrix, from, pitch(slab), layout));
        matrix
    }
}

fn plane_number() -> Ix {
    Ix::of_word(PLANE_POS::expand(scope()))
}

fn pitch(slab: Slab) -> Value {
    NativeExpand::<u32>::from(slab.form.pitch() as u32).read_value(scope())
}

/// A plane's fragments of what is yet to be added to a block.
pub(super) struct Accumulators {
    grid: Grid,
    to: Storage,
    /// Row by row.
    sums: Vec<Vec<Value>>,
}

impl Accumulators {
    fn new(grid: Grid, to: Storage) -> Self {
        let row = |_| {
            (0..grid.repeats[1])
                .map(|_| grid.declare(MatrixIdent::Accumulator, MatrixLayout::Undefined))
                .collect()
        };
        let sums = (0..grid.repeats[0].div_ceil(grid.least_copies())).map(row).collect();
        let new = Self { grid, to, sums };
        new.clear();
        new
    }

    fn clear(&self) {
        let zero = Lanes::zeros(self.to.elem, 1).value;
        self.sums
            .iter()
            .flatten()
            .for_each(|&sum| scope().register(&FillOp::new(scope().ctx_mut(), sum, zero)));
    }

    /// Adds `len` steps of K.
    pub fn multiply(&self, (a, a_first): (Slab, Ix), (b, b_first): (Slab, Ix), len: usize) {
        let grid = self.grid;
        for k in (0..len).step_by(grid.fragment.k_len) {
            let rhs = |across: usize| {
                grid.load(MatrixIdent::B, b, [b_first + k, grid.corner([Ix::ZERO, across.into()])[1]])
            };
            let rhs: Vec<_> = (0..grid.repeats[1]).map(rhs).collect();
            for (at, row) in self.sums.iter().enumerate() {
                let (repeat, exists) = grid.repeat(at);
                exists.then(|| {
                    let lhs = grid.load(MatrixIdent::A, a, [grid.corner([repeat, Ix::ZERO])[0], a_first + k]);
                    for (&sum, &rhs) in row.iter().zip(&rhs) {
                        scope().register(&MultiplyAccumulateOp::new(scope().ctx_mut(), lhs, rhs, sum, sum));
                    }
                });
            }
        }
    }
}

impl Cube {
    /// Those of `variable`, or else new ones.
    pub(super) fn accumulators(
        &self,
        grid: Grid,
        to: Storage,
        variable: Option<&'static Variable>,
    ) -> Rc<Accumulators> {
        let Some(variable) = variable else { return Rc::new(Accumulators::new(grid, to)) };
        let known = variable.fragments.borrow().clone().and_then(|any| any.downcast::<Accumulators>().ok());
        known.filter(|known| known.grid == grid).unwrap_or_else(|| {
            let new = Rc::new(variable.place.revisit(|| Accumulators::new(grid, to)));
            variable.fragments.replace(Some(new.clone()));
            new
        })
    }

    /// Sees that a product reaches its block before that is used: here, or after the loop.
    pub(super) fn settle(&self, sums: &Rc<Accumulators>, variable: Option<&'static Variable>) {
        let kernel = Kernel::get();
        let steps = kernel.innermost_loop().filter(|_| kernel.sums < Sums::LongOnTensorCores);
        let Some((steps, variable)) = steps.zip(variable) else { return self.flush(sums) };
        let (cube, sums, here) = (self.clone(), sums.clone(), Place::here());
        steps.epilogues.borrow_mut().push(Box::new(move |steps| match steps.only_accumulates(variable) {
            true => cube.settle(&sums, Some(variable)),
            false => here.revisit(|| cube.flush(&sums)),
        }));
    }

    /// Adds the fragments to their block, one repeat of the grid at a time, and clears them.
    fn flush(&self, accumulators @ Accumulators { grid, to, sums }: &Accumulators) {
        let (sides, layout) = (grid.sides(), self.layout);
        let slab = self.common_slab(Role::Slice(0), to.elem, sides, false);
        let reach = [layout.grains()[0], SQUARE * layout.warps_across];
        for (down, across) in
            (0..grid.repeats[0]).flat_map(|down| (0..grid.repeats[1]).map(move |across| (down, across)))
        {
            sync();
            let last = down / grid.least_copies();
            for (at, row) in
                sums.iter().enumerate().take(last + 1).skip(last * grid.plane.min / grid.plane.max)
            {
                grid.repeat(at).0.is(down).then(|| {
                    let (target, order) =
                        (slab.memory.pointer(slab.place(grid.corner([Ix::ZERO; 2]))), MatrixLayout::RowMajor);
                    scope().register(&StoreOp::new(
                        scope().ctx_mut(),
                        row[across],
                        target,
                        pitch(slab),
                        order,
                    ));
                });
            }
            sync();
            let corner = [down * sides[0], across * sides[1]];
            self.sweep(to.shape, &mut |point| {
                let first = layout.square_offset(point.slot);
                let meets = |axis: usize| {
                    first[axis] < corner[axis] + sides[axis] && corner[axis] < first[axis] + reach[axis]
                };
                if meets(0) && meets(1) {
                    let own = [point.row - corner[0], point.col - corner[1]];
                    let inside = |axis: usize| match corner[axis] <= first[axis]
                        && first[axis] + reach[axis] <= corner[axis] + sides[axis]
                    {
                        true => Cond::Known(true),
                        false => own[axis].lt(sides[axis]),
                    };
                    (inside(0) & inside(1)).then(|| {
                        self.write(
                            *to,
                            point,
                            self.read(*to, point).binary(Binary::Add, slab.read(own, point.width)),
                        );
                    });
                }
            });
        }
        accumulators.clear();
    }
}
