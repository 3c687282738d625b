//! What an operator needs to be in a list.

use super::{Args, Case, Draw};
use crate::{DType, Device, Op, Result, Variant};

/// What puts an operator in a list of [`Operator`](crate::Operator)s, from which it is tested,
/// benchmarked and replayed.
pub trait Listed: Op {
    /// The names of the variants that it ever has plans for.
    const VARIANTS: &[&str] = Self::Variant::NAMES;

    /// Other names that case files may use for it. Such a name becomes its attribute `function`.
    const ALIASES: &[&str] = &[];

    /// The inputs whose random values the tests never make large, because the result would then magnify the rounding
    /// of any `f32` arithmetic, as a softmax does that of large scores.
    const MODERATE: &[&str] = &[];

    /// The variants that no test case reaches with a CPU and lavapipe, each with the reason. Any other proven variant
    /// that passes no case fails the tests.
    const UNREACHED: &[(&str, &str)] = &[];

    /// The call that named tensors and attributes describe.
    fn from_args(args: &mut Args) -> Result<Self>;

    /// Fixed test problems for one float type: the edges, and sizes that cross every block.
    fn cases(dtype: DType) -> Vec<Case>;

    /// Fixed test problems in `f32` with very long sums. Equal terms make a plain running sum drift most.
    fn long_cases() -> Vec<Case> {
        Vec::new()
    }

    /// A random test problem.
    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case;

    /// The problems that the benchmark times on a device.
    fn benchmarks(_device: &Device) -> Vec<Case> {
        Vec::new()
    }
}
