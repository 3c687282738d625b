//! A mixture of experts in the forward pass. Its routing stays on the device.

use kiln::{
    DType, Recording, Result, Session, Tensor,
    ops::{Cast, Expr, Linear, Reduce, Reduction, Softmax, Sort, Weight},
};

use crate::config::Mixture;

/// The memory that the mixtures work in.
pub(crate) struct Buffers {
    normalizes: bool,
    /// [token, feature] in `f32`, for the router.
    widened: Tensor,
    /// [token, expert].
    logits: Tensor,
    probabilities: Tensor,
    /// [token, chosen].
    best: Tensor,
    weights: Tensor,
    pub experts: Tensor,
    /// [token, chosen, feature].
    pub gated: Tensor,
    pub results: Tensor,
}

impl Buffers {
    pub fn new(
        session: &Session,
        mixture: &Mixture,
        [tokens, hidden]: [usize; 2],
        dtype: DType,
    ) -> Result<Self> {
        let (&Mixture { experts, chosen, intermediate, normalizes, .. }, wide) =
            (mixture, |width| session.empty([tokens, width], DType::F32));
        Ok(Self {
            normalizes,
            widened: wide(hidden)?,
            logits: wide(experts)?,
            probabilities: wide(experts)?,
            best: wide(chosen)?,
            weights: wide(chosen)?,
            experts: session.empty([tokens, chosen], DType::I32)?,
            gated: session.empty([tokens, chosen, intermediate], dtype)?,
            results: session.empty([tokens, chosen, hidden], dtype)?,
        })
    }

    /// Those of the first `count` tokens.
    pub fn first(&self, count: usize) -> Result<Self> {
        let cut = |all: &Tensor| all.slice(0, 0..count);
        Ok(Self {
            normalizes: self.normalizes,
            widened: cut(&self.widened)?,
            logits: cut(&self.logits)?,
            probabilities: cut(&self.probabilities)?,
            best: cut(&self.best)?,
            weights: cut(&self.weights)?,
            experts: cut(&self.experts)?,
            gated: cut(&self.gated)?,
            results: cut(&self.results)?,
        })
    }

    /// Chooses the experts of each row of `x`, and their weights. That is in `f32`, since rounding could change the choice.
    pub fn route<'a>(
        &'a self,
        recording: &mut Recording,
        mut x: &'a Tensor,
        norm: &Tensor,
        eps: f32,
        router: &Weight,
    ) -> Result<()> {
        if x.dtype() != DType::F32 {
            recording.push(Cast::new(x, DType::F32), &self.widened)?;
            x = &self.widened;
        }
        recording.push(Linear::new(x, router).rms_norm(norm, eps), &self.logits)?;
        let top = |scores| Sort::top(scores, self.experts.shape()[1], -1);
        if self.normalizes {
            recording.push_all(top(&self.logits), &[&self.best, &self.experts])?;
            recording.push(Softmax::new(&self.best, -1), &self.weights)
        } else {
            recording.push(Softmax::new(&self.logits, -1), &self.probabilities)?;
            recording.push_all(top(&self.probabilities), &[&self.weights, &self.experts])
        }
    }

    /// The weighted sum of each token's results.
    pub fn mix(&self) -> Result<Reduce> {
        let terms = Expr::from(&self.results) * self.weights.unsqueeze(-1)?;
        Ok(Reduce::new(Reduction::Sum, terms, [1]).dtype(self.results.dtype()))
    }
}
