//! Elementary functions in `f32` and `f64`, with the same small error on every device and for every argument.
//!
//! Devices' own are accurate only near zero, or only in absolute terms, leave special values undefined, and on Vulkan
//! lack `f64`. These use arithmetic, square roots and bit operations alone. They do not rely on `fma` being fused, which
//! Vulkan does not promise: a product that must be exact has factors of half the precision.

pub(crate) mod arctangent;
pub(crate) mod exponential;
pub(crate) mod gaussian;
pub(crate) mod logarithm;
pub(crate) mod power;
pub(crate) mod real;
pub(crate) mod rounding;
pub(crate) mod trig;

use cubecl::prelude::*;
use real::bind_width;

macro_rules! in_f32 {
    ($($(#[$doc:meta])* $module:ident::$function:ident),*) => {$(
        $(#[$doc])*
        #[cube]
        pub fn $function<N: Size>(x: Vector<f32, N>) -> Vector<f32, N> {
            bind_width::<N>();
            Vector::cast_from($module::$function::<f32>(Vector::cast_from(x)))
        }
    )*};
}

in_f32! {
    /// `e^x`. The error of Vulkan's own grows with `x`.
    exponential::exp,
    /// The hyperbolic tangent. Devices' own overflow, or lose small values.
    exponential::tanh,
    /// The natural logarithm. Vulkan's has only an absolute bound near 1, and no defined special values.
    logarithm::log,
    /// `log(1 + x)`, which keeps a small `x`.
    logarithm::log_1p
}
