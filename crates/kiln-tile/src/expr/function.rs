//! The functions of an expression, and the methods that apply them.

use kiln_launch::DType;
use serde::{Deserialize, Serialize};

use super::Expr;
use crate::activation::Activation;

/// Past this, `softplus` is the identity.
pub(super) const SOFTPLUS_THRESHOLD: f64 = 20.0;

pub(super) const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
pub(super) const SELU_SCALE: f64 = 1.050_700_987_355_480_5;

macro_rules! functions {
    ($(#[$doc:meta])* $type:ident { $($(#[$own:meta])* $name:ident $function:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$own])* $function),*
        }

        impl $type {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$function),*];

            /// The name of each, which is PyTorch's.
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Its name.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        functions!(@$type $($name $function)*);
    };
    (@Unary neg Neg $($name:ident $function:ident)*) => {
        impl Unary {
            /// The name of each one's gradient.
            pub const BACKWARD_NAMES: &[&str] = &["neg_backward", $(concat!(stringify!($name), "_backward")),*];
        }

        impl Expr {$(
            #[doc = concat!("[`Unary::", stringify!($function), "`] of it.")]
            pub fn $name(&self) -> Self {
                self.unary(Unary::$function)
            }
        )*}
    };
    (@Binary add Add sub Sub mul Mul div Div $($name:ident $function:ident)*) => {
        impl Expr {$(
            #[doc = concat!("[`Binary::", stringify!($function), "`] of it and `other`.")]
            pub fn $name(&self, other: impl Into<Expr>) -> Self {
                self.binary(Binary::$function, other)
            }
        )*}
    };
}

functions! {
    /// A function of one value. NaN gives NaN, and so does a value outside the domain.
    Unary {
        neg Neg, abs Abs, relu Relu, sqrt Sqrt, rsqrt Rsqrt, exp Exp, log Log, sin Sin, cos Cos, erf Erf,
        tanh Tanh, sigmoid Sigmoid, silu Silu, gelu Gelu, gelu_tanh GeluTanh, floor Floor, ceil Ceil,
        /// Ties go to the even neighbour.
        round Round,
        trunc Trunc,
        /// -1, 0 or 1. NaN gives 0, as in PyTorch.
        sign Sign,
        exp2 Exp2, expm1 Expm1, log2 Log2, log10 Log10, log1p Log1p, tan Tan, asin Asin, acos Acos, atan Atan,
        sinh Sinh, cosh Cosh, asinh Asinh, acosh Acosh, atanh Atanh,
        /// `log(1 + exp(x))`, or `x` past 20.
        softplus Softplus,
        log_sigmoid LogSigmoid, mish Mish,
        /// With an `alpha` of 1.
        elu Elu,
        selu Selu, hardsigmoid Hardsigmoid, hardswish Hardswish,
        /// Of integers, or the logical one of bools. It is also `!`.
        bitwise_not BitwiseNot,
    }
}

functions! {
    /// A function of two values. NaN gives NaN, but compares as unequal to all, and `pow` follows C.
    ///
    /// Bit operations take integers and bools. Dividing an integer by zero is an error when the result is read, but with
    /// `Div`, which gives a float.
    Binary {
        add Add, sub Sub, mul Mul, div Div,
        /// An integer to a negative power is 0, unless it is 1 or -1.
        pow Pow,
        maximum Maximum, minimum Minimum, eq Eq, ne Ne, lt Lt, le Le, gt Gt, ge Ge,
        /// The angle of the point `(other, self)`.
        atan2 Atan2,
        /// The exact quotient, rounded down: Python's `//`.
        floor_divide FloorDivide,
        /// The quotient, rounded towards zero: Rust's `/` of integers.
        trunc_divide TruncDivide,
        /// What `FloorDivide` leaves, with the sign of the divisor: Python's `%`.
        remainder Remainder,
        /// What a division towards zero leaves, with the sign of the dividend: Rust's `%`.
        fmod Fmod,
        bitwise_and BitwiseAnd, bitwise_or BitwiseOr, bitwise_xor BitwiseXor,
        /// A shift that is negative, or past the width, shifts every bit out.
        bitwise_left_shift BitwiseLeftShift,
        /// It keeps the sign.
        bitwise_right_shift BitwiseRightShift,
    }
}

/// The types that a function is computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Domain {
    All,
    /// It converts integers.
    Floats,
    /// It refuses floats.
    Integers,
}

impl Domain {
    fn has(self, dtype: DType) -> bool {
        self == Self::All || (self == Self::Floats) == dtype.is_float()
    }
}

impl Unary {
    /// Whether it takes values of `dtype` with no conversion.
    pub fn takes(self, dtype: DType) -> bool {
        self.domain().has(dtype)
    }

    /// Those that take floats.
    pub const OF_FLOATS: &[Self] = Self::ALL.split_at(Self::BitwiseNot as usize).0;

    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Neg | Self::Abs | Self::Relu | Self::Sign => Domain::All,
            Self::Floor | Self::Ceil | Self::Round | Self::Trunc => Domain::All,
            Self::BitwiseNot => Domain::Integers,
            _ => Domain::Floats,
        }
    }
}

impl Activation {
    /// The same function in an expression, unless it is the identity.
    pub fn unary(self) -> Option<Unary> {
        match self {
            Self::Identity => None,
            Self::Relu => Some(Unary::Relu),
            Self::Silu => Some(Unary::Silu),
            Self::Gelu => Some(Unary::Gelu),
            Self::GeluTanh => Some(Unary::GeluTanh),
        }
    }
}

impl Binary {
    /// Those that take floats.
    pub const OF_FLOATS: &[Self] = Self::ALL.split_at(Self::BitwiseAnd as usize).0;

    pub(super) fn domain(self) -> Domain {
        match self {
            Self::Div | Self::Atan2 => Domain::Floats,
            _ if Self::OF_FLOATS.contains(&self) => Domain::All,
            _ => Domain::Integers,
        }
    }

    /// Whether it takes values of `dtype` with no conversion.
    pub fn takes(self, dtype: DType) -> bool {
        self.domain().has(dtype)
    }

    /// Whether it gives a bool.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le | Self::Gt | Self::Ge)
    }

    /// Whether integers have no result for a divisor of zero.
    pub fn is_division(self) -> bool {
        matches!(self, Self::FloorDivide | Self::TruncDivide | Self::Remainder | Self::Fmod)
    }
}
