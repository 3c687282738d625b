//! Scalar and vector helpers.

use cubecl::prelude::*;

/// A way to combine two values that does not depend on their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    /// Their sum.
    Sum,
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
        Fold::Max => max(a, b),
        Fold::Min => min(a, b),
    }
}

/// Combines the lanes of a vector, by halves.
#[cube]
pub fn fold_lanes<T: Numeric, N: Size>(value: Vector<T, N>, #[comptime] fold: Fold) -> T {
    let lanes = N::value();
    let mut folded = value;
    #[unroll]
    for level in 0..comptime!(lanes.ilog2() as usize) {
        let half = comptime!(lanes >> (level + 1));
        let mut upper = folded;
        #[unroll]
        for lane in 0..half {
            upper.insert(lane, folded.extract(lane + half));
        }
        folded = combine::<T, N>(folded, upper, fold);
    }
    folded.extract(0usize)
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

/// Minus infinity.
#[cube]
pub fn minus_infinity() -> f32 {
    f32::reinterpret(0xff80_0000u32)
}

/// `count / size`, rounded up.
#[cube]
pub fn blocks(count: usize, size: usize) -> usize {
    (count + size - 1) / size
}
