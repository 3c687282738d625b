//! The configuration in a GGUF file's keys, and in which tensors it has.

use anyhow::{Context, Result, bail, ensure};
use kiln::DType;
use kiln_hub::{Encoding, Gguf};
use serde_json::{Value, json};

use super::{Config, Family, Fields, Mixture};
use crate::rope::{Angles, Scaling};

/// The tensor by whose elements RoPE's frequencies are divided.
const DIVISORS: &str = "rope_freqs.weight";

/// Tokens that end an answer in any model that has them, whichever one the file names.
const ENDINGS: [&str; 5] = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>"];

pub(super) fn read(file: &Gguf) -> Result<Config> {
    parse(file).with_context(|| format!("cannot use {}", file.path().display()))
}

fn parse(file: &Gguf) -> Result<Config> {
    let fields = Fields(file.metadata());
    let architecture: &str = fields.required("general.architecture")?;
    let (family, key) = (Family::named(architecture)?, |name: &str| format!("{architecture}.{name}"));
    for name in ["attention.sliding_window", "attention.max_alibi_bias", "attention.clamp_kqv"] {
        fields.only(&key(name), json!(0))?;
    }
    fields.only(&key("attention.causal"), json!(true))?;
    fields.only(&key("rope.scaling.attn_factor"), json!(1))?;

    let names = ["head_count", "head_count_kv", "key_length"].map(|name| key(&format!("attention.{name}")));
    let (hidden, heads) = (fields.size(&key("embedding_length"), None)?, fields.size(&names[0], None)?);
    let head_dim = fields.size(&names[2], Some(hidden / heads))?;
    fields.only(&key("attention.value_length"), json!(head_dim))?;
    fields.only(&key("rope.dimension_count"), json!(head_dim))?;
    let Some(&[vocabulary @ (1..), _]) = file.shape("token_embd.weight") else {
        bail!("it has no matrix `token_embd.weight`")
    };
    let mixture = match family {
        Family::Qwen3Moe => Some(mixture(fields, key)?),
        _ => fields.only(&key("expert_count"), json!(0)).map(|()| None)?,
    };
    let has = |name| file.shape(name).is_some();
    let config = Config {
        vocabulary,
        context: fields.size(&key("context_length"), None)?,
        has_default_window: false,
        stops: stops(fields)?,
        repetition_penalty: 1.0,
        generation_refusal: None,
        layers: fields.size(&key("block_count"), None)?,
        hidden,
        intermediate: fields.size(&key("feed_forward_length"), None)?,
        heads,
        key_heads: fields.size(&names[1], Some(heads))?,
        head_dim,
        eps: fields.positive(&key("attention.layer_norm_rms_epsilon"), None)? as f32,
        angles: Angles {
            theta: fields.positive(&key("rope.freq_base"), Some(10_000.0))?,
            scaling: scaling(file, key, head_dim / 2)?,
        },
        tied: !has("output.weight"),
        qkv_bias: has("blk.0.attn_q.bias"),
        output_bias: has("blk.0.attn_output.bias"),
        mlp_bias: has("blk.0.ffn_up.bias"),
        family,
        mixture,
    };
    config.checked(names.each_ref().map(String::as_str))
}

/// As in llama.cpp, every layer is one, and the chosen experts' weights add up to 1.
fn mixture(fields: Fields, key: impl Fn(&str) -> String) -> Result<Mixture> {
    fields.only(&key("expert_weights_scale"), json!(1))?;
    let names = ["expert_count", "expert_used_count"].map(&key);
    let chosen = fields.size(&names[1], None)?;
    let share = Some(fields.size(&key("feed_forward_length"), None)? / chosen).filter(|&share| share > 0);
    let mixture = Mixture {
        experts: fields.size(&names[0], None)?,
        chosen,
        intermediate: fields.size(&key("expert_feed_forward_length"), share)?,
        normalizes: true,
        step: 1,
        dense: Vec::new(),
    };
    mixture.checked(names.each_ref().map(String::as_str))
}

fn stops(fields: Fields) -> Result<Vec<u32>> {
    let named = ["eos", "eot", "eom"].map(|name| fields.optional(&format!("tokenizer.ggml.{name}_token_id")));
    let tokens = fields.0.get("tokenizer.ggml.tokens").and_then(Value::as_array).into_iter().flatten();
    let endings = (0..).zip(tokens).filter(|(_, token)| ENDINGS.iter().any(|ending| *token == ending));
    named.into_iter().filter_map(Result::transpose).chain(endings.map(|(id, _)| Ok(id))).collect()
}

fn scaling(file: &Gguf, key: impl Fn(&str) -> String, pairs: usize) -> Result<Scaling> {
    let fields = Fields(file.metadata());
    // Zero stands for no factor.
    let factor = [key("rope.scaling.factor"), key("rope.scale_linear")].into_iter();
    let factor = { factor }.find(|name| fields.0.get(name).is_some_and(|value| value.as_f64() != Some(0.0)));
    let factor = match fields.optional(&key("rope.scaling.type"))?.unwrap_or("linear") {
        "none" => 1.0,
        "linear" => factor.map_or(Ok(1.0), |name| fields.positive(&name, None))?,
        other => bail!("the RoPE type `{other}` is not supported; `none` and `linear` are"),
    };
    if file.shape(DIVISORS).is_none() {
        return Ok(Scaling::Linear { factor });
    }
    let stored = file.checkpoint().read(DIVISORS, &[pairs])?;
    ensure!(stored.encoding == Encoding::Floats(DType::F32), "`{DIVISORS}` is {}, not f32", stored.encoding);
    let divisors =
        stored.bytes.as_chunks().0.iter().map(|&bytes| factor * f64::from(f32::from_le_bytes(bytes)));
    let divisors: Vec<_> = divisors.collect();
    ensure!(divisors.iter().all(|&divisor| divisor > 0.0), "`{DIVISORS}` must be above zero");
    Ok(Scaling::Each { divisors })
}
