//! The recurrences.

use kiln_array::Expr;
use kiln_launch::{Result, Tensor};

use super::{
    Breakdown,
    preconditioner::Inverse,
    script::{Script, like, ratio},
};
use crate::Csr;

/// A Krylov method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Conjugate gradients, for a symmetric positive definite matrix.
    Cg,
    /// BiCGSTAB, for any. It is preconditioned on the right, and starts anew where it would break down.
    Bicgstab,
}

/// What all methods work on.
pub(super) struct State {
    pub x: Tensor,
    /// The residual.
    pub r: Tensor,
    /// The dot products that the host reads, all at once. The first is that of `r` with itself.
    pub dots: Tensor,
}

pub(super) const DOTS: usize = 5;

impl State {
    pub fn dot(&self, at: usize) -> Result<Tensor> {
        self.dots.slice(0, at..at + 1)?.reshape([])
    }

    /// Replays `script`, and reads the dot products.
    pub fn dots_after(&self, script: &mut Script) -> Result<Vec<f64>> {
        script.0.replay()?;
        self.dots.to_f64()
    }
}

impl Method {
    /// The steps that start it from `x`, `r` and the first dot product, and those of an iteration.
    pub(super) fn scripts(self, a: &Csr, inverse: &Inverse, state: &State) -> Result<[Script; 2]> {
        let (mut start, mut step) = (Script::beside(&state.x), Script::beside(&state.x));
        match self {
            Self::Cg => cg(&mut start, &mut step, a, inverse, state)?,
            Self::Bicgstab => bicgstab(&mut start, &mut step, a, inverse, state)?,
        }
        Ok([start, step])
    }

    /// What keeps an iteration that left these dot products from being followed by another.
    pub(super) fn obstacle(self, dots: &[f64]) -> Option<Breakdown> {
        match self {
            _ if dots.iter().any(|dot| !dot.is_finite()) => Some(Breakdown::NotFinite),
            Self::Cg => dots[1..3].iter().any(|&dot| dot <= 0.0).then_some(Breakdown::Indefinite),
            Self::Bicgstab => dots[1..].contains(&0.0).then_some(Breakdown::Orthogonal),
        }
    }
}

fn cg(
    start: &mut Script,
    step: &mut Script,
    a: &Csr,
    inverse: &Inverse,
    state @ State { x, r, .. }: &State,
) -> Result<()> {
    let (square, rho, curvature) = (&state.dot(0)?, &state.dot(1)?, &state.dot(2)?);
    let ([p, q], [alpha, beta]) = (&like(x)?, &like(rho)?);
    start.set(p, 0)?;
    start.set(rho, 1)?;

    let z = inverse.times(step, r)?;
    step.set(beta, rho)?;
    match inverse {
        Inverse::Identity => step.set(alpha, square).and_then(|()| step.set(rho, alpha))?,
        _ => step.dot(rho, r, &z)?,
    }
    step.set(beta, ratio(rho, beta))?;
    step.set(p, z + Expr::from(beta) * p)?;
    step.product(q, a, p)?;
    step.dot(curvature, p, q)?;
    step.set(alpha, ratio(rho, curvature))?;
    step.set(x, Expr::from(alpha) * p + x)?;
    step.set(r, Expr::from(r) - Expr::from(alpha) * q)?;
    step.dot(square, r, r)
}

fn bicgstab(
    start: &mut Script,
    step: &mut Script,
    a: &Csr,
    inverse: &Inverse,
    state @ State { x, r, .. }: &State,
) -> Result<()> {
    let (square, rho, shadow_v, t_r, t_t) =
        (&state.dot(0)?, &state.dot(1)?, &state.dot(2)?, &state.dot(3)?, &state.dot(4)?);
    let ([shadow, p, v, t], [alpha, beta, omega]) = (&like(x)?, &like(rho)?);
    start.set(shadow, r)?;
    [p, v].into_iter().try_for_each(|vector| start.set(vector, 0))?;
    [rho, alpha, omega].into_iter().try_for_each(|scalar| start.set(scalar, 1))?;

    step.set(beta, rho)?;
    step.dot(rho, shadow, r)?;
    step.set(beta, ratio(rho, beta) * ratio(alpha, omega))?;
    step.set(p, (Expr::from(p) - Expr::from(omega) * v) * beta + r)?;
    let y = inverse.stored(step, p)?;
    step.product(v, a, &y)?;
    step.dot(shadow_v, shadow, v)?;
    step.set(alpha, ratio(rho, shadow_v))?;
    step.set(r, Expr::from(r) - Expr::from(alpha) * v)?;
    let z = inverse.stored(step, r)?;
    step.product(t, a, &z)?;
    step.dot(t_r, t, r)?;
    step.dot(t_t, t, t)?;
    step.set(omega, ratio(t_r, t_t))?;
    step.set(x, Expr::from(alpha) * y + Expr::from(omega) * z + x)?;
    step.set(r, Expr::from(r) - Expr::from(omega) * t)?;
    step.dot(square, r, r)
}
