//! A model's weights, on a device.

use std::ops::Range;

use anyhow::Result;
use kiln::{
    DType, Session, Tensor,
    ops::{Experts, Weight},
};
use kiln_multi::Communicator;

use crate::Config;

/// A model's weights. [`Model::load`] reads them.
pub struct Model {
    pub(crate) session: Session,
    pub(crate) config: Config,
    pub(crate) embedding: Weight,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: Tensor,
    pub(crate) head: Weight,
    pub(crate) unused: Vec<String>,
    /// Those that have the rest of its layers. `config` has the sizes of this share.
    pub(crate) ranks: Option<Communicator>,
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
    /// They give the queries, the keys and the values side by side. Neighbours of one encoding are one.
    pub qkv: Vec<Projection>,
    /// The norms of each query and each key.
    pub head_norms: Option<[Tensor; 2]>,
    pub output: Projection,
    pub mlp_norm: Tensor,
    pub mlp: Mlp,
}

/// A layer's feed-forward part. The two halves of a gated unit are one weight, unless they differ in their encodings.
pub(crate) enum Mlp {
    Dense { gate_up: Vec<Projection>, down: Projection },
    Sparse { router: Weight, gate_up: Vec<Experts>, down: Experts },
}

impl Layer {
    /// Rounds its float weights to `dtype`, but for a router's.
    pub fn cast(&mut self, dtype: DType) -> Result<()> {
        let mut projections: Vec<_> = self.qkv.iter_mut().chain([&mut self.output]).collect();
        match &mut self.mlp {
            Mlp::Dense { gate_up, down } => projections.extend(gate_up.iter_mut().chain([down])),
            Mlp::Sparse { gate_up, down, .. } => {
                for experts in gate_up.iter_mut().chain([down]) {
                    *experts = experts.cast(dtype)?;
                }
            }
        }
        for projection in projections {
            projection.weight = projection.weight.cast(dtype)?;
        }
        Ok(())
    }
}

pub(crate) struct Projection {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    /// Its place among the outputs of its neighbours.
    pub columns: Range<usize>,
}

impl Model {
    /// Its sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// How much its linear layers hold, on this rank.
    pub fn size(&self) -> Size {
        let Config { hidden, intermediate, heads, key_heads, head_dim, vocabulary, .. } = self.config;
        let mut size = Size { layer_weights: 0, head_weights: vocabulary * hidden, bytes: self.head.bytes() };
        let bytes = |projection: &Projection| projection.weight.bytes();
        let [experts, chosen, features] =
            self.config.mixture.as_ref().map_or([1; 3], |own| [own.experts, own.chosen, own.intermediate]);
        for layer in &self.layers {
            let (rows, mlp_bytes) = match &layer.mlp {
                Mlp::Dense { gate_up, down } => {
                    (3 * intermediate, gate_up.iter().chain([down]).map(bytes).sum())
                }
                Mlp::Sparse { router, gate_up, down } => {
                    let all: usize = gate_up.iter().chain([down]).map(Experts::bytes).sum();
                    (experts + 3 * chosen * features, router.bytes() + all / experts * chosen)
                }
            };
            size.layer_weights += hidden * (2 * (heads + key_heads) * head_dim + rows);
            size.bytes += mlp_bytes + layer.qkv.iter().chain([&layer.output]).map(bytes).sum::<usize>();
        }
        size
    }

    /// Gives every rank the first rank's `prompt`. Their own may differ, since a chat template can read the clock.
    pub fn broadcast_prompt(&self, prompt: &mut Vec<u32>) -> Result<()> {
        prompt.resize(self.broadcast(vec![u32::try_from(prompt.len())?])?[0] as usize, 0);
        *prompt = self.broadcast(std::mem::take(prompt))?;
        Ok(())
    }

    /// The first rank's `values`. Every rank must give as many.
    pub(crate) fn broadcast(&self, values: Vec<u32>) -> Result<Vec<u32>> {
        let Some(ranks) = &self.ranks else { return Ok(values) };
        let signed: Vec<_> = values.into_iter().map(u32::cast_signed).collect();
        let shared = ranks.session().tensor(&signed, [signed.len()])?;
        ranks.broadcast(&shared, 0)?;
        Ok(shared.to_vec::<i32>()?.into_iter().map(i32::cast_unsigned).collect())
    }

    /// The checkpoint's tensors that the configuration has no place for.
    pub fn unused_tensors(&self) -> &[String] {
        &self.unused
    }
}
