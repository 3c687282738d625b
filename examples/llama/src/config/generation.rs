//! The settings of transformers' `GenerationConfig` that change a greedy answer.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Fields;

/// What a model asks of decoding.
pub(super) struct Decoding {
    pub stops: Vec<u32>,
    pub repetition_penalty: f32,
    /// The error for a setting that is not supported. It does not keep a text from being scored.
    pub refusal: Option<String>,
}

impl Decoding {
    pub fn parse(fields: Fields) -> Result<Self> {
        let name = "eos_token_id";
        let stops = match fields.0.get(name) {
            Some(Value::Array(_)) => fields.required(name)?,
            _ => fields.optional(name)?.into_iter().collect(),
        };
        let penalty = fields.positive("repetition_penalty", Some(1.0))?;
        ensure!(
            (1e-6..=1e6).contains(&penalty),
            "`repetition_penalty` is {penalty:e}, but must be from 1e-6 to 1e6"
        );
        let refusal = check_supported(fields).err().map(|error| error.to_string());
        Ok(Self { stops, repetition_penalty: penalty as f32, refusal })
    }
}

/// Requires each setting that kiln lacks to be left out, or to have the value at which it does nothing.
fn check_supported(fields: Fields) -> Result<()> {
    let neutral: [(Value, &[&str]); 5] = [
        (json!(1), &["num_beams", "guidance_scale", "encoder_repetition_penalty"]),
        (
            json!(0),
            &["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens", "penalty_alpha"],
        ),
        (json!(false), &["token_healing", "force_bos_token_to_be_generated"]),
        (
            json!([]),
            &["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings"],
        ),
        (
            Value::Null,
            &[
                "forced_bos_token_id",
                "forced_eos_token_id",
                "force_words_ids",
                "constraints",
                "exponential_decay_length_penalty",
                "watermarking_config",
                "dola_layers",
                "assistant_ensemble_weight",
                "max_time",
            ],
        ),
    ];
    for (value, names) in neutral {
        names.iter().try_for_each(|name| fields.only(name, value.clone()))?;
    }
    // It counts the prompt, which has a token.
    fields.only("min_length", json!(1)).or_else(|_| fields.only("min_length", json!(0)))?;
    // The other caches hold the same values as kiln's.
    match fields.optional("cache_implementation")? {
        Some("quantized") => fields.only("cache_implementation", Value::Null),
        _ => Ok(()),
    }
}
