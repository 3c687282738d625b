//! The contents of an input that a test or the tuner makes up.

/// The values of a test input.
#[derive(Clone, Debug, PartialEq)]
pub enum Fill {
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Whole numbers from zero up to, and without, this bound.
    Below(usize),
    /// This value where the last two indices are equal, and zero elsewhere. It singles out each lane.
    Diagonal(f64),
    /// These values, in row-major order, and then over again.
    Values(Vec<f64>),
}
