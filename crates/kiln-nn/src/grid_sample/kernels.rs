//! A task is one point. A first kernel finds its four pixels and their weights, and a second blends the pixels' channels.

use cubecl::prelude::*;
use kiln_launch::{View, ViewMut};
use kiln_tile::{
    math::{Fold, fold_lanes},
    order::is_nan,
    spread::{Spread, in_bounds, share},
    sum::{Sum, carry},
};

use super::{Border, NEARLY_ZERO, Sampling};

pub(super) type Corners = Const<4>;

/// The two pixels around a coordinate, along one dimension.
#[derive(CubeType)]
struct Neighbours {
    /// The first, which may be outside.
    first: i32,
    /// The weight of the second.
    weight: f32,
    /// The slope of that in the coordinate.
    slope: f32,
}

/// The distance from a pixel is taken from the coordinate in one step, so that it is exact where `fma` is fused.
#[cube]
fn neighbours(coordinate: f32, len: i32, #[comptime] sampling: Sampling) -> Neighbours {
    let (coordinate, last) =
        (select(coordinate.abs() < NEARLY_ZERO, 0.0f32, coordinate), f32::cast_from(len - 1));
    let span = if comptime!(sampling.aligns_corners) { last } else { f32::cast_from(len) };
    let (mut slope, mut centre) = (span * 0.5f32, last * 0.5f32);
    if comptime!(sampling.border == Border::Reflection) {
        // The coordinate has a period of 4, and runs backwards in half of that.
        let mirrors = (coordinate * 0.5f32 + 0.5f32).floor();
        slope = select((mirrors * 0.5f32).floor() * 2.0f32 == mirrors, slope, -slope);
        centre -= 2.0f32 * mirrors * slope;
    }
    let place = fma(coordinate, slope, centre);
    let is_lost = is_nan::<f32, Const<1>>(Vector::new(place)).extract(0usize);
    let mut first = select(is_lost, 0.0f32, place.floor().clamp(-2.0f32, last + 1.0f32));
    let mut weight = fma(coordinate, slope, centre - first);
    // Rounding may have carried the place to the next pixel.
    first = select(weight < 0.0f32, first - 1.0f32, first);
    weight = fma(coordinate, slope, centre - first).clamp(0.0f32, 1.0f32);
    if comptime!(sampling.border != Border::Zeros) {
        let is_clipped = !is_lost && (place <= 0.0f32 || first >= last);
        first = select(is_clipped, first.clamp(0.0f32, last), first);
        weight = select(is_clipped, 0.0f32, weight);
        slope = select(is_clipped, 0.0f32, slope);
    }
    if comptime!(sampling.is_nearest) {
        let is_odd = (first * 0.5f32).floor() * 2.0f32 != first;
        weight = select(weight > 0.5f32 || (weight == 0.5f32 && is_odd), 1.0f32, 0.0f32);
        slope = 0.0f32;
    }
    Neighbours { first: i32::cast_from(first), weight: select(is_lost, place, weight), slope }
}

/// `pixels` gets each corner's number among those of all images. One outside gets a weight of zero, and no slopes.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn corners_kernel<G: Numeric>(
    grid: &View<G>,
    pixels: &mut ViewMut<i32>,
    weights: &mut ViewMut<f32>,
    slopes: &mut ComptimeOption<ViewMut<f32>>,
    points: usize,
    in_image: usize,
    height: i32,
    width: i32,
    #[comptime] sampling: Sampling,
    #[comptime] spread: Spread,
    #[define(G)] _elem: ElemType,
) {
    let tasks = share(points, spread);
    for point in range_stepped(tasks.start, tasks.end, tasks.step) {
        let from = grid.start(in_bounds(point, points));
        let (across, down) = (
            neighbours(grid.get::<f32>(from, 0usize), width, sampling),
            neighbours(grid.get::<f32>(from, 1usize), height, sampling),
        );
        let (mut numbers, mut own) = (Vector::<i32, Corners>::empty(), Vector::<f32, Corners>::empty());
        let (mut by_x, mut by_y) = (Vector::<f32, Corners>::empty(), Vector::<f32, Corners>::empty());
        #[unroll]
        for corner in 0..4usize {
            let (is_right, is_low) = comptime!((corner % 2 == 1, corner >= 2));
            let (x, y) =
                (across.first + comptime!(i32::from(is_right)), down.first + comptime!(i32::from(is_low)));
            let of_x = if is_right { across.weight } else { 1.0f32 - across.weight };
            let of_y = if is_low { down.weight } else { 1.0f32 - down.weight };
            let is_inside = x >= 0 && x < width && y >= 0 && y < height;
            numbers.insert(
                corner,
                select(is_inside, ((point / in_image) as i32 * height + y) * width + x, 0i32),
            );
            own.insert(corner, select(is_inside, of_x * of_y, 0.0f32));
            by_x.insert(
                corner,
                select(is_inside, if is_right { across.slope } else { -across.slope } * of_y, 0.0f32),
            );
            by_y.insert(
                corner,
                select(is_inside, if is_low { down.slope } else { -down.slope } * of_x, 0.0f32),
            );
        }
        let (of_pixels, of_weights) = (pixels.start(point), weights.start(point));
        pixels.store::<i32, Corners>(of_pixels, 0usize, numbers);
        weights.store::<f32, Corners>(of_weights, 0usize, own);
        #[comptime]
        if let ComptimeOption::Some(slopes) = slopes {
            let (of_x, of_y) = (slopes.start(2 * point), slopes.start(2 * point + 1));
            slopes.store::<f32, Corners>(of_x, 0usize, by_x);
            slopes.store::<f32, Corners>(of_y, 0usize, by_y);
        }
    }
}

/// `x` has a row for each pixel, and `out` for each point. A task is a vector of channels of a run of points.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn blend_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    pixels: &View<i32>,
    weights: &View<f32>,
    out: &mut ViewMut<E>,
    points: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let run = comptime!(if spread == Spread::Cores { 256usize } else { 1 });
    let (runs, vectors) = (points.div_ceil(run), x.len.div_ceil(N::value()));
    let tasks = share(runs * vectors, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (first, col) = if comptime!(spread == Spread::Cores) {
            (task / vectors * run, task % vectors * N::value())
        } else {
            (task % runs, task / runs * N::value())
        };
        for point in first..min(first + run, points) {
            let at = in_bounds(point, points);
            let (numbers, own) = (
                pixels.load_or::<i32, Corners>(pixels.start(at), 0usize, 0i32),
                weights.load::<Corners>(weights.start(at), 0usize),
            );
            let mut sum = Vector::<f32, N>::new(0.0f32);
            #[unroll]
            for corner in 0..4usize {
                let weight = own.extract(corner);
                if u32::reinterpret(weight) != 0 {
                    sum = fma(
                        x.load::<N>(x.start(numbers.extract(corner) as usize), col),
                        Vector::new(weight),
                        sum,
                    );
                }
            }
            let to = out.start(at);
            out.store::<f32, N>(to, col, sum);
        }
    }
}

/// Adds each point's `grad` to its pixels' `sums`, which have a high and a low row. A task is a vector of channels of one image, so
/// the order is fixed.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn splat_kernel<N: Size>(
    grad: &View<f32>,
    pixels: &View<i32>,
    weights: &View<f32>,
    sums: &mut ViewMut<f32>,
    images: usize,
    in_image: usize,
    #[comptime] spread: Spread,
) {
    let vectors = grad.len.div_ceil(N::value());
    let tasks = share(images * vectors, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (first, col) = (in_bounds(task / vectors, images) * in_image, task % vectors * N::value());
        for point in first..first + in_image {
            let numbers = pixels.load_or::<i32, Corners>(pixels.start(point), 0usize, 0i32);
            let (own, given) = (
                weights.load::<Corners>(weights.start(point), 0usize),
                grad.load::<N>(grad.start(point), col),
            );
            #[unroll]
            for corner in 0..4usize {
                let weight = own.extract(corner);
                if u32::reinterpret(weight) != 0 {
                    let highs = sums.start(numbers.extract(corner) as usize);
                    let lows = highs + sums.pitch;
                    let term = fma(given, Vector::new(weight), sums.load::<N>(lows, col));
                    let (high, low) = carry::<f32, N>(sums.load::<N>(highs, col), term);
                    sums.store::<f32, N>(highs, col, high);
                    sums.store::<f32, N>(lows, col, low);
                }
            }
        }
    }
}

/// A corner that is outside stands for the first pixel, whatever that holds. Its slopes are zero.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn grid_gradient_kernel<E: Numeric, G: Numeric, N: Size>(
    x: &View<E>,
    grad: &View<f32>,
    pixels: &View<i32>,
    slopes: &View<f32>,
    out: &mut ViewMut<G>,
    points: usize,
    #[comptime] spread: Spread,
    #[define(E, G)] _elems: [ElemType; 2],
) {
    let tasks = share(points, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let point = in_bounds(task, points);
        let (numbers, given) =
            (pixels.load_or::<i32, Corners>(pixels.start(point), 0usize, 0i32), grad.start(point));
        let mut dots = Vector::<f32, Corners>::empty();
        #[unroll]
        for corner in 0..4usize {
            let (from, mut sum) = (x.start(numbers.extract(corner) as usize), Sum::<f32, N>::new(true));
            for col in range_stepped(0, x.len, N::value()) {
                sum.add_product(x.load::<N>(from, col), grad.load::<N>(given, col));
            }
            dots.insert(corner, fold_lanes::<f32, N>(sum.value(), Fold::Sum));
        }
        let (to, zeros) = (out.start(point), Vector::<f32, Corners>::new(0.0f32));
        #[unroll]
        for side in 0..2usize {
            let own = slopes.load::<Corners>(slopes.start(2 * point + side), 0usize);
            out.set::<f32>(
                to,
                side,
                fold_lanes::<f32, Corners>(select_many(own.equal(&zeros), zeros, own * dots), Fold::Sum),
            );
        }
    }
}
