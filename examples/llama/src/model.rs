//! A model's weights, on a device.

use std::ops::Range;

use anyhow::Result;
use kiln::{Session, Tensor, ops::Weight};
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
    pub gate_up: GateUp,
    pub down: Projection,
}

impl Layer {
    pub fn projections_mut(&mut self) -> impl Iterator<Item = &mut Projection> {
        let gate_up = match &mut self.gate_up {
            GateUp::Fused(both) => std::slice::from_mut(&mut **both),
            GateUp::Apart(both) => &mut both[..],
        };
        self.qkv.iter_mut().chain(gate_up).chain([&mut self.output, &mut self.down])
    }
}

pub(crate) struct Projection {
    pub weight: Weight,
    pub bias: Option<Tensor>,
    /// Its place among the outputs of its neighbours.
    pub columns: Range<usize>,
}

/// The two parts of a gated unit.
pub(crate) enum GateUp {
    Fused(Box<Projection>),
    /// They differ in their encodings.
    Apart(Box<[Projection; 2]>),
}

impl Model {
    /// Its sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// How much its linear layers hold, on this rank.
    pub fn size(&self) -> Size {
        let Config { layers, hidden, intermediate, heads, key_heads, head_dim, vocabulary, .. } = self.config;
        let projections = self.layers.iter().flat_map(|layer| {
            let gate_up = match &layer.gate_up {
                GateUp::Fused(both) => std::slice::from_ref(&**both),
                GateUp::Apart(both) => &both[..],
            };
            layer.qkv.iter().chain(gate_up).chain([&layer.output, &layer.down])
        });
        Size {
            layer_weights: layers * hidden * (2 * (heads + key_heads) * head_dim + 3 * intermediate),
            head_weights: vocabulary * hidden,
            bytes: projections.map(|projection| projection.weight.bytes()).sum::<usize>() + self.head.bytes(),
        }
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
