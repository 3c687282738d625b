//! transformers' tokenizer classes, as far as they let `tokenizer_config.json` overrule `tokenizer.json`.

use anyhow::Result;
use serde_json::{Value, json};

use super::steps::{self, SPACE};
use crate::config::Fields;

/// The class that `AutoTokenizer` picks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Llama,
    CodeLlama,
    Gpt2,
    Qwen2,
    /// `tokenizer.json` holds as it is.
    Generic,
}

impl Class {
    /// The class for a `tokenizer`, its `settings` and the `config` of its model.
    pub fn of(tokenizer: &Value, settings: Fields, config: Fields) -> Result<Self> {
        let name: Option<&str> =
            settings.optional("tokenizer_class")?.or(config.optional("tokenizer_class")?);
        let family: Option<&str> = config.optional("model_type")?;
        // DeepSeek's models name Llama's class for a byte-level tokenizer.
        let mut all = steps::of(&tokenizer["pre_tokenizer"]).iter().chain(steps::of(&tokenizer["decoder"]));
        let is_sentencepiece = tokenizer["model"]["merges"].is_array() && !all.any(is_byte_level);
        Ok(match (family, name.map(|name| name.trim_end_matches("Fast"))) {
            (Some("mistral"), _) => Self::Generic,
            (Some("qwen2"), _) | (Some("qwen3" | "qwen3_moe"), None) | (_, Some("Qwen2Tokenizer")) => {
                Self::Qwen2
            }
            (_, Some("LlamaTokenizer")) if is_sentencepiece => Self::Llama,
            (_, Some("CodeLlamaTokenizer")) if is_sentencepiece => Self::CodeLlama,
            (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            _ => Self::Generic,
        })
    }

    /// The special tokens that it has unless the settings name others.
    pub fn default_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::CodeLlama => &[
                ("bos_token", "<s>"),
                ("eos_token", "</s>"),
                ("unk_token", "<unk>"),
                ("prefix_token", "▁<PRE>"),
                ("middle_token", "▁<MID>"),
                ("suffix_token", "▁<SUF>"),
                ("eot_token", "▁<EOT>"),
                ("fill_token", "<FILL_ME>"),
            ],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Generic => &[],
        }
    }

    /// Applies `legacy` and `add_prefix_space` to the contents of `tokenizer.json`.
    pub fn apply(self, settings: Fields, tokenizer: &mut Value) -> Result<()> {
        let prefix: Option<bool> = settings.optional("add_prefix_space")?;
        match self {
            Self::Llama | Self::CodeLlama => {
                let legacy = self == Self::Llama && settings.optional("legacy")?.unwrap_or(false);
                use_metaspace(tokenizer, prefix.unwrap_or(true), legacy);
            }
            Self::Gpt2 | Self::Qwen2 => {
                let all = steps::of_mut(&mut tokenizer["pre_tokenizer"]).iter_mut();
                for step in all.filter(|step| is_byte_level(step)) {
                    step["add_prefix_space"] = prefix.unwrap_or(false).into();
                }
            }
            Self::Generic => {}
        }
        Ok(())
    }
}

fn is_byte_level(step: &Value) -> bool {
    step["type"] == "ByteLevel"
}

/// SentencePiece's spaces. With `prefix` a text starts with one, and with `legacy` so does what follows a special token.
fn use_metaspace(tokenizer: &mut Value, prefix: bool, legacy: bool) {
    let scheme = match (prefix, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    tokenizer["normalizer"] = Value::Null;
    tokenizer["pre_tokenizer"] =
        json!({ "type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false });
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer["decoder"] = steps::piece_decoder(prefix);
}
