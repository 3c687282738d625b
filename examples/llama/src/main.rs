//! Generates text with a Llama-architecture model.

use std::{
    fs::File,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kiln::{DType, Session, tune::Timing};
use kiln_llama::{Config, DEFAULT_MODEL, Model, Sampler, Sequence, Source, Text};
use serde::Serialize;

/// It asks for huge pages, which speed up the CPU backend's walk through the weights.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Generates text with a Llama-architecture model, on kiln's kernels.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// A folder, or a name on the Hugging Face hub
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// What to say to the model
    #[arg(long, default_value = "Why is the sky blue?", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// The most new tokens
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// The type of the activations: f32, f16 or bf16
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Sample at this temperature; 0 takes the likeliest token
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Make sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Print one line of JSON at the end, in place of the stream of text
    #[arg(long)]
    json: bool,
    /// Print where the time went, and write a trace for Perfetto to this file
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "kiln-trace.json")]
    profile: Option<PathBuf>,
}

/// What a run gave. A figure for a phase that never ran is null.
#[derive(Default, Serialize)]
struct Report {
    backend: &'static str,
    /// The new tokens, with the one that ended the answer.
    tokens: Vec<u32>,
    text: String,
    /// From the start of the program.
    first_token_s: Option<f64>,
    prefill_tok_s: Option<f64>,
    decode_tok_s: Option<f64>,
}

fn main() -> ExitCode {
    let start = Instant::now();
    match run(&Options::parse(), start) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, start: Instant) -> Result<()> {
    // Whatever can be refused is refused before the weights are downloaded.
    ensure!(options.dtype.is_float(), "--dtype cannot be {}; choose f32, f16 or bf16", options.dtype);
    let session = Session::named(&options.backend)?;
    let mut sampler = Sampler::new(&session, options.temperature, options.seed)?;
    let source = Source::open(&options.model)?;
    let (config, text) = (Config::read(&source)?, Text::read(&source)?);
    let prompt = encode(options, &source, &text)?;
    let (length, context) = (prompt.len(), config.context);
    ensure!(length > 0, "the prompt is empty");
    ensure!(length <= context, "the prompt has {length} tokens, beyond the model's context of {context}");
    // An earlier trace is kept until there is a new one.
    let trace = |path: &PathBuf, fresh| {
        let file = File::options().create(true).write(true).truncate(fresh).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))
    };
    options.profile.as_ref().map(|path| trace(path, false)).transpose()?;

    let model = Model::load(&session, &source, config)?;
    if let unused @ [first, ..] = model.unused_tensors() {
        eprintln!("warning: config.json has no place for {} tensors, such as `{first}`", unused.len());
    }
    // The last token is never fed back.
    let limit = options.tokens.min(context - length + 1);
    let mut sequence = Sequence::new(&model, length + limit.saturating_sub(1), options.dtype)?;
    let mut stream = text.stream(&prompt);
    session.sync()?;
    let counters = options.profile.as_ref().map(|_| session.counters(Timing::Every)).transpose()?;

    let mut report = Report { backend: session.backend(), ..Report::default() };
    let (mut input, mut phase, mut stopped) = (prompt.clone(), Instant::now(), false);
    while report.tokens.len() < limit && !stopped {
        let token = sampler.pick(&sequence.feed(&input)?)?;
        let seconds = phase.elapsed().as_secs_f64();
        match report.tokens.len() {
            0 => {
                report.first_token_s = Some(start.elapsed().as_secs_f64());
                report.prefill_tok_s = Some(length as f64 / seconds);
            }
            steps => report.decode_tok_s = Some((steps - 1).max(1) as f64 / seconds),
        }
        // The first step of decoding compiles its kernels, and counts only if it is the last.
        if report.tokens.len() < 2 {
            phase = Instant::now();
        }
        report.tokens.push(token);
        input = vec![token];
        stopped = model.config().stops.contains(&token);
        let piece = if stopped { String::new() } else { stream.push(token)? };
        if !options.json && !print(&piece)? {
            return Ok(());
        }
        report.text += &piece;
    }

    let rest = stream.rest()?;
    report.text += &rest;
    print(&(if options.json { serde_json::to_string(&report)? } else { rest } + "\n"))?;
    if !stopped && limit < options.tokens {
        eprintln!("warning: the answer stops here, because the model's context of {context} tokens is full");
    }
    if let (false, Some(first), Some(rate)) = (options.json, report.first_token_s, report.decode_tok_s) {
        let (count, device) = (report.tokens.len(), &session.device().name);
        eprintln!(
            "\n{count} tokens on {} ({device}): the first after {first:.1} s, then {rate:.1} a second",
            report.backend
        );
    }
    if let Some((counters, path)) = counters.zip(options.profile.as_ref()) {
        eprintln!("\n{}", counters.report()?);
        counters
            .write_trace(trace(path, true)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!("The trace is in {}; open it at https://ui.perfetto.dev", path.display());
    }
    Ok(())
}

/// Prints `text` at once, and says whether anyone still reads: `head` stops early.
fn print(text: &str) -> Result<bool> {
    match write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}

fn encode(options: &Options, source: &Source, text: &Text) -> Result<Vec<u32>> {
    if !options.raw {
        match text.encode_chat(source, &options.prompt)? {
            Some(tokens) => return Ok(tokens),
            None => eprintln!("warning: the model has no chat template, so it continues the prompt as it is"),
        }
    }
    text.encode(&options.prompt)
}
