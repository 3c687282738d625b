//! The functions of an expression, on the device. `T` is `f32`, `f64`, `i32` or `i64`.

use cubecl::{
    ir::{ElemType, FloatKind},
    prelude::*,
};

use super::{Binary, Unary};
use crate::{
    activation::{Activation, activate},
    elementary::{erf, exp, log, pow, sine, tanh},
    order::{is_nan, winner},
};

#[cube]
pub(crate) fn unary<T: Numeric, N: Size>(x: Vector<T, N>, #[comptime] function: Unary) -> Vector<T, N> {
    let elem = elem_type_of::<T>();
    if comptime!(function == Unary::Neg) {
        x * Vector::new(T::from_int(-1))
    } else if comptime!(function == Unary::Abs) {
        Vector::cast_from(x.abs())
    } else if comptime!(function == Unary::Relu) {
        select_many(is_nan::<T, N>(x), x, max(x, Vector::new(T::from_int(0))))
    } else if comptime!(elem == ElemType::Float(FloatKind::F64)) {
        let root = Vector::<f64, N>::cast_from(x).sqrt();
        Vector::cast_from(if comptime!(function == Unary::Sqrt) { root } else { Vector::new(1.0f64) / root })
    } else {
        Vector::cast_from(single::<N>(Vector::cast_from(x), function))
    }
}

#[cube]
fn single<N: Size>(x: Vector<f32, N>, #[comptime] function: Unary) -> Vector<f32, N> {
    let one = Vector::new(1.0f32);
    match function {
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => one / x.sqrt(),
        Unary::Exp => exp::<N>(x),
        Unary::Log => log::<N>(x),
        Unary::Sin => sine::<N>(x, false),
        Unary::Cos => sine::<N>(x, true),
        Unary::Erf => erf::<N>(x),
        Unary::Tanh => tanh::<N>(x),
        Unary::Sigmoid => one / (exp::<N>(-x) + one),
        Unary::Silu => activate::<N>(x, Activation::Silu),
        Unary::Gelu => activate::<N>(x, Activation::Gelu),
        Unary::GeluTanh => activate::<N>(x, Activation::GeluTanh),
        _ => x,
    }
}

#[cube]
pub(crate) fn binary<T: Numeric, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    #[comptime] function: Binary,
) -> Vector<T, N> {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => Vector::cast_from(pow::<N>(Vector::cast_from(a), Vector::cast_from(b))),
        Binary::Maximum => winner::<T, N>(a, b, true),
        Binary::Minimum => winner::<T, N>(a, b, false),
        Binary::Eq => ordered::<T, N>(a.equal(&b), a, b),
        Binary::Ne => Vector::new(T::from_int(1)) - ordered::<T, N>(a.equal(&b), a, b),
        Binary::Lt => ordered::<T, N>(a.less_than(&b), a, b),
        Binary::Le => ordered::<T, N>(a.less_equal(&b), a, b),
        Binary::Gt => ordered::<T, N>(b.less_than(&a), a, b),
        Binary::Ge => ordered::<T, N>(b.less_equal(&a), a, b),
    }
}

/// One where `holds` and neither side is NaN, and else zero.
#[cube]
fn ordered<T: Numeric, N: Size>(holds: Vector<bool, N>, a: Vector<T, N>, b: Vector<T, N>) -> Vector<T, N> {
    let (zero, one) = (Vector::new(T::from_int(0)), Vector::new(T::from_int(1)));
    select_many(is_nan::<T, N>(a).or(is_nan::<T, N>(b)), zero, select_many(holds, one, zero))
}
