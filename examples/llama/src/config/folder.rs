//! The configuration in `config.json` and `generation_config.json`.

use anyhow::{Context, Result, bail, ensure};
use kiln_hub::Source;
use serde_json::{Map, Value, json};

use super::{Config, Family, Fields, Mixture, generation::Decoding};
use crate::rope::{Angles, Scaling};

const FILE: &str = "config.json";
const GENERATION_FILE: &str = "generation_config.json";

/// The sliding window of a Mistral whose configuration names none. Up to this length it hides no token.
const MISTRAL_WINDOW: usize = 4096;

pub(super) fn read(source: &Source) -> Result<Config> {
    let fields = source.json(FILE)?.with_context(|| source.lacks(FILE))?;
    let unusable = |name| format!("cannot use {}", source.folder().join(name).display());
    // transformers takes all settings of generation from one file.
    let generation = source.json(GENERATION_FILE)?;
    let (name, generation) = generation.as_ref().map_or((FILE, &fields), |own| (GENERATION_FILE, own));
    let mut decoding = Decoding::parse(Fields(generation)).with_context(|| unusable(name))?;
    decoding.refusal = decoding.refusal.map(|refusal| format!("{}: {refusal}", unusable(name)));
    let adapter = "adapter_config.json";
    ensure!(
        source.find(adapter)?.is_none(),
        "{}: adapters are not supported; merge this one into the weights",
        unusable(adapter)
    );
    parse(Fields(&fields), decoding).with_context(|| unusable(FILE))
}

/// Defaults are those of transformers.
fn parse(fields: Fields, decoding: Decoding) -> Result<Config> {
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
    fields.only("hidden_act", json!("swish")).or_else(|_| fields.only("hidden_act", json!("silu")))?;
    fields.only("rope_interleaved", json!(false))?;
    fields.only("partial_rotary_factor", json!(1.0))?;
    fields.only("is_causal", json!(true))?;
    fields.only("num_kv_shared_layers", json!(0))?;
    fields.only("kv_sharing_modes", Value::Null)?;
    fields.only("per_layer_config", json!({}))?;
    fields.only("transformers_weights", Value::Null)?;
    fields.only("quantization_config", Value::Null)?;
    let (context, key_heads) = match family {
        Family::Llama => (2048, None),
        Family::Mistral => (131_072, Some(8)),
        Family::Qwen2 | Family::Qwen3 => (32_768, Some(32)),
        Family::Qwen3Moe => (32_768, Some(4)),
    };
    let context = fields.size("max_position_embeddings", Some(context))?;
    fields.check_full_attention(family, context)?;
    let has_default_window =
        family == Family::Mistral && !fields.0.contains_key("sliding_window") && context > MISTRAL_WINDOW;

    let names = ["num_attention_heads", "num_key_value_heads", "head_dim"];
    let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size(names[0], None)?);
    let flag = |name| fields.optional(name).map(|flag| flag.unwrap_or(false));
    // Null means as many as there are heads, whatever the default.
    let key_heads = key_heads.filter(|_| !fields.0.contains_key(names[1])).unwrap_or(heads);
    let attention_bias =
        matches!(family, Family::Llama | Family::Qwen3 | Family::Qwen3Moe) && flag("attention_bias")?;
    let config = Config {
        vocabulary: fields.size("vocab_size", None)?,
        context: if has_default_window { MISTRAL_WINDOW } else { context },
        has_default_window,
        stops: decoding.stops,
        repetition_penalty: decoding.repetition_penalty,
        generation_refusal: decoding.refusal,
        layers: fields.size("num_hidden_layers", None)?,
        hidden,
        intermediate: fields.size("intermediate_size", (family == Family::Qwen3Moe).then_some(6144))?,
        heads,
        key_heads: fields.size(names[1], Some(key_heads))?,
        head_dim: fields.size(names[2], Some(if family == Family::Qwen3 { 128 } else { hidden / heads }))?,
        eps: fields.positive("rms_norm_eps", Some(1e-6))? as f32,
        angles: fields.angles(context)?,
        tied: flag("tie_word_embeddings")?,
        qkv_bias: family == Family::Qwen2 || attention_bias,
        output_bias: attention_bias,
        mlp_bias: family == Family::Llama && flag("mlp_bias")?,
        family,
        mixture: if family == Family::Qwen3Moe { fields.mixture()? } else { None },
    };
    config.checked(names)
}

impl Fields<'_> {
    fn mixture(self) -> Result<Option<Mixture>> {
        // transformers 5 writes the second name.
        let all = ["num_experts", "num_local_experts"][usize::from(self.0.contains_key("num_local_experts"))];
        if self.optional(all)? == Some(0u32) {
            return Ok(None);
        }
        let mixture = Mixture {
            experts: self.size(all, Some(128))?,
            chosen: self.size("num_experts_per_tok", Some(8))?,
            intermediate: self.size("moe_intermediate_size", Some(768))?,
            normalizes: self.optional("norm_topk_prob")?.unwrap_or(false),
            step: self.size("decoder_sparse_step", Some(1))?,
            dense: self.optional("mlp_only_layers")?.unwrap_or_default(),
        };
        mixture.checked([all, "num_experts_per_tok"]).map(Some)
    }

    /// Requires every token to see all tokens before it. A window that holds the whole `context` hides none.
    fn check_full_attention(self, family: Family, context: usize) -> Result<()> {
        let name = "sliding_window";
        let window: Option<usize> = match family {
            Family::Llama | Family::Mistral => self.optional(name)?,
            // A Qwen names a window that it does not use.
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => {
                self.only("use_sliding_window", json!(false)).map(|()| None)?
            }
        };
        if let Some(window) = window.filter(|&window| window < context) {
            bail!(
                "the option `{name}` is {window}; a window below the context of {context} is not supported"
            );
        }
        self.only("attention_chunk_size", Value::Null)?;
        let kinds: Vec<&str> = self.optional("layer_types")?.unwrap_or_default();
        match kinds.iter().find(|kind| **kind != "full_attention") {
            Some(kind) => bail!("`layer_types` has `{kind}`, which is not supported"),
            None => Ok(()),
        }
    }

    /// transformers 5 writes `rope_parameters`; earlier ones write `rope_theta` and `rope_scaling`.
    /// A `rope_scaling` that is not empty replaces all of `rope_parameters`.
    fn angles(self, context: usize) -> Result<Angles> {
        let theta = self.positive("rope_theta", Some(10_000.0))?;
        for name in ["rope_scaling", "rope_parameters"] {
            if let Some(mut rope) = self.optional::<Map<_, _>>(name)?.filter(|rope| !rope.is_empty()) {
                // This one key overrules from outside.
                let key = "original_max_position_embeddings";
                rope.extend(self.0.get(key).map(|outer| (key.into(), outer.clone())));
                let (rope, within) = (Fields(&rope), || format!("in `{name}`"));
                return Ok(Angles {
                    theta: rope.positive("rope_theta", Some(theta)).with_context(within)?,
                    scaling: rope.scaling(context).with_context(within)?,
                });
            }
        }
        Ok(Angles { theta, scaling: Scaling::None })
    }

    fn scaling(self, context: usize) -> Result<Scaling> {
        if let Some((kind, _)) = self.0.iter().find(|(_, value)| value.is_object()) {
            bail!("parameters for one type of layer, `{kind}`, are not supported");
        }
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
                let context = self.positive("original_max_position_embeddings", Some(context as f64))?;
                Scaling::Llama3 { factor: self.positive("factor", None)?, low, high, context }
            }
            Some(other) => {
                bail!("the RoPE type `{other}` is not supported; `default`, `linear` and `llama3` are")
            }
        })
    }
}
