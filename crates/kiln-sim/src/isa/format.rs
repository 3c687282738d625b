//! Floating-point formats, and rounding to them.

use half::f16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    F16,
    BF16,
    /// An `f32` of which the lower 13 bits do not count.
    TF32,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::NearestEven,
            "rna" => Self::NearestAway,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }

    /// Whether it is directed against the sign of `excess`, for a result of the sign of `value`.
    fn opposes(self, excess: f64, value: f64) -> bool {
        match self {
            Self::Zero => (excess > 0.0) == (value > 0.0),
            Self::Down => excess > 0.0,
            Self::Up => excess < 0.0,
            _ => false,
        }
    }
}

/// A result as the nearest `f64`, and what that lacks. Only the sign of the second matters.
#[derive(Clone, Copy)]
pub(super) struct Exact(pub f64, pub f64);

impl Exact {
    pub fn sum(a: f64, b: f64) -> Self {
        let (sum, b_part) = (a + b, (a + b) - a);
        Self(sum, (a - (sum - b_part)) + (b - b_part))
    }
}

impl Format {
    pub fn bits(self) -> u32 {
        match self {
            Self::F16 | Self::BF16 => 16,
            Self::TF32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    /// The bits of its fraction, and its largest exponent.
    fn shape(self) -> (i32, i32) {
        match self {
            Self::F16 => (10, 15),
            Self::BF16 => (7, 127),
            Self::TF32 => (10, 127),
            Self::F32 => (23, 127),
            Self::F64 => (52, 1023),
        }
    }

    #[inline]
    pub fn value(self, bits: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f64(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::TF32 => f32::from_bits(bits as u32 & !0x1fff).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    pub fn largest(self) -> f64 {
        let (fraction, exponent) = self.shape();
        (2.0 - power_of_two(-fraction)) * power_of_two(exponent)
    }

    /// `value`, or with `.ftz` a zero if it is subnormal.
    #[inline]
    pub fn flush(self, value: f64, flushes: bool) -> f64 {
        if flushes && value.abs() < power_of_two(1 - self.shape().1) { 0f64.copysign(value) } else { value }
    }

    pub fn nearest(self, value: f64) -> u64 {
        self.round(Exact(value, 0.0), Rounding::NearestEven)
    }

    /// The bits of a result, rounded once. A NaN becomes the canonical one.
    pub(super) fn round(self, Exact(value, error): Exact, rounding: Rounding) -> u64 {
        if value.is_nan() {
            return u64::MAX >> (65 - self.bits());
        }
        let is_inexact = error != 0.0 && error.is_finite() && value.is_finite();
        let beyond = if error > 0.0 { value.next_up() } else { value.next_down() };
        if self == Self::F64 {
            return if is_inexact && rounding.opposes(-error, value) { beyond } else { value }.to_bits();
        }
        // Rounding to odd first makes the second rounding right.
        let value = if is_inexact && value.to_bits() & 1 == 0 { beyond } else { value };
        let (fraction, most) = self.shape();
        let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(1 - most, most + 1) - fraction;
        let mut rounded = rounding.to_integer(value * power_of_two(-exponent)) * power_of_two(exponent);
        if rounded.abs() > self.largest() && value.is_finite() {
            rounded =
                if rounding.opposes(value, value) { self.largest() } else { f64::INFINITY }.copysign(value);
        }
        match self {
            Self::F16 => f16::from_f32(rounded as f32).to_bits().into(),
            Self::BF16 => ((rounded as f32).to_bits() >> 16).into(),
            _ => (rounded as f32).to_bits().into(),
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::SmallRng};

    use super::*;

    #[test]
    fn rounding_to_nearest_agrees_with_the_hosts() {
        let mut rng = SmallRng::seed_from_u64(0);
        for _ in 0..100_000 {
            let [a, b, c] =
                [(); 3].map(|()| f32::from_bits(rng.random::<u32>() & !(rng.random::<u32>() >> 10)));
            let fused = Exact::sum(f64::from(a) * f64::from(b), c.into());
            if !fused.0.is_nan() {
                assert_eq!(Format::F32.round(fused, Rounding::NearestEven), a.mul_add(b, c).to_bits().into());
                assert_eq!(Format::F16.nearest(a.into()), f16::from_f32(a).to_bits().into());
                assert_eq!(Format::BF16.nearest(a.into()), half::bf16::from_f32(a).to_bits().into());
            }
        }
    }

    #[test]
    fn directed_rounding_sees_an_excess_that_an_f64_loses() {
        let modes = [Rounding::Zero, Rounding::Down, Rounding::Up];
        let rounded =
            |format: Format, a, b| modes.map(|mode| format.value(format.round(Exact::sum(a, b), mode)));
        let (below, above) = (f64::from(1f32.next_down()), f64::from(1f32.next_up()));
        assert_eq!(rounded(Format::F32, 1.0, -1e-30), [below, below, 1.0]);
        assert_eq!(rounded(Format::F32, -1.0, -1e-30), [-1.0, -above, -1.0]);
        assert_eq!(rounded(Format::F64, 1.0, 1e-30), [1.0, 1.0, 1f64.next_up()]);
        assert_eq!(rounded(Format::F64, -1.0, 1e-30), [-1f64.next_down(), -1.0, -1f64.next_down()]);
        assert_eq!(rounded(Format::F16, 1e9, 0.0), [65504.0, 65504.0, f64::INFINITY]);
    }
}
