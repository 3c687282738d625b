//! Attention over a paged KV cache.

use burn::tensor::{DType, Device, Tensor};
use kiln::{
    Error, Result, Session,
    ops::{PageTable, PagedAppend, PagedAttention},
};

use crate::{
    extension::{Argument, call},
    layer::Layer,
    resident::Resident,
    tensors,
};

/// One layer's pool of pages, which hold the keys and values of many sequences. The caller chooses their pages.
#[derive(Debug)]
pub struct PagedCache {
    pools: Resident<[kiln::Tensor; 2]>,
    options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
struct Options {
    scale: Option<f32>,
    window: Option<usize>,
    softcap: Option<f32>,
}

/// One sequence of a step.
#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    /// Its pages, in order. There must be room in them for all its tokens.
    pub pages: &'a [usize],
    /// The number of its tokens that are in the cache already.
    pub cached: usize,
    /// The number of its tokens in this step.
    pub new: usize,
}

impl PagedCache {
    /// `shape` is [pages, heads of the keys, tokens in a page, dim].
    pub fn new(shape: [usize; 4], dtype: DType, device: &Device) -> Result<Self> {
        let dtype = tensors::dtype(dtype)?;
        let pools = Resident::new(device, |session| {
            Ok([session.empty(shape, dtype)?, session.empty(shape, dtype)?])
        })?;
        Ok(Self { pools, options: Options::default() })
    }

    /// Scales the scores by `scale`, in place of `1 / sqrt(dim)`.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Hides the keys that lie `window` or more before a query's own.
    pub fn window(mut self, window: usize) -> Self {
        self.options.window = Some(window);
        self
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Stores `k` and `v`, and gives each token's causal attention over its own sequence. The tensors are [tokens, heads, dim],
    /// with the new tokens of `sequences` one after another. `q` may have more heads. There are no gradients.
    ///
    /// A call that is refused leaves the cache as it was.
    pub fn attend(
        &mut self,
        q: Tensor<3>,
        k: Tensor<3>,
        v: Tensor<3>,
        sequences: &[Sequence],
    ) -> Result<Tensor<3>> {
        let refusal = |reason: String| Err(Error::Argument { op: "paged_attention", reason });
        let (pages, slots) = (self.pools.value[0].shape()[0], self.pools.value[0].shape()[2]);
        let width = sequences.iter().map(|sequence| sequence.pages.len()).max().unwrap_or(0).max(1);
        let (mut table, mut offsets, mut lengths) = (vec![0; sequences.len() * width], vec![0], Vec::new());
        for (at, sequence) in sequences.iter().enumerate() {
            let (length, room) = (sequence.cached.saturating_add(sequence.new), sequence.pages.len() * slots);
            if let Some(page) = sequence.pages.iter().find(|&&page| page >= pages) {
                return refusal(format!("sequence {at} has page {page}, but there are {pages}"));
            }
            if length > room {
                return refusal(format!("sequence {at} has {length} tokens, but its pages hold {room}"));
            }
            table[at * width..]
                .iter_mut()
                .zip(sequence.pages)
                .for_each(|(place, &page)| *place = page as i64);
            offsets.push(offsets[at] + sequence.new as i64);
            lengths.push(length as i64);
        }
        let (tokens, new) = (q.dims()[0], offsets[sequences.len()]);
        if tokens as i64 != new {
            return refusal(format!("`q` has {tokens} tokens, but the sequences have {new} new ones"));
        }
        let step = Step { pools: self.pools.clone(), options: self.options, table, width, offsets, lengths };
        call(Layer::PagedAttention(Box::new(step)), q, [k.into(), v.into(), Argument::NONE])
    }
}

/// The arguments of one call that are no tensors of Burn's.
#[derive(Clone, Debug)]
pub struct Step {
    pub(crate) pools: Resident<[kiln::Tensor; 2]>,
    options: Options,
    table: Vec<i64>,
    width: usize,
    offsets: Vec<i64>,
    lengths: Vec<i64>,
}

impl Step {
    /// Queues the append, and gives the attention that follows it.
    pub(crate) fn append(&self, session: &Session, [q, k, v]: [&kiln::Tensor; 3]) -> Result<PagedAttention> {
        let ([keys, values], count) = (&self.pools.value, self.lengths.len());
        let (pages, offsets) =
            (session.tensor(&self.table, [count, self.width])?, session.tensor(&self.offsets, [count + 1])?);
        let table = PageTable::new(&pages, &offsets, &session.tensor(&self.lengths, [count])?);
        let attention = self
            .options
            .scale
            .into_iter()
            .fold(PagedAttention::new(q, keys, values, &table), PagedAttention::scale);
        let attention = self.options.window.into_iter().fold(attention, PagedAttention::window);
        let attention = self.options.softcap.into_iter().fold(attention, PagedAttention::softcap);
        if k.shape()[0] != q.shape()[0] {
            let reason = format!("`q` has shape {:?}, but `k` {:?}", q.shape(), k.shape());
            return Err(Error::Shape { op: "paged_attention", reason });
        }
        session.variants(&attention)?;
        session.run_all(&PagedAppend::new(k, v, keys, values, &table), &[keys, values]).map(|_| attention)
    }
}
