//! The functions of an expression, on the device. `T` is `f32`, `f64`, `i32` or `i64`.

use cubecl::{
    intrinsic,
    ir::{ElemType, FloatKind, IntKind},
    prelude::*,
};

use super::{
    Binary, Unary,
    function::{SELU_ALPHA, SELU_SCALE, SOFTPLUS_THRESHOLD},
};
use crate::{
    activation::{Activation, activated},
    elementary::{
        arctangent::{arcsine, atan2},
        exponential::{cosh, exp, exp_m1, sinh, tanh},
        gaussian::erf,
        logarithm::{acosh, asinh, atanh, log, log_1p},
        power::{exp2, log2, log10, pow},
        real::{Lanes, Real, Width, bind_width, keep_nan, number},
        rounding::{floor_divide, fmod, remainder, round, trunc},
        trig::{sine, tan},
    },
    math::{Fold, fold_lanes},
    order::{is_nan, winner},
};

// It stands for every `T`, so that Rust compiles the functions once.
define_scalar!(Number);

#[cube]
#[allow(clippy::extra_unused_type_parameters, reason = "only the expansion uses it")]
fn bind_number<T: Numeric>() {
    intrinsic!(|scope| scope.register_type::<Number>(T::elem_type(scope)))
}

#[cube]
pub(crate) fn unary<T: Numeric, N: Size>(x: Vector<T, N>, #[comptime] function: Unary) -> Vector<T, N> {
    bind_number::<T>();
    bind_width::<N>();
    Vector::cast_from(any_unary(Vector::cast_from(x), function))
}

/// An integer division by zero divides by one.
#[cube]
pub(crate) fn binary<T: Numeric, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    #[comptime] function: Binary,
) -> Vector<T, N> {
    bind_number::<T>();
    bind_width::<N>();
    Vector::cast_from(any_binary(Vector::cast_from(a), Vector::cast_from(b), function))
}

#[cube]
fn any_unary(x: Lanes<Number>, #[comptime] function: Unary) -> Lanes<Number> {
    let (elem, zero) = (elem_type_of::<Number>(), Vector::new(Number::from_int(0)));
    match function {
        Unary::Neg => x * Vector::new(Number::from_int(-1)),
        Unary::Abs => Vector::cast_from(x.abs()),
        Unary::Relu => select_many(is_nan::<Number, Width>(x), x, max(x, zero)),
        Unary::Sign => ordered(zero.less_than(&x), x, x) - ordered(x.less_than(&zero), x, x),
        Unary::BitwiseNot => Vector::new(Number::from_int(-1)) - x,
        _ => {
            if comptime!(elem == ElemType::Float(FloatKind::F64)) {
                Vector::cast_from(real_unary::<f64>(Vector::cast_from(x), function))
            } else if comptime!(matches!(elem, ElemType::Float(_))) {
                Vector::cast_from(real_unary::<f32>(Vector::cast_from(x), function))
            } else {
                x
            }
        }
    }
}

#[cube]
fn real_unary<F: Real>(x: Lanes<F>, #[comptime] function: Unary) -> Lanes<F> {
    let (zero, one) = (number::<F>(0.0), number::<F>(1.0));
    match function {
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => one / x.sqrt(),
        Unary::Exp => exp::<F>(x),
        Unary::Log => log::<F>(x),
        Unary::Sin => sine::<F>(x, false),
        Unary::Cos => sine::<F>(x, true),
        Unary::Erf => erf::<F>(x),
        Unary::Tanh => tanh::<F>(x),
        Unary::Sigmoid => one / (exp::<F>(-x) + one),
        Unary::Silu => activated::<F>(x, Activation::Silu),
        Unary::Gelu => activated::<F>(x, Activation::Gelu),
        Unary::GeluTanh => activated::<F>(x, Activation::GeluTanh),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => round::<F>(x),
        Unary::Trunc => trunc::<F>(x),
        Unary::Exp2 => exp2::<F>(x),
        Unary::Expm1 => exp_m1::<F>(x),
        Unary::Log2 => log2::<F>(x),
        Unary::Log10 => log10::<F>(x),
        Unary::Log1p => log_1p::<F>(x),
        Unary::Tan => tan::<F>(x),
        Unary::Asin => arcsine::<F>(x, false),
        Unary::Acos => arcsine::<F>(x, true),
        Unary::Atan => atan2::<F>(x, one),
        Unary::Sinh => sinh::<F>(x),
        Unary::Cosh => cosh::<F>(x),
        Unary::Asinh => asinh::<F>(x),
        Unary::Acosh => acosh::<F>(x),
        Unary::Atanh => atanh::<F>(x),
        Unary::Softplus => select_many(x.greater_than(&number::<F>(SOFTPLUS_THRESHOLD)), x, softplus::<F>(x)),
        Unary::LogSigmoid => -softplus::<F>(-x),
        Unary::Mish => {
            // `tanh(log(1 + e))`, which is 1 long before this overflows.
            let (e, two) = (exp::<F>(min(x, number::<F>(40.0))), number::<F>(2.0));
            x * (e * (e + two) / fma(e, e + two, two))
        }
        Unary::Elu => select_many(x.greater_than(&zero), x, exp_m1::<F>(x)),
        Unary::Selu => {
            let below = exp_m1::<F>(x) * number::<F>(comptime!(SELU_ALPHA * SELU_SCALE));
            select_many(x.greater_than(&zero), x * number::<F>(SELU_SCALE), below)
        }
        Unary::Hardsigmoid => keep_nan::<F>(x, hardsigmoid::<F>(x)),
        Unary::Hardswish => x * hardsigmoid::<F>(x),
        Unary::Neg | Unary::Abs | Unary::Relu | Unary::Sign | Unary::BitwiseNot => x,
    }
}

#[cube]
fn softplus<F: Real>(x: Lanes<F>) -> Lanes<F> {
    max(x, number::<F>(0.0)) + log_1p::<F>(exp::<F>(-x.abs()))
}

#[cube]
fn hardsigmoid<F: Real>(x: Lanes<F>) -> Lanes<F> {
    min(max(x + number::<F>(3.0), number::<F>(0.0)), number::<F>(6.0)) * number::<F>(comptime!(1.0 / 6.0))
}

#[cube]
fn any_binary(a: Lanes<Number>, b: Lanes<Number>, #[comptime] function: Binary) -> Lanes<Number> {
    let elem = elem_type_of::<Number>();
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Maximum => winner::<Number, Width>(a, b, true),
        Binary::Minimum => winner::<Number, Width>(a, b, false),
        Binary::Eq => ordered(a.equal(&b), a, b),
        Binary::Ne => Vector::new(Number::from_int(1)) - ordered(a.equal(&b), a, b),
        Binary::Lt => ordered(a.less_than(&b), a, b),
        Binary::Le => ordered(a.less_equal(&b), a, b),
        Binary::Gt => ordered(b.less_than(&a), a, b),
        Binary::Ge => ordered(b.less_equal(&a), a, b),
        _ => {
            if comptime!(elem == ElemType::Float(FloatKind::F64)) {
                Vector::cast_from(real_binary::<f64>(Vector::cast_from(a), Vector::cast_from(b), function))
            } else if comptime!(matches!(elem, ElemType::Float(_))) {
                Vector::cast_from(real_binary::<f32>(Vector::cast_from(a), Vector::cast_from(b), function))
            } else if comptime!(elem == ElemType::Int(IntKind::I64)) {
                Vector::cast_from(whole_binary::<i64>(Vector::cast_from(a), Vector::cast_from(b), function))
            } else {
                Vector::cast_from(whole_binary::<i32>(Vector::cast_from(a), Vector::cast_from(b), function))
            }
        }
    }
}

/// One where `holds` and neither side is NaN, and else zero.
#[cube]
fn ordered(holds: Lanes<bool>, a: Lanes<Number>, b: Lanes<Number>) -> Lanes<Number> {
    let (zero, one) = (Vector::new(Number::from_int(0)), Vector::new(Number::from_int(1)));
    select_many(
        is_nan::<Number, Width>(a).or(is_nan::<Number, Width>(b)),
        zero,
        select_many(holds, one, zero),
    )
}

#[cube]
fn real_binary<F: Real>(a: Lanes<F>, b: Lanes<F>, #[comptime] function: Binary) -> Lanes<F> {
    match function {
        Binary::Pow => pow::<F>(a, b),
        Binary::Atan2 => atan2::<F>(a, b),
        Binary::FloorDivide => floor_divide::<F>(a, b),
        Binary::TruncDivide => trunc::<F>(a / b),
        Binary::Remainder => remainder::<F>(a, b),
        _ => fmod::<F>(a, b),
    }
}

#[cube]
fn whole_binary<I: Int>(a: Lanes<I>, b: Lanes<I>, #[comptime] function: Binary) -> Lanes<I> {
    let (zero, size) = (Vector::new(I::new(0)), I::size());
    let last = Vector::new(I::new(comptime!(8 * size as i64 - 1)));
    let shifts_in = (b & last).equal(&b);
    match function {
        Binary::BitwiseAnd => a & b,
        Binary::BitwiseOr => a | b,
        Binary::BitwiseXor => a ^ b,
        Binary::BitwiseLeftShift => select_many(shifts_in, a << (b & last), zero),
        Binary::BitwiseRightShift => {
            let sign = select_many(a.less_than(&zero), Vector::new(I::new(-1)), zero);
            select_many(shifts_in, a >> (b & last), sign)
        }
        Binary::Pow => whole_power::<I>(a, b),
        _ => whole_division::<I>(a, b, function),
    }
}

#[cube]
fn whole_power<I: Int>(base: Lanes<I>, exponent: Lanes<I>) -> Lanes<I> {
    let (zero, one) = (Vector::new(I::new(0)), Vector::new(I::new(1)));
    let inverts = exponent.less_than(&zero);
    let mut power = select_many(inverts.vec_and(Vector::cast_from(base.abs()).not_equal(&one)), zero, one);
    let (mut square, mut left) = (base, select_many(inverts, exponent & one, exponent));
    while fold_lanes::<I, Width>(left, Fold::Max) > I::new(0) {
        power *= select_many((left & one).equal(&one), square, one);
        square *= square;
        left >>= one;
    }
    power
}

#[cube]
fn whole_division<I: Int>(a: Lanes<I>, b: Lanes<I>, #[comptime] function: Binary) -> Lanes<I> {
    let (zero, one) = (Vector::new(I::new(0)), Vector::new(I::new(1)));
    // The least integer over -1 would trap.
    let negates = b.equal(&Vector::new(I::new(-1)));
    let divisor = select_many(negates.or(b.equal(&zero)), one, b);
    let (hardware, size) = (comptime::hardware_properties(), I::size());
    let quotient = if comptime!(hardware.num_cpu_cores.is_some() && size == 4) {
        // A core has no vector division of integers, and this one is exact.
        Vector::cast_from(Lanes::<f64>::cast_from(a) / Lanes::<f64>::cast_from(divisor))
    } else {
        a / divisor
    };
    let (left, signed) = (a - quotient * divisor, select_many(negates, zero - quotient, quotient));
    let borrows = left.not_equal(&zero).vec_and((left ^ b).less_than(&zero));
    match function {
        Binary::FloorDivide => signed - select_many(borrows, one, zero),
        Binary::TruncDivide => signed,
        Binary::Remainder => left + select_many(borrows, b, zero),
        _ => left,
    }
}
