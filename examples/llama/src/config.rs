//! A model's `config.json`. An option that would change the arithmetic is honoured or refused.

use std::num::NonZeroU32;

use anyhow::{Context, Result, bail, ensure};
use kiln::ops::MAX_HEAD_DIM;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{
    Source,
    rope::{Angles, Scaling},
};

const FILE: &str = "config.json";

/// The sizes and options of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens that a sequence can hold.
    pub context: usize,
    /// The tokens that end an answer.
    pub stops: Vec<u32>,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) eps: f32,
    pub(crate) angles: Angles,
    pub(crate) tied: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
}

impl Config {
    /// Reads the configuration of the model at `source`.
    pub fn read(source: &Source) -> Result<Self> {
        let fields = Fields(source.json(FILE)?.with_context(|| source.lacks(FILE))?);
        let mut config = Self::parse(&fields)
            .with_context(|| format!("cannot use {}", source.folder().join(FILE).display()))?;
        let name = "generation_config.json";
        if let Some(generation) = source.json(name)? {
            config.stops.extend(Fields(generation).stops().with_context(|| source.unreadable(name))?);
        }
        Ok(config)
    }

    /// Defaults are those of transformers' `LlamaConfig`.
    fn parse(fields: &Fields) -> Result<Self> {
        let kind: String = fields.required("model_type")?;
        ensure!(kind == "llama", "the architecture `{kind}` is not supported; only `llama` is");
        let classes: Vec<String> = fields.optional("architectures")?.unwrap_or_default();
        let causal =
            classes.is_empty() || classes.iter().any(|class| class.eq_ignore_ascii_case("LlamaForCausalLM"));
        ensure!(
            causal,
            "the architecture `{}` is not supported; only `LlamaForCausalLM` is",
            classes.join(", ")
        );
        fields.only("hidden_act", json!("silu"))?;
        fields.only("rope_interleaved", json!(false))?;
        fields.only("partial_rotary_factor", json!(1.0))?;
        fields.only("sliding_window", Value::Null)?;
        fields.only("quantization_config", Value::Null)?;

        let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
        let key_heads = fields.size("num_key_value_heads", Some(heads))?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`num_attention_heads` ({heads}) is no multiple of `num_key_value_heads` ({key_heads})"
        );
        let head_dim = fields.size("head_dim", Some(hidden / heads))?;
        let fits = head_dim.is_multiple_of(2) && (2..=MAX_HEAD_DIM).contains(&head_dim);
        ensure!(fits, "`head_dim` is {head_dim}, but must be even and from 2 to {MAX_HEAD_DIM}");
        Ok(Self {
            vocabulary: fields.size("vocab_size", None)?,
            context: fields.size("max_position_embeddings", Some(2048))?,
            stops: fields.stops()?,
            layers: fields.size("num_hidden_layers", None)?,
            hidden,
            intermediate: fields.size("intermediate_size", None)?,
            heads,
            key_heads,
            head_dim,
            eps: fields.positive("rms_norm_eps", Some(1e-6))? as f32,
            angles: fields.angles()?,
            tied: fields.optional("tie_word_embeddings")?.unwrap_or(false),
            attention_bias: fields.optional("attention_bias")?.unwrap_or(false),
            mlp_bias: fields.optional("mlp_bias")?.unwrap_or(false),
        })
    }
}

/// A JSON object, read so that errors name the field. Null counts as left out.
struct Fields(Map<String, Value>);

impl Fields {
    fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Deserialize::deserialize(self.0.get(name).unwrap_or(&Value::Null))
            .with_context(|| format!("`{name}` is invalid"))
    }

    fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.with_context(|| format!("`{name}` is missing"))
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        let size = self.optional(name)?.map(|size: NonZeroU32| size.get() as usize);
        size.or(default).with_context(|| format!("`{name}` is missing"))
    }

    fn positive(&self, name: &str, default: Option<f64>) -> Result<f64> {
        let value = self.optional(name)?.or(default).with_context(|| format!("`{name}` is missing"))?;
        ensure!(value > 0.0, "`{name}` is {value}, but must be above zero");
        Ok(value)
    }

    /// Requires the field to be left out, or to be `supported`.
    fn only(&self, name: &str, supported: Value) -> Result<()> {
        let same =
            |value: &Value| *value == supported || value.is_number() && value.as_f64() == supported.as_f64();
        match self.0.get(name) {
            Some(value) if !value.is_null() && !same(value) => {
                bail!("the option `{name}` is {value}, which is not supported")
            }
            _ => Ok(()),
        }
    }

    fn stops(&self) -> Result<Vec<u32>> {
        let name = "eos_token_id";
        match self.0.get(name) {
            Some(Value::Array(_)) => self.required(name),
            _ => Ok(self.optional(name)?.into_iter().collect()),
        }
    }

    /// transformers 5 writes `rope_parameters`; earlier ones write `rope_theta` and `rope_scaling`.
    /// Where there are both, `rope_scaling` has the last word.
    fn angles(&self) -> Result<Angles> {
        let mut angles =
            Angles { theta: self.positive("rope_theta", Some(10_000.0))?, scaling: Scaling::None };
        for name in ["rope_parameters", "rope_scaling"] {
            if let Some(rope) = self.optional(name)?.map(Fields) {
                let within = || format!("in `{name}`");
                angles.theta = rope.positive("rope_theta", Some(angles.theta)).with_context(within)?;
                angles.scaling = rope.scaling().with_context(within)?;
            }
        }
        Ok(angles)
    }

    fn scaling(&self) -> Result<Scaling> {
        self.only("partial_rotary_factor", json!(1.0))?;
        let kind: Option<String> = self.optional("rope_type")?.or(self.optional("type")?);
        Ok(match kind.as_deref() {
            None if self.0.contains_key("factor") => bail!("`rope_type` is missing"),
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear { factor: self.positive("factor", None)? },
            Some("llama3") => {
                let (low, high) =
                    (self.positive("low_freq_factor", None)?, self.positive("high_freq_factor", None)?);
                ensure!(low <= high, "`low_freq_factor` ({low}) is above `high_freq_factor` ({high})");
                let context = self.positive("original_max_position_embeddings", None)?;
                Scaling::Llama3 { factor: self.positive("factor", None)?, low, high, context }
            }
            Some(other) => {
                bail!("the RoPE type `{other}` is not supported; `default`, `linear` and `llama3` are")
            }
        })
    }
}
