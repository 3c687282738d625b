//! Texts as tokens.

use anyhow::{Context, Error, Result};
use kiln_hub::{Source, panics};
use serde_json::{Map, Value};
use tokenizers::TruncationParams;

use crate::Config;

const FILE: &str = "tokenizer.json";

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    lowercases: bool,
}

/// The tokens of one text.
pub struct Tokens {
    /// With the special ones around them.
    pub ids: Vec<u32>,
    /// Whether the end of the text is left out, as it is past the model's limit.
    pub is_cut: bool,
}

impl Tokenizer {
    /// Reads that of `source`.
    pub fn read(source: &Source, config: &Config) -> Result<Self> {
        let mut json: Map<_, _> = source.json(FILE)?.with_context(|| source.lacks(FILE))?;
        // As in transformers, these settings come before those in the tokenizer's own file.
        let settings: Value = source.json("tokenizer_config.json")?.unwrap_or_default();
        if let Some(normalizer) = json.get_mut("normalizer").filter(|step| step["type"] == "BertNormalizer") {
            let names = [
                ("do_lower_case", "lowercase"),
                ("strip_accents", "strip_accents"),
                ("tokenize_chinese_chars", "handle_chinese_chars"),
            ];
            for (setting, field) in names.into_iter().filter(|(setting, _)| settings[setting].is_boolean()) {
                normalizer[field] = settings[setting].clone();
            }
        }
        let read = || {
            let mut inner: tokenizers::Tokenizer = serde_json::from_value(json.into())?;
            let truncation = TruncationParams { max_length: config.max_tokens, ..Default::default() };
            inner.with_padding(None).with_truncation(Some(truncation)).map_err(Error::from_boxed)?;
            Ok(Self { inner, lowercases: config.lowercases })
        };
        panics::catch(read).with_context(|| source.unreadable(FILE))
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Tokens> {
        let text = if self.lowercases { &text.trim().to_lowercase() } else { text.trim() };
        let encoding = panics::catch(|| self.inner.encode_fast(text, true).map_err(Error::from_boxed))
            .context("the tokenizer fails on a text")?;
        Ok(Tokens { ids: encoding.get_ids().to_vec(), is_cut: !encoding.get_overflowing().is_empty() })
    }
}
