//! The operands of a product as its kernels see them.

use cubecl::prelude::*;
use kiln_launch::{Launch, Result, Tensor, View};
use kiln_tile::cpu::{Cache, prefetch};

use super::{Problem, Spmm};
use crate::{
    dense::batched,
    pattern::RUN,
    places::{Places, listed},
};

/// How many entries ahead a core asks for the rows of `x`.
const AHEAD: usize = 12;

/// How many entries ahead it asks for values that are out of order.
const VALUES_AHEAD: usize = 32;

/// How many bytes ahead it asks for a matrix that it streams.
const STREAM_AHEAD: usize = 2048;

/// The two factors, each a list of `matrices`.
#[derive(CubeType, CubeLaunch)]
pub struct Factors<E: Numeric> {
    pub places: Places,
    order: ComptimeOption<View<i32>>,
    values: View<E>,
    x: View<E>,
    pub matrices: usize,
    /// Whether `x` is a list of rows, which stand for its one column.
    #[cube(comptime)]
    is_vector: bool,
    #[cube(comptime)]
    has_long_rows: bool,
}

impl Spmm {
    /// `x` is its dense operand, as matrices.
    pub(super) fn factors<E: Numeric>(
        &self,
        launch: &Launch,
        problem: &Problem,
        x: &Tensor,
    ) -> Result<FactorsLaunch<E>> {
        let (is_vector, x) = (problem.width == 1, batched(x, 2, &problem.batch)?);
        Ok(FactorsLaunch::new(
            problem.pattern.places(launch),
            self.order.as_ref().map(|order| launch.rows_of(order, 1)).into(),
            launch.rows_of(&batched(self.a.values(), 1, &problem.batch)?, 1),
            if is_vector {
                launch.rows_of(&x.reshape(&x.shape()[..x.rank() - 1])?, 1)
            } else {
                launch.matrices(&x)
            },
            problem.matrices(),
            is_vector,
            problem.pattern.has_long_rows(),
        ))
    }
}

/// Where one matrix of each factor starts.
#[derive(CubeType)]
pub struct Origin {
    values: usize,
    x: usize,
}

#[cube]
impl<E: Numeric> Factors<E> {
    pub fn origin(&self, matrix: usize) -> Origin {
        Origin { values: self.values.start(matrix), x: self.x.start(matrix) }
    }

    /// The entry's value, times the columns from `col` on of its row of `x`.
    pub fn term<T: Numeric, N: Size>(&self, origin: &Origin, entry: usize, col: usize) -> Vector<T, N> {
        let mut at = entry;
        #[comptime]
        if let ComptimeOption::Some(order) = &self.order {
            at = listed(order, entry);
        }
        let row = self.places.column(entry);
        let factor = if comptime!(self.is_vector) {
            Vector::new(self.x.get::<T>(origin.x, row))
        } else {
            self.x.load_or::<T, N>(origin.x + row * self.x.pitch, col, T::from_int(0))
        };
        factor * Vector::new(self.values.get::<T>(origin.values, at))
    }

    /// Asks for a later part of the matrix than `entry`, to be read once.
    pub fn stream(&self, origin: &Origin, entry: usize) {
        let at = entry * comptime!(size_of::<i32>()) + STREAM_AHEAD;
        prefetch::<i32>(self.places.columns(), at, 1usize, Cache::Once);
        #[comptime]
        match &self.order {
            ComptimeOption::Some(order) => prefetch::<i32>(order.buffer(), at, 1usize, Cache::Once),
            ComptimeOption::None => {
                let at = (origin.values + entry) * E::size() + STREAM_AHEAD;
                prefetch::<E>(self.values.buffer(), at, 1usize, Cache::Once);
            }
        }
    }

    /// [`sum`](Self::sum) for a vector, of every `step`th entry.
    pub fn dot<T: Numeric>(&self, origin: &Origin, first: usize, last: usize, step: usize) -> T {
        if comptime!(self.has_long_rows) {
            let span = RUN * step;
            let mut sum = self.dot_run::<T>(origin, first, min(first + span, last), step);
            for start in range_stepped(first + span, last, span) {
                sum += self.dot_run::<T>(origin, start, min(start + span, last), step);
            }
            sum
        } else {
            self.dot_run::<T>(origin, first, last, step)
        }
    }

    fn dot_run<T: Numeric>(&self, origin: &Origin, first: usize, last: usize, step: usize) -> T {
        let mut sum = T::from_int(0);
        let mut entry = first;
        while entry < last {
            #[comptime]
            if let ComptimeOption::Some(order) = &self.order {
                let later = listed(order, min(entry + VALUES_AHEAD, self.places.entries() - 1));
                prefetch::<E>(self.values.buffer(), (origin.values + later) * E::size(), 1usize, Cache::Near);
            }
            sum += self.term::<T, Const<1>>(origin, entry, 0usize).extract(0usize);
            entry += step;
        }
        sum
    }

    /// The sum of the terms of the entries `first..last`. No plan makes those more than [`RUN`] runs.
    pub fn sum<T: Numeric, N: Size>(
        &self,
        origin: &Origin,
        first: usize,
        last: usize,
        col: usize,
    ) -> Vector<T, N> {
        if comptime!(self.has_long_rows) {
            let mut sum = self.sum_run::<T, N>(origin, first, min(first + RUN, last), col);
            for start in range_stepped(first + RUN, last, RUN) {
                sum += self.sum_run::<T, N>(origin, start, min(start + RUN, last), col);
            }
            sum
        } else {
            self.sum_run::<T, N>(origin, first, last, col)
        }
    }

    fn sum_run<T: Numeric, N: Size>(
        &self,
        origin: &Origin,
        first: usize,
        last: usize,
        col: usize,
    ) -> Vector<T, N> {
        let (lanes, size) = (N::value(), E::size());
        let mut sum = Vector::<T, N>::new(T::from_int(0));
        for entry in first..last {
            if comptime!(!self.is_vector) {
                let later = self.places.column(min(entry + AHEAD, self.places.entries() - 1));
                let at = (origin.x + later * self.x.pitch + col) * size;
                prefetch::<E>(self.x.buffer(), at, comptime!(lanes * size), Cache::Near);
            }
            sum += self.term::<T, N>(origin, entry, col);
        }
        sum
    }
}
