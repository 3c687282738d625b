//! Element types.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use cubecl::ir::{ElemType, FloatKind, IntKind, UIntKind};
use half::{bf16, f16};
use num_traits::AsPrimitive;
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// IEEE double precision.
    F64,
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// An 8-bit signed integer.
    I8,
    /// A 32-bit signed integer.
    I32,
    /// A 64-bit signed integer.
    I64,
    /// True or false, as a byte that is 1 or 0.
    Bool,
    /// An 8-bit unsigned integer.
    U8,
    /// A 32-bit unsigned integer. Kernels compute on it in `I64`.
    U32,
}

/// Evaluates `$body` with `$T` standing for the host type that stores `$dtype`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@arms $dtype, $T, $body,
            F64 f64, F32 f32, F16 half::f16, BF16 half::bf16, I8 i8, I32 i32, I64 i64, Bool u8, U8 u8, U32 u32)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($variant:ident $host:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $host;
                $body
            })*
            #[allow(unreachable_patterns, reason = "only other crates need it")]
            other => unreachable!("`with_element` lacks {other}"),
        }
    };
}

impl DType {
    /// The floating-point types that every operator takes. Some also take `F64`.
    pub const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];

    /// All of them.
    pub const ALL: &[DType] = &[
        Self::F64,
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::I8,
        Self::I32,
        Self::I64,
        Self::Bool,
        Self::U8,
        Self::U32,
    ];

    /// CubeCL's type for it, on a device that has that.
    pub fn elem(self) -> ElemType {
        match self {
            Self::F64 => ElemType::Float(FloatKind::F64),
            Self::F32 => ElemType::Float(FloatKind::F32),
            Self::F16 => ElemType::Float(FloatKind::F16),
            Self::BF16 => ElemType::Float(FloatKind::BF16),
            Self::I8 => ElemType::Int(IntKind::I8),
            Self::I32 => ElemType::Int(IntKind::I32),
            Self::I64 => ElemType::Int(IntKind::I64),
            Self::Bool | Self::U8 => ElemType::UInt(UIntKind::U8),
            Self::U32 => ElemType::UInt(UIntKind::U32),
        }
    }

    /// The size of one element, in bytes.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// `values`, rounded to this type, as native-endian bytes.
    pub fn encode(self, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
        let values =
            values.into_iter().map(|value| if self == Self::Bool { f64::from(value != 0.0) } else { value });
        with_element!(self, T => values.flat_map(|value| AsPrimitive::<T>::as_(value).to_ne_bytes()).collect())
    }

    /// `value` as this float type holds it. A kernel stores the half types by way of `f32`, and so does this.
    pub fn round(self, value: f64) -> f64 {
        let value = if self == Self::F64 { value } else { f64::from(value as f32) };
        with_element!(self, T => AsPrimitive::<T>::as_(value).as_())
    }

    /// The type that kernels compute in: `F32` for the floats up to that, `I32` for the integers that it holds and `Bool`.
    pub fn arithmetic(self) -> Self {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => Self::F32,
            Self::I32 | Self::I8 | Self::U8 | Self::Bool => Self::I32,
            Self::I64 | Self::U32 => Self::I64,
            Self::F64 => self,
        }
    }

    /// The values of an integer type or of `Bool`. A float type gives those of `I64`.
    pub fn range(self) -> RangeInclusive<i64> {
        match self {
            Self::Bool => 0..=1,
            Self::U8 => 0..=u8::MAX.into(),
            Self::I8 => i8::MIN.into()..=i8::MAX.into(),
            Self::U32 => 0..=u32::MAX.into(),
            Self::I32 => i32::MIN.into()..=i32::MAX.into(),
            Self::I64 | Self::F64 | Self::F32 | Self::F16 | Self::BF16 => i64::MIN..=i64::MAX,
        }
    }

    /// `value`, wrapped around into its [`range`](Self::range).
    pub fn wrap(self, value: i64) -> i64 {
        let (least, most) = self.range().into_inner();
        (value.wrapping_sub(least) & most.wrapping_sub(least)).wrapping_add(least)
    }

    /// The type of a result from both, as in PyTorch: a float before any integer, and else the narrowest that holds both.
    pub fn promote(self, other: Self) -> Self {
        let holds = |wide: &Self| {
            [self, other]
                .map(Self::range)
                .iter()
                .all(|own| wide.range().contains(own.start()) && wide.range().contains(own.end()))
        };
        match (self.is_float(), other.is_float()) {
            (true, true) if self == other => self,
            (true, true) if self == Self::F64 || other == Self::F64 => Self::F64,
            (true, true) => Self::F32,
            (true, false) => self,
            (false, true) => other,
            (false, false) => [self, other, Self::I32].into_iter().find(holds).unwrap_or(Self::I64),
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self == Self::F64 || Self::FLOATS.contains(&self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DType::F64 => "f64",
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::I8 => "i8",
            DType::I32 => "i32",
            DType::I64 => "i64",
            DType::Bool => "bool",
            DType::U8 => "u8",
            DType::U32 => "u32",
        })
    }
}

impl FromStr for DType {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A host type that a tensor can hold.
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync + sealed::Sealed {
    /// The tensor type that matches this one.
    const DTYPE: DType;

    /// What is read from the device.
    #[doc(hidden)]
    type Stored: bytemuck::Pod + Send;

    #[doc(hidden)]
    fn from_stored(stored: Vec<Self::Stored>) -> Vec<Self>;
}

macro_rules! elements {
    ($($host:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $host {}
        impl Element for $host {
            const DTYPE: DType = DType::$dtype;
            type Stored = Self;

            fn from_stored(stored: Vec<Self>) -> Vec<Self> {
                stored
            }
        }
    )*};
}
elements!(f64 => F64, f32 => F32, f16 => F16, bf16 => BF16, i8 => I8, i32 => I32, i64 => I64, u8 => U8, u32 => U32);

impl sealed::Sealed for bool {}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
    type Stored = u8;

    fn from_stored(stored: Vec<u8>) -> Vec<bool> {
        stored.into_iter().map(|byte| byte != 0).collect()
    }
}
