//! The forward pass, against a pool of pages of keys and values.
//!
//! A pass is recorded once for its shape. Whatever changes from step to step is in one tensor, so decoding only
//! writes that and replays.

use kiln::{
    DType, Recording, Result, Tensor,
    ops::{
        Activation, Add, Attention, Cast, Embedding, Expr, IndexSelect, Linear, PageTable, PagedAttention,
        Precision, RmsNorm, Rope,
    },
};
use kiln_multi::{Communicator, ReduceOp};

use crate::{
    Config, Model, mixture,
    model::{Layer, Mlp, Projection},
};

/// The tokens in a page.
pub(crate) const PAGE: usize = 32;

/// How a model computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arithmetic {
    /// The type of the activations and of the cache. [`Model::choose_dtype`] gives the device's default.
    pub dtype: DType,
    /// How much the linear layers may round their activations.
    pub precision: Precision,
}

impl Default for Arithmetic {
    fn default() -> Self {
        Self { dtype: DType::F32, precision: Precision::Full }
    }
}

/// What the tokens of a pass are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// The last `tokens` of one sequence of `length`. Its keys are gathered from their pages, for the attention that
    /// has tiles. The input ends with the pool's row of each position.
    Gathered { tokens: usize, length: usize },
    /// Any number for one sequence, or one for each of several. Keys are read in their pages. The input ends with a
    /// [`PageTable`]: the offsets, the lengths, and `pages` pages for each sequence.
    Paged { tokens: usize, sequences: usize, pages: usize },
}

/// One forward pass.
pub(crate) struct Pass {
    pub shape: Shape,
    /// Their ids, their positions and their rows in the pool, and then what `shape` says.
    pub input: Tensor,
    /// Among ranks, the calls up to each partial sum, with that.
    parts: Vec<(Recording, Tensor)>,
    /// The calls after the last.
    rest: Recording,
    /// The output of the last layer, as [token, feature].
    pub hidden: Tensor,
    /// What follows each sequence, as [sequence, token] in `f32`.
    pub logits: Tensor,
}

impl Pass {
    pub fn is_graph(&self) -> bool {
        self.rest.is_graph()
    }

    pub fn run(&mut self, ranks: Option<&Communicator>) -> Result<()> {
        for (recording, sum) in &mut self.parts {
            recording.replay()?;
            ranks.map_or(Ok(()), |ranks| ranks.all_reduce(sum, ReduceOp::Sum))?;
        }
        self.rest.replay()
    }
}

/// All the memory that passes work in.
pub(crate) struct Workspace<'a> {
    pub model: &'a Model,
    arithmetic: Arithmetic,
    /// Each layer's pool, as [head, row, feature]: the keys' heads, and then the values'.
    pools: Vec<Tensor>,
    /// The same for one sequence of one layer, in order.
    gathered: Tensor,
    /// Activations, as [token, feature].
    buffers: [Tensor; 6],
    mixture: Option<mixture::Buffers>,
    logits: Tensor,
    cos: Tensor,
    sin: Tensor,
}

/// How much a [`Workspace`] holds.
pub(crate) struct Capacity {
    pub pages: usize,
    /// The most tokens in a sequence, and in a pass.
    pub length: usize,
    pub tokens: usize,
    pub sequences: usize,
}

/// Where the attention of a pass finds its keys.
enum Keys {
    Gathered { rows: Tensor },
    Paged(Box<PageTable>),
}

impl<'a> Workspace<'a> {
    pub fn new(model: &'a Model, capacity: Capacity, arithmetic: Arithmetic) -> Result<Self> {
        let Config { vocabulary, hidden, intermediate, heads, key_heads, head_dim, .. } = model.config;
        let (session, dtype) = (&model.session, arithmetic.dtype);
        let pool = |rows| session.empty([2 * key_heads, rows, head_dim], dtype);
        let (queries, keys, pairs) = (heads * head_dim, key_heads * head_dim, head_dim / 2);
        let widths = [hidden, hidden, queries + 2 * keys, queries, queries, intermediate];
        let pools = model.layers.iter().map(|_| pool(capacity.pages * PAGE)).collect::<Result<_>>()?;
        let tables = model.config.angles.tables(capacity.length, pairs);
        let [cos, sin] = try_map(&tables, |table| session.tensor(table, [capacity.length, pairs]))?;
        Ok(Self {
            model,
            arithmetic,
            pools,
            gathered: pool(capacity.length)?,
            buffers: try_map(&widths, |&width| session.empty([capacity.tokens, width], dtype))?,
            mixture: model
                .config
                .mixture
                .as_ref()
                .map(|own| mixture::Buffers::new(session, own, [capacity.tokens, hidden], dtype))
                .transpose()?,
            logits: session.empty([capacity.sequences, vocabulary], DType::F32)?,
            cos,
            sin,
        })
    }

    pub fn record(&self, shape: Shape) -> Result<Pass> {
        let Model { session, config, embedding, layers, ranks, .. } = self.model;
        let (count, sequences, rest) = match shape {
            Shape::Gathered { tokens, length } => (tokens, 1, length),
            Shape::Paged { tokens, sequences, pages } => (tokens, sequences, (2 + pages) * sequences + 1),
        };
        let input = session.empty([3 * count + rest], DType::I32)?;
        let [ids, positions, slots] =
            &try_map(&[0, 1, 2], |at| input.slice(0, at * count..(at + 1) * count))?;
        let tail = input.slice(0, 3 * count..input.numel())?;
        let keys = match shape {
            Shape::Gathered { .. } => Keys::Gathered { rows: tail },
            Shape::Paged { pages, .. } => {
                let parts = [0..sequences + 1, sequences + 1..2 * sequences + 1, 2 * sequences + 1..rest];
                let [offsets, lengths, table] = &try_map(&parts, |part| tail.slice(0, part.clone()))?;
                Keys::Paged(PageTable::new(&table.reshape([sequences, pages])?, offsets, lengths).into())
            }
        };
        let [x, y, qkv, queries, mixed, gated] = &try_map(&self.buffers, |rows| rows.slice(0, 0..count))?;

        let (mut recording, mut parts) = (session.recording(), Vec::new());
        // Each rank has a partial sum, and the first has the residual in its own.
        let is_first = ranks.as_ref().is_none_or(|ranks| ranks.rank() == 0);
        let mut all_reduce = |recording: &mut Recording, sum: &Tensor| {
            if ranks.is_some() {
                parts.push((std::mem::replace(recording, session.recording()), sum.clone()));
            }
        };
        recording.push(Embedding::new(embedding, ids, x.dtype()), x)?;
        for (layer, pool) in layers.iter().zip(&self.pools) {
            for part in &layer.qkv {
                let projection = self.project(part, x).rms_norm(&layer.attention_norm, config.eps);
                recording.push(projection, &qkv.slice(1, part.columns.clone())?)?;
            }
            self.turn(&mut recording, layer, [qkv, queries, mixed], [positions, slots], pool)?;
            self.attend(&mut recording, queries, pool, &keys, mixed)?;
            recording.push(self.project(&layer.output, mixed).residual(is_first.then_some(x)), y)?;
            all_reduce(&mut recording, y);
            self.feed_forward(&mut recording, layer, [y, gated, x], is_first)?;
            all_reduce(&mut recording, x);
        }
        let logits = self.logits.slice(0, 0..sequences)?;
        let mut last = x.slice(0, count - sequences..count)?;
        if last.dtype() != DType::F32 {
            let widened = session.empty(last.shape(), DType::F32)?;
            recording.push(Cast::new(&last, DType::F32), &widened)?;
            last = widened;
        }
        recording.push(self.head(&last), &logits)?;
        Ok(Pass { shape, input, parts, rest: recording, hidden: x.clone(), logits })
    }

    /// The logits that follow the rows of `hidden`.
    pub fn head(&self, hidden: &Tensor) -> Linear {
        let Model { head, norm, config, .. } = self.model;
        Linear::new(hidden, head).rms_norm(norm, config.eps).precision(self.arithmetic.precision)
    }

    /// Takes `x` to `out`, with or without the `residual`.
    fn feed_forward(
        &self,
        recording: &mut Recording,
        layer: &Layer,
        [x, gated, out]: [&Tensor; 3],
        residual: bool,
    ) -> Result<()> {
        let (eps, precision) = (self.model.config.eps, self.arithmetic.precision);
        let gate = |recording: &mut Recording, halves: Vec<Linear>, gated: &Tensor| {
            let is_fused = halves.len() == 1;
            halves.into_iter().enumerate().try_for_each(|(at, half)| {
                let half = half.rms_norm(&layer.mlp_norm, eps);
                let half = match at {
                    0 if is_fused => half.activation(Activation::Silu).gated(),
                    0 => half.activation(Activation::Silu),
                    _ => half.then(Expr::product() * gated),
                };
                recording.push(half, gated)
            })
        };
        match &layer.mlp {
            Mlp::Dense { gate_up, down } => {
                gate(recording, gate_up.iter().map(|half| self.project(half, x)).collect(), gated)?;
                recording.push(self.project(down, gated).residual(residual.then_some(x)), out)
            }
            Mlp::Sparse { router, gate_up, down } => {
                let own = self
                    .mixture
                    .as_ref()
                    .expect("a model with experts has their buffers")
                    .first(x.shape()[0])?;
                own.route(recording, x, &layer.mlp_norm, eps, router)?;
                let (rows, through) = (x.unsqueeze(1)?, |x, weights| {
                    Linear::experts(x, &own.experts, weights).precision(precision)
                });
                gate(recording, gate_up.iter().map(|half| through(&rows, half)).collect(), &own.gated)?;
                recording.push(through(&own.gated, down), &own.results)?;
                recording.push(own.mix()?, out)?;
                if residual { recording.push(Add::new(out, x), out) } else { Ok(()) }
            }
        }
    }

    fn project(&self, projection: &Projection, x: &Tensor) -> Linear {
        Linear::new(x, &projection.weight).bias(&projection.bias).precision(self.arithmetic.precision)
    }

    /// [token, feature] as [1, head, token, feature].
    fn by_head(&self, rows: &Tensor) -> Result<Tensor> {
        let (count, width, head_dim) = (rows.shape()[0], rows.shape()[1], self.model.config.head_dim);
        rows.reshape([1, count, width / head_dim, head_dim])?.transpose(1, 2)
    }

    /// Rotates the queries of `qkv` into `queries`, and its keys on their way into `pool`, with the values.
    fn turn(
        &self,
        recording: &mut Recording,
        layer: &Layer,
        buffers: [&Tensor; 3],
        [positions, slots]: [&Tensor; 2],
        pool: &Tensor,
    ) -> Result<()> {
        let Config { heads, key_heads, eps, .. } = self.model.config;
        let [qkv, queries, spare] = &try_map(&buffers, |rows| self.by_head(rows))?;
        let (q, kv) = (qkv.slice(1, 0..heads)?, qkv.slice(1, heads..heads + 2 * key_heads)?);
        let pool = pool.reshape([&[1], pool.shape()].concat())?;
        let rope = |heads: &Tensor| Rope::new(heads, &self.cos, &self.sin, positions);
        let store =
            |heads: &Tensor, turned, pool: &Tensor| rope(heads).turned_heads(turned).cache(pool).slots(slots);
        let Some([query_norm, key_norm]) = &layer.head_norms else {
            recording.push(rope(&q), queries)?;
            return recording.push(store(&kv, key_heads, &pool), &pool);
        };
        let ([k, v], [keys, values]) = (halves(&kv, 1)?, halves(&pool, 1)?);
        let normed = spare.slice(1, 0..key_heads)?;
        recording.push(RmsNorm::new(&q, eps).weight(query_norm), spare)?;
        recording.push(rope(spare), queries)?;
        recording.push(RmsNorm::new(&k, eps).weight(key_norm), &normed)?;
        recording.push(store(&normed, key_heads, &keys), &keys)?;
        recording.push(store(&v, 0, &values), &values)
    }

    fn attend(
        &self,
        recording: &mut Recording,
        queries: &Tensor,
        pool: &Tensor,
        keys: &Keys,
        mixed: &Tensor,
    ) -> Result<()> {
        let Config { heads, key_heads, head_dim, .. } = self.model.config;
        match keys {
            Keys::Gathered { rows } => {
                let gathered = self.gathered.slice(1, 0..rows.numel())?;
                recording.push(IndexSelect::new(pool, 1, rows), &gathered)?;
                let [k, v] = halves(&gathered.reshape([&[1], gathered.shape()].concat())?, 1)?;
                recording
                    .push(Attention::new(&self.by_head(queries)?, &k, &v).causal(true), &self.by_head(mixed)?)
            }
            Keys::Paged(table) => {
                let pages = pool.reshape([2 * key_heads, pool.shape()[1] / PAGE, PAGE, head_dim])?;
                let [k, v] = halves(&pages.transpose(0, 1)?, 1)?;
                let [q, out] =
                    try_map(&[queries, mixed], |rows| rows.reshape([rows.shape()[0], heads, head_dim]))?;
                recording.push(PagedAttention::new(&q, &k, &v, table), &out)
            }
        }
    }
}

fn halves(tensor: &Tensor, dim: usize) -> Result<[Tensor; 2]> {
    let half = tensor.shape()[dim] / 2;
    try_map(&[0, half], |&first| tensor.slice(dim as isize, first..first + half))
}

/// `map`, for a function that can fail.
fn try_map<T, const N: usize>(items: &[T; N], make: impl Fn(&T) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let tensors = items.iter().map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|at| tensors[at].clone()))
}
