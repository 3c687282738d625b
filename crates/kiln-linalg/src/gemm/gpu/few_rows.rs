//! The few rows of A that a GPU's decode kernels take at once.
//!
//! Their sums of squares for a norm are added up as they are read, so B's loads never wait for a pass of its own.

use cubecl::prelude::*;
use kiln_launch::{PlaneSize, View};
use kiln_tile::{
    math::{Fold, counting, fold_lanes, inverse_root_mean},
    sum::rescaling,
    team::{self, Team},
};

use crate::gemm::{prologue::Prologue, routing::Routing};

/// Who takes some rows, and how its members add up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Readers {
    pub team: Team,
    pub plane: Option<PlaneSize>,
    /// Whether a member has too many terms for a plain sum.
    pub is_long: bool,
}

/// `R` rows. If they run out, the last one repeats.
#[derive(CubeType)]
pub(super) struct FewRows<R: Size> {
    pub first: usize,
    pub count: usize,
    starts: Array<usize>,
    squares: Vector<f32, R>,
}

#[cube]
impl<R: Size> FewRows<R> {
    pub fn new<E: Numeric>(lhs: &View<E>, routing: &Routing, first: usize, count: usize) -> FewRows<R> {
        let mut starts = Array::<usize>::new(R::value());
        #[unroll]
        for row in 0..R::value() {
            starts[row] = lhs.start(routing.row(first + min(row.runtime(), count - 1)));
        }
        FewRows::<R> { first, count, starts, squares: Vector::new(0.0f32) }
    }

    /// The elements of each row from `col` on, times the norm's weights.
    pub fn read<E: Numeric, G: Numeric, N: Size>(
        &mut self,
        lhs: &View<E>,
        prologue: &Prologue<G>,
        col: usize,
    ) -> Sequence<Vector<f32, N>> {
        let mut rows = Sequence::<Vector<f32, N>>::new();
        #[unroll]
        for row in 0..R::value() {
            let values = lhs.load::<N>(self.starts[row], col);
            if prologue.is_normed() {
                self.squares.insert(
                    row,
                    self.squares.extract(row) + fold_lanes::<f32, N>(values * values, Fold::Sum),
                );
            }
            rows.push(prologue.weigh::<N>(values, col));
        }
        rows
    }

    /// The norm's scale of each row, once the team has [`read`](Self::read) every element so many `times`, a power of two. The
    /// whole team must call it.
    pub fn scales<E: Numeric, G: Numeric, N: Size>(
        &self,
        lhs: &View<E>,
        prologue: &Prologue<G>,
        routing: &Routing,
        #[comptime] times: usize,
        #[comptime] readers: Readers,
    ) -> Vector<f32, R> {
        let mut scales = Vector::<f32, R>::new(1.0f32);
        if prologue.is_normed() {
            let team = comptime!(readers.team);
            let squares =
                team::reduce_each::<f32, R>(self.squares, Fold::Sum, team, comptime!(readers.plane));
            let mut needs_pass = comptime!(readers.is_long).runtime();
            #[unroll]
            for row in 0..R::value() {
                let sum = squares.extract(row) * comptime!((times as f32).recip());
                needs_pass |=
                    rescaling(0.0f32, sum / f32::cast_from(max(lhs.len, 1usize)), prologue.eps) != 1.0f32;
                scales.insert(row, inverse_root_mean(sum, lhs.len, prologue.eps));
            }
            for row in 0..select(needs_pass, self.count, 0usize) {
                let scale = prologue.scale::<E, N>(lhs, lhs.start(routing.row(self.first + row)), team);
                scales = select_many(
                    counting::<R>(0usize).equal(&Vector::new(row as u32)),
                    Vector::new(scale),
                    scales,
                );
            }
        }
        scales
    }
}

/// Lane number `at` of `values`. Indexing would move them out of the registers.
#[cube]
pub(super) fn pick<N: Size>(values: Vector<f32, N>, at: usize) -> f32 {
    let mut value = values.extract(0usize);
    #[unroll]
    for lane in 1..N::value() {
        value = select(at == lane, values.extract(lane), value);
    }
    value
}
