//! Generates text with a Llama, Mistral or Qwen model.

mod answers;
mod options;
#[cfg_attr(not(feature = "mpi"), path = "no_ranks.rs")]
mod ranks;

use std::{fs::File, path::PathBuf, process::ExitCode, time::Instant};

use answers::{Prompts, print};
use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use kiln::{Session, tune::Timing};
use kiln_llama::{Arithmetic, Batch, Budgeted, Config, Generation, Model, Source, Text};
use options::{Options, read_text};
use serde_json::json;

/// mimalloc asks for huge pages, which speed up the CPU backend's walk through the weights.
#[global_allocator]
static ALLOCATOR: Budgeted<mimalloc::MiMalloc> = Budgeted(mimalloc::MiMalloc);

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
    let (dtype, sampling) = (options.dtype()?, options.sampling()?);
    let path = options.batch.as_ref().or(options.perplexity.as_ref());
    if let (Some(path), Some(_)) = (path.filter(|path| path.exists() && !path.is_file()), options.ranks) {
        bail!("{} is no plain file, so the ranks cannot each read it", path.display());
    }
    let file = path.map(|path| read_text(path)).transpose()?;
    let texts: Vec<&str> = match (&file, &options.batch) {
        (Some(file), Some(_)) => file.lines().filter(|line| !line.trim().is_empty()).collect(),
        (file, _) => vec![file.as_ref().unwrap_or(&options.prompt)],
    };
    ensure!(!texts.is_empty(), "the batch has no prompt");
    let session = match options.ranks {
        Some(_) => ranks::open(&options.backend)?,
        None => Session::named(&options.backend)?,
    };
    let ranks = options.ranks.map(|count| ranks::join(&session, count)).transpose()?.flatten();
    let is_first = ranks.as_ref().is_none_or(|ranks| ranks.rank() == 0);
    let source = Source::open(&options.model)?;
    let (config, text) = (Config::read(&source)?, Text::read(&source)?);
    if options.perplexity.is_none() {
        config.check_generation()?;
    }
    let mut prompts =
        encode(options, &source, &text, &texts, options.ranks.is_none() || ranks.is_some() && is_first)?;
    for (number, length) in (1..).zip(prompts.iter().map(Vec::len)) {
        let name = match (&options.batch, &options.perplexity) {
            (Some(_), _) => format!("prompt number {number}"),
            (_, Some(_)) => "the text".into(),
            _ => "the prompt".into(),
        };
        ensure!(length > 0, "{name} is empty");
        ensure!(length <= config.context, "{name} has {length} tokens, beyond {}", config.describe_context());
    }
    if let (Some(count), None) = (options.ranks, &ranks) {
        config.check_ranks(count.get())?;
        // The weights are downloaded once, for all ranks.
        source.checkpoint()?;
        return ranks::start(count);
    }
    // An earlier trace is kept until there is a new one.
    let trace = |path: &PathBuf, fresh| {
        let file = File::options().create(true).write(true).truncate(fresh).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))
    };
    options.profile.as_ref().map(|path| trace(path, false)).transpose()?;

    let mut model = match ranks {
        Some(ranks) => Model::load_on(ranks, &source, config, options.quantize)?,
        None => Model::load(&session, &source, config, options.quantize)?,
    };
    if let (unused @ [first, ..], true) = (model.unused_tensors(), is_first) {
        eprintln!("warning: the configuration has no place for {} tensors, such as `{first}`", unused.len());
    }
    let arithmetic = Arithmetic { dtype: model.choose_dtype(dtype)?, precision: options.precision };
    prompts.iter_mut().try_for_each(|prompt| model.broadcast_prompt(prompt))?;
    session.sync()?;
    // SAFETY: it only gives back memory that is free. The compiler, which comes next, has another allocator.
    unsafe { libmimalloc_sys::mi_collect(true) };
    let counters = options.profile.as_ref().map(|_| session.counters(Timing::Every)).transpose()?;
    if options.perplexity.is_some() {
        let tokens = prompts[0].len();
        let perplexity = Batch::new(&model, &[tokens], arithmetic)?.surprise(0, &prompts[0])?.exp();
        ensure!(
            perplexity.is_finite(),
            "the perplexity is {perplexity}: the model's weights are damaged, or its activations overflow a half type; try `--dtype f32`"
        );
        print(&match options.json {
            _ if !is_first => String::new(),
            true => {
                json!({ "backend": session.backend(), "length": tokens, "perplexity": perplexity })
                    .to_string()
                    + "\n"
            }
            false => format!("perplexity {perplexity:.4} over {tokens} tokens\n"),
        })?;
    } else {
        let seed = options.seed.unwrap_or_else(rand::random);
        let mut generation = Generation::new(&model, &prompts, options.tokens, arithmetic, sampling, seed)?;
        let prompts = Prompts { tokens: &prompts, headings: options.batch.as_ref().map(|_| &texts[..]) };
        match is_first {
            true => answers::give(&session, &text, prompts, generation, options.json, start)?,
            false => while !generation.advance()?.is_empty() {},
        }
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

fn encode(
    options: &Options,
    source: &Source,
    text: &Text,
    texts: &[&str],
    warns: bool,
) -> Result<Vec<Vec<u32>>> {
    if !options.raw && options.perplexity.is_none() {
        match text.encode_chats(source, texts)? {
            Some(chats) => return Ok(chats),
            None if warns => {
                eprintln!("warning: the model has no chat template, so it continues the prompt as it is")
            }
            None => {}
        }
    }
    texts.iter().map(|one| text.encode(one)).collect()
}
