//! The rows of the tuner and the counters, each beside doing without them.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use kiln::{
    Case, DType, Device, Session,
    ops::{Attention, Linear, Matmul},
    tune::{Cache, Policy},
};
use kiln_launch::{Call, Cost, Operator};

use crate::{
    child,
    report::{Label, Row},
    timing::{self, Candidate, local},
};

/// If it is set, the benchmark's program opens that backend, prints the time that it took, and ends.
pub const OPEN_VARIABLE: &str = "KILN_BENCH_OPEN";

/// The searches of each kind whose median is taken.
const SEARCHES: usize = 3;

const TUNED: Policy = Policy::Measure { budget: Duration::from_secs(10) };

/// What a served model asks for, where variants compete: its layers at small batch sizes, and attention to a
/// growing cache.
pub fn problems(device: &Device) -> Vec<(Operator, Case)> {
    let (dtype, layers, [heads, key_heads, dim]) = match device.is_large() {
        true => (DType::BF16, [(4096, 12288), (4096, 4096), (11008, 4096)], [32, 8, 128]),
        false => (DType::F32, [(576, 960), (576, 3072), (1536, 576)], [9, 3, 64]),
    };
    let mut problems = Vec::new();
    for ((inputs, outputs), rows) in
        layers.into_iter().flat_map(|layer| (1..=16).map(move |rows| (layer, rows)))
    {
        let layer =
            Case::new().random("x", dtype, [rows, inputs]).random("weight", DType::BF16, [outputs, inputs]);
        problems.push((Operator::of::<Linear>(), layer.attr("packed", true)));
        let product = Case::new().random("a", dtype, [rows, inputs]).random("b", dtype, [inputs, outputs]);
        problems.push((Operator::of::<Matmul>(), product));
    }
    for (queries, keys) in
        [1, 4].into_iter().flat_map(|queries| (1..=16).map(move |step| (queries, 100 * step)))
    {
        let case = Case::new().random("q", dtype, [1, heads, queries, dim]).attr("causal", true);
        let case = ["k", "v"]
            .into_iter()
            .fold(case, |case, name| case.random(name, dtype, [1, key_heads, keys, dim]));
        problems.push((Operator::of::<Attention>(), case));
    }
    problems
}

/// Something that the tuner does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Tuning the [`problems`], and then running them: two rows.
    Search,
    /// Choosing a variant that is in the cache.
    Choice,
    /// `Session::auto` in a new process, with a warm cache.
    Auto,
}

impl Task {
    /// Every task.
    pub const ALL: [Self; 3] = [Self::Search, Self::Choice, Self::Auto];

    /// The label of its first row.
    pub fn label(self) -> Label {
        label(match self {
            Self::Search => "search",
            Self::Choice => "cached-choice",
            Self::Auto => "warm-auto",
        })
    }

    /// Its rows. They leave the user's cache alone.
    pub fn measure(self, session: &Session) -> Result<Vec<Row>> {
        let open = |policy| {
            let other = Session::named(session.backend())?;
            other.tuner().set_cache(Cache::in_memory());
            other.tuner().set_policy(policy);
            anyhow::Ok(other)
        };
        match self {
            Self::Search => search(&open(TUNED)?),
            Self::Choice => Ok(vec![choice(&open(TUNED)?, &open(Policy::Heuristic)?)?]),
            Self::Auto => Ok(vec![auto(session)?]),
        }
    }
}

fn label(what: &str) -> Label {
    Label { op: "tuner", problem: what.into(), dtype: DType::F32 }
}

fn search(session: &Session) -> Result<Vec<Row>> {
    let (context, problems) = (session.context(), problems(session.device()));
    let calls =
        problems.iter().map(|(op, case)| op.blank(context, case)).collect::<kiln::Result<Vec<_>>>()?;
    let search = |policy| -> Result<_> {
        let folder = tempfile::tempdir()?;
        session.tuner().set_cache(Cache::at(&folder));
        session.tuner().set_policy(policy);
        session.sync()?;
        let start = Instant::now();
        let choices = calls.iter().map(|call| call.choice(context)).collect::<kiln::Result<Vec<_>>>()?;
        let seconds = start.elapsed().as_secs_f64();
        let refusals = session.tuner().refusals();
        ensure!(refusals.is_empty(), "some problems were not tuned: {refusals:?}");
        Ok((seconds, choices))
    };
    // This compiles every kernel, which either search would otherwise pay for alone.
    search(Policy::Exhaustive)?;
    let mut rounds = Vec::new();
    for _ in 0..SEARCHES {
        rounds.push([search(TUNED)?, search(Policy::Exhaustive)?]);
    }
    let [tuned, exhaustive] =
        [0, 1].map(|side| timing::Timing::of(rounds.iter().map(|round| round[side].0).collect()));
    let mut cost = Row::new(Task::Search.label(), session, "default", Cost::default(), tuned);
    cost.peers.insert("exhaustive", exhaustive.median);

    let ([(_, tuned), (_, exhaustive)], mut logs) = (&rounds[0], [0.0; 3]);
    for (at, (op, case)) in problems.iter().enumerate() {
        let call = op.call(kiln_check::dense_inputs(context, case, 0)?, case.attrs.clone())?;
        let guess =
            call.variants(session.device()).into_iter().find(|name| (op.is_proven)(name, session.device()));
        let times =
            judge(session, &*call, [tuned[at], exhaustive[at], guess.context("it has no proven plan")?])?;
        logs.iter_mut().zip(times).for_each(|(sum, time)| *sum += time.ln());
    }
    let [tuned, exhaustive, guessed] = logs.map(|sum| (sum / problems.len() as f64).exp());
    let mean = timing::Timing { median: tuned, spread: 0.0 };
    let mut quality = Row::new(
        label(&format!("geometric-mean problems={}", problems.len())),
        session,
        "default",
        Cost::default(),
        mean,
    );
    quality.peers.extend([("exhaustive", exhaustive), ("heuristic", guessed)]);
    Ok(vec![cost, quality])
}

/// The time of `call` on each of `variants`, by the benchmark's own clock. One that repeats is timed once.
fn judge<const N: usize>(
    session: &Session,
    call: &dyn Call,
    variants: [&'static str; N],
) -> Result<[f64; N]> {
    let (context, mut distinct) = (session.context(), variants.to_vec());
    distinct.sort_unstable();
    distinct.dedup();
    let out = &call.run(context, &[], Some(variants[0]))?.first().clone();
    let candidate = |&variant| {
        local(move || Ok(call.run(context, &[out], Some(variant)).map(drop)?), || Ok(session.sync()?))
    };
    let timings =
        timing::time_in_turns_by(&mut distinct.iter().map(candidate).collect::<Vec<_>>(), timing::BRIEF)?;
    out.to_bytes()?;
    Ok(variants.map(|variant| timings[distinct.partition_point(|other| *other < variant)].median))
}

/// Checking and planning a call with five tensors. Nothing is launched.
fn choice(tuned: &Session, plain: &Session) -> Result<Row> {
    let case = Case::new().random("x", DType::F32, [1, 576]).random("weight", DType::F32, [960, 576]);
    let case = case.random("bias", DType::F32, [960]).random("residual", DType::F32, [1, 960]);
    let candidate = |session: &Session| -> Result<Candidate> {
        let (context, call) =
            (session.context().clone(), Operator::of::<Linear>().blank(session.context(), &case)?);
        call.choice(&context)?;
        Ok(local(move || Ok(call.choice(&context).map(drop)?), || Ok(())))
    };
    let (ours, theirs) = (candidate(tuned)?, vec![("heuristic", candidate(plain)?)]);
    let row = Row::measure(Task::Choice.label(), tuned, "default", Cost::default(), ours, theirs)?;
    ensure!(tuned.tuner().tally().misses == 1, "the choice was not cached");
    Ok(row)
}

fn auto(session: &Session) -> Result<Row> {
    let folder = tempfile::tempdir()?;
    let open = |name: &str| -> Result<(String, f64)> {
        let mut program = Command::new(std::env::current_exe()?);
        child::report(program.env(OPEN_VARIABLE, name).env("KILN_CACHE_DIR", folder.path()))
    };
    let (chosen, _) = open("auto")?;
    let candidate =
        |name| -> Candidate { Box::new(move |calls| (0..calls).map(|_| Ok(open(name)?.1)).sum()) };
    let timings = timing::time_in_turns_by(&mut [candidate("auto"), candidate(&chosen)], timing::BRIEF)?;
    let mut row = Row::new(Task::Auto.label(), session, "default", Cost::default(), timings[0]);
    row.peers.insert("open", timings[1].median);
    Ok(row)
}

/// Does what [`OPEN_VARIABLE`] asks for, if it is set.
pub fn serve() -> Option<Result<()>> {
    let (name, start) = (std::env::var(OPEN_VARIABLE).ok()?, Instant::now());
    let print = |session: Session| {
        println!("{}", serde_json::json!([session.backend(), start.elapsed().as_secs_f64()]))
    };
    Some(Session::named(&name).map(print).map_err(Into::into))
}
