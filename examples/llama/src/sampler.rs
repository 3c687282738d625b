//! The choice of the next token.

use anyhow::{Result, anyhow, ensure};
use kiln::{DType, Session, Tensor, ops::Sample};

/// How tokens are drawn. The default takes the likeliest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// What the logits are divided by; zero takes the greatest.
    pub temperature: f32,
    /// Only so many of the likeliest tokens are kept...
    pub top_k: usize,
    /// ...and of those the fewest that have this share of their probability.
    pub top_p: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: usize::MAX, top_p: 1.0 }
    }
}

impl Sampling {
    /// Requires its settings to make sense.
    pub fn check(self) -> Result<()> {
        let Self { temperature, top_k, top_p } = self;
        ensure!(
            (0.0..=1e6).contains(&temperature),
            "the temperature is {temperature}, but must be from 0 to 1e6"
        );
        ensure!(top_k > 0, "top-k is 0, but must keep a token");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p is {top_p}, but must be above 0 and at most 1");
        Ok(())
    }
}

/// Picks tokens from logits, on the device.
pub struct Sampler {
    session: Session,
    sampling: Sampling,
    uniform: Tensor,
    tokens: Tensor,
}

impl Sampler {
    /// A sampler for up to `rows` rows of logits at once.
    pub fn new(session: &Session, sampling: Sampling, rows: usize) -> Result<Self> {
        sampling.check()?;
        let (uniform, tokens) = (session.empty([rows], DType::F32)?, session.empty([rows], DType::I32)?);
        Ok(Self { session: session.clone(), sampling, uniform, tokens })
    }

    /// A token for each row of `logits`. `draw` gives a row's random number, from 0 up to 1. Logits that are NaN or
    /// infinite are an error.
    pub fn pick(&mut self, logits: &Tensor, draw: impl FnMut(usize) -> f32) -> Result<Vec<u32>> {
        let (Sampling { temperature, top_k, top_p }, rows) =
            (self.sampling, 0..*logits.shape().first().unwrap_or(&0));
        let (tokens, mut sample) = (self.tokens.slice(0, rows.clone())?, Sample::greedy(logits));
        if temperature > 0.0 {
            let mut draws: Vec<_> = rows.clone().map(draw).collect();
            draws.resize(self.uniform.numel(), 0.0);
            self.uniform.write(&draws)?;
            sample =
                Sample::new(logits, &self.uniform.slice(0, rows)?, temperature).top_k(top_k).top_p(top_p);
        }
        self.session.run_into(&sample, &tokens)?;
        let spoilt = |_| {
            anyhow!(
                "the model gives NaN or infinite logits: its weights are damaged, or its activations overflow a half type; try `--dtype f32`"
            )
        };
        tokens.to_vec::<i32>()?.into_iter().map(|token| token.try_into().map_err(spoilt)).collect()
    }
}
