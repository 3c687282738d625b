//! The rows of decoding in each GGUF format. llama.cpp makes the model: its weights are random, and its rows are whole blocks
//! of every format, which those of the default model are not.

use anyhow::Result;
use kiln::{DType, Session, ops::Quantization};
use serde_json::json;

use crate::{
    model::{Subject, Trial},
    peers::Peers,
    report::{Label, Row},
};

/// The label of a format's row.
pub fn label(format: Quantization) -> Label {
    Label {
        op: "decode_format",
        problem: format!("random-370M tokens=64 weights={format} precision=reduced"),
        dtype: DType::F32,
    }
}

/// Checks and times it, if llama.cpp is among the peers.
pub fn measure(session: &Session, format: Quantization, peers: &Peers) -> Result<Option<Row>> {
    let attrs = json!({
        "format": format, "layers": 6, "width": 2048, "inner": 7168, "heads": 32, "key_heads": 8, "vocabulary": 20_480,
    });
    let Some(file) = peers.ask::<String>("random_model", attrs)? else { return Ok(None) };
    let mut row = Subject::without_text(session, &file, format)?.measure(Trial::REDUCED_DECODE, peers)?;
    row.label = label(format);
    Ok(Some(row))
}
