//! A model's sizes and options. One that would change the arithmetic is honoured or refused.

mod fields;
mod folder;
mod generation;
mod gguf;

use anyhow::{Result, bail, ensure};
pub(crate) use fields::Fields;
use kiln::ops::MAX_HEAD_DIM;

use crate::{Source, rope::Angles};

/// The sizes and options of a model.
#[derive(Clone, Debug)]
pub struct Config {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The most tokens that a sequence can hold.
    pub context: usize,
    /// Whether `context` is cut down to a sliding window that the file leaves at its default.
    pub(crate) has_default_window: bool,
    /// The tokens that end an answer.
    pub stops: Vec<u32>,
    /// What the logit of a token that is already in the sequence is divided by. 1 changes nothing.
    pub repetition_penalty: f32,
    /// The error for a setting of generation that is not supported.
    pub(crate) generation_refusal: Option<String>,
    pub(crate) layers: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) eps: f32,
    pub(crate) angles: Angles,
    pub(crate) tied: bool,
    /// Whether the queries, the keys and the values have biases.
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) family: Family,
    pub(crate) mixture: Option<Mixture>,
}

/// The layers that are mixtures of experts.
#[derive(Clone, Debug)]
pub(crate) struct Mixture {
    pub experts: usize,
    /// The experts that each token goes through.
    pub chosen: usize,
    /// The features of an expert's gated unit.
    pub intermediate: usize,
    /// Whether the weights of a token's experts add up to 1. Otherwise those of all experts do.
    pub normalizes: bool,
    /// The last of each `step` layers is one, unless it is among the `dense`.
    pub step: usize,
    pub dense: Vec<usize>,
}

impl Mixture {
    /// Checks the number of experts and of the chosen, which have these `names`.
    fn checked(self, [all, chosen]: [&str; 2]) -> Result<Self> {
        ensure!(
            self.chosen <= self.experts,
            "`{chosen}` ({}) is above `{all}` ({})",
            self.chosen,
            self.experts
        );
        Ok(self)
    }
}

/// The architectures. They differ only in their defaults, but that both Qwen3 normalize each query and key, and one has experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

impl Family {
    fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "llama" => Self::Llama,
            "mistral" => Self::Mistral,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            "qwen3_moe" | "qwen3moe" => Self::Qwen3Moe,
            _ => bail!(
                "the architecture `{name}` is not supported; `llama`, `mistral`, `qwen2`, `qwen3` and `qwen3_moe` are"
            ),
        })
    }
}

impl Config {
    /// Reads the configuration of the model at `source`.
    pub fn read(source: &Source) -> Result<Self> {
        match source {
            Source::Folder(source) => folder::read(source),
            Source::Gguf(file) => gguf::read(file),
        }
    }

    /// Requires the model to ask for no way of generating that is not supported, such as beam search.
    pub fn check_generation(&self) -> Result<()> {
        match &self.generation_refusal {
            Some(refusal) => bail!("{refusal}"),
            None => Ok(()),
        }
    }

    /// The experts of layer number `layer`, if it has any.
    pub(crate) fn mixture_of(&self, layer: usize) -> Option<&Mixture> {
        self.mixture
            .as_ref()
            .filter(|own| (layer + 1).is_multiple_of(own.step) && !own.dense.contains(&layer))
    }

    /// The context in words, for messages.
    pub fn describe_context(&self) -> String {
        let origin = if self.has_default_window { ", the default of `sliding_window`" } else { "" };
        format!("the model's context of {}{origin}", self.context)
    }

    /// Checks the heads, whose number, number of key heads and length have these `names`.
    fn checked(self, [all, keys, length]: [&str; 3]) -> Result<Self> {
        let Self { heads, key_heads, head_dim, .. } = self;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`{all}` ({heads}) is no multiple of `{keys}` ({key_heads})"
        );
        let fits = head_dim.is_multiple_of(2) && (2..=MAX_HEAD_DIM).contains(&head_dim);
        ensure!(fits, "`{length}` is {head_dim}, but must be even and from 2 to {MAX_HEAD_DIM}");
        Ok(self)
    }
}
