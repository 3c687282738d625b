//! Answering several prompts together. One that ends hands its place and its pages to the next that waits.

use anyhow::{Result, ensure};
use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{Arithmetic, Batch, Model, Sampler, Sampling, penalty::RepetitionPenalty};

/// Why an answer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// With one of the model's stop tokens.
    Stop,
    /// It has as many tokens as were asked for.
    Limit,
    /// The model's context is full.
    Context,
}

/// A new token of an answer.
#[derive(Clone, Copy, Debug)]
pub struct Token {
    /// The number of its prompt.
    pub prompt: usize,
    /// Its id.
    pub id: u32,
    /// Whether it is the last.
    pub end: Option<End>,
}

/// The answers to a list of prompts, as they come.
pub struct Generation<'a> {
    model: &'a Model,
    prompts: &'a [Vec<u32>],
    /// The most tokens in an answer.
    limit: usize,
    seed: u64,
    batch: Batch<'a>,
    penalty: Option<RepetitionPenalty>,
    sampler: Sampler,
    /// What each sequence of the batch is answering.
    answers: Vec<Option<Answer>>,
    /// The number of prompts that have been begun.
    begun: usize,
}

struct Answer {
    prompt: usize,
    last: u32,
    len: usize,
    rng: StdRng,
}

impl<'a> Generation<'a> {
    /// The most prompts that are answered at once.
    pub const WIDTH: usize = 16;

    /// Answers of at most `limit` tokens. Prompt number `i` draws from the seed `seed + i`, whatever runs beside it.
    /// The model's repetition penalty applies before `sampling`.
    pub fn new(
        model: &'a Model,
        prompts: &'a [Vec<u32>],
        limit: usize,
        arithmetic: Arithmetic,
        sampling: Sampling,
        seed: u64,
    ) -> Result<Self> {
        model.config.check_generation()?;
        ensure!(prompts.iter().all(|prompt| !prompt.is_empty()), "a prompt is empty");
        // The last token is never fed back.
        let length =
            |len: usize| len.saturating_add(limit.saturating_sub(1)).min(model.config.context).max(len);
        let mut lengths: Vec<_> = prompts.iter().map(|prompt| length(prompt.len())).collect();
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.truncate(Self::WIDTH);
        let (batch, sampler) = (
            Batch::new(model, &lengths, arithmetic)?,
            Sampler::new(&model.session, sampling, lengths.len())?,
        );
        let (answers, begun) =
            (lengths.iter().map(|_| None).collect(), if limit == 0 { prompts.len() } else { 0 });
        let penalty = RepetitionPenalty::of(model, lengths.len())?;
        Ok(Self { model, prompts, limit, seed, batch, penalty, sampler, answers, begun })
    }

    /// Begins the next prompt if there is room, and else takes all answers a token further. It gives no tokens once all
    /// have ended.
    pub fn advance(&mut self) -> Result<Vec<Token>> {
        let vacant = self.answers.iter().position(Option::is_none);
        let (sequences, logits) = if let Some((sequence, prompt)) = vacant.zip(self.prompts.get(self.begun)) {
            let logits = self.batch.feed(sequence, prompt)?;
            if let Some(penalty) = &self.penalty {
                penalty.begin(sequence, prompt)?;
            }
            let rng = StdRng::seed_from_u64(self.seed.wrapping_add(self.begun as u64));
            self.answers[sequence] = Some(Answer { prompt: self.begun, last: 0, len: 0, rng });
            self.begun += 1;
            (vec![sequence], logits)
        } else {
            let running =
                self.answers.iter().enumerate().filter_map(|(at, answer)| Some((at, answer.as_ref()?.last)));
            let running: Vec<_> = running.collect();
            if running.is_empty() {
                return Ok(Vec::new());
            }
            if let Some(penalty) = &self.penalty {
                running.iter().try_for_each(|&(sequence, token)| penalty.push(sequence, token))?;
            }
            (running.iter().map(|(sequence, _)| *sequence).collect(), self.batch.step(&running)?)
        };
        if let Some(penalty) = &self.penalty {
            penalty.apply(&logits, &sequences)?;
        }
        let draw =
            |row: usize| self.answers[sequences[row]].as_mut().map_or(0.0, |answer| answer.rng.random());
        let ids = self.sampler.pick(&logits, draw)?;
        // Ranks may round a near tie differently, and have other seeds.
        let ids = self.model.broadcast(ids)?;
        Ok(sequences.into_iter().zip(ids).filter_map(|(sequence, id)| self.add(sequence, id)).collect())
    }

    fn add(&mut self, sequence: usize, id: u32) -> Option<Token> {
        let (answer, config) = (self.answers[sequence].as_mut()?, &self.model.config);
        (answer.last, answer.len) = (id, answer.len + 1);
        let ends = [
            (config.stops.contains(&id), End::Stop),
            (answer.len == self.limit, End::Limit),
            (self.prompts[answer.prompt].len() + answer.len > config.context, End::Context),
        ];
        let token = Token {
            prompt: answer.prompt,
            id,
            end: ends.into_iter().find_map(|(holds, end)| holds.then_some(end)),
        };
        if token.end.is_some() {
            self.answers[sequence] = None;
            self.batch.clear(sequence);
        }
        Some(token)
    }
}
