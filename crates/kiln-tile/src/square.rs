//! As many vectors as one has lanes, in registers.

use cubecl::prelude::*;

/// Transposes `N` vectors. Each pass interleaves the first half of the rows with the second, which turns the bits of an element's position by one place.
#[cube]
pub fn transpose<E: Numeric, N: Size>(square: &mut Array<Vector<E, N>>) {
    let lanes = N::value();
    let mut before = Array::<Vector<E, N>>::new(lanes);
    for _ in 0..comptime!(lanes.ilog2() as usize) {
        #[unroll]
        for row in 0..lanes {
            before[row] = square[row];
        }
        #[unroll]
        for row in 0..lanes {
            let (a, b) = (before[comptime!(row / 2)], before[comptime!(row / 2 + lanes / 2)]);
            let mut mixed = Vector::<E, N>::empty();
            #[unroll]
            for lane in 0..comptime!(lanes / 2) {
                mixed.insert(comptime!(2 * lane), a.extract(comptime!(row % 2 * lanes / 2 + lane)));
                mixed.insert(comptime!(2 * lane + 1), b.extract(comptime!(row % 2 * lanes / 2 + lane)));
            }
            square[row] = mixed;
        }
    }
}
