//! `A x = b`, scaled so that `A` and `b` are of about 1. Then no dot product overflows or vanishes.

use kiln_array::{Expr, Map, Reduction};
use kiln_launch::{Result, Tensor};

use super::{
    methods::{DOTS, State},
    scale::{Limits, Measured, divided, fold, gain_exponent},
    script::{Script, like},
};
use crate::Csr;

pub(super) struct System {
    pub a: Csr,
    pub state: State,
    /// The caller's `x` is `2^exponent` times that of the state.
    exponent: i32,
    /// `|b|`.
    norm: f64,
    /// Leaves the true residual in the state.
    verify: Script,
}

/// The solution in the caller's scale.
pub(super) struct Unscaled {
    pub x: Tensor,
    pub residual: f64,
}

impl System {
    /// It starts at `x = 0`. `b` must not be zero. `a` is divided by `2^a_exponent`, or else as `b` suggests.
    pub fn new(a: &Csr, a_exponent: Option<i32>, b: &Measured) -> Result<Self> {
        let (b_exponent, b) = (b.exponent(), &b.scaled(-b.exponent())?);
        let a_exponent = a_exponent.map_or_else(|| gain_exponent(a, b), Ok)?;
        let (a, exponent) = (divided(a, a_exponent)?, b_exponent - a_exponent);
        let ([x, r], dots) = (like(b)?, b.context().tensor_from_f64(&[1.0; DOTS], &[DOTS], b.dtype())?);
        let state = State { x, r, dots };
        let (State { x, r, .. }, square) = (&state, &state.dot(0)?);
        let (mut first, mut verify) = (Script::beside(b), Script::beside(b));
        first.set(x, 0)?;
        first.set(r, b)?;
        first.dot(square, r, r)?;
        verify.product(r, &a, x)?;
        verify.set(r, Expr::from(b) - r)?;
        verify.dot(square, r, r)?;
        let norm = state.dots_after(&mut first)?[0].sqrt();
        Ok(Self { a, state, exponent, norm, verify })
    }

    /// The relative residual that goes with these dot products.
    pub fn residual(&self, dots: &[f64]) -> f64 {
        dots[0].sqrt() / self.norm
    }

    /// Computes the residual anew from `x`.
    pub fn verify(&mut self) -> Result<f64> {
        let dots = self.state.dots_after(&mut self.verify)?;
        Ok(self.residual(&dots))
    }

    fn move_to(&mut self, x: impl Into<Expr>) -> Result<f64> {
        let own = &self.state.x;
        own.context().run(&Map::like(x, own), Some(own), None)?;
        self.verify()
    }

    /// Moves to `guess`, and gives the residual. A guess so far off that `b` is lost in the rounding of its residual
    /// says nothing of the solution, and zero takes its place.
    pub fn start_from(&mut self, guess: &Measured) -> Result<f64> {
        let residual = self.move_to(guess.scaled(-self.exponent)?)?;
        if residual * Limits::of(&self.state.x).epsilon < 1.0 { Ok(residual) } else { self.move_to(0) }
    }

    /// The solution, whose residual is now `residual`, unless it overflows. If it underflows, the state moves to what is
    /// left of it.
    pub fn unscale(&mut self, residual: f64) -> Result<Option<Unscaled>> {
        let own = self.state.x.clone();
        let scaled = Measured::of(&own)?;
        if !(residual.is_finite() && scaled.largest_scaled(self.exponent) <= Limits::of(&own).max) {
            return Ok(None);
        }
        let x = scaled.scaled(self.exponent)?;
        if self.exponent >= 0 {
            return Ok(Some(Unscaled { x, residual }));
        }
        let held = Measured::of(&x)?.scaled(-self.exponent)?;
        let is_exact = fold(&own, Reduction::Max, (Expr::from(&held) - &own).abs())? == 0.0;
        Ok(Some(Unscaled { x, residual: if is_exact { residual } else { self.move_to(held)? } }))
    }
}
