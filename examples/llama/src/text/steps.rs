//! The steps of a tokenizer's pipeline, as `tokenizer.json` spells them.

use std::slice;

use serde_json::{Value, json};

/// What SentencePiece has for a space.
pub(super) const SPACE: &str = "\u{2581}";

/// The key under which a `Sequence` has its steps, if `stage` is one.
fn list_key(stage: &Value) -> Option<&'static str> {
    ["pretokenizers", "processors", "decoders"].into_iter().find(|key| stage[key].is_array())
}

/// The steps of a pre-tokenizer, a post-processor or a decoder, which is one step or a `Sequence`.
pub(super) fn of(stage: &Value) -> &[Value] {
    list_key(stage).and_then(|key| stage[key].as_array()).map_or(slice::from_ref(stage), Vec::as_slice)
}

/// The same as [`of`], to be changed.
pub(super) fn of_mut(stage: &mut Value) -> &mut [Value] {
    match list_key(stage) {
        Some(key) => stage[key].as_array_mut().map(Vec::as_mut_slice).unwrap_or_default(),
        None => slice::from_mut(stage),
    }
}

pub(super) fn replace(from: &str, to: &str) -> Value {
    json!({ "type": "Replace", "pattern": { "String": from }, "content": to })
}

/// SentencePiece's decoder. With `prefix`, it drops the space that a text was given at its start.
pub(super) fn piece_decoder(prefix: bool) -> Value {
    let mut steps = vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if prefix {
        steps.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    json!({ "type": "Sequence", "decoders": steps })
}
