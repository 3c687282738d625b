//! The rows of a language model.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kiln::{DType, Session, Tensor, tune::Timing};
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
pub const TOLERANCE: f64 = 1e-4;

/// The most rounds of the counters' row, and the most time for them.
const COUNTED_ROUNDS: usize = 150;
const COUNTED_BUDGET: Duration = Duration::from_secs(60);

/// A way to use the model. Each starts from an empty cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A prompt, all at once.
    Prefill,
    /// A token at a time, each followed by the choice of the next.
    Decode,
    /// Decoding with the counters on, beside itself without them.
    Counters,
}

impl Phase {
    /// Every phase.
    pub const ALL: [Self; 3] = [Self::Prefill, Self::Decode, Self::Counters];

    /// The label of its row.
    pub fn label(self, model: &str) -> Label {
        let op = match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Counters => "counters",
        };
        Label { op, problem: format!("{model} tokens={}", self.tokens()), dtype: DType::F32 }
    }

    fn tokens(self) -> usize {
        match self {
            Self::Prefill => 512,
            Self::Decode => 64,
            Self::Counters => 8,
        }
    }

    /// The number of tokens that are fed together.
    fn step(self) -> usize {
        match self {
            Self::Prefill => self.tokens(),
            Self::Decode | Self::Counters => 1,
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
        if phase == Phase::Counters {
            return self.counted(label, &mut || run(phase.step()).map(drop));
        }
        let attrs = json!({ "model": self.source.folder(), "tokens": tokens, "step": phase.step() });
        let entrants = peers.enter(&Task { op: label.op, attrs, inputs: Default::default(), expected })?;
        let ours = timing::local(|| run(phase.step()).map(drop), || Ok(self.session.sync()?));
        let mut row = Row::measure(label, &self.session, "default", self.cost(phase), ours, entrants)?;
        row.tokens = Some(tokens.len());
        Ok(row)
    }

    /// Times `run` in many close rounds, since the machine's own noise is far above the cost of counting.
    fn counted(&self, label: Label, run: &mut dyn FnMut() -> Result<()>) -> Result<Row> {
        let mut time = |timing: Option<Timing>| -> Result<f64> {
            let counters = timing.map(|timing| self.session.counters(timing)).transpose()?;
            let start = Instant::now();
            run()?;
            let seconds = start.elapsed().as_secs_f64();
            let report = counters.map(|counters| counters.report()).transpose()?;
            ensure!(report.is_none_or(|report| !report.operators.is_empty()), "nothing was counted");
            Ok(seconds)
        };
        let ways = [Some(Timing::Sampled), None, Some(Timing::Every)];
        let (mut samples, start) = ([const { Vec::new() }; 3], Instant::now());
        for round in (0..COUNTED_ROUNDS).take_while(|&round| round < 3 || start.elapsed() < COUNTED_BUDGET) {
            for way in (0..3).map(|turn| (round + turn) % 3) {
                samples[way].push(time(ways[way])?);
            }
        }
        let ours = timing::Timing::of(samples[0].clone());
        let beside = |way: usize| {
            let ratios = samples[way].iter().zip(&samples[0]).map(|(theirs, ours)| theirs / ours);
            ours.median * timing::Timing::of(ratios.collect()).median
        };
        let mut row = Row::new(label, &self.session, "default", Cost::default(), ours);
        row.peers.extend([("off", beside(1)), ("timing-every-call", beside(2))]);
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
pub fn distance(a: &[f64], b: &[f64]) -> f64 {
    let apart: f64 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (apart / a.iter().map(|a| a * a).sum::<f64>()).sqrt()
}
