//! The repetition penalty, as in transformers: the logit of each token in the prompt or the answer so far is divided
//! by the penalty, or multiplied if it is negative.

use kiln::{
    DType, Result, Session, Tensor,
    ops::{Expr, Map},
};

use crate::Model;

/// A model's repetition penalty, and the tokens that it falls on in each sequence of a batch.
pub(crate) struct RepetitionPenalty {
    session: Session,
    penalty: f32,
    /// For each sequence, [1, token] with 1 where the sequence has the token.
    seen: Vec<Tensor>,
}

impl RepetitionPenalty {
    /// That of `model`, unless it has none.
    pub fn of(model: &Model, sequences: usize) -> Result<Option<Self>> {
        let (session, penalty) = (model.session.clone(), model.config.repetition_penalty);
        if penalty == 1.0 {
            return Ok(None);
        }
        let mask = |_| session.empty([1, model.config.vocabulary], DType::F32);
        let seen = (0..sequences).map(mask).collect::<Result<_>>()?;
        Ok(Some(Self { session, penalty, seen }))
    }

    /// Starts a sequence anew with `prompt`, whose tokens must be in the vocabulary.
    pub fn begin(&self, sequence: usize, prompt: &[u32]) -> Result<()> {
        let mut mask = vec![0f32; self.seen[sequence].numel()];
        prompt.iter().for_each(|&token| mask[token as usize] = 1.0);
        self.seen[sequence].write(&mask)
    }

    /// Appends a token to a sequence.
    pub fn push(&self, sequence: usize, token: u32) -> Result<()> {
        let seen = &self.seen[sequence];
        self.session.run_into(&Map::like(Expr::position().eq(f64::from(token)).select(1.0, seen), seen), seen)
    }

    /// Penalizes `logits` in place. They have a row for each of `sequences`.
    pub fn apply(&self, logits: &Tensor, sequences: &[usize]) -> Result<()> {
        sequences.iter().enumerate().try_for_each(|(row, &sequence)| {
            let row = logits.slice(0, row..row + 1)?;
            let logit = Expr::from(&row);
            let penalized = logit.lt(0.0).select(&logit * self.penalty, &logit / self.penalty);
            self.session.run_into(&Map::new(Expr::from(&self.seen[sequence]).select(penalized, logit)), &row)
        })
    }
}
