//! The rows of a language model.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kiln::{
    DType, Session, Tensor,
    ops::{Precision, Quantization},
    tune::Timing,
};
use kiln_launch::Cost;
use kiln_llama::{Arithmetic, Batch, Config, Generation, Model, Quantize, Sampler, Sampling, Source, Text};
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
/// The same where activations are rounded to int8: the least difference can turn a rounding the other way.
const ROUNDED_TOLERANCE: f64 = 0.1;

/// The most rounds of the counters' row, and the most time for them.
const COUNTED_ROUNDS: usize = 150;
const COUNTED_BUDGET: Duration = Duration::from_secs(60);

/// A way to use the model. Each starts from an empty cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// A prompt, all at once.
    Prefill,
    /// A token at a time, each followed by the choice of the next.
    Decode,
    /// Decoding while a busy thread for each core competes, beside itself with none.
    Contended,
    /// Decoding many sequences together, beside itself with one after another.
    Together,
    /// Decoding with the counters on, beside itself without them.
    Counters,
}

/// A phase, with the weights and the precision that it runs in.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    phase: Phase,
    /// What the checkpoint is turned into.
    pub quantize: Option<Quantize>,
    precision: Precision,
}

impl Trial {
    /// Decoding with int8 activations, on the weights as they are stored.
    pub(crate) const REDUCED_DECODE: Self =
        Self { phase: Phase::Decode, quantize: None, precision: Precision::Reduced };

    /// All of them. Those that need the same weights are together.
    pub fn all() -> impl Iterator<Item = Self> {
        let plain = [Phase::Prefill, Phase::Decode, Phase::Contended, Phase::Together, Phase::Counters];
        let quantized = [Quantize::Q8_0, Quantize::Q4_0].into_iter().flat_map(|format| {
            let at =
                |precision| [Phase::Prefill, Phase::Decode].map(|phase| (phase, Some(format), precision));
            [Precision::Full, Precision::Reduced]
                .into_iter()
                .flat_map(at)
                .chain([(Phase::Together, Some(format), Precision::Reduced)])
                .collect::<Vec<_>>()
        });
        let all = plain.map(|phase| (phase, None, Precision::Full)).into_iter().chain(quantized);
        all.map(|(phase, quantize, precision)| Self { phase, quantize, precision })
    }

    /// The label of its row.
    pub fn label(self, model: &str) -> Label {
        let op = match self.phase {
            Phase::Prefill => "prefill",
            Phase::Decode => "decode",
            Phase::Contended => "contended",
            Phase::Together => "together",
            Phase::Counters => "counters",
        };
        let weights = self.quantize.map_or("stored".into(), |quantize| quantize.format().to_string());
        let precision = if self.precision == Precision::Full { "" } else { " precision=reduced" };
        Label {
            op,
            problem: format!("{model} tokens={} weights={weights}{precision}", self.phase.tokens()),
            dtype: DType::F32,
        }
    }

    fn arithmetic(self) -> Arithmetic {
        Arithmetic { dtype: DType::F32, precision: self.precision }
    }

    fn check(self, a: &Tensor, b: &Tensor) -> Result<()> {
        let distance = distance(&a.to_f64()?, &b.to_f64()?);
        let tolerance = if self.precision == Precision::Full { TOLERANCE } else { ROUNDED_TOLERANCE };
        ensure!(
            distance <= tolerance,
            "the result is wrong: the logits move by {distance:e} with the way that tokens are fed"
        );
        Ok(())
    }
}

impl Phase {
    /// The number of tokens in a sequence.
    fn tokens(self) -> usize {
        match self {
            Self::Prefill => 512,
            Self::Decode | Self::Contended => 64,
            Self::Together => 32,
            Self::Counters => 8,
        }
    }

    /// The number of them that are fed together.
    fn step(self) -> usize {
        if self == Self::Prefill { self.tokens() } else { 1 }
    }

    fn sequences(self) -> usize {
        if self == Self::Together { Generation::WIDTH } else { 1 }
    }
}

/// Opens the model `name`, with every file that a peer needs in its folder. Reading a hub's files downloads them.
pub fn fetch(name: &str) -> Result<Source> {
    let source = Source::open(name)?;
    drop((Config::read(&source)?, Text::read(&source)?, source.checkpoint()?));
    Ok(source)
}

/// A loaded model, and the text that it is fed.
pub struct Subject {
    session: Session,
    name: String,
    source: Source,
    model: Model,
    passage: Vec<u32>,
    /// That of its matrices, if they are quantized in its file.
    format: Option<Quantization>,
}

impl Subject {
    /// Loads the model `name`.
    pub fn load(session: &Session, name: &str, quantize: Option<Quantize>) -> Result<Self> {
        let source = Source::open(name)?;
        let passage = Text::read(&source)?.encode(PASSAGE)?;
        let model = Model::load(session, &source, Config::read(&source)?, quantize)?;
        Ok(Self { session: session.clone(), name: name.into(), source, model, passage, format: None })
    }

    /// Loads the file of a model that has no tokenizer.
    pub(crate) fn without_text(session: &Session, file: &str, format: Quantization) -> Result<Self> {
        let source = Source::open(file)?;
        let model = Model::load(session, &source, Config::read(&source)?, None)?;
        Ok(Self {
            session: session.clone(),
            name: file.into(),
            source,
            model,
            passage: (100..200).collect(),
            format: Some(format),
        })
    }

    /// What feeds `sequences` sequences so many tokens at a time, picks after each, and gives the first's last logits.
    /// Sequence `i` starts at token `i` of the passage, whatever is picked.
    fn feeder(&self, trial: Trial, sequences: usize) -> Result<impl FnMut(usize) -> Result<Tensor>> {
        let tokens = self.tokens(trial.phase.tokens() + sequences - 1);
        let mut batch = Batch::new(&self.model, &vec![trial.phase.tokens(); sequences], trial.arithmetic())?;
        let mut sampler = Sampler::new(&self.session, Sampling::default(), sequences)?;
        Ok(move |step: usize| {
            (0..sequences).for_each(|sequence| batch.clear(sequence));
            let mut first = 0;
            loop {
                let end = (first + step).min(trial.phase.tokens());
                let logits = match sequences {
                    1 => batch.feed(0, &tokens[first..end])?,
                    _ => batch
                        .step(&(0..sequences).zip(tokens[first..].iter().copied()).collect::<Vec<_>>())?,
                };
                sampler.pick(&logits, |_| 0.0)?;
                first = end;
                if end == trial.phase.tokens() {
                    return Ok(logits.slice(0, 0..1)?);
                }
            }
        })
    }

    fn tokens(&self, count: usize) -> Vec<u32> {
        self.passage.iter().copied().cycle().take(count).collect()
    }

    /// Checks `trial`, and then times it.
    pub fn measure(&self, trial: Trial, peers: &Peers) -> Result<Row> {
        let (phase, label) = (trial.phase, trial.label(&self.name));
        let (mut run, mut alone) = (self.feeder(trial, phase.sequences())?, self.feeder(trial, 1)?);
        // All but the last token and then that one: this goes through both kinds of kernel.
        let expected = run(phase.step())?;
        trial.check(&expected, &alone(phase.tokens() - 1)?)?;
        if phase == Phase::Counters {
            return self.counted(label, &mut || run(1).map(drop));
        }
        let finish = || Ok(self.session.sync()?);
        let mut spare = self.feeder(trial, 1)?;
        let mut rivals = if phase == Phase::Together {
            // Each sequence takes as long as the first.
            let mut one = timing::local(|| alone(1).map(drop), finish);
            let all: timing::Candidate = Box::new(move |calls| Ok(one(calls)? * phase.sequences() as f64));
            vec![("one-by-one", all)]
        } else {
            let (tokens, quantize) =
                (self.tokens(phase.tokens()), trial.quantize.map(Quantize::format).or(self.format));
            let attrs = json!({ "model": self.source.path(), "tokens": tokens, "step": phase.step(), "quantize": quantize });
            let op = if phase == Phase::Prefill { "prefill" } else { "decode" };
            peers.enter(&Task { op, attrs, inputs: Default::default(), expected })?
        };
        let mut ours = timing::local(|| run(phase.step()).map(drop), finish);
        if phase == Phase::Contended {
            ours = timing::contended(ours);
            rivals = rivals.into_iter().map(|(name, peer)| (name, timing::contended(peer))).collect();
            rivals.push(("uncontended", timing::local(|| spare(1).map(drop), finish)));
        }
        let mut row = Row::measure(label, &self.session, "default", self.cost(phase), ours, rivals)?;
        row.tokens = Some(phase.tokens() * phase.sequences());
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
            flops: 2 * phase.sequences() * (phase.tokens() * size.layer_weights + steps * size.head_weights),
            bytes: steps * size.bytes,
        }
    }
}

/// The distance between two vectors, relative to the length of the first.
pub fn distance(a: &[f64], b: &[f64]) -> f64 {
    let apart: f64 = a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum();
    (apart / a.iter().map(|a| a * a).sum::<f64>()).sqrt()
}
