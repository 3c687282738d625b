//! A row that a team passes over several times.
//!
//! On a GPU the team holds it in registers if it fits, so that memory is read once, 16 bytes a unit. A core
//! reads it again from its cache.

use cubecl::prelude::*;
use kiln_launch::{DType, Device, DeviceKind, Grid, Plan, PlaneSize, Variant, View};
use serde::{Deserialize, Serialize};

use crate::{
    math::{Fold, decay, first_lanes, fold_lanes},
    spread::{CUBE_UNITS, cube_grid},
    sum::Sum,
    team::{self, Team},
};

/// The vectors that a unit holds, as long as more units can share the row.
const USUAL_HELD: usize = 4;
/// The most values that a unit holds: the largest cube has 64 registers for each.
const MOST_VALUES: usize = 32;

/// How rows are shared out and kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Passes {
    /// Who takes a row.
    pub team: Team,
    /// The number of vectors that each unit holds, if they hold the row.
    pub held: Option<usize>,
    /// The size of a plane, if a cube may reduce plane by plane.
    plane: Option<PlaneSize>,
}

impl Variant for Passes {
    const NAMES: &[&str] = &["cores", "planes", "cubes", "long_cubes"];
    const BASELINES: &[&str] = &["cores", "long_cubes"];

    fn name(&self) -> &'static str {
        if (self.team, self.held) == (Team::Cube, None) { "long_cubes" } else { self.team.name() }
    }
}

impl Passes {
    /// The plans for `rows` rows of `len` elements of `dtype`, best guess first.
    pub fn plans(rows: usize, len: usize, dtype: DType, device: &Device) -> Vec<Plan<Self>> {
        let DeviceKind::Gpu(gpu) = device.kind else {
            let unheld = |plan: Plan<Team>| plan.map(|team| Self { team, held: None, plane: None });
            return Team::plans(rows, len, device).into_iter().map(unheld).collect();
        };
        let lanes = device.lanes_of(dtype);
        let vectors = len.div_ceil(lanes).max(1);
        let plane = gpu.plane.filter(|plane| plane.max <= CUBE_UNITS);
        let plan = |team, held, grid| Plan { variant: Self { team, held, plane }, grid, lanes, scratch: 0 };
        let held_by = |units: usize| Some(vectors.div_ceil(units).next_power_of_two());
        let planes = plane.filter(|plane| vectors <= USUAL_HELD * plane.min);
        let planes = planes.map(|plane| {
            plan(Team::Plane, held_by(plane.min), cube_grid(rows.div_ceil(CUBE_UNITS / plane.max)))
        });
        let largest = 1 << gpu.max_units.ilog2();
        let units = vectors.div_ceil(USUAL_HELD).next_power_of_two().max(CUBE_UNITS).min(largest);
        let grid = Grid { units, ..cube_grid(rows) };
        let held = held_by(units).filter(|&held| held <= MOST_VALUES / lanes);
        let cubes = held.map(|held| plan(Team::Cube, Some(held), grid));
        planes.into_iter().chain(cubes).chain([plan(Team::Cube, None, grid)]).collect()
    }
}

/// A unit's part of a row. Pass over it with `#[unroll(passes.held.is_some())] for index in 0..row.count()`.
#[derive(CubeType)]
pub struct Row<N: Size> {
    held: Array<Vector<f32, N>>,
    start: usize,
    first: usize,
    step: usize,
    len: usize,
    fill: f32,
    #[cube(comptime)]
    passes: Passes,
}

#[cube]
impl<N: Size> Row<N> {
    /// Row number `row` of `x`, with `fill` past its end.
    pub fn new<E: Numeric>(x: &View<E>, row: usize, fill: f32, #[comptime] passes: Passes) -> Row<N> {
        let (cols, start) = (team::columns::<N>(x.len, comptime!(passes.team)), x.start(row));
        let mut held = Array::<Vector<f32, N>>::new(comptime!(passes.held.unwrap_or(1)));
        #[unroll]
        for index in 0..comptime!(passes.held.unwrap_or(0)) {
            let col = cols.start + index * cols.step;
            held[index] = Vector::new(fill);
            if col < x.len {
                held[index] = x.load_or::<f32, N>(start, col, fill);
            }
        }
        Row::<N> { held, start, first: cols.start, step: cols.step, len: x.len, fill, passes }
    }

    /// The number of this unit's vectors.
    pub fn count(&self) -> usize {
        if comptime!(self.passes.held.is_some()) {
            self.held.len().runtime()
        } else {
            (max(self.len, self.first) - self.first).div_ceil(self.step)
        }
    }

    /// The column at which vector number `index` starts.
    pub fn col(&self, index: usize) -> usize {
        self.first + index * self.step
    }

    /// Whether that is inside the row.
    pub fn has(&self, index: usize) -> bool {
        if comptime!(self.passes.held.is_some()) { self.col(index) < self.len } else { true.runtime() }
    }

    /// Vector number `index`. `x` is what the row is of.
    pub fn get<E: Numeric>(&self, x: &View<E>, index: usize) -> Vector<f32, N> {
        if comptime!(self.passes.held.is_some()) {
            self.held[index]
        } else {
            x.load_or::<f32, N>(self.start, self.col(index), self.fill)
        }
    }

    /// `exp(value - row_max)` of vector number `index`, where `row_max` is the row's greatest value.
    pub fn weights<E: Numeric>(&self, x: &View<E>, index: usize, row_max: Vector<f32, N>) -> Vector<f32, N> {
        decay::<N>(self.get::<E>(x, index) - row_max, comptime!(self.passes.team))
    }

    /// `value`, with zeros in the lanes of vector number `index` that lie past the end of the row.
    pub fn inside(&self, index: usize, value: Vector<f32, N>) -> Vector<f32, N> {
        first_lanes::<f32, N>(value, max(self.len, self.col(index)) - self.col(index), 0.0f32)
    }

    /// A sum with a term for each of this unit's vectors.
    pub fn sum(&self) -> Sum<f32, N> {
        Sum::<f32, N>::new(comptime!(self.passes.held.is_none()))
    }

    /// The total of every lane of every member's `sum`.
    pub fn total(&self, sum: &Sum<f32, N>) -> f32 {
        self.reduce(sum.value(), Fold::Sum)
    }

    /// `sum(exp(value - row_max)) - 1`. The weight of the maximum is left out, since next to it the others would
    /// round away.
    pub fn weights_except_max<E: Numeric>(&self, x: &View<E>, row_max: Vector<f32, N>) -> f32 {
        let held = comptime!(self.passes.held.is_some());
        let mut max_weights = Vector::<f32, N>::new(0.0f32);
        let mut others = self.sum();
        #[unroll(held)]
        for index in 0..self.count() {
            let weights = self.weights::<E>(x, index, row_max);
            max_weights += weights.floor();
            others.add(weights - weights.floor());
        }
        // `max` is a barrier, without which a shader compiler may subtract last.
        max(self.reduce(max_weights, Fold::Sum) - 1.0f32, 0.0f32) + self.total(&others)
    }

    /// Combines every lane of every member's `value` as [`team::reduce()`] does, with fewer barriers.
    pub fn reduce(&self, value: Vector<f32, N>, #[comptime] fold: Fold) -> f32 {
        let (own, passes) = (Vector::new(fold_lanes::<f32, N>(value, fold)), comptime!(self.passes));
        team::reduce_each::<f32, Const<1>>(own, fold, comptime!(passes.team), comptime!(passes.plane))
            .extract(0usize)
    }

    /// Replaces vector number `index` of a row that is held.
    pub fn set(&mut self, index: usize, value: Vector<f32, N>) {
        self.held[index] = value;
    }
}
