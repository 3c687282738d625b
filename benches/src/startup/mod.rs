//! The rows on starting up: a new process with an empty cache, and a second one with what the first left there.

mod work;

use std::process::Command;

use anyhow::Result;
use kiln::{DType, Session};
use kiln_launch::Cost;
use serde::Deserialize;
use serde_json::json;
use work::{CONVOLUTIONS, DECODED_TOKENS, EXPRESSIONS, ORDER_VARIABLE, Order, PROMPT_TOKENS, Report};
pub use work::{Work, serve};

use crate::{
    child,
    encoder::{self, Load},
    model::fetch,
    peers::Peers,
    report::{Label, Row},
    timing::Timing,
};

/// A peer's times with a newly loaded model, in a process that has its libraries already.
#[derive(Deserialize)]
struct PeerStart {
    first_result: f64,
    first_pass: f64,
}

impl Work {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Encoder, Self::Generate, Self::Convolutions, Self::Expressions];

    /// What the labels of its rows start with.
    pub fn label(self, model: &str) -> Label {
        let problem = match self {
            Self::Encoder => return encoder::label("requests=40 startup"),
            Self::Generate => format!("{model} tokens={PROMPT_TOKENS}+{DECODED_TOKENS}"),
            Self::Convolutions => format!("convolutions={CONVOLUTIONS}"),
            Self::Expressions => format!("expressions={EXPRESSIONS}"),
        };
        Label { op: "startup", problem, dtype: DType::F32 }
    }

    /// The pairs of processes whose medians are taken.
    fn rounds(self) -> usize {
        if self == Self::Expressions { 1 } else { 3 }
    }

    /// Its rows.
    pub fn measure(self, session: &Session, model: &str, peers: &Peers) -> Result<Vec<Row>> {
        // The processes get a local path, as the peer does, so that no request to the hub is timed.
        let path = match self {
            Self::Generate => fetch(model)?.path().display().to_string(),
            _ => model.to_string(),
        };
        let order = Order { work: self, backend: session.backend().into(), model: path.clone() };
        let order = serde_json::to_string(&order)?;
        let (mut empty, mut warm, mut starts) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..self.rounds() {
            let folder = tempfile::tempdir()?;
            for reports in [&mut empty, &mut warm] {
                let mut program = Command::new(std::env::current_exe()?);
                program.env(ORDER_VARIABLE, &order).env("KILN_CACHE_DIR", folder.path());
                program.env_remove("KILN_KERNEL_CACHE_MB").env_remove("KILN_TUNE");
                reports.push(child::report::<Report>(&mut program)?);
            }
            if self == Self::Encoder && !peers.is_empty() {
                let attrs = encoder::attrs(&Load::Service.requests())?;
                starts.extend(peers.ask_all::<PeerStart>("encoder_start", attrs)?);
            }
            if self == Self::Generate && !peers.is_empty() {
                let prompt = Vec::from_iter(1..=PROMPT_TOKENS);
                let attrs = json!({ "model": path, "prompt": prompt, "decoded": DECODED_TOKENS });
                starts.extend(peers.ask_all::<PeerStart>("generate_start", attrs)?);
            }
        }
        let beside = |row: &mut Row, seconds: fn(&PeerStart) -> f64| {
            for (name, _) in &starts {
                let own = starts.iter().filter(|(other, _)| other == name).map(|(_, start)| seconds(start));
                row.peers.insert(name, Timing::of(own.collect()).median);
            }
        };
        let mut rows = Vec::new();
        for (cache, reports) in [("empty", &empty), ("warm", &warm)] {
            let row = |what: &str, seconds: &dyn Fn(&Report) -> f64| {
                let mut label = self.label(model);
                label.problem += &format!(" cache={cache} {what}");
                Row::new(
                    label,
                    session,
                    "default",
                    Cost::default(),
                    Timing::of(reports.iter().map(seconds).collect()),
                )
            };
            if matches!(self, Self::Encoder | Self::Generate) {
                rows.push(row("first-result", &|report| report.first_result));
                rows.last_mut().into_iter().for_each(|row| beside(row, |start| start.first_result));
            }
            rows.push(row("first-pass", &|report| report.passes[0].iter().sum()));
            rows.last_mut().into_iter().for_each(|row| beside(row, |start| start.first_pass));
            // Only the CPU's kernels are counted.
            if session.backend() == "cpu" {
                let (mut wait, most) = (row("kernel-wait", &|report| report.wait), reports.iter());
                wait.counts
                    .extend(most.clone().map(|report| report.compiles).max().map(|most| ("compiles", most)));
                let growth =
                    most.filter_map(|report| report.growth).max().filter(|_| self == Self::Expressions);
                wait.counts.extend(growth.map(|bytes| ("MB-grown", bytes / 1_000_000)));
                rows.push(wait);
            }
            if (self, cache) == (Self::Encoder, "warm") {
                let (at, repeated) = worst_first_request(reports);
                let mut worst = row("worst-first-request", &|report| report.passes[0][at]);
                worst.peers.insert("repeated", repeated);
                rows.push(worst);
            }
        }
        Ok(rows)
    }
}

/// The request whose first time is the greatest multiple of its repeated time, and that repeated time.
fn worst_first_request(reports: &[Report]) -> (usize, f64) {
    let median = |at: usize, passes: fn(&Report) -> &[Vec<f64>]| {
        Timing::of(reports.iter().flat_map(passes).map(|pass| pass[at]).collect()).median
    };
    let times = |at| (at, median(at, |report| &report.passes[..1]), median(at, |report| &report.passes[1..]));
    let worst = (0..reports[0].passes[0].len()).map(times).max_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2)));
    worst.map(|(at, _, repeated)| (at, repeated)).unwrap_or_default()
}
