//! When a result counts as right.

use num_traits::AsPrimitive;

use kiln_runtime::with_element;

use crate::DType;

/// The error allowed to `f32` arithmetic, relative to an element's size plus the mean size. `f64` has 29
/// bits more.
const ARITHMETIC: f64 = 2e-5;

/// What an operator and its variant state about their error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tolerance {
    /// [`Op::ERROR_FLOOR`](crate::Op::ERROR_FLOOR).
    pub floor: f64,
    /// [`Op::extra_tolerance`](crate::Op::extra_tolerance).
    pub extra_tolerance: f64,
}

/// An [`Op::rounded_reference`](crate::Op::rounded_reference).
#[derive(Clone, Debug, Default)]
pub struct Rounded {
    /// The results, with the roundings that the host can repeat.
    pub values: Vec<f64>,
    /// For each, a bound on what the other roundings add. Without any, it is empty.
    pub bounds: Vec<f64>,
}

impl From<Vec<f64>> for Rounded {
    fn from(values: Vec<f64>) -> Self {
        Self { values, bounds: Vec::new() }
    }
}

/// Judges `got`, a result of type `dtype`, against the `f64` reference `want`.
///
/// Integers, NaN and infinities must match. Other values may be off by one rounding to `dtype`, plus
/// 2e-5 times the sum of their own size and the mean size, which is taken to be at least the floor.
/// Half types get no more than that, since kernels compute in `f32`, unless a variant states an extra one.
pub fn compare(got: &[f64], want: &[f64], dtype: DType, tolerance: Tolerance) -> Result<(), String> {
    judge(got, want, dtype, tolerance, 1.0)
}

impl Tolerance {
    /// Judges two results against each other, as native-endian elements of `dtype`. Each may have the
    /// error that [`compare`] allows, and `extra_tolerance` is that of both.
    #[doc(hidden)]
    pub fn agree(self, got: &[u8], want: &[u8], dtype: DType) -> Result<(), String> {
        fn elements<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<T> {
            bytemuck::pod_collect_to_vec(bytes)
        }
        with_element!(dtype, T => judge(&elements::<T>(got), &elements::<T>(want), dtype, self, 2.0))
    }
}

/// `errors` is the number of sides that are inexact.
fn judge<T: AsPrimitive<f64>>(
    got: &[T],
    want: &[T],
    dtype: DType,
    Tolerance { floor, extra_tolerance }: Tolerance,
    errors: f64,
) -> Result<(), String> {
    if got.len() != want.len() {
        return Err(format!("got {} elements, expected {}", got.len(), want.len()));
    }
    // Half a unit in the last place, the least positive value, and the greatest finite one.
    let (rounding, tiny, huge) = match dtype {
        DType::F64 => (2f64.powi(-53), f64::MIN_POSITIVE, f64::MAX / 2.0),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-24), 65504.0),
        DType::BF16 => (2f64.powi(-8), f32::MIN_POSITIVE.into(), f32::MAX.into()),
        _ => (2f64.powi(-24), f32::MIN_POSITIVE.into(), f32::MAX.into()),
    };
    let arithmetic = if dtype == DType::F64 { ARITHMETIC * 2f64.powi(-29) } else { ARITHMETIC };
    let sizes = want.iter().map(|want| want.as_().abs()).filter(|&size| size <= huge);
    let mean = sizes.clone().sum::<f64>() / sizes.count().max(1) as f64;
    let is_right = |got: f64, want: f64| {
        if !dtype.is_float() {
            got == want
        } else if want.is_nan() {
            got.is_nan()
        } else if want.abs() > huge * (1.0 + rounding) {
            got == want * f64::INFINITY
        } else {
            let bound = rounding * want.abs() + arithmetic * (want.abs() + mean.max(floor)) + tiny;
            (got - want).abs() <= errors * bound + extra_tolerance
        }
    };
    let mut wrong = (0..want.len()).filter(|&at| !is_right(got[at].as_(), want[at].as_()));
    wrong.next().map_or(Ok(()), |at| {
        let (count, total) = (1 + wrong.count(), want.len());
        Err(format!(
            "{count} of {total} wrong; element {at} is {}, expected {}",
            got[at].as_(),
            want[at].as_()
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(got: f64, want: f64, dtype: DType) -> bool {
        compare(&[got], &[want], dtype, Tolerance::default()).is_ok()
    }

    #[test]
    fn half_types_get_one_rounding_and_no_more() {
        assert!(accepts(1.0, 1.003, DType::BF16));
        assert!(!accepts(1.0, 1.005, DType::BF16));
        assert!(!accepts(1.0, 1.003, DType::F16));
        assert!(!accepts(1.0, 1.0001, DType::F32));
    }

    #[test]
    fn two_results_may_round_apart_by_one_step_and_no_more() {
        let agree =
            |a: u16, b: u16| Tolerance::default().agree(&a.to_ne_bytes(), &b.to_ne_bytes(), DType::BF16);
        assert!(agree(0x3f81, 0x3f80).is_ok());
        assert!(agree(0x3f82, 0x3f80).is_err());
    }

    #[test]
    fn special_values_and_integers_must_match() {
        assert!(accepts(f64::NAN, f64::NAN, DType::F32));
        assert!(accepts(f64::INFINITY, 1e6, DType::F16));
        assert!(!accepts(f64::NAN, 1.0, DType::F32));
        assert!(!accepts(0.0, f64::NAN, DType::F32));
        assert!(!accepts(f64::INFINITY, f64::NEG_INFINITY, DType::F32));
        assert!(!accepts(1e9, 1e9 + 1.0, DType::I32));
    }
}
