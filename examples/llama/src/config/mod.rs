//! A model's sizes and options. One that would change the arithmetic is honoured or refused.

mod fields;
mod folder;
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
    /// The tokens that end an answer.
    pub stops: Vec<u32>,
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
}

/// The architectures. They differ only in their defaults, but that Qwen3 normalizes each query and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

impl Family {
    fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "llama" => Self::Llama,
            "qwen2" => Self::Qwen2,
            "qwen3" => Self::Qwen3,
            _ => bail!("the architecture `{name}` is not supported; `llama`, `qwen2` and `qwen3` are"),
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
