//! A team takes a row, and passes over it for its mean, for its spread and for the results. A row whose squares leave
//! the range of `f32` is measured a second time, scaled by a power of two.

use cubecl::prelude::*;
use kiln_launch::{AnyView, View, ViewMut};
use kiln_tile::{
    row::{Passes, Row},
    spread::in_bounds,
    sum::rescaling,
    team,
};

/// A row of `x`, plus that of any residual.
#[derive(CubeType)]
struct Summed<N: Size> {
    row: Row<N>,
    start: usize,
    residual_start: usize,
    #[cube(comptime)]
    held: bool,
}

/// A value is normalized as `(value * unit - mean - rest) * scale`. `unit` is a power of two, nearly always 1, and
/// `rest` is what rounding took from the mean.
#[derive(CubeType)]
pub(super) struct Moments {
    unit: f32,
    mean: f32,
    rest: f32,
    variance: f32,
    scale: f32,
}

#[cube]
impl Moments {
    /// Those of a row that is yet to be measured.
    pub fn new() -> Moments {
        Moments { unit: 1.0f32, mean: 0.0f32, rest: 0.0f32, variance: 0.0f32, scale: 0.0f32 }
    }

    /// `values` in the unit, less `center`.
    pub fn distances<N: Size>(&self, values: Vector<f32, N>, center: f32) -> Vector<f32, N> {
        fma(values, Vector::new(self.unit), Vector::new(-center))
    }

    pub fn in_unit(&self, value: f32) -> f32 {
        value * self.unit
    }

    /// Takes the means of the distances from `mean`, `rest`, and of their squares. It says whether the row must be
    /// measured again, in another unit.
    pub fn update(&mut self, mean: f32, rest: f32, square: f32, eps: f32) -> bool {
        let better = rescaling(mean, square, eps);
        let again = self.unit == 1.0f32 && better != 1.0f32;
        self.mean = mean;
        self.rest = rest;
        self.variance = (square - rest * rest).abs();
        self.scale = 1.0f32 / (self.variance + eps * self.unit * self.unit).sqrt();
        self.unit = select(again, better, self.unit);
        again
    }

    pub fn normalize<N: Size>(&self, values: Vector<f32, N>) -> Vector<f32, N> {
        (self.distances::<N>(values, self.mean) - Vector::new(self.rest)) * Vector::new(self.scale)
    }

    /// The mean and the variance, in the row's own unit.
    pub fn statistics(&self) -> (f32, f32) {
        ((self.mean + self.rest) / self.unit, self.variance / self.unit / self.unit)
    }

    /// The slope of [`normalize`](Self::normalize).
    pub fn slope(&self) -> f32 {
        self.scale * self.unit
    }
}

#[cube]
impl<N: Size> Summed<N> {
    fn new<E: Numeric>(
        x: &View<E>,
        residual: &ComptimeOption<View<E>>,
        number: usize,
        #[comptime] passes: Passes,
    ) -> Summed<N> {
        let mut row = Row::<N>::new::<E>(x, number, 0.0f32, passes);
        let mut residual_start = 0usize;
        #[comptime]
        if let ComptimeOption::Some(residual) = residual {
            residual_start = residual.start(number);
            #[unroll]
            for index in 0..comptime!(passes.held.unwrap_or(0)) {
                if row.has(index) {
                    let sum = row.get::<E>(x, index) + residual.load::<N>(residual_start, row.col(index));
                    row.set(index, sum);
                }
            }
        }
        Summed::<N> { row, start: x.start(number), residual_start, held: comptime!(passes.held.is_some()) }
    }

    fn get<E: Numeric>(
        &self,
        x: &View<E>,
        residual: &ComptimeOption<View<E>>,
        index: usize,
    ) -> Vector<f32, N> {
        let mut values = self.row.get::<E>(x, index);
        if comptime!(!self.held) {
            #[comptime]
            if let ComptimeOption::Some(residual) = residual {
                values += residual.load::<N>(self.residual_start, self.row.col(index));
            }
        }
        values
    }

    fn first<E: Numeric>(&self, x: &View<E>, residual: &ComptimeOption<View<E>>) -> f32 {
        let mut values = x.load::<N>(self.start, 0usize);
        #[comptime]
        if let ComptimeOption::Some(residual) = residual {
            values += residual.load::<N>(self.residual_start, 0usize);
        }
        values.extract(0usize)
    }

    fn moments<E: Numeric>(
        &self,
        x: &View<E>,
        residual: &ComptimeOption<View<E>>,
        eps: f32,
        #[comptime] centered: bool,
    ) -> Moments {
        let held = comptime!(self.held);
        let len = f32::cast_from(x.len);
        let mut moments = Moments::new();
        let mut again = true;
        while again {
            let mut mean = 0.0f32;
            if comptime!(centered) {
                // Distances from the first value, so that the mean of equal values is exact.
                let first = moments.in_unit(self.first::<E>(x, residual));
                let mut sum = self.row.sum();
                #[unroll(held)]
                for index in 0..self.row.count() {
                    sum.add(
                        self.row
                            .inside(index, moments.distances::<N>(self.get::<E>(x, residual, index), first)),
                    );
                }
                mean = first + self.row.total(&sum) / len;
            }
            let mut rests = self.row.sum();
            let mut squares = self.row.sum();
            #[unroll(held)]
            for index in 0..self.row.count() {
                let mut values = moments.distances::<N>(self.get::<E>(x, residual, index), mean);
                if comptime!(centered) {
                    values = self.row.inside(index, values);
                    rests.add(values);
                }
                squares.add_product(values, values);
            }
            let rest = if comptime!(centered) { self.row.total(&rests) / len } else { 0.0f32.runtime() };
            again = moments.update(mean, rest, self.row.total(&squares) / len, eps);
        }
        moments
    }
}

#[cube]
fn weighted<N: Size>(values: Vector<f32, N>, weight: &ComptimeOption<AnyView>, col: usize) -> Vector<f32, N> {
    let mut results = values;
    #[comptime]
    if let ComptimeOption::Some(weight) = weight {
        results *= weight.load::<f32, N>(weight.start(0usize), col);
    }
    results
}

#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn norm_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    residual: &ComptimeOption<View<E>>,
    weight: &ComptimeOption<AnyView>,
    bias: &ComptimeOption<AnyView>,
    out: &mut ViewMut<E>,
    sum: &mut ComptimeOption<ViewMut<E>>,
    count: usize,
    eps: f32,
    #[comptime] centered: bool,
    #[comptime] passes: Passes,
    #[define(E)] _elem: ElemType,
) {
    let held = comptime!(passes.held.is_some());
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (summed, to) =
            (Summed::<N>::new::<E>(x, residual, in_bounds(number, count), passes), out.start(number));
        let moments = summed.moments::<E>(x, residual, eps, centered);
        #[unroll(held)]
        for index in 0..summed.row.count() {
            if summed.row.has(index) {
                let (values, col) = (summed.get::<E>(x, residual, index), summed.row.col(index));
                let mut results = weighted::<N>(moments.normalize::<N>(values), weight, col);
                #[comptime]
                if let ComptimeOption::Some(bias) = bias {
                    results += bias.load::<f32, N>(bias.start(0usize), col);
                }
                out.store::<f32, N>(to, col, results);
                #[comptime]
                if let ComptimeOption::Some(sum) = sum {
                    let to = sum.start(number);
                    sum.store::<f32, N>(to, col, values);
                }
            }
        }
    }
}

/// Adds `values` to row `run` of `sums`, which holds nothing yet if this is the `first` time.
#[cube]
fn accumulate<N: Size>(
    sums: &mut ComptimeOption<ViewMut<f32>>,
    run: usize,
    col: usize,
    first: bool,
    values: Vector<f32, N>,
) {
    #[comptime]
    if let ComptimeOption::Some(sums) = sums {
        let start = sums.start(run);
        let sum = select(first, values, values + sums.load::<N>(start, col));
        sums.store::<f32, N>(start, col, sum);
    }
}

/// A team takes a run of `each` rows. It gives their gradient, and their share of those of the weight and the bias.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn norm_backward_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    residual: &ComptimeOption<View<E>>,
    weight: &ComptimeOption<AnyView>,
    grad: &View<E>,
    out: &mut ViewMut<E>,
    weight_sums: &mut ComptimeOption<ViewMut<f32>>,
    bias_sums: &mut ComptimeOption<ViewMut<f32>>,
    count: usize,
    each: usize,
    eps: f32,
    #[comptime] centered: bool,
    #[comptime] passes: Passes,
    #[define(E)] _elem: ElemType,
) {
    let held = comptime!(passes.held.is_some());
    let len = f32::cast_from(x.len);
    let runs = team::rows(count.div_ceil(each), comptime!(passes.team));
    for run in range_stepped(runs.start, runs.end, runs.step) {
        for number in run * each..min(run * each + each, count) {
            let (summed, grads) = (
                Summed::<N>::new::<E>(x, residual, in_bounds(number, count), passes),
                Row::<N>::new::<E>(grad, number, 0.0f32, passes),
            );
            let (moments, to) = (summed.moments::<E>(x, residual, eps, centered), out.start(number));
            let mut sums = grads.sum();
            let mut products = grads.sum();
            #[unroll(held)]
            for index in 0..grads.count() {
                if grads.has(index) {
                    let scaled = weighted::<N>(grads.get::<E>(grad, index), weight, grads.col(index));
                    sums.add(scaled);
                    products.add_product(scaled, moments.normalize::<N>(summed.get::<E>(x, residual, index)));
                }
            }
            let mean =
                Vector::new(if comptime!(centered) { grads.total(&sums) / len } else { 0.0f32.runtime() });
            let slope = Vector::new(grads.total(&products) / len);
            #[unroll(held)]
            for index in 0..grads.count() {
                if grads.has(index) {
                    let (given, col) = (grads.get::<E>(grad, index), grads.col(index));
                    let normalized = moments.normalize::<N>(summed.get::<E>(x, residual, index));
                    out.store::<f32, N>(
                        to,
                        col,
                        (weighted::<N>(given, weight, col) - mean - normalized * slope)
                            * Vector::new(moments.slope()),
                    );
                    accumulate::<N>(weight_sums, run, col, number == run * each, given * normalized);
                    accumulate::<N>(bias_sums, run, col, number == run * each, given);
                }
            }
        }
    }
}
