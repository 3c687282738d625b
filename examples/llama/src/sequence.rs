//! The forward pass, against a cache of keys and values.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use kiln::{
    DType, Tensor,
    ops::{Attention, Linear, Rope},
};

use crate::{Config, Model, model::Layer};

/// The most tokens that go through the model together. It bounds the memory of a long prompt.
const CHUNK: usize = 512;

/// A growing list of tokens. All its lasting memory is allocated when it is made.
pub struct Sequence<'a> {
    model: &'a Model,
    dtype: DType,
    /// The keys and the values of each layer, as [1, head, position, feature].
    cache: Vec<[Tensor; 2]>,
    cos: Tensor,
    sin: Tensor,
    /// 0, 1, 2 and so on.
    positions: Tensor,
    len: usize,
}

impl<'a> Sequence<'a> {
    /// An empty sequence with room for `capacity` tokens, whose activations have the type `dtype`.
    pub fn new(model: &'a Model, capacity: usize, dtype: DType) -> Result<Self> {
        let (session, Config { context, key_heads, head_dim, angles, .. }) = (&model.session, &model.config);
        ensure!(capacity <= *context, "{capacity} tokens are beyond the model's context of {context}");
        ensure!(dtype.is_float(), "activations cannot be {dtype}; choose f32, f16 or bf16");
        let half = || session.empty([1, *key_heads, capacity, *head_dim], dtype);
        let cache = model.layers.iter().map(|_| Ok([half()?, half()?])).collect::<Result<_>>()?;
        let pairs = head_dim / 2;
        let [cos, sin] =
            angles.tables(capacity, pairs).map(|table| session.tensor(&table, [capacity, pairs]));
        let positions = session.tensor(&(0..).take(capacity).collect::<Vec<i32>>(), [capacity])?;
        Ok(Self { model, dtype, cache, cos: cos?, sin: sin?, positions, len: 0 })
    }

    /// The number of tokens that can still be fed.
    pub fn room(&self) -> usize {
        self.positions.numel() - self.len
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Appends `tokens`, and gives the `f32` logits of the token that follows them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let Model { session, config, .. } = self.model;
        ensure!(
            tokens.len() <= self.room(),
            "{} tokens do not fit in room for {}",
            tokens.len(),
            self.room()
        );
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocabulary) {
            bail!("the token {token} is outside the model's vocabulary of {}", config.vocabulary);
        }
        let mut last = None;
        for chunk in tokens.chunks(CHUNK) {
            last = Some(self.forward(chunk)?.slice(0, chunk.len() - 1..chunk.len())?);
            self.len += chunk.len();
        }
        let Some(last) = last else { bail!("the prompt is empty") };
        let last = session.rms_norm(&self.convert(last, DType::F32)?, &self.model.norm, config.eps)?;
        Ok(session.run(&Linear::new(&last, &self.model.head))?.reshape([config.vocabulary])?)
    }

    /// The output of the last layer, as [token, feature].
    fn forward(&self, tokens: &[u32]) -> kiln::Result<Tensor> {
        let Model { session, config, embedding, layers, .. } = self.model;
        let ids: Vec<i32> = tokens.iter().map(|&token| token as i32).collect();
        let embedded = session.index_select(embedding, 0, &session.tensor(&ids, [ids.len()])?)?;
        let mut x = self.convert(embedded, self.dtype)?;
        // Every layer's attention writes here, with the heads of a token side by side.
        let mixed = session.empty([tokens.len(), config.heads * config.head_dim], self.dtype)?;
        for (layer, cache) in layers.iter().zip(&self.cache) {
            self.attend(layer, cache, &x, &mixed)?;
            x = session.run(&layer.output.of(&mixed).residual(&x))?;

            let both =
                session.run(&layer.gate_up.of(&session.rms_norm(&x, &layer.mlp_norm, config.eps)?))?;
            let width = config.intermediate;
            let gated = session.swiglu(&both.slice(1, 0..width)?, &both.slice(1, width..2 * width)?)?;
            x = session.run(&layer.down.of(&gated).residual(&x))?;
        }
        Ok(x)
    }

    /// Adds the keys and values of `x` to the cache, and writes its attention to `mixed`.
    fn attend(
        &self,
        layer: &Layer,
        [keys, values]: &[Tensor; 2],
        x: &Tensor,
        mixed: &Tensor,
    ) -> kiln::Result<()> {
        let (session, Config { heads, key_heads, head_dim, eps, .. }) =
            (&self.model.session, self.model.config());
        let count = x.shape()[0];
        let (new, all) = (self.len..self.len + count, 0..self.len + count);
        let by_head =
            |rows: &Tensor| rows.reshape([1, count, rows.shape()[1] / head_dim, *head_dim])?.transpose(1, 2);
        let qkv =
            by_head(&session.run(&layer.qkv.of(&session.rms_norm(x, &layer.attention_norm, *eps)?))?)?;
        let positions = self.positions.slice(0, new.clone())?;
        let turned = |part: Range<usize>| {
            kiln::Result::Ok(Rope::new(&qkv.slice(1, part)?, &self.cos, &self.sin, &positions))
        };

        let first_value = heads + key_heads;
        let queries = session.run(&turned(0..*heads)?)?;
        session.run_into(&turned(*heads..first_value)?, &keys.slice(2, new.clone())?)?;
        session.copy_into(&qkv.slice(1, first_value..first_value + key_heads)?, &values.slice(2, new)?)?;
        let attention = Attention::new(&queries, &keys.slice(2, all.clone())?, &values.slice(2, all)?);
        session.run_into(&attention.causal(true), &by_head(mixed)?)
    }

    fn convert(&self, x: Tensor, dtype: DType) -> kiln::Result<Tensor> {
        if x.dtype() == dtype { Ok(x) } else { self.model.session.cast(&x, dtype) }
    }
}
