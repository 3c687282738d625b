//! When a result counts as right.

use kiln_launch::DType;

/// The error allowed to `f32` arithmetic, relative to an element's size plus the mean size.
const ARITHMETIC: f64 = 2e-5;

/// What an operator and its variant state about their error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowance {
    /// [`Op::ERROR_FLOOR`](kiln_launch::Op::ERROR_FLOOR).
    pub floor: f64,
    /// [`Op::slack`](kiln_launch::Op::slack).
    pub slack: f64,
}

/// Judges `got`, a result of type `dtype`, against the `f64` reference `want`.
///
/// Integers, NaN and infinities must match. Other values may be off by one rounding to `dtype`, plus
/// 2e-5 times the sum of their own size and the mean size, which is taken to be at least the floor.
/// Half types get no more than that, since kernels compute in `f32`, unless a variant states a slack.
pub fn compare(
    got: &[f64],
    want: &[f64],
    dtype: DType,
    Allowance { floor, slack }: Allowance,
) -> Result<(), String> {
    if got.len() != want.len() {
        return Err(format!("got {} elements, expected {}", got.len(), want.len()));
    }
    // Half a unit in the last place, the least positive value, and the greatest finite one.
    let (rounding, tiny, huge) = match dtype {
        DType::F16 => (2f64.powi(-11), 2f64.powi(-24), 65504.0),
        DType::BF16 => (2f64.powi(-8), f32::MIN_POSITIVE.into(), f32::MAX.into()),
        _ => (2f64.powi(-24), f32::MIN_POSITIVE.into(), f32::MAX.into()),
    };
    let sizes = want.iter().map(|want| want.abs()).filter(|&size| size <= huge);
    let mean = sizes.clone().sum::<f64>() / sizes.count().max(1) as f64;
    let is_right = |got: f64, want: f64| {
        if !dtype.is_float() {
            got == want
        } else if want.is_nan() {
            got.is_nan()
        } else if want.abs() > huge * (1.0 + rounding) {
            got == want * f64::INFINITY
        } else {
            let bound = rounding * want.abs() + ARITHMETIC * (want.abs() + mean.max(floor)) + tiny + slack;
            (got - want).abs() <= bound
        }
    };
    let mut wrong = (0..want.len()).filter(|&at| !is_right(got[at], want[at]));
    wrong.next().map_or(Ok(()), |at| {
        let (count, total) = (1 + wrong.count(), want.len());
        Err(format!("{count} of {total} wrong; element {at} is {}, expected {}", got[at], want[at]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(got: f64, want: f64, dtype: DType) -> bool {
        compare(&[got], &[want], dtype, Allowance::default()).is_ok()
    }

    #[test]
    fn half_types_get_one_rounding_and_no_more() {
        assert!(accepts(1.0, 1.003, DType::BF16));
        assert!(!accepts(1.0, 1.005, DType::BF16));
        assert!(!accepts(1.0, 1.003, DType::F16));
        assert!(!accepts(1.0, 1.0001, DType::F32));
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
