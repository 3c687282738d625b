//! What a reduction accumulates, and how its result follows from that.
//!
//! One accumulator is not enough for every input: a sum overflows where the mean does not, and a square where the
//! norm does not. So a statistic has up to three, which are folded side by side in one pass over the memory.

use cubecl::prelude::*;
use kiln_launch::DType;
use kiln_tile::{
    math::Fold,
    order::{is_finite, is_nan, winner},
};

/// What is made of the values. All but `Plain` are of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Statistic {
    /// The values themselves, folded.
    Plain(Fold),
    /// The product of the mantissas, and the sum of the exponents.
    Product,
    /// The sums of the values, of the values scaled down, and of their distances from the first.
    Mean,
    /// Of distances from a rounded mean: their sum, which corrects for the rounding, and the sums of the squares of
    /// the moderate and of the large ones.
    Variance,
    /// Blue's sums of the squares of the small, the moderate and the large values.
    Norm,
}

/// One kernel's part in a reduction. Between two kernels the accumulators go through memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stage {
    pub statistic: Statistic,
    pub reads_values: bool,
    pub writes_results: bool,
}

impl Statistic {
    pub fn accumulators(self) -> usize {
        match self {
            Self::Plain(_) => 1,
            Self::Product => 2,
            Self::Mean | Self::Variance | Self::Norm => 3,
        }
    }

    /// The values that one stage hands to the next: the accumulators, and for a mean the first value.
    pub fn partials(self) -> usize {
        self.accumulators() + usize::from(self == Self::Mean)
    }

    /// How accumulator number `at` takes a term.
    pub fn fold(self, at: usize) -> Fold {
        match self {
            Self::Plain(fold) => fold,
            Self::Product if at == 0 => Fold::Product,
            _ => Fold::Sum,
        }
    }
}

/// The numbers that a statistic needs. They are arguments, since compilers merge constant factors, which overflows.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Scalars {
    /// The number of values, and what a variance is divided by, each as the sum of two parts.
    count: f32,
    count_rest: f32,
    divisor: f32,
    divisor_rest: f32,
    /// Values from `2^-range` to `2^range` are moderate: a third of the type's exponents.
    range: i32,
}

impl Scalars {
    pub fn argument(count: usize, divisor: f64, arithmetic: DType) -> ScalarsLaunch {
        let parts = |value: f64| (value as f32, (value - f64::from(value as f32)) as f32);
        let (count, divisor) = (parts(count as f64), parts(divisor));
        ScalarsLaunch::new(
            count.0,
            count.1,
            divisor.0,
            divisor.1,
            if arithmetic == DType::F64 { 341 } else { 42 },
        )
    }
}

#[cube]
impl Scalars {
    /// `2^(thirds * range)`.
    fn scale<T: Numeric, N: Size>(&self, thirds: i32) -> Vector<T, N> {
        power_of_two::<T, N>(Vector::new(thirds * self.range))
    }

    /// What each accumulator takes from `loaded`: a vector of values, or the partials of an earlier stage. `first` is
    /// the first value of each result.
    pub fn terms<T: Numeric, N: Size>(
        &self,
        loaded: &Sequence<Vector<T, N>>,
        first: Vector<T, N>,
        #[comptime] stage: Stage,
    ) -> Sequence<Vector<T, N>> {
        let (x, statistic) = (loaded[0usize], comptime!(stage.statistic));
        let mut terms = Sequence::<Vector<T, N>>::new();
        if comptime!(statistic == Statistic::Product) {
            let (mantissa, exponent) = self.frexp::<T, N>(x);
            terms.push(mantissa);
            terms.push(if comptime!(stage.reads_values) { exponent } else { exponent + loaded[1usize] });
        } else if comptime!(!stage.reads_values || matches!(statistic, Statistic::Plain(_))) {
            #[unroll]
            for at in 0..comptime!(statistic.accumulators()) {
                terms.push(loaded[at]);
            }
        } else if comptime!(statistic == Statistic::Mean) {
            terms.push(x);
            terms.push(x * self.scale::<T, N>(-1i32));
            terms.push(x - first);
        } else {
            let (zero, size) = (Vector::new(T::from_int(0)), magnitude::<T, N>(x));
            let is_large = size.greater_than(&self.scale::<T, N>(1i32));
            let large = select_many(is_large, x, zero) * self.scale::<T, N>(-2i32);
            let mut moderate = select_many(is_large, zero, x);
            if comptime!(statistic == Statistic::Variance) {
                terms.push(x);
            } else {
                let is_small = size.less_than(&self.scale::<T, N>(-1i32));
                let small = select_many(is_small, x, zero) * self.scale::<T, N>(2i32);
                moderate = select_many(is_small, zero, moderate);
                terms.push(small * small);
            }
            terms.push(moderate * moderate);
            terms.push(large * large);
        }
        terms
    }

    /// `x` as a mantissa from `sqrt(1/2)` to `sqrt(2)` in size, and an exponent. The product of 128 mantissas is far
    /// from overflow. Zero, infinity and NaN stay as they are.
    pub fn frexp<T: Numeric, N: Size>(&self, x: Vector<T, N>) -> (Vector<T, N>, Vector<T, N>) {
        // Both ends of the range are brought inwards first, where a power of two has an inverse.
        let (size, zero) = (magnitude::<T, N>(x), Vector::new(0i32));
        let inwards = select_many(
            size.less_than(&self.scale::<T, N>(-1i32)),
            Vector::new(self.range),
            select_many(size.greater_than(&self.scale::<T, N>(1i32)), Vector::new(-self.range), zero),
        );
        let moved = x * power_of_two::<T, N>(inwards);
        let is_ordinary = is_finite::<T, N>(x).vec_and(size.greater_than(&Vector::new(T::from_int(0))));
        let exponent = select_many(is_ordinary, nearest_exponent::<T, N>(moved), zero);
        (moved * power_of_two::<T, N>(zero - exponent), Vector::cast_from(exponent - inwards))
    }

    /// The result, from the folded accumulators.
    pub fn result<T: Numeric, N: Size>(
        &self,
        totals: &Sequence<Vector<T, N>>,
        first: Vector<T, N>,
        #[comptime] statistic: Statistic,
    ) -> Vector<T, N> {
        match statistic {
            Statistic::Plain(_fold) => totals[0usize],
            Statistic::Product => self.product::<T, N>(totals[0usize], totals[1usize]),
            Statistic::Mean => self.mean::<T, N>(totals[0usize], totals[1usize], totals[2usize], first),
            Statistic::Variance => self.variance::<T, N>(totals[0usize], totals[1usize], totals[2usize]),
            Statistic::Norm => self.norm::<T, N>(totals[0usize], totals[1usize], totals[2usize]),
        }
    }

    fn product<T: Numeric, N: Size>(&self, mantissas: Vector<T, N>, exponents: Vector<T, N>) -> Vector<T, N> {
        let (mantissa, more) = self.frexp::<T, N>(mantissas);
        let limit = Vector::new(T::cast_from(4 * self.range));
        let bounded = min(max(exponents + more, Vector::new(T::from_int(0)) - limit), limit);
        let exponent = Vector::<i32, N>::cast_from(bounded);
        let half = exponent / Vector::new(2i32);
        mantissa * power_of_two::<T, N>(half) * power_of_two::<T, N>(exponent - half)
    }

    fn mean<T: Numeric, N: Size>(
        &self,
        sum: Vector<T, N>,
        scaled: Vector<T, N>,
        distances: Vector<T, N>,
        first: Vector<T, N>,
    ) -> Vector<T, N> {
        let (count, most) =
            (Vector::new(T::cast_from(self.count) + T::cast_from(self.count_rest)), Vector::max_value());
        // Rounding must not take the mean of finite values past the largest float.
        let unscaled = min(max(scaled / count * self.scale::<T, N>(1i32), Vector::min_value()), most);
        let large = select_many(is_finite::<T, N>(scaled), unscaled, scaled);
        let plain = select_many(is_finite::<T, N>(sum), sum / count, large);
        // Near the first value, the distances from it are the more accurate, and for equal values exact. Those between
        // tiny values may have been flushed to zero, so there the two must agree.
        let (offset, size) = (distances / count, magnitude::<T, N>(first));
        let is_near = (magnitude::<T, N>(offset) * Vector::new(T::from_int(16))).less_than(&size);
        let one = Vector::new(T::from_int(1));
        let agrees = (magnitude::<T, N>((first + offset) / plain - one) * Vector::new(T::from_int(1 << 17)))
            .less_than(&one);
        let is_sound = agrees.or(size.greater_than(&self.scale::<T, N>(-2i32)));
        select_many(is_finite::<T, N>(distances).vec_and(is_near).vec_and(is_sound), first + offset, plain)
    }

    fn variance<T: Numeric, N: Size>(
        &self,
        sum: Vector<T, N>,
        moderate: Vector<T, N>,
        large: Vector<T, N>,
    ) -> Vector<T, N> {
        let (zero, one) = (Vector::new(T::from_int(0)), Vector::new(T::from_int(1)));
        let count = Vector::new(T::cast_from(self.count) + T::cast_from(self.count_rest));
        let divisor = Vector::new(T::cast_from(self.divisor) + T::cast_from(self.divisor_rest));
        let has_large = large.greater_than(&zero);
        let (down, up) = (
            select_many(has_large, self.scale::<T, N>(-2i32), one),
            select_many(has_large, self.scale::<T, N>(2i32), one),
        );
        let (squares, rest) = (large + moderate * down * down, sum * down);
        let corrected = winner::<T, N>(squares - rest * (rest / count), zero, true);
        select_many(is_finite::<T, N>(squares), corrected, squares) / divisor * up * up
    }

    fn norm<T: Numeric, N: Size>(
        &self,
        small: Vector<T, N>,
        moderate: Vector<T, N>,
        large: Vector<T, N>,
    ) -> Vector<T, N> {
        let (zero, down, up) =
            (Vector::new(T::from_int(0)), self.scale::<T, N>(-2i32), self.scale::<T, N>(2i32));
        let lesser = select_many(
            moderate.greater_than(&zero),
            root::<T, N>(moderate + small * down * down),
            root::<T, N>(small) * down,
        );
        let norm =
            select_many(large.greater_than(&zero), root::<T, N>(large + moderate * down * down) * up, lesser);
        let all = small + moderate + large;
        select_many(is_nan::<T, N>(all), all, norm)
    }
}

#[cube]
fn magnitude<T: Numeric, N: Size>(x: Vector<T, N>) -> Vector<T, N> {
    Vector::cast_from(x.abs())
}

#[cube]
fn root<T: Numeric, N: Size>(x: Vector<T, N>) -> Vector<T, N> {
    let size = T::size();
    if comptime!(size == 4) {
        Vector::cast_from(Vector::<f32, N>::cast_from(x).sqrt())
    } else {
        Vector::cast_from(Vector::<f64, N>::cast_from(x).sqrt())
    }
}

/// `2^exponent`, which must be a normal number.
#[cube]
fn power_of_two<T: Numeric, N: Size>(exponent: Vector<i32, N>) -> Vector<T, N> {
    let size = T::size();
    if comptime!(size == 4) {
        Vector::<T, N>::reinterpret((exponent + Vector::new(127i32)) << Vector::new(23i32))
    } else {
        Vector::<T, N>::reinterpret(
            Vector::<i64, N>::cast_from(exponent + Vector::new(1023i32)) << Vector::new(52i64),
        )
    }
}

/// `log2(abs(x))`, rounded, of a normal number. What is added carries into the exponent from `sqrt(2)` on.
#[cube]
fn nearest_exponent<T: Numeric, N: Size>(x: Vector<T, N>) -> Vector<i32, N> {
    let size = T::size();
    if comptime!(size == 4) {
        let bits = Vector::<i32, N>::reinterpret(x) & Vector::new(0x7fff_ffffi32);
        ((bits + Vector::new(0x004a_fb0di32)) >> Vector::new(23i32)) - Vector::new(127i32)
    } else {
        let bits = Vector::<i64, N>::reinterpret(x) & Vector::new(0x7fff_ffff_ffff_ffffi64);
        let biased = (bits + Vector::new(0x0009_5f61_9980_c433i64)) >> Vector::new(52i64);
        Vector::<i32, N>::cast_from(biased) - Vector::new(1023i32)
    }
}
