//! A model's weights, on a device.

use anyhow::Result;
use kiln::{
    Session, Tensor,
    ops::{Linear, Weight},
};

use kiln_hub::Checkpoint;

use crate::{Config, Source};

/// A model's weights, in the type that the checkpoint has.
pub struct Model {
    pub(crate) session: Session,
    pub(crate) config: Config,
    pub(crate) embedding: Tensor,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: Tensor,
    pub(crate) head: Weight,
    size: Size,
    unused: Vec<String>,
}

/// How much a model's linear layers hold, which decides its speed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    /// The weights that every token meets.
    pub layer_weights: usize,
    /// The weights that make logits.
    pub head_weights: usize,
    /// The bytes of both.
    pub bytes: usize,
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    /// Gives the queries, the keys and the values side by side.
    pub qkv: Projection,
    pub output: Projection,
    pub mlp_norm: Tensor,
    /// The two parts of a gated unit.
    pub gate_up: Projection,
    pub down: Projection,
}

pub(crate) struct Projection {
    weight: Weight,
    bias: Option<Tensor>,
}

impl Projection {
    pub fn of(&self, x: &Tensor) -> Linear {
        Linear::new(x, &self.weight).bias(&self.bias)
    }
}

impl Model {
    /// Loads the weights at `source`, and checks each against `config`.
    pub fn load(session: &Session, source: &Source, config: Config) -> Result<Self> {
        let mut loader =
            Loader { session, checkpoint: Checkpoint::open(source)?, config: &config, size: Size::default() };
        let embedding = loader.table("model.embed_tokens")?;
        let head = match config.tied && !loader.checkpoint.has("lm_head.weight") {
            true => embedding.clone(),
            false => loader.table("lm_head")?,
        };
        (loader.size.head_weights, loader.size.bytes) = (head.numel(), head.bytes());
        let head = Weight::pack(&{ head })?;
        let layers = (0..config.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?;
        let norm = loader.norm("model.norm")?;
        let size = loader.size;
        // Old checkpoints store RoPE's frequencies, which follow from the configuration.
        let unused = loader.checkpoint.remaining().filter(|name| !name.ends_with(".inv_freq")).collect();
        Ok(Self { session: session.clone(), config, embedding, layers, norm, head, size, unused })
    }

    /// Its sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// How much its linear layers hold.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The checkpoint's tensors that the configuration has no place for.
    pub fn unused_tensors(&self) -> &[String] {
        &self.unused
    }
}

struct Loader<'a> {
    session: &'a Session,
    checkpoint: Checkpoint,
    config: &'a Config,
    size: Size,
}

impl Loader<'_> {
    fn layer(&mut self, index: usize) -> Result<Layer> {
        let Config { hidden, intermediate, heads, key_heads, head_dim, .. } = *self.config;
        let (queries, keys) = (heads * head_dim, key_heads * head_dim);
        let layer = format!("model.layers.{index}");
        Ok(Layer {
            attention_norm: self.norm(&format!("{layer}.input_layernorm"))?,
            qkv: self.attention(&layer, &[("q", queries), ("k", keys), ("v", keys)], hidden)?,
            output: self.attention(&layer, &[("o", hidden)], queries)?,
            mlp_norm: self.norm(&format!("{layer}.post_attention_layernorm"))?,
            gate_up: self.mlp(&layer, &["gate", "up"], &[2, intermediate], hidden)?,
            down: self.mlp(&layer, &["down"], &[hidden], intermediate)?,
        })
    }

    fn attention(&mut self, layer: &str, parts: &[(&str, usize)], inputs: usize) -> Result<Projection> {
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let parts = parts.iter().map(|&(part, outputs)| (format!("{layer}.self_attn.{part}_proj"), outputs));
        self.projection(parts.collect(), &[outputs], inputs, self.config.attention_bias)
    }

    fn mlp(&mut self, layer: &str, parts: &[&str], outputs: &[usize], inputs: usize) -> Result<Projection> {
        let parts = parts.iter().map(|part| (format!("{layer}.mlp.{part}_proj"), outputs[outputs.len() - 1]));
        self.projection(parts.collect(), outputs, inputs, self.config.mlp_bias)
    }

    /// The projections `parts`, each with its number of outputs, as one whose outputs have this `shape`.
    fn projection(
        &mut self,
        parts: Vec<(String, usize)>,
        shape: &[usize],
        inputs: usize,
        biased: bool,
    ) -> Result<Projection> {
        let mut take = |kind: &str, row: &[usize]| {
            let parts: Vec<_> = parts.iter().map(|(part, rows)| (format!("{part}.{kind}"), *rows)).collect();
            anyhow::Ok(self.checkpoint.take(self.session, &parts, row)?.reshape([shape, row].concat())?)
        };
        let (weight, bias) = (take("weight", &[inputs])?, biased.then(|| take("bias", &[])).transpose()?);
        self.size.layer_weights += weight.numel();
        self.size.bytes += weight.bytes();
        Ok(Projection { weight: Weight::pack(&weight)?, bias })
    }

    fn norm(&mut self, name: &str) -> Result<Tensor> {
        self.checkpoint.take(self.session, &[(format!("{name}.weight"), self.config.hidden)], &[])
    }

    /// A matrix with a row for each token.
    fn table(&mut self, name: &str) -> Result<Tensor> {
        let Config { vocabulary, hidden, .. } = *self.config;
        self.checkpoint.take(self.session, &[(format!("{name}.weight"), vocabulary)], &[hidden])
    }
}
