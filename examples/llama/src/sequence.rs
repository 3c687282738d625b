//! The forward pass, against a cache of keys and values.

use std::iter::repeat_n;

use anyhow::{Result, bail, ensure};
use kiln::{
    DType, Tensor,
    ops::{Activation, Attention, Linear, Rope},
};

use crate::{Config, Model};

/// The most tokens that go through the model together. It bounds the memory of a long prompt.
const CHUNK: usize = 512;

/// A growing list of tokens. All its memory is allocated when it is made.
pub struct Sequence<'a> {
    model: &'a Model,
    /// The keys and then the values of each layer, as [2, head, position, feature].
    cache: Vec<Tensor>,
    /// What `forward` works in, as [token, feature].
    buffers: [Tensor; 6],
    cos: Tensor,
    sin: Tensor,
    /// The keys' positions 0, 1, 2... above a row of zeros for the values. Position zero turns
    /// nothing, so one RoPE writes both into the cache.
    positions: Tensor,
    len: usize,
}

impl<'a> Sequence<'a> {
    /// An empty sequence with room for `capacity` tokens, whose activations have the type `dtype`.
    pub fn new(model: &'a Model, capacity: usize, dtype: DType) -> Result<Self> {
        let Config { context, hidden, intermediate, heads, key_heads, head_dim, angles, .. } = model.config;
        let session = &model.session;
        ensure!(capacity <= context, "{capacity} tokens are beyond the model's context of {context}");
        ensure!(dtype.is_float(), "activations cannot be {dtype}; choose f32, f16 or bf16");
        let cache = model.layers.iter().map(|_| session.empty([2, key_heads, capacity, head_dim], dtype));
        let cache = cache.collect::<kiln::Result<_>>()?;
        let (queries, keys) = (heads * head_dim, key_heads * head_dim);
        let widths = [hidden, hidden, queries + 2 * keys, queries, queries, intermediate];
        let buffers = try_map(&widths, |&width| session.empty([capacity.min(CHUNK), width], dtype))?;
        let pairs = head_dim / 2;
        let [cos, sin] =
            try_map(&angles.tables(capacity, pairs), |table| session.tensor(table, [capacity, pairs]))?;
        let positions: Vec<i32> = (0..).take(capacity).chain(repeat_n(0, capacity)).collect();
        let positions = session.tensor(&positions, [2, capacity])?;
        Ok(Self { model, cache, buffers, cos, sin, positions, len: 0 })
    }

    /// The number of tokens that can still be fed.
    pub fn room(&self) -> usize {
        self.positions.shape()[1] - self.len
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
        let head = Linear::new(&session.cast(&last, DType::F32)?, &self.model.head);
        Ok(session.run(&head.rms_norm(&self.model.norm, config.eps))?.reshape([config.vocabulary])?)
    }

    /// Adds `tokens` to the cache, and gives the output of the last layer, as [token, feature].
    fn forward(&self, tokens: &[u32]) -> kiln::Result<Tensor> {
        let Model { session, config, embedding, layers, .. } = self.model;
        let Config { heads, key_heads, head_dim, eps, .. } = *config;
        let (count, end) = (tokens.len(), self.len + tokens.len());
        let [x, y, qkv, turned, mixed, gated] = &try_map(&self.buffers, |rows| rows.slice(0, 0..count))?;
        let by_head =
            |rows: &&Tensor| rows.reshape([1, count, rows.shape()[1] / head_dim, head_dim])?.transpose(1, 2);
        let [all_heads, queries, mixed_heads] = &try_map(&[qkv, turned, mixed], by_head)?;
        let q = all_heads.slice(1, 0..heads)?;
        let kv =
            all_heads.slice(1, heads..heads + 2 * key_heads)?.reshape([2, key_heads, count, head_dim])?;
        let positions = self.positions.slice(1, self.len..end)?;
        let turn_queries = Rope::new(&q, &self.cos, &self.sin, &positions.slice(0, 0..1)?);
        let turn_keys = Rope::new(&kv, &self.cos, &self.sin, &positions);

        let ids: Vec<i32> = tokens.iter().map(|&token| token as i32).collect();
        session.copy_into(&session.index_select(embedding, 0, &session.tensor(&ids, [count])?)?, x)?;
        for (layer, cache) in layers.iter().zip(&self.cache) {
            let [keys, values] =
                &try_map(&[0..1, 1..2], |half| cache.slice(0, half.clone())?.slice(2, 0..end))?;
            session.run_into(&layer.qkv.of(x).rms_norm(&layer.attention_norm, eps), qkv)?;
            session.run_into(&turn_queries, queries)?;
            session.run_into(&turn_keys, &cache.slice(2, self.len..end)?)?;
            session.run_into(&Attention::new(queries, keys, values).causal(true), mixed_heads)?;
            session.run_into(&layer.output.of(mixed).residual(x), y)?;

            let swiglu = layer.gate_up.of(y).rms_norm(&layer.mlp_norm, eps);
            session.run_into(&swiglu.activation(Activation::Silu).gated(), gated)?;
            session.run_into(&layer.down.of(gated).residual(y), x)?;
        }
        Ok(x.clone())
    }
}

/// `map`, for a function that can fail.
fn try_map<T, const N: usize>(
    items: &[T; N],
    make: impl Fn(&T) -> kiln::Result<Tensor>,
) -> kiln::Result<[Tensor; N]> {
    let tensors = items.iter().map(make).collect::<kiln::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|at| tensors[at].clone()))
}
