//! Filling the tuning cache ahead of time.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use kiln::{
    DType, Session, ops,
    tune::{Cache, Policy, Verdict},
};
use kiln_llama::{Arithmetic, Batch, Config, Model, Sampler, Sampling, Source};

use crate::{operators::label, tuning};

/// The numbers of tokens that a model is fed together: one from each bucket.
const STEPS: [usize; 10] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512];

/// Fills the tuning cache, for the benchmark's problems or for a model. It is in KILN_CACHE_DIR, or else in
/// the user's cache folder.
#[derive(clap::Args)]
pub struct Options {
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// Only the problems whose operator, shapes and type hold every word of this
    #[arg(long, value_name = "TEXT", default_value = "", conflicts_with = "model")]
    filter: String,
    /// Tune what this model runs: a folder, or a name on the Hugging Face hub
    #[arg(long, num_args = 0..=1, default_missing_value = kiln_llama::DEFAULT_MODEL)]
    model: Option<String>,
    /// The tokens that the model's KV cache is to hold
    #[arg(long, default_value_t = 512, requires = "model")]
    tokens: usize,
    /// The type of the model's activations: f32, f16 or bf16 [default: that of `generate`]
    #[arg(long, requires = "model")]
    dtype: Option<DType>,
    /// The most time for one problem
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0)]
    budget: f64,
    /// Let unproven variants compete
    #[arg(long)]
    unproven: bool,
}

/// Tunes what `options` name, and prints what was found.
pub fn run(options: &Options) -> Result<()> {
    let budget = Duration::try_from_secs_f64(options.budget).ok().filter(|budget| !budget.is_zero());
    let budget =
        budget.with_context(|| format!("--budget is {}, but must be a time above zero", options.budget))?;
    let session = Session::named(&options.backend)?;
    let (tuner, cache) = (session.tuner(), Cache::from_env());
    let path = cache.path().context("this user has no cache folder; set KILN_CACHE_DIR")?;
    // A cache that cannot be written is refused before the work.
    cache.save()?;
    tuner.set_cache(cache.clone());
    tuner.set_policy(Policy::Measure { budget });
    tuner.try_unproven(options.unproven);

    let known = tuner.entries();
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?);
    let outcome = match &options.model {
        Some(name) => model(&session, name, options, &bar),
        None => operators(&session, &options.filter, &bar),
    };
    bar.finish_and_clear();
    outcome?;
    tuner.figures(session.context())?;
    cache.save()?;

    let (entries, races) = (tuner.entries(), tuner.tally().races);
    for entry in entries.iter().filter(|entry| !known.contains(entry)) {
        println!("{:90} {}", entry.key, entry.choice);
        for outcome in &entry.outcomes {
            match &outcome.verdict {
                Verdict::Wrong { reason } | Verdict::Failed { reason } => {
                    println!("  {} is excluded: {reason}", outcome.variant)
                }
                Verdict::Untried => println!("  {} is untried: the budget ran out", outcome.variant),
                _ => {}
            }
        }
    }
    let refusals = tuner.refusals();
    refusals.iter().for_each(|(key, reason)| println!("{key:90} not tuned: {reason}"));
    let tuned = races.saturating_sub(refusals.len() as u64);
    println!(
        "Tuned {tuned} problems on {}; {} holds {} for it",
        session.device().name,
        path.display(),
        entries.len()
    );
    Ok(())
}

fn operators(session: &Session, filter: &str, bar: &ProgressBar) -> Result<()> {
    let device = session.device();
    let listed =
        ops::ALL.iter().flat_map(|&op| (op.benchmarks)(device).into_iter().map(move |case| (op, case)));
    let mut problems: Vec<_> = tuning::problems(device).into_iter().chain(listed).collect();
    problems.retain(|(op, case)| label(op, case).matches(filter));
    ensure!(!problems.is_empty(), "no problem matches `{filter}`");
    bar.set_length(problems.len() as u64);
    for (op, case) in bar.wrap_iter(problems.iter()) {
        bar.set_message(label(op, case).to_string());
        let choice = op.blank(session.context(), case).and_then(|call| call.choice(session.context()));
        choice.with_context(|| label(op, case))?;
    }
    Ok(())
}

fn model(session: &Session, name: &str, options: &Options, bar: &ProgressBar) -> Result<()> {
    ensure!(options.tokens > 0, "--tokens must be above zero");
    let source = Source::open(name)?;
    let mut model = Model::load(session, &source, Config::read(&source)?, None)?;
    let dtype = model.choose_dtype(options.dtype)?;
    let mut batch = Batch::new(&model, &[options.tokens], Arithmetic { dtype, ..Arithmetic::default() })?;
    let mut sampler = Sampler::new(session, Sampling::default(), 1)?;
    let steps: Vec<_> = STEPS.into_iter().filter(|step| step / 2 < options.tokens).collect();
    bar.set_length(steps.len() as u64);
    for step in bar.wrap_iter(steps.into_iter()).map(|step| step.min(options.tokens)) {
        bar.set_message(format!("{name}, {step} tokens at once"));
        batch.clear(0);
        sampler.pick(&batch.feed(0, &vec![0; step])?, |_| 0.0)?;
    }
    Ok(())
}
