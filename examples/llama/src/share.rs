//! One rank's part of each layer.
//!
//! A rank has some key heads with their queries, and some of the gated unit's features. So the attention and the gated
//! unit each end in a partial sum, and a layer takes two all-reduces.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::Config;

/// The lengths of quantized blocks. Features are cut between the largest that fit.
const BLOCKS: [usize; 2] = [256, 32];

/// Ranges of features.
pub(crate) struct Share {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub intermediate: Range<usize>,
}

impl Share {
    pub fn of(config: &Config, rank: usize, ranks: usize) -> Result<Self> {
        config.check_ranks(ranks)?;
        let Config { heads, key_heads, head_dim, intermediate, .. } = *config;
        let part = |count: usize, len: usize| count * rank / ranks * len..count * (rank + 1) / ranks * len;
        let fits = |&block: &usize| intermediate.is_multiple_of(block) && intermediate / block >= ranks;
        let block = BLOCKS.into_iter().find(fits).unwrap_or(1);
        Ok(Self {
            queries: part(key_heads, heads / key_heads * head_dim),
            keys: part(key_heads, head_dim),
            intermediate: part(intermediate / block, block),
        })
    }

    /// The sizes of a model that is only this share of `whole`.
    pub fn config(&self, whole: &Config) -> Config {
        let [heads, key_heads] = [&self.queries, &self.keys].map(|features| features.len() / whole.head_dim);
        Config { heads, key_heads, intermediate: self.intermediate.len(), ..whole.clone() }
    }
}

impl Config {
    /// Requires the layers to have a share for each of so many ranks.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let Self { key_heads, intermediate, .. } = *self;
        let most = key_heads.min(intermediate);
        ensure!(
            ranks <= most,
            "the model has {key_heads} key heads, so it takes at most {most} ranks, not {ranks}"
        );
        Ok(())
    }
}
