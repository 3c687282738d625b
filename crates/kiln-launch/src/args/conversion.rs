//! Conversions between element types, inside kernels.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

use cubecl::{
    ir::{ElemType, FloatKind, UIntKind},
    prelude::*,
};

fn is_half(elem: ElemType) -> bool {
    matches!(elem, ElemType::Float(FloatKind::F16 | FloatKind::BF16))
}

/// Converts between element types, rounding to nearest even, and through `f32` to or from a half type. A float
/// too large for an integer gives the greatest. `u16` stands for the bits of a bf16.
#[cube]
pub fn convert<A: Numeric, B: Numeric, N: Size>(value: Vector<A, N>) -> Vector<B, N> {
    let from = elem_type_of::<A>();
    let to = elem_type_of::<B>();
    if comptime!(from == to) {
        Vector::<B, N>::cast_from(value)
    } else if comptime!(from == ElemType::UInt(UIntKind::U16)) {
        let bits = Vector::<u32, N>::cast_from(value) << Vector::new(16u32);
        Vector::<B, N>::cast_from(Vector::<f32, N>::reinterpret(bits))
    } else if comptime!(to == ElemType::UInt(UIntKind::U16)) {
        let bits = Vector::<u32, N>::reinterpret(Vector::<f32, N>::cast_from(value));
        let upper = bits >> Vector::new(16u32);
        let half = Vector::new(0x7fffu32) + (upper & Vector::new(1u32));
        let is_nan = (bits & Vector::new(0x7fff_ffffu32)).greater_than(&Vector::new(0x7f80_0000u32));
        let quiet = upper | Vector::new(0x40u32);
        Vector::<B, N>::cast_from(select_many(is_nan, quiet, (bits + half) >> Vector::new(16u32)))
    } else if comptime!(matches!(
        (from, to),
        (ElemType::Float(FloatKind::F32 | FloatKind::F64), ElemType::Int(_) | ElemType::UInt(_))
    )) {
        let most = Vector::<B, N>::max_value();
        select_many(
            value.greater_equal(&Vector::<A, N>::cast_from(most)),
            most,
            Vector::<B, N>::cast_from(value),
        )
    } else if comptime!(!is_half(from) && !is_half(to)) {
        Vector::<B, N>::cast_from(value)
    } else {
        Vector::<B, N>::cast_from(Vector::<f32, N>::cast_from(value))
    }
}
