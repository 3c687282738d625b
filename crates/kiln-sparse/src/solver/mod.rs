//! Iterative solvers.
//!
//! An iteration is a [`Recording`](kiln_launch::Recording) of ordinary operators. After each, the host reads five dot
//! products and decides whether to go on.

mod methods;
mod outcome;
mod preconditioner;
mod script;

use kiln_array::{Expr, Map, Reduce, Reduction};
use kiln_launch::{Check, DType, Output, Result, Tensor};
pub use methods::Method;
use methods::{DOTS, State};
pub use outcome::{Breakdown, Solution, SolveError};
use preconditioner::Inverse;
pub use preconditioner::Preconditioner;
use script::{Script, like};

use crate::{Csr, arrange::run};

const NAME: &str = "solve";

/// The share of the true residual that may be left after a restart which should have halved it.
const STALL: f64 = 0.75;

/// Solves `A x = b` for one square matrix of f32 or f64, and any number of right sides.
///
/// It succeeds only if the true residual is within the tolerance. Where the method's own estimate has drifted from
/// that, it starts anew from the true one.
#[derive(Clone, Debug)]
pub struct Solver {
    a: Csr,
    method: Method,
    inverse: Inverse,
    tolerance: f64,
    max_iterations: usize,
}

impl Solver {
    /// Makes the preconditioner from the values that `a` has now, and waits for it.
    pub fn new(a: &Csr, method: Method, preconditioner: Preconditioner) -> Result<Self, SolveError> {
        let check = Check(NAME);
        check.dtype("values", a.values(), &[DType::F32, DType::F64])?;
        a.side(check)?;
        let tolerance = if a.values().dtype() == DType::F64 { 1e-8 } else { 1e-4 };
        Ok(Self {
            a: a.clone(),
            method,
            inverse: Inverse::of(a, preconditioner)?,
            tolerance,
            max_iterations: 10_000,
        })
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
        let Self { ref a, method, tolerance, max_iterations, .. } = *self;
        let Some(scale) = self.check(b, guess)? else {
            return Ok(Solution { x: run(b, Map::like(0, b))?, iterations: 0, residual: 0.0 });
        };
        // All is solved for a `b` of about 1, whose dot products neither overflow nor vanish.
        let (context, scaled) = (b.context(), |vector| Expr::from(vector) / &scale);
        let ([x, r], dots) = (like(b)?, context.tensor_from_f64(&[1.0; DOTS], &[DOTS], b.dtype())?);
        let state @ State { x, r, dots } = &State { x, r, dots };
        let (mut first, mut verify, square) = (Script::beside(b), Script::beside(b), state.dot(0)?);
        first.set(x, guess.map_or(Expr::from(0), scaled))?;
        first.set(r, scaled(b))?;
        first.dot(&square, r, r)?;
        verify.product(r, a, x)?;
        verify.set(r, scaled(b) - r)?;
        verify.dot(&square, r, r)?;
        let [mut start, mut step] = method.scripts(a, &self.inverse, state)?;
        let read_after = |script: &mut Script| script.0.replay().and_then(|()| dots.to_f64());

        let norm = read_after(&mut first)?[0].sqrt();
        let mut residual = if guess.is_some() { read_after(&mut verify)?[0].sqrt() / norm } else { 1.0 };
        let least = 1e-3 * if b.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let (mut iterations, mut aim, mut has_drifted, mut stalled) = (0, tolerance.max(least), false, false);
        while residual > tolerance && iterations < max_iterations && !stalled {
            start.0.replay()?;
            let (restart, mut arrived) = (iterations + 1, false);
            while !arrived && iterations < max_iterations {
                let dots = read_after(&mut step)?;
                let estimate = dots[0].sqrt() / norm;
                (iterations, arrived) = (iterations + 1, estimate <= aim);
                progress(iterations, estimate);
                match method.obstacle(&dots).filter(|_| !arrived) {
                    Some(Breakdown::Orthogonal) if iterations > restart => break,
                    Some(cause) => return Err(SolveError::Breakdown { iteration: iterations, cause }),
                    None => {}
                }
            }
            let before = std::mem::replace(&mut residual, read_after(&mut verify)?[0].sqrt() / norm);
            if arrived {
                stalled = has_drifted && residual > STALL * before;
                (aim, has_drifted) = ((tolerance / 2.0).max(least), true);
            }
        }
        let x = run(b, Map::new(Expr::from(x) * &scale))?;
        if !(residual.is_finite() && largest(&x)?.is_finite()) {
            return Err(SolveError::Breakdown { iteration: iterations, cause: Breakdown::NotFinite });
        }
        let last = Solution { x, iterations, residual };
        if residual <= tolerance {
            Ok(last)
        } else {
            Err(SolveError::NotConverged { last: Box::new(last), stalled })
        }
    }

    /// Checks the arguments, and gives a power of two near the size of `b`, unless that is zero.
    fn check(&self, b: &Tensor, guess: Option<&Tensor>) -> Result<Option<Tensor>> {
        let (check, vector) = (Check(NAME), Output::new(vec![self.a.shape()[0]], self.a.values().dtype())?);
        check.argument(self.tolerance >= 0.0, || {
            format!("the tolerance is {}, but must not be negative", self.tolerance)
        })?;
        check.like("b", b, &vector)?;
        guess.map_or(Ok(()), |guess| check.like("guess", guess, &vector))?;
        let size = largest(b)?;
        check.argument(size.is_finite(), || "`b` holds NaN or infinity".into())?;
        // A GPU may take a divisor at either end of the range for zero.
        let most = if b.dtype() == DType::F64 { 1000.0 } else { 120.0 };
        let scale =
            || b.context().tensor_from_f64(&[size.log2().floor().clamp(-most, most).exp2()], &[], b.dtype());
        (size > 0.0).then(scale).transpose()
    }
}

/// The greatest size in a vector.
fn largest(vector: &Tensor) -> Result<f64> {
    match vector.numel() {
        0 => Ok(0.0),
        _ => Ok(run(vector, Reduce::new(Reduction::Max, Expr::from(vector).abs(), [0]))?.to_f64()?[0]),
    }
}
