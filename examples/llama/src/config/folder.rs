//! The configuration in `config.json`.

use anyhow::{Context, Result, bail, ensure};
use kiln_hub::Source;
use serde_json::{Map, Value, json};

use super::{Config, Family, Fields};
use crate::rope::{Angles, Scaling};

const FILE: &str = "config.json";

pub(super) fn read(source: &Source) -> Result<Config> {
    let fields = source.json(FILE)?.with_context(|| source.lacks(FILE))?;
    let unusable = || format!("cannot use {}", source.folder().join(FILE).display());
    let mut config = parse(Fields(&fields)).with_context(unusable)?;
    let name = "generation_config.json";
    if let Some(generation) = source.json(name)? {
        config.stops.extend(Fields(&generation).stops().with_context(|| source.unreadable(name))?);
    }
    Ok(config)
}

/// Defaults are those of transformers.
fn parse(fields: Fields) -> Result<Config> {
    let family = Family::named(fields.required("model_type")?)?;
    let (classes, causal) =
        (fields.optional::<Vec<&str>>("architectures")?, format!("{family:?}ForCausalLM"));
    if let Some(classes) = classes.filter(|classes| !classes.is_empty()) {
        ensure!(
            classes.iter().any(|class| class.eq_ignore_ascii_case(&causal)),
            "the architecture `{}` is not supported; only `{causal}` is",
            classes.join(", ")
        );
    }
    fields.only("hidden_act", json!("silu"))?;
    fields.only("rope_interleaved", json!(false))?;
    fields.only("partial_rotary_factor", json!(1.0))?;
    fields.only("quantization_config", Value::Null)?;
    // A Qwen names a window that it does not use.
    match family {
        Family::Llama => fields.only("sliding_window", Value::Null)?,
        _ => fields.only("use_sliding_window", json!(false))?,
    }
    let kinds: Vec<&str> = fields.optional("layer_types")?.unwrap_or_default();
    if let Some(kind) = kinds.iter().find(|kind| **kind != "full_attention") {
        bail!("`layer_types` has `{kind}`, which is not supported");
    }

    let names = ["num_attention_heads", "num_key_value_heads", "head_dim"];
    let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size(names[0], None)?);
    let flag = |name| fields.optional(name).map(|flag| flag.unwrap_or(false));
    let config = Config {
        vocabulary: fields.size("vocab_size", None)?,
        context: fields
            .size("max_position_embeddings", Some(if family == Family::Llama { 2048 } else { 32_768 }))?,
        stops: fields.stops()?,
        layers: fields.size("num_hidden_layers", None)?,
        hidden,
        intermediate: fields.size("intermediate_size", None)?,
        heads,
        key_heads: fields.size(names[1], Some(heads))?,
        head_dim: fields.size(names[2], Some(if family == Family::Qwen3 { 128 } else { hidden / heads }))?,
        eps: fields.positive("rms_norm_eps", Some(1e-6))? as f32,
        angles: fields.angles()?,
        tied: flag("tie_word_embeddings")?,
        qkv_bias: family == Family::Qwen2 || flag("attention_bias")?,
        output_bias: family != Family::Qwen2 && flag("attention_bias")?,
        mlp_bias: family == Family::Llama && flag("mlp_bias")?,
        family,
    };
    config.checked(names)
}

impl Fields<'_> {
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
            if let Some(rope) = self.optional::<Map<_, _>>(name)? {
                let rope = Fields(&rope);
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
