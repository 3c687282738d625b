//! Prints the embeddings of texts.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use kiln::{Session, kernel_cache};
use kiln_encoder::{Config, DEFAULT_MODEL, Model, Source, Tokenizer};
use serde_json::json;

/// The most texts in one pass through the model.
const BATCH: usize = 32;

/// Embeds texts with a BERT encoder, on kiln's kernels. It prints one line of numbers for each.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The texts; with none, each line of the standard input is one
    texts: Vec<String>,
    /// A BERT model from sentence-transformers: a folder, or a name on the Hugging Face hub
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// Print one line of JSON, with the tokens, the embeddings and the number of kernels that were compiled for the CPU
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Options { mut texts, model, backend, json }: Options) -> Result<()> {
    let (session, source) = (Session::named(&backend)?, Source::open(&model)?);
    let config = Config::read(&source)?;
    let tokenizer = Tokenizer::read(&source, &config)?;
    if texts.is_empty() {
        let input = io::read_to_string(io::stdin()).context("cannot read the standard input as UTF-8")?;
        texts = input.trim_start_matches('\u{feff}').lines().map(String::from).collect();
        ensure!(
            !texts.is_empty(),
            "there is no text; give some as arguments, or as lines of the standard input"
        );
    }
    let mut tokens = Vec::new();
    for (number, text) in (1..).zip(&texts) {
        let encoded = tokenizer.encode(text)?;
        if encoded.is_cut {
            eprintln!("warning: text {number} is cut to the model's {} tokens", config.max_tokens);
        }
        tokens.push(encoded.ids);
    }
    let (model, mut embeddings) = (Model::load(&session, &source, config)?, Vec::new());
    for batch in tokens.chunks(BATCH) {
        let values = model.embed(batch)?.to_vec::<f32>()?;
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "an embedding is not finite: the weights are damaged"
        );
        embeddings.extend(values.chunks(values.len() / batch.len()).map(<[f32]>::to_vec));
    }
    let text = if json {
        let (backend, compiles) = (session.backend(), kernel_cache::statistics().compiles);
        format!(
            "{}\n",
            json!({ "backend": backend, "compiles": compiles, "tokens": tokens, "embeddings": embeddings })
        )
    } else {
        embeddings
            .iter()
            .map(|row| row.iter().map(f32::to_string).collect::<Vec<_>>().join(" ") + "\n")
            .collect()
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
