//! Scalar and vector helpers.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use crate::{plane, team::Team};

/// A way to combine two values that does not depend on their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// Their sum.
    Sum,
    /// Their product.
    Product,
    /// The greater. What a NaN gives depends on the device.
    Max,
    /// The lesser. What a NaN gives depends on the device.
    Min,
}

/// Combines two vectors lane by lane.
#[cube]
pub fn combine<T: Numeric, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    #[comptime] fold: Fold,
) -> Vector<T, N> {
    match fold {
        Fold::Sum => a + b,
        Fold::Product => a * b,
        Fold::Max => max(a, b),
        Fold::Min => min(a, b),
    }
}

/// Combines the lanes of a vector, by halves.
///
/// Each step is a vector of half the width. Shuffling within the full width would be shorter to
/// write, but LLVM 22 compiles that wrongly for AVX-512: it drops half the lanes.
#[cube]
pub fn fold_lanes<T: Numeric, N: Size>(value: Vector<T, N>, #[comptime] fold: Fold) -> T {
    let lanes = N::value();
    if comptime!(lanes > 16) {
        fold_lanes::<T, Const<16>>(narrow::<T, N, Const<16>>(value, fold), fold)
    } else if comptime!(lanes > 8) {
        fold_lanes::<T, Const<8>>(narrow::<T, N, Const<8>>(value, fold), fold)
    } else if comptime!(lanes > 4) {
        fold_lanes::<T, Const<4>>(narrow::<T, N, Const<4>>(value, fold), fold)
    } else if comptime!(lanes > 2) {
        fold_lanes::<T, Const<2>>(narrow::<T, N, Const<2>>(value, fold), fold)
    } else {
        narrow::<T, N, Const<1>>(value, fold).extract(0usize)
    }
}

/// Cuts a vector into parts of `M` lanes, and combines them.
#[cube]
fn narrow<T: Numeric, N: Size, M: Size>(value: Vector<T, N>, #[comptime] fold: Fold) -> Vector<T, M> {
    let (wide, lanes) = (N::value(), M::value());
    let mut folded = Vector::<T, M>::empty();
    #[unroll]
    for index in 0..comptime!(wide / lanes) {
        let mut part = Vector::<T, M>::empty();
        #[unroll]
        for lane in 0..lanes {
            part.insert(lane, value.extract(comptime!(index * lanes + lane)));
        }
        folded = if comptime!(index == 0) { part } else { combine::<T, M>(folded, part, fold) };
    }
    folded
}

/// Combines the values of each run of `units` neighbours in a plane, a power of two. The whole plane must
/// call it, and all get the result.
#[cube]
pub fn across(value: f32, #[comptime] units: usize, #[comptime] fold: Fold) -> f32 {
    butterfly::<f32>(value, units, fold)
}

/// The same for any type.
#[cube]
pub(crate) fn butterfly<T: Numeric>(value: T, #[comptime] units: usize, #[comptime] fold: Fold) -> T {
    let mut result = value;
    #[unroll]
    for level in 0..comptime!(units.ilog2()) {
        let other = plane::shuffle_xor::<T>(result, comptime!(1u32 << level));
        result = combine::<T, Const<1>>(Vector::new(result), Vector::new(other), fold).extract(0usize);
    }
    result
}

/// `count`, hidden from the compiler so that a loop up to it stays a loop.
#[cube]
pub fn opaque(count: usize) -> usize {
    count * min(CUBE_COUNT, 1usize)
}

/// The vector `first, first + 1, ...`.
#[cube]
pub fn counting<N: Size>(first: usize) -> Vector<u32, N> {
    let mut lanes = Vector::<u32, N>::empty();
    #[unroll]
    for lane in 0..N::value() {
        lanes.insert(lane, lane as u32);
    }
    lanes + Vector::new(first as u32)
}

/// `1 / sqrt(sum / len + eps)`.
#[cube]
pub fn inverse_root_mean(sum: f32, len: usize, eps: f32) -> f32 {
    1.0f32 / (sum / f32::cast_from(max(len, 1usize)) + eps).sqrt()
}

/// `value`, with `fill` in the lanes from number `count` on.
#[cube]
pub fn first_lanes<T: Numeric, N: Size>(value: Vector<T, N>, count: usize, fill: T) -> Vector<T, N> {
    let mut kept = value;
    if count < N::value() {
        kept = select_many(
            counting::<N>(0usize).less_than(&Vector::new(count as u32)),
            value,
            Vector::new(fill),
        );
    }
    kept
}

/// `exp(x)` for an `x` that is not positive, such as a score less the greatest.
///
/// A core gives zero in place of a subnormal number. CubeCL's `exp` reaches zero by way of those, which
/// Intel's cores handle slowly, and it takes more instructions.
#[cube]
pub fn decay<N: Size>(x: Vector<f32, N>, #[comptime] team: Team) -> Vector<f32, N> {
    if comptime!(team == Team::Core) {
        select_many(x.less_than(&Vector::new(-87.336_5f32)), Vector::new(0.0f32), normal_exp::<N>(x, 0u32))
    } else {
        x.exp()
    }
}

/// `exp(x)` for any `x` on a core, with zero in place of a result below 2^-125.
#[cube]
pub(crate) fn flushing_exp<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
    let most = Vector::new(89.0f32);
    let power = normal_exp::<N>(select_many(x.greater_than(&most), most, x), 1u32);
    select_many(x.less_than(&Vector::new(-86.643_39f32)), Vector::new(0.0f32), power)
}

/// `exp(x)`, where that is a normal number once it is halved `halvings` times.
#[cube]
fn normal_exp<N: Size>(x: Vector<f32, N>, #[comptime] halvings: u32) -> Vector<f32, N> {
    // Adding this rounds to a whole number, and leaves that in the low bits as a biased exponent.
    let rounder = Vector::new(comptime!((12_583_039 - halvings) as f32));
    let rounded = fma(x, Vector::new(LOG2_E), rounder);
    let whole = rounded - rounder;
    // ln 2 in two parts, so that the first product is exact.
    let rest =
        fma(whole, Vector::new(2.121_944_4e-4f32), fma(whole, Vector::new(comptime!(-355.0f32 / 512.0)), x));
    let scale = comptime!((1 << halvings) as f32);
    let mut series = Vector::new(comptime!(scale / 5040.0));
    #[unroll]
    for at in 0..7usize {
        series =
            fma(series, rest, Vector::new(comptime!(scale / [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0][at])));
    }
    series * Vector::<f32, N>::reinterpret(Vector::<u32, N>::reinterpret(rounded) << Vector::new(23u32))
}

/// Minus infinity.
#[cube]
pub fn minus_infinity() -> f32 {
    f32::reinterpret(0xff80_0000u32)
}
