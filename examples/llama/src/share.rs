//! One rank's part of each layer.
//!
//! A rank has some key heads with their queries, and some of the features of the gated unit, or of each expert's. So the attention and the gated
//! unit each end in a partial sum, and a layer takes two all-reduces.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::{Config, config::Mixture};

/// The lengths of quantized blocks. Features are cut between the largest that fit.
const BLOCKS: [usize; 2] = [256, 32];

/// Ranges of features.
pub(crate) struct Share {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    pub intermediate: Range<usize>,
    pub of_expert: Range<usize>,
}

impl Share {
    pub fn of(config: &Config, rank: usize, ranks: usize) -> Result<Self> {
        config.check_ranks(ranks)?;
        let Config { heads, key_heads, head_dim, intermediate, .. } = *config;
        let part = |count: usize, len: usize| count * rank / ranks * len..count * (rank + 1) / ranks * len;
        let features = |count: usize| {
            let block =
                BLOCKS.into_iter().find(|&block| count.is_multiple_of(block) && count / block >= ranks);
            part(count / block.unwrap_or(1), block.unwrap_or(1))
        };
        Ok(Self {
            queries: part(key_heads, heads / key_heads * head_dim),
            keys: part(key_heads, head_dim),
            intermediate: features(intermediate),
            of_expert: features(config.mixture.as_ref().map_or(0, |mixture| mixture.intermediate)),
        })
    }

    /// The sizes of a model that is only this share of `whole`.
    pub fn config(&self, whole: &Config) -> Config {
        let [heads, key_heads] = [&self.queries, &self.keys].map(|features| features.len() / whole.head_dim);
        let mixture =
            whole.mixture.clone().map(|mixture| Mixture { intermediate: self.of_expert.len(), ..mixture });
        Config { heads, key_heads, intermediate: self.intermediate.len(), mixture, ..whole.clone() }
    }
}

impl Config {
    /// Requires the layers to have a share for each of so many ranks.
    pub fn check_ranks(&self, ranks: usize) -> Result<()> {
        let Self { key_heads, intermediate, .. } = *self;
        let most = key_heads.min(
            self.mixture.as_ref().map_or(intermediate, |mixture| mixture.intermediate.min(intermediate)),
        );
        ensure!(
            ranks <= most,
            "the model has {key_heads} key heads, so it takes at most {most} ranks, not {ranks}"
        );
        Ok(())
    }
}
