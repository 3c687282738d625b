//! The rows of the benchmark, as a table and as JSON.

use std::{collections::BTreeMap, fmt};

use anyhow::Result;
use kiln::{DType, Session, tune::Figures};
use kiln_launch::Cost;
use serde::{Deserialize, Serialize};

use crate::{
    peers::{NamedCandidate, Peers},
    timing::{Candidate, Timing, time_in_turns},
};

/// What a row measures.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Label {
    /// An operator, or a phase of the model.
    pub op: &'static str,
    /// The shapes and options.
    pub problem: String,
    /// The type of the first input, or of the activations.
    pub dtype: DType,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {} {}", self.op, self.dtype, self.problem))
    }
}

impl Label {
    /// Whether it holds every word of one of the parts of `filter` between commas.
    pub fn matches(&self, filter: &str) -> bool {
        filter.split(',').any(|part| part.split_whitespace().all(|word| self.to_string().contains(word)))
    }
}

/// One measurement.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// What was timed.
    #[serde(flatten)]
    pub label: Label,
    backend: &'static str,
    variant: &'static str,
    /// The median time.
    pub seconds: f64,
    /// The distance between the quartiles, over the median.
    pub spread: f64,
    /// The least operations that it takes.
    pub flops: usize,
    /// The least bytes that it moves.
    pub bytes: usize,
    /// The number of tokens, in a model's rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<usize>,
    /// The iterations of kiln and of its peer, in a solver's rows.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub iterations: BTreeMap<&'static str, usize>,
    /// What else was counted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub counts: BTreeMap<&'static str, u64>,
    /// Each peer's median time.
    pub peers: BTreeMap<&'static str, f64>,
}

impl Row {
    /// A row with no peers yet.
    pub fn new(
        label: Label,
        session: &Session,
        variant: &'static str,
        Cost { flops, bytes }: Cost,
        timing: Timing,
    ) -> Self {
        let (backend, Timing { median: seconds, spread }) = (session.backend(), timing);
        let (iterations, counts, peers) = Default::default();
        Self {
            label,
            backend,
            variant,
            seconds,
            spread,
            flops,
            bytes,
            tokens: None,
            iterations,
            counts,
            peers,
        }
    }

    /// Times `ours` in turns with `peers`.
    pub fn measure<'a>(
        label: Label,
        session: &Session,
        variant: &'static str,
        cost: Cost,
        ours: Candidate<'a>,
        peers: Vec<NamedCandidate<'a>>,
    ) -> Result<Self> {
        let (names, mut candidates): (Vec<_>, Vec<_>) = peers.into_iter().unzip();
        candidates.insert(0, ours);
        let timings = time_in_turns(&mut candidates)?;
        let peers = names.into_iter().zip(timings[1..].iter().map(|timing| timing.median)).collect();
        Ok(Self { peers, ..Self::new(label, session, variant, cost, timings[0]) })
    }

    /// Its fastest peer, and that one's time over kiln's.
    pub fn beside_fastest(&self) -> Option<(&'static str, f64)> {
        let (peer, seconds) = self.peers.iter().min_by(|a, b| a.1.total_cmp(b.1))?;
        Some((peer, seconds / self.seconds))
    }

    /// Its iterations and counts, as text.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let iterations =
            self.iterations.iter().map(|(name, count)| format!("{name} takes {count} iterations"));
        iterations.chain(self.counts.iter().map(|(name, count)| format!("{count} {name}")))
    }

    /// Its line of the table. The rate is that of whichever limit of `roofline` is the nearer.
    pub fn line(&self, roofline: Figures) -> String {
        let (flops, bytes) = (self.flops as f64 / self.seconds, self.bytes as f64 / self.seconds);
        let (compute, memory) = (flops / roofline.flops, bytes / roofline.bytes);
        let share = format!("{:.0}%", compute.max(memory) * 100.0);
        let (rate, share) = match compute > memory {
            true => (format!("{:.1} GFLOP/s", flops / 1e9), share),
            false if self.bytes == 0 => Default::default(),
            false => (format!("{:.1} GB/s   ", bytes / 1e9), share),
        };
        let tokens = self.tokens.map(|tokens| format!("{:.1} tok/s", tokens as f64 / self.seconds));
        let ratios =
            self.peers.iter().map(|(name, seconds)| format!("{:.2}x {name}", seconds / self.seconds));
        let rest = tokens.into_iter().chain(ratios).chain(self.notes()).collect::<Vec<_>>().join(", ");
        let cells = [
            self.variant.to_string(),
            time(self.seconds),
            format!("{:.1}%", self.spread * 100.0),
            rate,
            share,
            rest,
        ];
        columns(&self.label.to_string(), cells.each_ref().map(String::as_str))
    }
}

/// `value`, with three significant digits or as a whole number.
pub fn significant(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).max(0.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

/// `seconds`, in a unit that suits them.
pub fn time(seconds: f64) -> String {
    let (scale, unit) = [(1.0, "s"), (1e3, "ms")]
        .into_iter()
        .find(|(scale, _)| seconds * scale >= 1.0)
        .unwrap_or((1e6, "µs"));
    format!("{} {unit}", significant(seconds * scale))
}

/// What stands above the rows.
pub fn heading(session: &Session, roofline: Figures, peers: &Peers) -> String {
    let (flops, bytes) = (roofline.flops / 1e9, roofline.bytes / 1e9);
    let mut lines = vec![format!(
        "{} on {}: roofline {flops:.0} GFLOP/s, {bytes:.1} GB/s",
        session.backend(),
        session.device().name
    )];
    lines.extend(peers.descriptions());
    lines.extend([
        String::new(),
        columns("", ["variant", "median", "spread", "rate        ", "roofline", "speed beside peers"]),
    ]);
    lines.join("\n")
}

fn columns(label: &str, [variant, median, spread, rate, share, rest]: [&str; 6]) -> String {
    let line = format!("{label:74} {variant:10} {median:>12} {spread:>6} {rate:>15} {share:>8}  {rest}");
    line.trim_end().to_string()
}
