//! A Llama whose head is its embedding, in bf16, or in Q4_0 with f32 activations.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use serde::Deserialize;

use super::{Attention, config, host, tokens, weights};
use crate::{
    measure::Step,
    nn::{
        Linear, RmsNorm, VarBuilder, attention::AttnMask, kv_cache::KvCache, ops::silu, rms_norm,
        rotary_emb::rope,
    },
    quantized::{GgmlDType, QMatMul, QTensor},
};

const PROMPT: usize = 128;
const DECODED: usize = 32;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    rms_norm_eps: f64,
    rope_theta: f32,
}

enum Projection {
    Plain(Linear),
    Quantized(QMatMul),
}

impl Projection {
    /// A model with f32 activations is the quantized one.
    fn load(shape: (usize, usize), vb: VarBuilder) -> Result<Self> {
        let weight = vb.get(shape, "weight")?;
        Ok(match weight.dtype() {
            DType::F32 => {
                Self::Quantized(QMatMul::from_qtensor(QTensor::quantize(&weight, GgmlDType::Q4_0)?)?)
            }
            _ => Self::Plain(Linear::new(weight, None)),
        })
    }

    fn rows(&self, tokens: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Plain(layer) => layer.weight().embedding(&tokens.flatten_all()?)?.unsqueeze(0)?,
            Self::Quantized(layer) => layer.embedding(tokens)?,
        })
    }
}

impl Module for Projection {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        match self {
            Self::Plain(layer) => layer.forward(x),
            Self::Quantized(layer) => layer.forward(x),
        }
    }
}

struct Layer {
    norms: [RmsNorm; 2],
    qkv: [Projection; 3],
    out: Projection,
    gate: Projection,
    up: Projection,
    down: Projection,
    cache: KvCache,
}

impl Layer {
    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let keys = width / config.num_attention_heads * config.num_key_value_heads;
        let norm = |name: &str| rms_norm(width, config.rms_norm_eps, vb.pp(name));
        let own = |name: &str, shape| Projection::load(shape, vb.pp(name));
        Ok(Self {
            norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            qkv: [
                own("self_attn.q_proj", (width, width))?,
                own("self_attn.k_proj", (keys, width))?,
                own("self_attn.v_proj", (keys, width))?,
            ],
            out: own("self_attn.o_proj", (width, width))?,
            gate: own("mlp.gate_proj", (hidden, width))?,
            up: own("mlp.up_proj", (hidden, width))?,
            down: own("mlp.down_proj", (width, hidden))?,
            cache: KvCache::new(2, PROMPT + DECODED),
        })
    }

    fn forward(&mut self, x: &Tensor, [cos, sin]: &[Tensor; 2], attention: Attention) -> Result<Tensor> {
        let (normed, (length, pairs)) = (self.norms[0].forward(x)?, cos.dims2()?);
        let [q, k, v] = self.qkv.each_ref().map(|own| {
            own.forward(&normed)?.reshape((1, length, (), 2 * pairs))?.transpose(1, 2)?.contiguous()
        });
        let mask = AttnMask::causal_with_offset(self.cache.current_seq_len());
        let (k, v) = self.cache.append(&rope(&k?, cos, sin)?, &v?)?;
        let x = (x + attention.attend([&rope(&q?, cos, sin)?, &k, &v], mask)?.apply(&self.out)?)?;
        let normed = self.norms[1].forward(&x)?;
        Ok((x + (silu(&normed.apply(&self.gate)?)? * normed.apply(&self.up)?)?.apply(&self.down)?)?)
    }
}

/// A prompt of 128 tokens, or if it `decodes`, 32 tokens one by one from an empty cache. The logits of each are read.
pub fn step(folder: &Path, attention: Attention, is_quantized: bool, decodes: bool) -> Result<Step> {
    let dtype = if is_quantized { DType::F32 } else { DType::BF16 };
    let (config, vb): (Config, _) = (config(folder)?, weights(folder, dtype)?.pp("model"));
    let head = Projection::load((config.vocab_size, config.hidden_size), vb.pp("embed_tokens"))?;
    let norm = rms_norm(config.hidden_size, config.rms_norm_eps, vb.pp("norm"))?;
    let layers = (0..config.num_hidden_layers).map(|at| Layer::load(&config, vb.pp("layers").pp(at)));
    let (mut layers, pairs) =
        (layers.collect::<Result<Vec<_>>>()?, config.hidden_size / config.num_attention_heads / 2);
    let angle = |at: usize| (at / pairs) as f32 / config.rope_theta.powf((at % pairs) as f32 / pairs as f32);
    let angles = Tensor::from_iter((0..PROMPT * pairs).map(angle), &Device::Cpu)?.reshape((PROMPT, pairs))?;
    let (cos, sin, tokens) =
        (angles.cos()?.to_dtype(dtype)?, angles.sin()?.to_dtype(dtype)?, tokens((1, PROMPT))?);
    let (passes, length) = if decodes { (DECODED, 1) } else { (1, PROMPT) };
    Ok(Box::new(move || {
        layers.iter_mut().for_each(|layer| layer.cache.reset());
        let mut results = Vec::new();
        for start in 0..passes {
            let tables = [cos.narrow(0, start, length)?, sin.narrow(0, start, length)?];
            let x = head.rows(&tokens.narrow(1, start, length)?)?;
            let x = layers.iter_mut().try_fold(x, |x, layer| layer.forward(&x, &tables, attention))?;
            results.extend(host(&x.narrow(1, length - 1, 1)?.apply(&norm)?.apply(&head)?)?);
        }
        Ok(results)
    }))
}
