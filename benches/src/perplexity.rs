//! The perplexity of a GGUF file that llama.cpp made, beside llama.cpp's own.

use anyhow::{Result, ensure};
use kiln::{DType, Session, ops::Precision};
use kiln_llama::{Arithmetic, Batch, Config, Model, Source, Text};
use serde::Deserialize;
use serde_json::json;

use crate::{model::fetch, peers::Peers, report::Label};

/// llama.cpp's names for its mixes of types. On SmolLM2 the last has Q4_K, Q6_K, Q5_0 and Q8_0.
pub const MIXES: [Option<&str>; 4] = [None, Some("Q8_0"), Some("Q4_0"), Some("Q4_K_M")];

/// It is no text that a model can know by heart.
const TEXT: &str = include_str!("perplexity.txt");

/// The most by which the two may differ.
const TOLERANCE: f64 = 0.01;

#[derive(Deserialize)]
struct Theirs {
    file: String,
    tokens: Vec<u32>,
    perplexity: f64,
}

/// The label of a mix.
pub fn label(model: &str, mix: Option<&str>) -> Label {
    Label {
        op: "perplexity",
        problem: format!("{model} weights={}", mix.unwrap_or("stored")),
        dtype: DType::F32,
    }
}

/// Compares the tokens and the perplexity in either precision, and gives a line about it.
pub fn compare(session: &Session, model: &str, mix: Option<&str>, peers: &Peers) -> Result<String> {
    let (label, source) = (label(model, mix), fetch(model)?);
    let attrs = json!({ "model": source.path(), "quantize": mix, "text": TEXT });
    let Some(Theirs { file, tokens, perplexity }) = peers.ask("perplexity", attrs)? else {
        return Ok(format!("{label:74} NOT RUN: it needs the peer llama.cpp"));
    };
    let source = Source::open(&file)?;
    ensure!(Text::read(&source)?.encode(TEXT)? == tokens, "llama.cpp has other tokens for the text");
    let model = Model::load(session, &source, Config::read(&source)?, None)?;
    let mut line = format!("{label:74} {} tokens: llama.cpp {perplexity:.3}", tokens.len());
    for (name, precision) in [("full", Precision::Full), ("reduced", Precision::Reduced)] {
        let arithmetic = Arithmetic { dtype: DType::F32, precision };
        let ours = Batch::new(&model, &[tokens.len()], arithmetic)?.surprise(0, &tokens)?.exp();
        line += &format!(", {name} {ours:.3} ({:+.2}%)", 100.0 * (ours / perplexity - 1.0));
        ensure!((ours / perplexity - 1.0).abs() <= TOLERANCE, "the perplexities are too far apart: {line}");
    }
    Ok(line)
}
