//! A model's settings: those of its BERT encoder, and the steps that sentence-transformers puts around that.

use anyhow::{Context, Result, bail, ensure};
use kiln_hub::Source;
use serde::Deserialize;
use serde_json::{Map, Value};

const FILE: &str = "config.json";

/// All that a model's files say beside its weights and its tokenizer.
pub struct Config {
    pub(crate) bert: Bert,
    pub(crate) pooling: Pooling,
    /// Whether embeddings are scaled to length 1.
    pub(crate) normalizes: bool,
    pub(crate) lowercases: bool,
    /// The most tokens of a text that count, with the special ones.
    pub max_tokens: usize,
}

#[derive(Deserialize)]
pub(crate) struct Bert {
    pub vocab_size: usize,
    pub type_vocab_size: usize,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub layer_norm_eps: f32,
}

/// How the states of a text's tokens become one vector.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooling {
    Mean,
    /// That of `[CLS]`.
    First,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SentenceSettings {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
}

impl Config {
    /// Reads them. A model with no `modules.json` gets mean pooling alone, as in sentence-transformers.
    pub fn read(source: &Source) -> Result<Self> {
        let fields = source.json(FILE)?.with_context(|| source.lacks(FILE))?;
        let bert = Bert::of(fields).with_context(|| source.unreadable(FILE))?;
        let (mut pooling, mut normalizes) = (Pooling::Mean, false);
        for Module { path, r#type } in source.json::<Vec<_>>("modules.json")?.unwrap_or_default() {
            match r#type.rsplit('.').next() {
                Some("Transformer") if path.is_empty() => {}
                Some("Pooling") => pooling = Pooling::read(source, &format!("{path}/{FILE}"))?,
                Some("Normalize") => normalizes = true,
                _ => bail!("modules.json has a `{type}` in `{path}`, which this example does not run"),
            }
        }
        let extras: Value = source.json("config_sentence_transformers.json")?.unwrap_or_default();
        ensure!(
            extras["default_prompt_name"].is_null(),
            "the model has a default prompt, which this example does not add"
        );
        let settings: SentenceSettings = source.json("sentence_bert_config.json")?.unwrap_or_default();
        let max_tokens = settings.max_seq_length.unwrap_or(usize::MAX).min(bert.max_position_embeddings);
        ensure!(max_tokens > 2, "the model takes {max_tokens} tokens, which leaves none for a text");
        Ok(Self { bert, pooling, normalizes, lowercases: settings.do_lower_case, max_tokens })
    }
}

impl Bert {
    fn of(fields: Map<String, Value>) -> Result<Self> {
        ensure!(fields.contains_key("model_type"), "`model_type` is missing");
        let only: [(_, Value); 4] = [
            ("model_type", "bert".into()),
            ("hidden_act", "gelu".into()),
            ("position_embedding_type", "absolute".into()),
            ("is_decoder", false.into()),
        ];
        for (name, known) in only {
            if let Some(other) = fields.get(name).filter(|&value| *value != known) {
                bail!("`{name}` is {other}, but this example runs only {known}");
            }
        }
        let bert = Self::deserialize(fields)?;
        let (width, heads) = (bert.hidden_size, bert.num_attention_heads);
        ensure!(
            width > 0 && width.is_multiple_of(heads),
            "{heads} heads do not divide a `hidden_size` of {width}"
        );
        Ok(bert)
    }
}

impl Pooling {
    fn read(source: &Source, file: &str) -> Result<Self> {
        let fields: Map<String, Value> = source.json(file)?.with_context(|| source.lacks(file))?;
        // Newer files name the mode, and older ones have a flag for each.
        let flags = fields.iter().filter(|(_, value)| **value == true);
        let flags = flags.filter_map(|(name, _)| name.strip_prefix("pooling_mode_"));
        let modes: Vec<_> =
            fields.get("pooling_mode").and_then(Value::as_str).map_or(flags.collect(), |mode| vec![mode]);
        match modes[..] {
            ["mean" | "mean_tokens"] => Ok(Self::Mean),
            ["cls" | "cls_token"] => Ok(Self::First),
            _ => bail!("{file} pools by {modes:?}, but this example takes the mean or the first token"),
        }
    }
}
