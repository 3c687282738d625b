//! The forward pass, against a cache of keys and values.
//!
//! The pass is recorded once for each number of tokens. Whatever changes from step to step is in a
//! tensor, so decoding only replays it.

use anyhow::{Result, bail, ensure};
use kiln::{
    DType, Recording, Tensor,
    ops::{Activation, Attention, Cast, IndexSelect, Linear, Rope},
};

use crate::{Config, Model};

/// The most tokens that go through the model together. It bounds the memory of a long prompt.
const CHUNK: usize = 512;

/// A growing list of tokens. Its cache and its buffers are allocated when it is made.
pub struct Sequence<'a> {
    model: &'a Model,
    /// Each layer's cache, as [1, head, position, feature]: the keys' heads, and then the values'.
    cache: Vec<Tensor>,
    /// What a pass works in, as [token, feature].
    buffers: [Tensor; 6],
    cos: Tensor,
    sin: Tensor,
    /// The last pass, to be used again for as many tokens.
    pass: Option<Pass>,
    len: usize,
}

/// The way of some tokens through the layers.
struct Pass {
    count: usize,
    /// Their ids, their positions, and the length of the sequence with them.
    input: Tensor,
    recording: Recording,
}

impl<'a> Sequence<'a> {
    /// An empty sequence with room for `capacity` tokens, whose activations have the type `dtype`.
    pub fn new(model: &'a Model, capacity: usize, dtype: DType) -> Result<Self> {
        let Config { context, hidden, intermediate, heads, key_heads, head_dim, angles, .. } = model.config;
        let session = &model.session;
        ensure!(capacity <= context, "{capacity} tokens are beyond the model's context of {context}");
        ensure!(dtype.is_float(), "activations cannot be {dtype}; choose f32, f16 or bf16");
        let cache = model.layers.iter().map(|_| session.empty([1, 2 * key_heads, capacity, head_dim], dtype));
        let cache = cache.collect::<kiln::Result<_>>()?;
        let (queries, keys) = (heads * head_dim, key_heads * head_dim);
        let widths = [hidden, hidden, queries + 2 * keys, queries, queries, intermediate];
        let buffers = try_map(&widths, |&width| session.empty([capacity.min(CHUNK), width], dtype))?;
        let pairs = head_dim / 2;
        let [cos, sin] =
            try_map(&angles.tables(capacity, pairs), |table| session.tensor(table, [capacity, pairs]))?;
        Ok(Self { model, cache, buffers, cos, sin, pass: None, len: 0 })
    }

    /// The number of tokens that can still be fed.
    pub fn room(&self) -> usize {
        self.cos.shape()[0] - self.len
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
        }
        let Some(last) = last else { bail!("the prompt is empty") };
        let head = Linear::new(&session.cast(&last, DType::F32)?, &self.model.head);
        Ok(session.run(&head.rms_norm(&self.model.norm, config.eps))?.reshape([config.vocabulary])?)
    }

    /// Adds `tokens` to the cache, and gives the output of the last layer, as [token, feature].
    fn forward(&mut self, tokens: &[u32]) -> kiln::Result<Tensor> {
        let (session, count) = (&self.model.session, tokens.len());
        let pass =
            self.pass.take().filter(|pass| pass.count == count).map_or_else(|| self.record(count), Ok)?;
        let pass = self.pass.insert(pass);
        let ids = tokens.iter().map(|&token| token as i32);
        let input: Vec<i32> = ids.chain((self.len..=self.len + count).map(|at| at as i32)).collect();
        session.copy_into(&session.tensor(&input, [input.len()])?, &pass.input)?;
        pass.recording.replay()?;
        self.len += count;
        self.buffers[0].slice(0, 0..count)
    }

    fn record(&self, count: usize) -> kiln::Result<Pass> {
        let Model { session, config, embedding, layers, .. } = self.model;
        let Config { heads, key_heads, head_dim, eps, .. } = *config;
        let input = session.empty([2 * count + 1], DType::I32)?;
        let parts = [0..count, count..2 * count, 2 * count..2 * count + 1];
        let [ids, positions, length] = &try_map(&parts, |part| input.slice(0, part.clone()))?;
        let [x, y, qkv, turned, mixed, gated] = &try_map(&self.buffers, |rows| rows.slice(0, 0..count))?;
        let by_head =
            |rows: &&Tensor| rows.reshape([1, count, rows.shape()[1] / head_dim, head_dim])?.transpose(1, 2);
        let [all_heads, queries, mixed_heads] = &try_map(&[qkv, turned, mixed], by_head)?;
        let (q, kv) = (all_heads.slice(1, 0..heads)?, all_heads.slice(1, heads..heads + 2 * key_heads)?);
        let rope = |heads| Rope::new(heads, &self.cos, &self.sin, positions);

        let mut recording = session.recording();
        let embedded = session.empty(x.shape(), embedding.dtype())?;
        recording.push(IndexSelect::new(embedding, 0, ids), &embedded)?;
        recording.push(Cast::new(&embedded, x.dtype()), x)?;
        for (layer, cache) in layers.iter().zip(&self.cache) {
            let [keys, values] =
                &try_map(&[0, key_heads], |&first| cache.slice(1, first..first + key_heads))?;
            recording.push(layer.qkv.of(x).rms_norm(&layer.attention_norm, eps), qkv)?;
            recording.push(rope(&q), queries)?;
            recording.push(rope(&kv).turned_heads(key_heads).cache(cache), cache)?;
            recording
                .push(Attention::new(queries, keys, values).lengths(length).causal(true), mixed_heads)?;
            recording.push(layer.output.of(mixed).residual(x), y)?;

            let swiglu = layer.gate_up.of(y).rms_norm(&layer.mlp_norm, eps).activation(Activation::Silu);
            recording.push(swiglu.gated(), gated)?;
            recording.push(layer.down.of(gated).residual(y), x)?;
        }
        Ok(Pass { count, input, recording })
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
