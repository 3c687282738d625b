//! Scaling by powers of two, which is exact until a value leaves its type's range.

use kiln_array::{Expr, Map, Reduce, Reduction};
use kiln_launch::{DType, Result, Tensor};

use crate::{Csr, Diagonal, Spmm, arrange::run};

/// The range of f32 or f64.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub epsilon: f64,
    pub max: f64,
    /// Beside a greater value than this, subnormal ones are negligible. A GPU may flush those to zero.
    tiny: f64,
    /// The greatest exponent of a factor. It and its inverse are normal numbers.
    step: i32,
}

impl Limits {
    pub fn of(tensor: &Tensor) -> Self {
        let (epsilon, max, least, step) = match tensor.dtype() {
            DType::F64 => (f64::EPSILON, f64::MAX, f64::MIN_POSITIVE, 1000),
            _ => (f32::EPSILON.into(), f32::MAX.into(), f32::MIN_POSITIVE.into(), 120),
        };
        Self { epsilon, max, tiny: least * 2f64.powi(40), step }
    }

    /// Whether a matrix of about `2^exponent` keeps the dot products in range, so that it need not be copied.
    fn is_moderate(self, exponent: i32) -> bool {
        exponent.abs() <= self.step / 10
    }

    /// Factors whose product is `2^exponent`.
    fn factors(self, exponent: i32) -> impl Iterator<Item = f64> {
        let (size, sign) = (exponent.abs(), exponent.signum());
        (0..size).step_by(self.step as usize).map(move |done| 2f64.powi(sign * self.step.min(size - done)))
    }
}

/// A vector, and its greatest magnitude.
pub(super) struct Measured<'a> {
    vector: &'a Tensor,
    pub largest: f64,
}

impl<'a> Measured<'a> {
    pub fn of(vector: &'a Tensor) -> Result<Self> {
        let mut largest = fold(vector, Reduction::Max, Expr::from(vector).abs())?;
        if largest < Limits::of(vector).tiny {
            largest = vector.to_f64()?.into_iter().map(f64::abs).fold(0.0, f64::max);
        }
        Ok(Self { vector, largest })
    }

    /// The binary exponent of the greatest magnitude, or 0 if that is zero or not finite.
    pub fn exponent(&self) -> i32 {
        exponent(self.largest).unwrap_or(0)
    }

    /// The greatest magnitude times `2^exponent`.
    pub fn largest_scaled(&self, exponent: i32) -> f64 {
        Limits::of(self.vector).factors(exponent).fold(self.largest, |value, factor| value * factor)
    }

    /// The vector times `2^exponent`. It is scaled on the host where its subnormal values matter.
    pub fn scaled(&self, exponent: i32) -> Result<Tensor> {
        let (vector, limits) = (self.vector, Limits::of(self.vector));
        if exponent != 0 && self.largest.min(self.largest_scaled(exponent)) < limits.tiny {
            let mut values = vector.to_f64()?;
            for factor in limits.factors(exponent) {
                values.iter_mut().for_each(|value| *value *= factor);
            }
            return vector.context().tensor_from_f64(&values, vector.shape(), vector.dtype());
        }
        // A launch for each factor, since a driver might multiply the factors first.
        limits
            .factors(exponent)
            .try_fold(vector.clone(), |x, factor| run(vector, Map::new(Expr::from(x) * factor)))
    }
}

/// `a / 2^exponent`.
pub(super) fn divided(a: &Csr, exponent: i32) -> Result<Csr> {
    match exponent {
        0 => Ok(a.clone()),
        _ => Csr::on(a.pattern(), &Measured::of(a.values())?.scaled(-exponent)?),
    }
}

/// The exponent to divide `a` by if it has a preconditioner. That evens out rows of unlike scale, such as those of a
/// penalty method, so the greatest entry goes as far above 1 as the least of the diagonal is below.
pub(super) fn centring_exponent(a: &Csr) -> Result<i32> {
    let diagonal = &run(a.values(), Diagonal::new(a))?;
    let sizes = Expr::from(diagonal).abs();
    let least = exponent(fold(diagonal, Reduction::Min, sizes.select(&sizes, f64::INFINITY))?);
    matrix_exponent(a, |greatest| least.map(|least| (least + greatest) / 2))
}

/// The exponent to divide `a` by if it has none: that of `a b`, for a `b` of about 1. Entries that the Krylov space
/// never meets do not count.
pub(super) fn gain_exponent(a: &Csr, b: &Tensor) -> Result<i32> {
    match exponent(Measured::of(&run(b, Spmm::new(a, b))?)?.largest) {
        Some(gain) if Limits::of(b).is_moderate(gain) => Ok(0),
        gain => matrix_exponent(a, |_| gain),
    }
}

/// The exponent that `wanted` gives for that of the greatest entry, as far as that entry stays in range.
fn matrix_exponent(a: &Csr, wanted: impl FnOnce(i32) -> Option<i32>) -> Result<i32> {
    let (greatest, limits) = (Measured::of(a.values())?.exponent(), Limits::of(a.values()));
    let exponent = wanted(greatest).unwrap_or(greatest).clamp(greatest - limits.step, greatest);
    Ok(if limits.is_moderate(exponent) { 0 } else { exponent })
}

/// The reduction of an expression with the length of `vector`, or 0 if that is empty.
pub(super) fn fold(vector: &Tensor, reduction: Reduction, values: Expr) -> Result<f64> {
    match vector.numel() {
        0 => Ok(0.0),
        _ => Ok(run(vector, Reduce::new(reduction, values, [0]))?.to_f64()?[0]),
    }
}

fn exponent(size: f64) -> Option<i32> {
    (size > 0.0 && size.is_finite()).then(|| size.log2().floor() as i32)
}
