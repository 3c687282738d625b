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
use kiln_launch::{Fragment, MmaInput};

use super::{
    Cube,
    shared::{Role, Slab},
};
use crate::{
    expr::Binary,
    lang::{
        cut::Sums,
        emit::{Ix, Place, scope, sync},
        kernel::Kernel,
        lanes::{F32, Lanes, vector_type},
        lowering::{Lowering, Storage},
        variable::Variable,
    },
};

/// The planes as a grid that repeats over a result.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Grid {
    pub fragment: Fragment,
    /// The planes down and across, and the fragments that each has down and across.
    planes: [usize; 2],
    own: [usize; 2],
}

impl Grid {
    /// For a result of `sides`, if the planes can share that evenly.
    pub fn new(fragment: Fragment, planes: usize, sides: [usize; 2]) -> Option<Self> {
        let [down, across] = sides.map(|side| side / fragment.side);
        let tall = planes.min(down.max(1));
        let wide = planes.checked_div(tall)?;
        let is_even = sides.iter().all(|side| side.is_multiple_of(fragment.side))
            && down.is_multiple_of(tall)
            && across.is_multiple_of(wide)
            && tall * wide == planes;
        is_even.then(|| Self { fragment, planes: [tall, wide], own: [down / tall, across / wide] })
    }

    /// The type of an operand in shared memory.
    pub fn stored(self) -> ElemType {
        if self.fragment.input == MmaInput::TF32 { F32 } else { self.fragment.input.elems()[0] }
    }

    /// Where this plane's fragment number `at` starts along `axis`.
    fn corner(self, axis: usize, at: usize) -> Ix {
        let plane = Ix::of_word(PLANE_POS::expand(scope()));
        let own = if axis == 0 { plane / self.planes[1] } else { plane % self.planes[1] };
        (own + at * self.planes[axis]) * self.fragment.side
    }

    fn declare(self, ident: MatrixIdent, layout: MatrixLayout) -> Value {
        let Fragment { input, side, k_len, .. } = self.fragment;
        let elem = vector_type(input.elems()[usize::from(ident == MatrixIdent::Accumulator)], 1);
        let shape = MatrixShape { m: side, n: side, k: k_len };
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

fn pitch(slab: Slab) -> Value {
    NativeExpand::<u32>::from(slab.form.pitch() as u32).read_value(scope())
}

/// A plane's fragments of what is yet to be added to a block.
pub(super) struct Accumulators {
    grid: Grid,
    to: Storage,
    /// Row by row.
    sums: Vec<Value>,
}

impl Accumulators {
    fn new(grid: Grid, to: Storage) -> Self {
        let count = grid.own[0] * grid.own[1];
        let sums =
            (0..count).map(|_| grid.declare(MatrixIdent::Accumulator, MatrixLayout::Undefined)).collect();
        let new = Self { grid, to, sums };
        new.clear();
        new
    }

    fn clear(&self) {
        let zero = Lanes::zeros(self.to.elem, 1).value;
        self.sums.iter().for_each(|&sum| scope().register(&FillOp::new(scope().ctx_mut(), sum, zero)));
    }

    /// Adds `len` steps of K.
    pub fn multiply(&self, (a, a_first): (Slab, Ix), (b, b_first): (Slab, Ix), len: usize) {
        let grid = self.grid;
        for k in (0..len).step_by(grid.fragment.k_len) {
            let lhs =
                (0..grid.own[0]).map(|at| grid.load(MatrixIdent::A, a, [grid.corner(0, at), a_first + k]));
            let lhs: Vec<_> = lhs.collect();
            for across in 0..grid.own[1] {
                let rhs = grid.load(MatrixIdent::B, b, [b_first + k, grid.corner(1, across)]);
                for (down, &lhs) in lhs.iter().enumerate() {
                    let sum = self.sums[down * grid.own[1] + across];
                    scope().register(&MultiplyAccumulateOp::new(scope().ctx_mut(), lhs, rhs, sum, sum));
                }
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
        let sides = grid.planes.map(|planes| planes * grid.fragment.side);
        let slab = self.common_slab(Role::Values(0), to.elem, sides, false);
        let (down, across) = (self.layout.units / 2, self.layout.across * self.layout.lanes);
        for (number, &sum) in sums.iter().enumerate() {
            let corner = [number / grid.own[1] * sides[0], number % grid.own[1] * sides[1]];
            sync();
            let target = slab.memory.pointer(slab.place([grid.corner(0, 0), grid.corner(1, 0)]));
            scope().register(&StoreOp::new(
                scope().ctx_mut(),
                sum,
                target,
                pitch(slab),
                MatrixLayout::RowMajor,
            ));
            sync();
            self.sweep(to.shape, &mut |point| {
                let (top, left) = (point.slot[0] / 2 * down, point.slot[1] * across);
                if top < corner[0] + sides[0]
                    && corner[0] < top + down
                    && (corner[1]..corner[1] + sides[1]).contains(&left)
                {
                    let row = point.row - corner[0];
                    let inside = row.lt(sides[0]);
                    let (old, term) = (
                        self.read(*to, point),
                        slab.read([inside.select(row, 0), point.col - corner[1]], point.width),
                    );
                    self.write(*to, point, old.binary(Binary::Add, term).or(inside, old));
                }
            });
        }
        accumulators.clear();
    }
}
