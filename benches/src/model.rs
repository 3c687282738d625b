//! The rows of a language model.

use anyhow::{Result, ensure};
use kiln::{DType, Session, Tensor};
use kiln_launch::Cost;
use kiln_llama::{Config, Model, Sampler, Sequence, Source, Text};
use serde_json::json;

use crate::{
    peers::{Peers, Task},
    report::{Label, Row},
    timing,
};

const PASSAGE: &str = "A kiln is an oven for clay. The potter stacks it in the morning, feeds the fire all \
    day, and leaves it shut for two nights, because a pot that cools too fast will crack. ";

/// The most by which the logits of two ways through the model may differ, relative to their length.
const TOLERANCE: f64 = 1e-4;

/// A way to use the model. Each starts from an empty cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A prompt, all at once.
    Prefill,
    /// A token at a time, each followed by the choice of the next.
    Decode,
}

impl Phase {
    /// Every phase.
    pub const ALL: [Self; 2] = [Self::Prefill, Self::Decode];

    /// The label of its row.
    pub fn label(self, model: &str) -> Label {
        let op = match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        };
        Label { op, problem: format!("{model} tokens={}", self.tokens()), dtype: DType::F32 }
    }

    fn tokens(self) -> usize {
        match self {
            Self::Prefill => 512,
            Self::Decode => 64,
        }
    }

    /// The number of tokens that are fed together.
    fn step(self) -> usize {
        match self {
            Self::Prefill => self.tokens(),
            Self::Decode => 1,
        }
    }
}

/// A loaded model, and the text that it is fed.
pub struct Subject {
    session: Session,
    name: String,
    source: Source,
    model: Model,
    passage: Vec<u32>,
}

impl Subject {
    /// Loads the model `name`.
    pub fn load(session: &Session, name: &str) -> Result<Self> {
        let source = Source::open(name)?;
        let passage = Text::read(&source)?.encode(PASSAGE)?;
        let model = Model::load(session, &source, Config::read(&source)?)?;
        Ok(Self { session: session.clone(), name: name.into(), source, model, passage })
    }

    /// Checks `phase`, and then times it. Every contestant is fed the same tokens, whatever it picks.
    pub fn measure(&self, phase: Phase, peers: &Peers) -> Result<Row> {
        let tokens: Vec<u32> = self.passage.iter().copied().cycle().take(phase.tokens()).collect();
        let mut sequence = Sequence::new(&self.model, tokens.len(), DType::F32)?;
        let mut sampler = Sampler::new(&self.session, 0.0, None)?;
        let mut run = |step: usize| -> Result<Tensor> {
            sequence.truncate(0);
            let mut logits = sequence.feed(&tokens[..step])?;
            for piece in tokens[step..].chunks(step) {
                sampler.pick(&logits)?;
                logits = sequence.feed(piece)?;
            }
            sampler.pick(&logits)?;
            Ok(logits)
        };
        // All but the last token and then that one: this goes through both kinds of kernel.
        let (expected, other) = (run(phase.step())?, run(tokens.len() - 1)?);
        let distance = distance(&expected.to_f64()?, &other.to_f64()?);
        ensure!(
            distance <= TOLERANCE,
            "the result is wrong: the logits move by {distance:e} with the way that tokens are fed"
        );

        let label = phase.label(&self.name);
        let attrs = json!({ "model": self.source.folder(), "tokens": tokens, "step": phase.step() });
        let entrants = peers.enter(&Task { op: label.op, attrs, inputs: Default::default(), expected })?;
        let ours = timing::local(|| run(phase.step()).map(drop), || Ok(self.session.sync()?));
        let mut row = Row::measure(label, &self.session, "default", self.cost(phase), ours, entrants)?;
        row.tokens = Some(tokens.len());
        Ok(row)
    }

    /// The cost of the linear layers, which is nearly all.
    fn cost(&self, phase: Phase) -> Cost {
        let (size, steps) = (self.model.size(), phase.tokens() / phase.step());
        Cost {
            flops: 2 * (phase.tokens() * size.layer_weights + steps * size.head_weights),
            bytes: steps * size.bytes,
        }
    }
}

/// The distance between two vectors, relative to the length of the first.
fn distance(a: &[f64], b: &[f64]) -> f64 {
    let apart: f64 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (apart / a.iter().map(|a| a * a).sum::<f64>()).sqrt()
}
