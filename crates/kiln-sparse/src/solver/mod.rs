//! Iterative solvers.
//!
//! An iteration is a [`Recording`](kiln_launch::Recording) of ordinary operators. After each, the host reads five dot
//! products and decides whether to go on.

mod methods;
mod outcome;
mod preconditioner;
mod scale;
mod script;
mod system;

use kiln_array::Map;
use kiln_launch::{Check, DType, Output, Result, Tensor};
pub use methods::Method;
pub use outcome::{Breakdown, Solution, SolveError};
use preconditioner::Inverse;
pub use preconditioner::Preconditioner;
use scale::{Limits, Measured, centring_exponent, divided};
use system::{System, Unscaled};

use crate::{Csr, arrange::run};

const NAME: &str = "solve";

/// The share of the true residual that may be left after a restart which should have halved it.
const STALL: f64 = 0.75;

/// Solves `A x = b` for one square matrix of f32 or f64, and any number of right sides.
///
/// It succeeds only if the true residual is within the tolerance. Where the method's own estimate has drifted from
/// that, it starts anew from the true one. The matrix, the right side and the guess may have any scale.
#[derive(Clone, Debug)]
pub struct Solver {
    a: Csr,
    method: Method,
    inverse: Inverse,
    /// The preconditioner, if there is one, is that of `a / 2^exponent`.
    exponent: Option<i32>,
    tolerance: f64,
    max_iterations: usize,
}

impl Solver {
    /// Makes the preconditioner from the values that `a` has now, and waits for it.
    pub fn new(a: &Csr, method: Method, preconditioner: Preconditioner) -> Result<Self, SolveError> {
        let check = Check(NAME);
        check.dtype("values", a.values(), &[DType::F32, DType::F64])?;
        let (inverse, exponent) = if a.side(check)? == 0 || preconditioner == Preconditioner::None {
            (Inverse::Identity, None)
        } else {
            let exponent = centring_exponent(a)?;
            (Inverse::of(&divided(a, exponent)?, preconditioner)?, Some(exponent))
        };
        let tolerance = if a.values().dtype() == DType::F64 { 1e-8 } else { 1e-4 };
        Ok(Self { a: a.clone(), method, inverse, exponent, tolerance, max_iterations: 10_000 })
    }

    /// The [residual](Solution::residual) to reach, in place of 1e-8 in f64 and 1e-4 in f32.
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance, ..self }
    }

    /// The most iterations, in place of 10,000.
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// The solution for the vector `b`, starting from zero.
    pub fn solve(&self, b: &Tensor) -> Result<Solution, SolveError> {
        self.solve_from(b, None, |_, _| {})
    }

    /// Like [`solve`](Self::solve), from `guess` if there is one. After each iteration, `progress` gets their number
    /// and the method's estimate of the residual.
    pub fn solve_from(
        &self,
        b: &Tensor,
        guess: Option<&Tensor>,
        mut progress: impl FnMut(usize, f64),
    ) -> Result<Solution, SolveError> {
        let Self { ref a, method, exponent, tolerance, max_iterations, .. } = *self;
        self.check(b, guess)?;
        let right_side = finite("b", b)?;
        if right_side.largest == 0.0 {
            return Ok(Solution { x: run(b, Map::like(0, b))?, iterations: 0, residual: 0.0 });
        }
        let mut system = System::new(a, exponent, &right_side)?;
        let mut residual = guess.map_or(Ok(1.0), |guess| system.start_from(&finite("guess", guess)?))?;
        let [mut start, mut step] = method.scripts(&system.a, &self.inverse, &system.state)?;

        let least = 1e-3 * Limits::of(b).epsilon;
        let (mut iterations, mut aim, mut has_drifted, mut stalled) = (0, tolerance.max(least), false, false);
        loop {
            let is_last = iterations >= max_iterations || stalled;
            if residual <= tolerance || !residual.is_finite() || is_last {
                let breakdown = |cause| SolveError::Breakdown { iteration: iterations, cause };
                let Unscaled { x, residual: held } =
                    system.unscale(residual)?.ok_or_else(|| breakdown(Breakdown::NotFinite))?;
                let last = Solution { x, iterations, residual: held };
                if held <= tolerance {
                    return Ok(last);
                } else if held > 2.0 * residual {
                    return Err(breakdown(Breakdown::Underflow));
                } else if is_last {
                    return Err(SolveError::NotConverged { last: Box::new(last), stalled });
                }
                residual = held;
            }
            start.0.replay()?;
            let (restart, mut arrived) = (iterations + 1, false);
            while !arrived && iterations < max_iterations {
                let dots = system.state.dots_after(&mut step)?;
                let estimate = system.residual(&dots);
                (iterations, arrived) = (iterations + 1, estimate <= aim);
                progress(iterations, estimate);
                match method.obstacle(&dots).filter(|_| !arrived) {
                    Some(Breakdown::Orthogonal) if iterations > restart => break,
                    Some(cause) => return Err(SolveError::Breakdown { iteration: iterations, cause }),
                    None => {}
                }
            }
            let before = std::mem::replace(&mut residual, system.verify()?);
            if arrived {
                stalled = has_drifted && residual > STALL * before;
                (aim, has_drifted) = ((tolerance / 2.0).max(least), true);
            }
        }
    }

    fn check(&self, b: &Tensor, guess: Option<&Tensor>) -> Result<()> {
        let (check, vector) = (Check(NAME), Output::new(vec![self.a.shape()[0]], self.a.values().dtype())?);
        check.argument(self.tolerance >= 0.0, || {
            format!("the tolerance is {}, but must not be negative", self.tolerance)
        })?;
        check.like("b", b, &vector)?;
        guess.map_or(Ok(()), |guess| check.like("guess", guess, &vector))
    }
}

/// Measures an argument, which must be finite.
fn finite<'a>(argument: &str, vector: &'a Tensor) -> Result<Measured<'a>> {
    let measured = Measured::of(vector)?;
    Check(NAME).argument(measured.largest.is_finite(), || format!("`{argument}` holds NaN or infinity"))?;
    Ok(measured)
}
