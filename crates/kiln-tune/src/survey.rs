//! The choice of a device.

use std::{cell::OnceCell, fmt};

use kiln_launch::{Context, Error, Result, catch_panic};
use serde::Serialize;

use crate::{Cache, Figures, Identity, Workload};

/// A device is preferred to an earlier one only if it takes less than this share of the time. One GPU
/// measures much the same through two backends, and the earlier has the better kernels.
const CLEAR_LEAD: f64 = 0.8;

/// A device that could be opened.
#[doc(hidden)]
pub struct Candidate<'a> {
    /// What it is.
    pub identity: Identity,
    /// Whether it is a program that imitates a GPU. Its figures flatter it, so it is the last resort.
    pub software: bool,
    /// Opens it.
    pub open: Box<dyn Fn() -> Result<Context> + 'a>,
}

/// How much a survey finds out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Depth {
    /// It takes the first device that passes, and measures nothing.
    First,
    /// It finds out what the choice needs, unless the cache knows.
    Choice,
    /// It finds every device's figures, unless the cache knows.
    All,
    /// It tests and measures every device anew.
    Afresh,
}

/// What a survey found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// Every device, in the order of preference.
    pub devices: Vec<Finding>,
    /// The backends that gave no device, each with the reason.
    pub absent: Vec<(String, String)>,
    /// The place of the chosen one among `devices`.
    pub choice: Option<usize>,
    /// Why that one, or why none.
    pub reason: String,
}

/// What a survey found about one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is.
    #[serde(flatten)]
    pub identity: Identity,
    /// Whether it is a program that imitates a GPU.
    pub software: bool,
    /// Its limits, if they were needed.
    pub figures: Option<Figures>,
    /// The least time that those allow for the workload.
    pub seconds: Option<f64>,
    /// Why it cannot be used.
    pub dropped: Option<String>,
}

/// Chooses among `candidates`, which are in the order of preference, and opens the choice. A device that
/// `self_test` fails on is dropped. The error is a fault in `workload`.
#[doc(hidden)]
pub fn survey(
    candidates: &[Candidate],
    self_test: fn(&Context) -> Result<()>,
    workload: &Workload,
    cache: &Cache,
    depth: Depth,
) -> Result<(Survey, Option<Context>)> {
    let _span = tracing::info_span!("survey").entered();
    let mut rivals: Vec<_> = candidates.iter().map(Rival::new).collect();
    let everything = matches!(depth, Depth::All | Depth::Afresh);
    let (mut chosen, mut reason) = (None, "no device is usable".to_string());
    for software in [false, true] {
        if chosen.is_some() && !everything {
            break;
        }
        let tier: Vec<_> = (0..rivals.len()).filter(|&at| candidates[at].software == software).collect();
        let differ = tier.iter().any(|&at| candidates[at].identity != candidates[tier[0]].identity);
        let measure = everything || differ && depth == Depth::Choice;
        for &at in &tier {
            match rivals[at].assess(self_test, workload, cache, measure, depth) {
                Err(error @ (Error::Shape { .. } | Error::DType { .. } | Error::Argument { .. })) => {
                    return Err(error);
                }
                Err(error) => rivals[at].finding.dropped = Some(error.to_string()),
                Ok(()) if measure => {}
                // With nothing to compare, the first that opens is taken.
                Ok(()) if rivals[at].try_open().is_some() => break,
                Ok(()) => {}
            }
        }
        while let (None, Some((at, why))) = (&chosen, pick(&rivals, &tier)) {
            (chosen, reason) =
                rivals[at].try_open().map_or((None, reason), |context| (Some((at, context)), why));
        }
    }
    let (choice, context) = chosen.unzip();
    let devices = rivals.into_iter().map(|rival| rival.finding).collect();
    Ok((Survey { devices, absent: Vec::new(), choice, reason }, context))
}

struct Rival<'a> {
    candidate: &'a Candidate<'a>,
    context: OnceCell<Result<Context>>,
    finding: Finding,
}

impl<'a> Rival<'a> {
    fn new(candidate: &'a Candidate<'a>) -> Self {
        let (identity, software) = (candidate.identity.clone(), candidate.software);
        let finding = Finding { identity, software, figures: None, seconds: None, dropped: None };
        Self { candidate, context: OnceCell::new(), finding }
    }

    fn open(&self) -> Result<Context> {
        self.context.get_or_init(&self.candidate.open).clone()
    }

    /// Opens it, or drops it.
    fn try_open(&mut self) -> Option<Context> {
        self.open().map_err(|error| self.finding.dropped = Some(error.to_string())).ok()
    }

    /// Tests it, and if it is to be measured finds its time. It is opened only if the cache falls short.
    fn assess(
        &mut self,
        self_test: fn(&Context) -> Result<()>,
        workload: &Workload,
        cache: &Cache,
        measure: bool,
        depth: Depth,
    ) -> Result<()> {
        let identity = &self.candidate.identity;
        let known = if depth == Depth::Afresh { Default::default() } else { cache.record(identity) };
        let demand = workload.demand(|| self.open())?;
        let failed = |reason| Error::Backend {
            backend: identity.backend.clone(),
            reason: format!("its self-test fails: {reason}"),
        };
        if known.self_tested != Some(true) {
            let context = self.open()?;
            let outcome = catch_panic(|| self_test(&context).map_err(|error| error.to_string())).flatten();
            cache.update(identity, |record| record.self_tested = Some(outcome.is_ok()));
            outcome.map_err(failed)?;
        }
        let mut figures = known.figures;
        if measure && figures.is_none() {
            figures = Some(
                Figures::measure(&self.open()?, Figures::DURATION)
                    .map_err(|error| failed(error.to_string()))?,
            );
            cache.update(identity, |record| record.figures = figures);
        }
        self.finding.figures = figures;
        self.finding.seconds = figures.filter(|_| measure).map(|figures| demand.seconds(&figures));
        Ok(())
    }
}

/// The best of the devices at the places `tier`, and why.
fn pick(rivals: &[Rival], tier: &[usize]) -> Option<(usize, String)> {
    let left: Vec<_> = tier
        .iter()
        .map(|&at| (at, &rivals[at].finding))
        .filter(|(_, found)| found.dropped.is_none())
        .collect();
    let time = |found: &Finding| found.seconds.unwrap_or(f64::INFINITY);
    let least = left.iter().map(|(_, found)| time(found)).fold(f64::INFINITY, f64::min);
    let &(at, best) = left.iter().find(|(_, found)| time(found) * CLEAR_LEAD <= least)?;
    let others = left.iter().filter(|(other, _)| *other != at).map(|(_, found)| found);
    let reason = match others.min_by(|a, b| time(a).total_cmp(&time(b))) {
        None if best.software => "it is software, but no hardware is usable".into(),
        None => "it is the only usable device in hardware".into(),
        Some(_) if least.is_infinite() => "it is the first that passes the self-test".into(),
        Some(next) if time(best) < time(next) * CLEAR_LEAD => {
            format!("it is {:.1} times as fast for the workload as {next}", time(next) / time(best))
        }
        Some(next) => format!("it is about as fast for the workload as {next}"),
    };
    Some((at, reason))
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.identity.backend, self.identity.device)
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for found in &self.devices {
            let kind = if found.software { ", software" } else { "" };
            writeln!(f, "{found}{kind}\n  driver: {}", found.identity.driver)?;
            if let Some(Figures { flops, bytes, transfer, launch }) = found.figures {
                let [flops, bytes, transfer] = [flops, bytes, transfer].map(|rate| rate / 1e9);
                writeln!(
                    f,
                    "  {flops:.0} GFLOP/s, memory {bytes:.1} GB/s, host {transfer:.1} GB/s, launch {:.1} µs",
                    launch * 1e6
                )?;
            }
            found.seconds.iter().try_for_each(|seconds| writeln!(f, "  workload: {seconds:.3} s at best"))?;
            found.dropped.iter().try_for_each(|reason| writeln!(f, "  dropped: {reason}"))?;
        }
        self.absent.iter().try_for_each(|(backend, reason)| writeln!(f, "{backend}: {reason}"))?;
        match self.choice.and_then(|at| self.devices.get(at)) {
            Some(found) => write!(f, "\nThe choice is {found}: {}.", self.reason),
            None => write!(f, "\nThere is no choice: {}.", self.reason),
        }
    }
}
