//! A checked call of attention.

use kiln_launch::{Check, DType, MAX_NARROW, Output, Result};
use kiln_tile::{expr::Program, hopper::boxes};

use super::{Attention, MAX_HEAD_DIM, mods::Mods, options::Options, ragged};

/// A checked [`Attention`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub(super) output: Output,
    /// The batch times the key heads.
    pub(super) key_heads: usize,
    /// The query heads for each key head.
    pub(super) group: usize,
    pub(super) queries: usize,
    pub(super) keys: usize,
    pub(super) dim: usize,
    pub(super) value_dim: usize,
    pub(super) causal: bool,
    pub(super) scale: f32,
    /// Whether sequences have lengths of their own.
    pub(super) ragged: bool,
    /// The number of sequences that are packed into the batch of one, if any are.
    pub(super) packed: Option<usize>,
    pub(super) has_sinks: bool,
    /// Whether the device has TMA, and it can load all three inputs.
    pub(super) suits_tma: bool,
    pub(super) masked: bool,
    /// The steps of the expressions, and their constants.
    pub(super) mods: Option<(Program, Vec<u32>)>,
    pub(super) has_mask_mod: bool,
    pub(super) options: Options,
}

impl Problem {
    /// Whether a score or a weight has a value of its own to look up or to draw.
    pub(super) fn is_elementwise(&self) -> bool {
        self.masked || self.mods.is_some() || self.options.dropout.is_some()
    }

    /// Whether its scores take few registers on their way to weights.
    pub(super) fn has_plain_scores(&self) -> bool {
        !self.is_elementwise() && self.options.softcap.is_none()
    }

    /// Whether sums of so many `terms` suit tensor cores. Their accumulators drift, and past this that would near the rounding
    /// of the weights.
    pub(super) fn suits_tensor_cores(&self, terms: usize) -> bool {
        terms <= if self.output.dtype == DType::F16 { 1 << 17 } else { 1 << 20 }
    }

    /// The shape of all the scores.
    pub(super) fn scores(&self) -> [usize; 4] {
        [self.output.shape[0], self.output.shape[1], self.queries, self.keys]
    }

    /// The queries of one key head.
    pub(super) fn rows(&self) -> usize {
        self.group * self.queries
    }

    /// The most tiles of `height` that cover `len` rows. Each packed sequence has tiles of its own.
    pub(super) fn tiles(&self, len: usize, height: usize) -> usize {
        self.segments().map_or(len.div_ceil(height), |segments| len / height + segments)
    }

    /// The packed sequences, and the margins around them.
    pub(super) fn segments(&self) -> Option<usize> {
        self.packed.map(|sequences| sequences + ragged::MARGINS)
    }

    /// The number of multiply-adds. That of packed sequences is a guess, since their lengths are on the device.
    pub(super) fn work(&self) -> usize {
        let diagonal = self.queries.min(self.keys);
        let seen = match self.causal {
            true => diagonal * self.keys - diagonal * diagonal.saturating_sub(1) / 2,
            false => self.queries * self.keys,
        };
        let seen = seen / self.packed.unwrap_or(1).max(1);
        (self.key_heads * self.group).saturating_mul(seen).saturating_mul(self.dim + self.value_dim)
    }
}

impl Attention {
    pub(super) fn check(&self, check: Check) -> Result<Problem> {
        check.float("q", &self.q)?;
        check.dtype("k", &self.k, &[self.q.dtype()])?;
        check.dtype("v", &self.v, &[self.q.dtype()])?;
        let names = ["batch", "heads", "length", "dim"];
        let [batch, heads, queries, dim] = check.dims("q", &self.q, names)?;
        let [_, key_heads, keys, _] = check.dims("k", &self.k, names)?;
        let [.., value_dim] = check.dims("v", &self.v, names)?;
        check.has_shape("k", &self.k, &[batch, key_heads, keys, dim])?;
        check.has_shape("v", &self.v, &[batch, key_heads, keys, value_dim])?;
        check.shape(heads.is_multiple_of(key_heads), || {
            format!("the {heads} heads of `q` are no multiple of the {key_heads} heads of `k`")
        })?;
        if let Some(lengths) = &self.lengths {
            check.dtype("lengths", lengths, &[DType::I32])?;
            check.has_shape("lengths", lengths, &[batch])?;
        }
        if let Some(mask) = &self.mask {
            check.dtype("mask", mask, &[DType::FLOATS, &[DType::Bool]].concat())?;
            check.broadcast("mask", mask, &[batch, heads, queries, keys])?;
        }
        if let Some(sinks) = &self.sinks {
            check.float("sinks", sinks)?;
            check.has_shape("sinks", sinks, &[heads])?;
        }
        self.mods.as_ref().map_or(Ok(()), |mods| mods.check(check, [batch, heads, queries, keys]))?;
        self.options.check(check, batch * heads * queries)?;
        check.shape(dim > 0 && (value_dim > 0 || !self.options.lse), || {
            "the dim of `q` and `k`, or with `lse` that of `v`, is empty".into()
        })?;
        let longest = queries.max(keys);
        check.limit(longest, MAX_NARROW, || format!("a length of {longest}"))?;
        let widest = dim.max(value_dim);
        check.limit(widest, MAX_HEAD_DIM, || format!("a head dim of {widest}"))?;
        let scale = self.scale.unwrap_or((dim as f64).powf(-0.5) as f32);
        check.argument(scale.is_finite(), || format!("`scale` is {scale}, but must be finite"))?;
        Ok(Problem {
            output: Output::new(vec![batch, heads, queries, value_dim], self.q.dtype())?,
            key_heads: batch * key_heads,
            group: heads / key_heads.max(1),
            queries,
            keys,
            dim,
            value_dim,
            causal: self.causal,
            scale,
            ragged: self.lengths.is_some(),
            packed: None,
            has_sinks: self.sinks.is_some(),
            masked: self.mask.is_some(),
            mods: self
                .mods
                .as_ref()
                .map(|Mods { formula, .. }| (formula.program().clone(), formula.indexed_words().collect())),
            has_mask_mod: self.mods.as_ref().is_some_and(Mods::has_mask),
            options: self.options,
            suits_tma: self.q.context().device().has_tma()
                && [&self.q, &self.k.transpose(2, 3)?, &self.v]
                    .iter()
                    .all(|input| boxes(input).suits_hardware()),
        })
    }
}
