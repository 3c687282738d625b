//! Comparing values in the same way on every device. Devices disagree on how floats compare with NaN; on
//! integers they cannot.

use cubecl::{
    intrinsic,
    ir::{ElemType, FloatKind},
    prelude::*,
};
use kiln_launch::{DType, Device, Result};

use crate::cuda::{AMPERE, capability, float_instruction};

/// The type that values of `dtype` are compared in, and that of their [`rank()`]s.
pub fn elems(dtype: DType, device: &Device) -> Result<[ElemType; 2]> {
    Ok([device.storage_type(dtype.arithmetic())?, device.storage_type(rank_type(dtype))?])
}

/// The type of the [`rank()`]s of values of `dtype`.
pub fn rank_type(dtype: DType) -> DType {
    if dtype.arithmetic().size() == 8 { DType::I64 } else { DType::I32 }
}

/// Which lanes hold NaN. `T` is one of the types of [`DType::arithmetic`].
#[cube]
pub fn is_nan<T: Numeric, N: Size>(value: Vector<T, N>) -> Vector<bool, N> {
    let elem = elem_type_of::<T>();
    if comptime!(elem == ElemType::Float(FloatKind::F32)) {
        let size = Vector::<u32, N>::reinterpret(value) & Vector::new(0x7fff_ffffu32);
        size.greater_than(&Vector::new(0x7f80_0000u32))
    } else if comptime!(elem == ElemType::Float(FloatKind::F64)) {
        let size = Vector::<i64, N>::reinterpret(value) & Vector::new(0x7fff_ffff_ffff_ffffi64);
        size.greater_than(&Vector::new(0x7ff0_0000_0000_0000i64))
    } else {
        Vector::new(false)
    }
}

/// Which lanes hold neither NaN nor an infinity. `T` is `f32` or `f64`.
#[cube]
pub fn is_finite<T: Numeric, N: Size>(value: Vector<T, N>) -> Vector<bool, N> {
    let size = T::size();
    if comptime!(size == 4) {
        let exponent = Vector::new(0x7f80_0000u32);
        (Vector::<u32, N>::reinterpret(value) & exponent).not_equal(&exponent)
    } else {
        let exponent = Vector::new(0x7ff0_0000_0000_0000i64);
        (Vector::<i64, N>::reinterpret(value) & exponent).not_equal(&exponent)
    }
}

/// The greatest value of `T` if `upper`, and else the least. For floats those are the infinities.
#[cube]
pub fn extreme<T: Numeric>(#[comptime] upper: bool) -> T {
    let elem = elem_type_of::<T>();
    if comptime!(matches!(elem, ElemType::Float(_))) {
        T::cast_from(f32::reinterpret(
            comptime!(if upper { 0x7f80_0000u32 } else { 0xff80_0000u32 }).runtime(),
        ))
    } else if comptime!(upper) {
        T::max_value()
    } else {
        T::min_value()
    }
}

/// An integer as wide as `T` that orders as the value does, with every NaN on top and both zeros equal.
#[cube]
pub fn rank<T: Numeric, K: Int, N: Size>(value: Vector<T, N>) -> Vector<K, N> {
    let elem = elem_type_of::<T>();
    if comptime!(matches!(elem, ElemType::Float(_))) {
        let (bits, zero) = (Vector::<K, N>::reinterpret(value), Vector::new(K::from_int(0)));
        let size = bits & Vector::max_value();
        select_many(
            is_nan::<T, N>(value),
            Vector::max_value(),
            select_many(bits.less_than(&zero), zero - size, size),
        )
    } else {
        Vector::cast_from(value)
    }
}

/// Ranks in the opposite order.
#[cube]
pub fn reversed<K: Int, N: Size>(ranks: Vector<K, N>) -> Vector<K, N> {
    Vector::new(K::from_int(-1)) - ranks
}

/// The greater of each pair if `upper`, and else the lesser. NaN wins.
#[cube]
pub fn winner<T: Numeric, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    #[comptime] upper: bool,
) -> Vector<T, N> {
    if has_nan_extremes::<T>() {
        let mut result = a;
        #[unroll]
        for lane in 0..N::value() {
            result.insert(lane, nan_extreme::<T>(a.extract(lane), b.extract(lane), upper));
        }
        result
    } else {
        let plain = if comptime!(upper) { max(a, b) } else { min(a, b) };
        select_many(is_nan::<T, N>(a), a, select_many(is_nan::<T, N>(b), b, plain))
    }
}

/// Whether [`winner()`] is one instruction.
#[cube]
#[allow(clippy::extra_unused_type_parameters, reason = "only the expansion uses it")]
fn has_nan_extremes<T: Numeric>() -> comptime_type!(bool) {
    intrinsic!(
        |scope| T::elem_type(scope) == ElemType::Float(FloatKind::F32) && capability(scope) >= Some(AMPERE)
    )
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn nan_extreme<T: Numeric>(a: T, b: T, #[comptime] upper: bool) -> T {
    intrinsic!(|scope| {
        let name = if upper { "max.NaN" } else { "min.NaN" };
        float_instruction(scope, name, vec![a.read_value(scope), b.read_value(scope)])
    })
}

/// The same, on the host.
pub fn host_winner(a: f64, b: f64, upper: bool) -> f64 {
    if a.is_nan() || b.is_nan() {
        f64::NAN
    } else if upper {
        a.max(b)
    } else {
        a.min(b)
    }
}
