//! The mean of a window, which is finite wherever its terms are, and keeps tiny terms.

use cubecl::prelude::*;

use crate::{
    order::is_finite,
    spread::Spread,
    sum::{RUN, Sum},
};

/// A sum in each lane, over a count of at most 2^24.
///
/// Terms that are scaled down cannot overflow, but a GPU flushes the tiny ones, so the plain sum is kept too and used
/// where it is finite. A core does not flush, and divides exactly: for up to [`RUN`] terms it needs only the scaled sum.
#[derive(CubeType)]
pub(crate) struct Mean<N: Size> {
    plain: Sum<f32, N>,
    scaled: Sum<f32, N>,
    #[cube(comptime)]
    count: usize,
    #[cube(comptime)]
    only_scaled: bool,
}

#[cube]
impl<N: Size> Mean<N> {
    /// Zero, for at most `count` terms.
    pub fn new(#[comptime] count: usize, #[comptime] spread: Spread) -> Mean<N> {
        let (long, only_scaled) =
            (comptime!(count > RUN), comptime!(count <= RUN && spread == Spread::Cores));
        Mean::<N> { plain: Sum::<f32, N>::new(long), scaled: Sum::<f32, N>::new(long), count, only_scaled }
    }

    pub fn add(&mut self, term: Vector<f32, N>) {
        self.plain.add(term);
        self.scaled.add_product(term, Vector::new(comptime!(headroom(self.count).recip())));
    }

    pub fn value(&self) -> Vector<f32, N> {
        let (count, headroom) = (comptime!(self.count as f32), comptime!(headroom(self.count)));
        let (plain, scaled) = (self.plain.value(), self.scaled.value());
        if comptime!(self.only_scaled) {
            scaled / Vector::new(comptime!(count / headroom))
        } else {
            let fits = is_finite::<f32, N>(plain);
            let quotient = select_many(fits, plain, scaled) / Vector::new(count);
            // Rounding must not take the mean of finite values past the largest float.
            let most = Vector::new(comptime!(f32::MAX / headroom));
            let unscaled = min(max(quotient, -most), most) * Vector::new(headroom);
            select_many(fits, quotient, select_many(is_finite::<f32, N>(quotient), unscaled, quotient))
        }
    }
}

/// A power of two above `count`.
fn headroom(count: usize) -> f32 {
    (count + 1).next_power_of_two() as f32
}
