//! The choice of the next token.

use anyhow::{Result, ensure};
use kiln::{Session, Tensor};
use rand::{Rng, SeedableRng, distr::Open01, rngs::StdRng};

/// Picks tokens from logits, on the device.
pub struct Sampler {
    session: Session,
    temperature: f32,
    rng: StdRng,
}

impl Sampler {
    /// A sampler that draws from `softmax(logits / temperature)`, or at zero takes the greatest.
    /// Without a `seed`, each sampler draws differently.
    pub fn new(session: &Session, temperature: f32, seed: Option<u64>) -> Result<Self> {
        ensure!(
            (0.0..=1e6).contains(&temperature),
            "the temperature is {temperature}, but must be from 0 to 1e6"
        );
        let rng = seed.map_or_else(StdRng::from_os_rng, StdRng::seed_from_u64);
        Ok(Self { session: session.clone(), temperature, rng })
    }

    /// The next token. Logits that are NaN or infinite are an error.
    pub fn pick(&mut self, logits: &Tensor) -> Result<u32> {
        let scores = if self.temperature == 0.0 { logits.clone() } else { self.perturb(logits)? };
        let token = self.session.argmax(&scores, 0)?.to_vec::<i32>()?[0] as usize;
        // NaN counts as the greatest, so one anywhere shows here.
        let best = scores.slice(0, token..token + 1)?.to_vec::<f32>()?[0];
        ensure!(
            best.is_finite(),
            "the model gives a logit of {best}: its weights are damaged, or its activations overflow their type"
        );
        Ok(token as u32)
    }

    /// Adds Gumbel noise, after which the greatest logit is a draw from their softmax.
    fn perturb(&mut self, logits: &Tensor) -> Result<Tensor> {
        let uniform = (&mut self.rng).sample_iter::<f64, _>(Open01).take(logits.numel());
        let noise: Vec<f32> = uniform.map(|value| -(-value.ln()).ln() as f32 * self.temperature).collect();
        Ok(self.session.add(logits, &self.session.tensor(&noise, logits.shape())?)?)
    }
}
