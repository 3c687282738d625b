//! Sums whose error does not grow with their length.
//!
//! A running `f32` sum loses up to half an ulp of the total with every term, and equal terms all lose it in the same
//! direction. So kernels add a short run of terms into a low part, and then [`carry()`] it into a high part, which
//! leaves the rounding error behind as the start of the next run. The inner loop stays one addition a term.

use cubecl::prelude::*;
use kiln_launch::Scratch;

use crate::{order::is_finite, registers::zeros};

/// The terms between two carries of a [`Sum`].
pub const RUN: usize = 64;

/// The most terms in an accumulator with no high part. Equal terms then lose at most 2e-5 of their sum.
pub const PLAIN_TERMS: usize = 512;

/// The same where each term is itself the sum of a slice.
pub const PLAIN_SLICES: usize = 128;

/// `high + low` rounded, and what the rounding lost (Dekker's Fast2Sum). An infinity, a NaN or an integer loses
/// nothing. A float `T` is `f32` or `f64`.
#[cube]
pub fn carry<T: Numeric, N: Size>(high: Vector<T, N>, low: Vector<T, N>) -> (Vector<T, N>, Vector<T, N>) {
    let (sum, elem) = (high + low, elem_type_of::<T>());
    let mut lost = Vector::new(T::from_int(0));
    if comptime!(matches!(elem, ElemType::Float(_))) {
        lost = select_many(is_finite::<T, N>(sum), low - (rounded::<T, N>(sum) - high), lost);
    }
    (sum, lost)
}

/// `a * (high + low) + b` in the same two parts. What the product loses is kept too, where `fma` is fused.
#[cube]
pub fn multiply_add<T: Numeric, N: Size>(
    a: Vector<T, N>,
    high: Vector<T, N>,
    low: Vector<T, N>,
    b: Vector<T, N>,
) -> (Vector<T, N>, Vector<T, N>) {
    let (product, elem) = (a * high, elem_type_of::<T>());
    let mut rest = b;
    if comptime!(matches!(elem, ElemType::Float(_))) {
        let zero = Vector::new(T::from_int(0));
        let lost = fma(a, low, fma(a, high, zero - rounded::<T, N>(product)));
        rest += select_many(is_finite::<T, N>(product), lost, zero);
    }
    carry::<T, N>(product, rest)
}

/// `a * (high + low)` in two parts that are not carried, so that a chain of these waits for one multiplication each. `low` means
/// nothing once `high` is not finite: see [`joined()`].
#[cube]
pub fn multiply<T: Numeric, N: Size>(
    a: Vector<T, N>,
    high: Vector<T, N>,
    low: Vector<T, N>,
) -> (Vector<T, N>, Vector<T, N>) {
    let (product, elem, mut lost) = (a * high, elem_type_of::<T>(), Vector::new(T::from_int(0)));
    if comptime!(matches!(elem, ElemType::Float(_))) {
        lost = fma(a, low, fma(a, high, lost - rounded::<T, N>(product)));
    }
    (product, lost)
}

/// The value of the parts that [`multiply()`] gives.
#[cube]
pub fn joined<T: Numeric, N: Size>(high: Vector<T, N>, low: Vector<T, N>) -> Vector<T, N> {
    let (elem, mut value) = (elem_type_of::<T>(), high);
    if comptime!(matches!(elem, ElemType::Float(_))) {
        let kept = select_many(low.equal(&Vector::new(T::from_int(0))), high, high + low);
        value = select_many(is_finite::<T, N>(high), kept, high);
    }
    value
}

/// An optimization barrier that changes no finite value: shader compilers rewrite `(a + b) - a` as `b`.
#[cube]
fn rounded<T: Numeric, N: Size>(value: Vector<T, N>) -> Vector<T, N> {
    let size = T::size();
    if comptime!(size == 4) {
        Vector::<T, N>::reinterpret(min(Vector::<u32, N>::reinterpret(value), Vector::new(0xff7f_ffffu32)))
    } else {
        let most = Vector::new(0x7fef_ffff_ffff_ffffi64);
        Vector::<T, N>::reinterpret(min(Vector::<i64, N>::reinterpret(value), most))
    }
}

/// The high parts for an array of accumulators in registers, which are the low parts. Unless the sums are `long`, it
/// takes no registers and leaves no code.
#[derive(CubeType)]
pub struct Carries<N: Size> {
    highs: Array<Vector<f32, N>>,
    terms: usize,
    #[cube(comptime)]
    len: usize,
}

#[cube]
impl<N: Size> Carries<N> {
    /// Zeros, for `len` accumulators.
    pub fn new(#[comptime] len: usize, #[comptime] long: bool) -> Carries<N> {
        let len = comptime!(if long { len } else { 0 });
        Carries::<N> { highs: zeros::<N>(comptime!(len.max(1))), terms: 0usize, len }
    }

    /// Notes that each of `lows` has taken `terms` more, and carries if it is time. `P` is `f32` or a vector of `N`.
    pub fn count<P: CubePrimitive>(&mut self, lows: &mut Array<P>, terms: usize) {
        if comptime!(self.len > 0) {
            self.terms += terms;
            if self.terms >= PLAIN_TERMS / 2 {
                self.terms = 0usize;
                #[unroll]
                for at in 0..comptime!(self.len) {
                    let (high, low) = carry::<f32, N>(self.highs[at], Vector::cast_from(lows[at]));
                    self.highs[at] = high;
                    lows[at] = P::cast_from(low);
                }
            }
        }
    }

    /// Multiplies high part number `at` by `factor`.
    pub fn rescale(&mut self, at: usize, factor: f32) {
        if comptime!(self.len > 0) {
            self.highs[at] *= Vector::new(factor);
        }
    }

    /// Makes `lows` the whole sums.
    pub fn finish<P: CubePrimitive>(&self, lows: &mut Array<P>) {
        #[unroll]
        for at in 0..comptime!(self.len) {
            lows[at] = P::cast_from(self.highs[at] + Vector::<f32, N>::cast_from(lows[at]));
        }
    }
}

/// For `count` vectors of accumulators in scratch memory at `lows`, which take one term with each of `slices` slices.
/// Call it before each slice. `highs` is as large, and unused for up to [`PLAIN_SLICES`] slices. Before the last slice
/// it makes `lows` the whole sums.
#[cube]
pub fn carry_slices<N: Size>(
    scratch: &mut Scratch,
    highs: usize,
    lows: usize,
    count: usize,
    slice: usize,
    slices: usize,
) {
    let is_last = slice + 1 == slices;
    if slice >= PLAIN_SLICES && (slice.is_multiple_of(PLAIN_SLICES) || is_last) {
        for at in 0..count {
            let before = select(slice == PLAIN_SLICES, Vector::new(0.0f32), scratch.read::<N>(highs + at));
            let (high, low) = carry::<f32, N>(before, scratch.read::<N>(lows + at));
            scratch.write::<N>(highs + at, high);
            scratch.write::<N>(lows + at, select(is_last, high, low));
        }
    }
}

/// `sum * factor + term`, for a sum whose parts are vectors `high` and `low` of scratch memory. The high part is
/// always the rounded sum.
#[cube]
pub fn rescale_add<N: Size>(
    scratch: &mut Scratch,
    high: usize,
    low: usize,
    factor: Vector<f32, N>,
    term: Vector<f32, N>,
) {
    let (sum, rest) =
        carry::<f32, N>(scratch.read::<N>(high) * factor, fma(scratch.read::<N>(low), factor, term));
    scratch.write::<N>(high, sum);
    scratch.write::<N>(low, rest);
}

/// A running sum in each lane.
#[derive(CubeType)]
pub struct Sum<T: Numeric, N: Size> {
    high: Vector<T, N>,
    low: Vector<T, N>,
    terms: u32,
    #[cube(comptime)]
    long: bool,
}

#[cube]
impl<T: Numeric, N: Size> Sum<T, N> {
    /// Zero. Unless it is `long`, it is a plain sum, for no more than a few times [`RUN`] terms.
    pub fn new(#[comptime] long: bool) -> Sum<T, N> {
        Sum::<T, N> { high: Vector::new(T::from_int(0)), low: Vector::new(T::from_int(0)), terms: 0u32, long }
    }

    /// Adds `term`.
    pub fn add(&mut self, term: Vector<T, N>) {
        self.low += term;
        self.count();
    }

    /// Adds `a * b`.
    pub fn add_product(&mut self, a: Vector<T, N>, b: Vector<T, N>) {
        self.low = fma(a, b, self.low);
        self.count();
    }

    /// Multiplies the sum so far by `factor`.
    pub fn rescale(&mut self, factor: Vector<T, N>) {
        self.low *= factor;
        if comptime!(self.long) {
            self.high *= factor;
        }
    }

    /// The sum.
    pub fn value(&self) -> Vector<T, N> {
        if comptime!(self.long) { self.high + self.low } else { self.low }
    }

    #[allow(clippy::collapsible_if, reason = "one test is made at compile time, and the other in the kernel")]
    fn count(&mut self) {
        if comptime!(self.long) {
            self.terms += 1;
            if self.terms & comptime!(RUN as u32 - 1) == 0 {
                let (high, low) = carry::<T, N>(self.high, self.low);
                self.high = high;
                self.low = low;
            }
        }
    }
}

/// What [`rescaling()`] scales a tiny row up by, and a huge one down.
pub const RESCALE: f32 = (1u128 << 80) as f32;

/// The power of two by which to scale a row and measure it again, if `square`, the mean of its squared distances
/// from `mean`, overflowed, or underflowed with no `eps` to hide that. Otherwise 1.
#[cube]
pub fn rescaling(mean: f32, square: f32, eps: f32) -> f32 {
    let fits = is_finite::<f32, Const<1>>(Vector::new(square + eps)).extract(0usize);
    let is_tiny = square + eps < comptime!(2f32.powi(-100)) && mean.abs() < comptime!(2f32.powi(-20));
    select(fits, select(is_tiny, RESCALE, 1.0f32), comptime!(RESCALE.recip()))
}

/// `len` accumulators, all zero.
#[cube]
pub fn accumulators(#[comptime] len: usize) -> Array<f32> {
    let mut acc = Array::<f32>::new(len);
    #[unroll]
    for at in 0..len {
        acc[at] = 0.0f32;
    }
    acc
}
