//! A team takes a row, and passes over it for its mean, for its spread and for the results.

use cubecl::prelude::*;
use kiln_launch::{AnyView, View};
use kiln_tile::{
    math::Fold,
    row::{Passes, Row},
    team,
};

/// A row of `x`, plus that of any residual.
#[derive(CubeType)]
struct Summed<N: Size> {
    row: Row<N>,
    residual_start: usize,
    #[cube(comptime)]
    held: bool,
}

/// A value is normalized as `(value - mean - rest) * scale`. `rest` is what rounding took from the mean.
#[derive(CubeType)]
pub(super) struct Moments {
    mean: f32,
    rest: f32,
    pub scale: f32,
}

#[cube]
impl Moments {
    /// `rest` and `square` are the means of the distances from `mean`, and of their squares.
    pub fn new(mean: f32, rest: f32, square: f32, eps: f32) -> Moments {
        Moments { mean, rest, scale: 1.0f32 / ((square - rest * rest).abs() + eps).sqrt() }
    }

    pub fn normalize<N: Size>(&self, values: Vector<f32, N>) -> Vector<f32, N> {
        (values - Vector::new(self.mean) - Vector::new(self.rest)) * Vector::new(self.scale)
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
        Summed::<N> { row, residual_start, held: comptime!(passes.held.is_some()) }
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

    fn moments<E: Numeric>(
        &self,
        x: &View<E>,
        residual: &ComptimeOption<View<E>>,
        eps: f32,
        #[comptime] centered: bool,
    ) -> Moments {
        let held = comptime!(self.held);
        let (len, zeros) = (f32::cast_from(x.len), Vector::<f32, N>::new(0.0f32));
        let mut mean = 0.0f32;
        if comptime!(centered) {
            let mut sums = zeros;
            #[unroll(held)]
            for index in 0..self.row.count() {
                sums += self.get::<E>(x, residual, index);
            }
            mean = self.row.reduce(sums, Fold::Sum) / len;
        }
        let mut rests = zeros;
        let mut squares = zeros;
        #[unroll(held)]
        for index in 0..self.row.count() {
            let mut values = self.get::<E>(x, residual, index);
            if comptime!(centered) {
                values = self.row.inside(index, values - Vector::new(mean));
                rests += values;
            }
            squares = fma(values, values, squares);
        }
        let rest =
            if comptime!(centered) { self.row.reduce(rests, Fold::Sum) / len } else { 0.0f32.runtime() };
        Moments::new(mean, rest, self.row.reduce(squares, Fold::Sum) / len, eps)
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
    out: &mut View<E>,
    sum: &mut ComptimeOption<View<E>>,
    count: usize,
    eps: f32,
    #[comptime] centered: bool,
    #[comptime] passes: Passes,
    #[define(E)] _elem: ElemType,
) {
    let held = comptime!(passes.held.is_some());
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (summed, to) = (Summed::<N>::new::<E>(x, residual, number, passes), out.start(number));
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
    sums: &mut ComptimeOption<View<f32>>,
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
    out: &mut View<E>,
    weight_sums: &mut ComptimeOption<View<f32>>,
    bias_sums: &mut ComptimeOption<View<f32>>,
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
                Summed::<N>::new::<E>(x, residual, number, passes),
                Row::<N>::new::<E>(grad, number, 0.0f32, passes),
            );
            let (moments, to) = (summed.moments::<E>(x, residual, eps, centered), out.start(number));
            let mut sums = Vector::<f32, N>::new(0.0f32);
            let mut products = Vector::<f32, N>::new(0.0f32);
            #[unroll(held)]
            for index in 0..grads.count() {
                if grads.has(index) {
                    let scaled = weighted::<N>(grads.get::<E>(grad, index), weight, grads.col(index));
                    sums += scaled;
                    products =
                        fma(scaled, moments.normalize::<N>(summed.get::<E>(x, residual, index)), products);
                }
            }
            let mean = Vector::new(if comptime!(centered) {
                grads.reduce(sums, Fold::Sum) / len
            } else {
                0.0f32.runtime()
            });
            let slope = Vector::new(grads.reduce(products, Fold::Sum) / len);
            #[unroll(held)]
            for index in 0..grads.count() {
                if grads.has(index) {
                    let (given, col) = (grads.get::<E>(grad, index), grads.col(index));
                    let normalized = moments.normalize::<N>(summed.get::<E>(x, residual, index));
                    out.store::<f32, N>(
                        to,
                        col,
                        (weighted::<N>(given, weight, col) - mean - normalized * slope)
                            * Vector::new(moments.scale),
                    );
                    accumulate::<N>(weight_sums, run, col, number == run * each, given * normalized);
                    accumulate::<N>(bias_sums, run, col, number == run * each, given);
                }
            }
        }
    }
}
