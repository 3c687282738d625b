//! From a checkpoint's tensors to a model's weights.

mod experts;

use std::{
    panic::resume_unwind,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use anyhow::{Context, Result, ensure};
use kiln::{Session, Tensor, ops::Weight};
use kiln_hub::Checkpoint;
use kiln_multi::Communicator;

use crate::{
    Config, Model, Quantize, Source,
    config::Family,
    matrix::Matrix,
    model::{Layer, Mlp, Projection},
    share::Share,
};

/// The most layers that are loaded at once. Each has a few copies of a matrix in memory.
const MAX_THREADS: usize = 4;

/// A tensor's name in transformers, and in GGUF.
type Name = [&'static str; 2];

const EMBEDDING: Name = ["model.embed_tokens", "token_embd"];
const HEAD: Name = ["lm_head", "output"];
const LAYER: Name = ["model.layers", "blk"];
const QUERY: Name = ["self_attn.q_proj", "attn_q"];
const KEY: Name = ["self_attn.k_proj", "attn_k"];
const VALUE: Name = ["self_attn.v_proj", "attn_v"];

impl Model {
    /// Loads the weights at `source`, and checks each against `config`. They keep their encoding, unless `quantize`
    /// names one for the matrices.
    pub fn load(
        session: &Session,
        source: &Source,
        config: Config,
        quantize: Option<Quantize>,
    ) -> Result<Self> {
        Self::load_share(session, source, &config, quantize, Share::of(&config, 0, 1)?)
    }

    /// Like [`load`](Self::load), with only one rank's share of each layer. All ranks must then be given the same
    /// tokens, and get the same logits but for rounding.
    pub fn load_on(
        ranks: Communicator,
        source: &Source,
        config: Config,
        quantize: Option<Quantize>,
    ) -> Result<Self> {
        let share = Share::of(&config, ranks.rank(), ranks.size())?;
        let model = Self::load_share(ranks.session(), source, &config, quantize, share)?;
        Ok(Self { ranks: Some(ranks), ..model })
    }

    fn load_share(
        session: &Session,
        source: &Source,
        whole: &Config,
        quantize: Option<Quantize>,
        share: Share,
    ) -> Result<Self> {
        let config = share.config(whole);
        let (checkpoint, spelling) = (source.checkpoint()?, usize::from(matches!(source, Source::Gguf(_))));
        let loader = Loader { session, checkpoint, config: whole, share, spelling, quantize };
        let (([embedding, head], layers), norm) =
            (loader.weights()?, ["model.norm", "output_norm"][spelling]);
        let norm = loader.norm(norm, config.hidden)?;
        // RoPE's frequencies are a part of the configuration.
        let is_unused = |name: &String| !name.ends_with(".inv_freq") && name != "rope_freqs.weight";
        let unused = loader.checkpoint.remaining().filter(is_unused).collect();
        Ok(Self { session: session.clone(), config, embedding, layers, norm, head, unused, ranks: None })
    }
}

struct Loader<'a> {
    session: &'a Session,
    checkpoint: Checkpoint,
    config: &'a Config,
    share: Share,
    /// Which of a [`Name`] the checkpoint has.
    spelling: usize,
    quantize: Option<Quantize>,
}

impl Loader<'_> {
    /// The embedding and the head.
    fn tables(&self) -> Result<[Weight; 2]> {
        let table = |name: Name| {
            let shape = [self.config.vocabulary, self.config.hidden];
            let matrix = self.matrix(
                name[self.spelling].into(),
                shape,
                false,
                self.quantize.and(Some(Quantize::Q8_0)),
            );
            anyhow::Ok(self.upload(matrix?, &shape[..1], 0)?.weight)
        };
        // Either of two tied tables stands for both. A checkpoint that has both is not tied, as in transformers.
        let has = |name: Name| self.checkpoint.has(&format!("{}.weight", name[self.spelling]));
        let only = match (self.config.tied, has(EMBEDDING), has(HEAD)) {
            (true, _, false) => table(EMBEDDING)?,
            (true, false, true) => table(HEAD)?,
            _ => return Ok([table(EMBEDDING)?, table(HEAD)?]),
        };
        Ok([only.clone(), only])
    }

    /// The tables and all layers, or the error of the first that has one. The tables are the largest and come first, so
    /// that the layers can reuse the memory that they passed through.
    fn weights(&self) -> Result<([Weight; 2], Vec<Layer>)> {
        let (next, count) = (AtomicUsize::new(0), self.config.layers);
        let work = || {
            let indices =
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < count);
            let load = |index| (index, self.layer(index).inspect_err(|_| next.store(count, Relaxed)));
            indices.map(load).collect::<Vec<_>>()
        };
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let (tables, mut layers) = thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
            let (tables, mut layers) = (self.tables().inspect_err(|_| next.store(count, Relaxed)), work());
            layers.extend(
                others
                    .into_iter()
                    .flat_map(|other| other.join().unwrap_or_else(|panic| resume_unwind(panic))),
            );
            (tables, layers)
        });
        layers.sort_by_key(|(index, _)| *index);
        Ok((tables?, layers.into_iter().map(|(_, layer)| layer).collect::<Result<_>>()?))
    }

    fn layer(&self, index: usize) -> Result<Layer> {
        let Config { hidden, intermediate, heads, key_heads, head_dim, family, .. } = *self.config;
        let Config { qkv_bias, output_bias, mlp_bias, .. } = *self.config;
        let (queries, keys) = (heads * head_dim, key_heads * head_dim);
        let full = |name: Name| format!("{}.{index}.{}", LAYER[self.spelling], name[self.spelling]);
        let matrix = |name, shape, biased| self.matrix(full(name), shape, biased, self.quantize);
        let norm = |name, len| self.norm(&full(name), len);
        let summing = |name, inputs, own, biased| {
            self.upload(matrix(name, [hidden, inputs], biased)?.with_inputs(own)?, &[hidden], 0)
        };
        let share = &self.share;

        let attention_norm = norm(["input_layernorm", "attn_norm"], hidden)?;
        let mut parts: Vec<Matrix> = Vec::new();
        for (name, outputs, own) in
            [(QUERY, queries, &share.queries), (KEY, keys, &share.keys), (VALUE, keys, &share.keys)]
        {
            let mut part = matrix(name, [outputs, hidden], qkv_bias)?.with_outputs(own);
            if self.spelling == 1
                && matches!(family, Family::Llama | Family::Mistral)
                && [QUERY, KEY].contains(&name)
            {
                part.part_pairs(head_dim);
            }
            match parts.last_mut() {
                Some(last) if last.is_like(&part) => last.append(part),
                _ => parts.push(part),
            }
        }
        let mut qkv: Vec<Projection> = Vec::new();
        for part in parts {
            let (outputs, first) = (part.outputs, qkv.last().map_or(0, |last| last.columns.end));
            qkv.push(self.upload(part, &[outputs], first)?);
        }
        let head_norms = match family {
            Family::Qwen3 | Family::Qwen3Moe => Some([
                norm(["self_attn.q_norm", "attn_q_norm"], head_dim)?,
                norm(["self_attn.k_norm", "attn_k_norm"], head_dim)?,
            ]),
            _ => None,
        };
        let mlp = match self.config.mixture_of(index) {
            Some(mixture) => self.experts(&format!("{}.{index}", LAYER[self.spelling]), mixture)?,
            None => {
                let widening = |name| {
                    anyhow::Ok(
                        matrix(name, [intermediate, hidden], mlp_bias)?.with_outputs(&share.intermediate),
                    )
                };
                let (mut gate, up) =
                    (widening(["mlp.gate_proj", "ffn_gate"])?, widening(["mlp.up_proj", "ffn_up"])?);
                let width = share.intermediate.len();
                let gate_up = if gate.is_like(&up) {
                    gate.append(up);
                    vec![self.upload(gate, &[2, width], 0)?]
                } else {
                    vec![self.upload(gate, &[width], 0)?, self.upload(up, &[width], 0)?]
                };
                Mlp::Dense {
                    gate_up,
                    down: summing(
                        ["mlp.down_proj", "ffn_down"],
                        intermediate,
                        &share.intermediate,
                        mlp_bias,
                    )?,
                }
            }
        };
        Ok(Layer {
            attention_norm,
            qkv,
            head_norms,
            output: summing(["self_attn.o_proj", "attn_output"], queries, &share.queries, output_bias)?,
            mlp_norm: norm(["post_attention_layernorm", "ffn_norm"], hidden)?,
            mlp,
        })
    }

    fn matrix(
        &self,
        name: String,
        shape: [usize; 2],
        biased: bool,
        quantize: Option<Quantize>,
    ) -> Result<Matrix> {
        let ([outputs, inputs], bias) = (shape, format!("{name}.bias"));
        let mut weight = self.checkpoint.read(&format!("{name}.weight"), &shape)?;
        if let Some(quantize) = quantize {
            weight =
                quantize.apply(weight, inputs).with_context(|| format!("cannot quantize `{name}.weight`"))?;
        }
        ensure!(
            biased || self.spelling == 0 || !self.checkpoint.has(&bias),
            "only some layers have a `{bias}`"
        );
        let bias = biased.then(|| self.checkpoint.read(&bias, &[outputs])).transpose()?;
        Ok(Matrix { name, weight, bias, outputs, inputs })
    }

    /// `outputs` is the shape of its outputs, and `first` the place of the first among those of its neighbours.
    fn upload(&self, matrix: Matrix, outputs: &[usize], first: usize) -> Result<Projection> {
        let (shape, columns) = ([outputs, &[matrix.inputs]].concat(), first..first + matrix.outputs);
        let upload = || {
            let weight = matrix.weight.weight(self.session, &shape)?;
            let bias = matrix.bias.map(|bias| bias.upload(self.session, outputs)).transpose()?;
            anyhow::Ok(Projection { weight, bias, columns })
        };
        upload().with_context(|| format!("cannot load `{}`", matrix.name))
    }

    fn norm(&self, name: &str, len: usize) -> Result<Tensor> {
        let name = format!("{name}.weight");
        self.checkpoint
            .read(&name, &[len])?
            .upload(self.session, &[len])
            .with_context(|| format!("cannot load `{name}`"))
    }
}
