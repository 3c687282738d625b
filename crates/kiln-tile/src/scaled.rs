//! Products that neither overflow nor underflow on the way.

use cubecl::prelude::*;

use crate::elementary::real::{
    Lanes, Real, bind_width, frexp, ldexp, number, odd, pattern, saturate, size_bits,
};

/// `x` as a mantissa near 1 and a whole exponent. Zero, infinity and NaN are their own mantissas. `T` is `f32` or `f64`.
#[cube]
pub fn split<T: Numeric, N: Size>(x: Vector<T, N>) -> (Vector<T, N>, Vector<T, N>) {
    let size = T::size();
    bind_width::<N>();
    if comptime!(size == 4) {
        let (mantissa, exponent) = split_real::<f32>(Vector::cast_from(x));
        (Vector::cast_from(mantissa), Vector::cast_from(exponent))
    } else {
        let (mantissa, exponent) = split_real::<f64>(Vector::cast_from(x));
        (Vector::cast_from(mantissa), Vector::cast_from(exponent))
    }
}

#[cube]
fn split_real<F: Real>(x: Lanes<F>) -> (Lanes<F>, Lanes<F>) {
    let (size, (mantissa, exponent)) = (size_bits::<F>(x), frexp::<F>(x.abs()));
    let is_special =
        size.equal(&pattern::<F>(0)).or(size.greater_equal(&pattern::<F>(comptime!(F::INFINITE))));
    (select_many(is_special, x, odd::<F>(x, mantissa)), select_many(is_special, number::<F>(0.0), exponent))
}

/// `mantissa * 2^exponent`, for a mantissa near 1 and any whole exponent.
#[cube]
pub fn join<T: Numeric, N: Size>(mantissa: Vector<T, N>, exponent: Vector<T, N>) -> Vector<T, N> {
    let size = T::size();
    bind_width::<N>();
    if comptime!(size == 4) {
        Vector::cast_from(ldexp::<f32>(
            Vector::cast_from(mantissa),
            saturate::<f32>(Vector::cast_from(exponent), 200.0),
        ))
    } else {
        Vector::cast_from(ldexp::<f64>(
            Vector::cast_from(mantissa),
            saturate::<f64>(Vector::cast_from(exponent), 1400.0),
        ))
    }
}
