//! A BERT encoder.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use serde::Deserialize;

use super::{Attention, config, host, tokens, weights};
use crate::{
    measure::Step,
    nn::{Activation, LayerNorm, Linear, VarBuilder, attention::AttnMask, embedding, layer_norm, linear},
};

const TEXTS: usize = 8;
const TOKENS: usize = 64;

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    hidden_act: Activation,
    layer_norm_eps: f64,
}

struct Layer {
    qkv: [Linear; 3],
    out: Linear,
    up: Linear,
    down: Linear,
    norms: [LayerNorm; 2],
}

impl Layer {
    fn load(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let square = |name: &str| linear(width, width, vb.pp(name));
        let norm = |name: &str| layer_norm(width, config.layer_norm_eps, vb.pp(name));
        Ok(Self {
            qkv: [
                square("attention.self.query")?,
                square("attention.self.key")?,
                square("attention.self.value")?,
            ],
            out: square("attention.output.dense")?,
            up: linear(width, hidden, vb.pp("intermediate.dense"))?,
            down: linear(hidden, width, vb.pp("output.dense"))?,
            norms: [norm("attention.output.LayerNorm")?, norm("output.LayerNorm")?],
        })
    }

    fn forward(&self, x: &Tensor, mask: &Tensor, config: &Config, attention: Attention) -> Result<Tensor> {
        let [q, k, v] = self.qkv.each_ref().map(|own| {
            own.forward(x)?.reshape((TEXTS, TOKENS, config.num_attention_heads, ()))?.transpose(1, 2)
        });
        let mixed = self.out.forward(&attention.attend([&q?, &k?, &v?], AttnMask::Mask(mask.clone()))?)?;
        let x = self.norms[0].forward(&(x + mixed)?)?;
        Ok(self.norms[1].forward(&(x.apply(&self.up)?.apply(&config.hidden_act)?.apply(&self.down)? + x)?)?)
    }
}

/// Eight padded texts of up to 64 tokens.
pub fn step(folder: &Path, attention: Attention) -> Result<Step> {
    let (config, vb): (Config, _) = (config(folder)?, weights(folder, DType::F32)?);
    let table = |rows: usize, name: &str| embedding(rows, config.hidden_size, vb.pp("embeddings").pp(name));
    let (words, kinds) = (table(config.vocab_size, "word_embeddings")?, table(2, "token_type_embeddings")?);
    let places = table(config.max_position_embeddings, "position_embeddings")?;
    let places = places.embeddings().narrow(0, 0, TOKENS)?.broadcast_add(&kinds.embeddings().get(0)?)?;
    let norm = layer_norm(config.hidden_size, config.layer_norm_eps, vb.pp("embeddings.LayerNorm"))?;
    let layers = (0..config.num_hidden_layers).map(|at| Layer::load(&config, vb.pp("encoder.layer").pp(at)));
    let (layers, tokens) = (layers.collect::<Result<Vec<_>>>()?, tokens((TEXTS, TOKENS))?);
    let padding = |at: usize| if at % TOKENS < TOKENS - 4 * (at / TOKENS) { 0.0 } else { f32::MIN };
    let mask =
        Tensor::from_iter((0..TEXTS * TOKENS).map(padding), &Device::Cpu)?.reshape((TEXTS, 1, 1, TOKENS))?;
    Ok(Box::new(move || {
        let x = words.forward(&tokens)?.broadcast_add(&places)?.apply(&norm)?;
        host(&layers.iter().try_fold(x, |x, layer| layer.forward(&x, &mask, &config, attention))?)
    }))
}
