//! GPU-shaped products by whole rows, for rows of about equal length. Sums stay in registers.

use cubecl::prelude::*;
use kiln_launch::ViewMut;
use kiln_tile::{
    math::Fold,
    spread::{Spread, share},
    team::{self, Team},
};

use super::operands::Factors;

/// A unit takes a vector of the columns of one row. Neighbours take the same row, and so read `x` together.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn units_kernel<E: Numeric, T: Numeric, O: Numeric, N: Size>(
    factors: &Factors<E>,
    out: &mut ViewMut<O>,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let (rows, blocks) = (factors.places.rows(), out.len.div_ceil(N::value()));
    let tasks = share(factors.matrices * rows * blocks, Spread::Units);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, row, col) = (task / blocks / rows, task / blocks % rows, task % blocks * N::value());
        let (first, last) = (factors.places.start(row), factors.places.start(row + 1));
        let sum = factors.sum::<T, N>(&factors.origin(matrix), first, last, col);
        out.store::<T, N>(out.start(matrix) + row * out.pitch, col, sum);
    }
}

/// A plane takes a row, and reads its entries side by side.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn planes_kernel<E: Numeric, T: Numeric, O: Numeric>(
    factors: &Factors<E>,
    out: &mut ViewMut<O>,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let (rows, member) = (factors.places.rows(), team::member(Team::Plane));
    let tasks = team::rows(factors.matrices * rows, Team::Plane);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, row) = (task / rows, task % rows);
        let (first, last) = (factors.places.start(row) + member, factors.places.start(row + 1));
        let own = factors.dot::<T>(&factors.origin(matrix), first, last, PLANE_DIM as usize);
        let total = team::reduce::<T, Const<1>>(Vector::new(own), Fold::Sum, Team::Plane);
        if member == 0 {
            out.set::<T>(out.start(matrix) + row * out.pitch, 0usize, total);
        }
    }
}
