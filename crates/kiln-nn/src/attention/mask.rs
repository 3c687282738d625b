//! What all of attention's kernels agree on: how rows are numbered, which keys each one sees and where they are,
//! and what the options do to a score. An option that is not set compiles to nothing.

use cubecl::prelude::*;
use kiln_launch::{AnyView, DType, IndexFault, Launch, Result, Tensor, View, ViewMut};
use kiln_tile::{
    expr::{Expr, Formula, tanh},
    math::{counting, minus_infinity},
    random::{uniform, words},
};

use super::{
    Attention, Problem,
    block_mask::{BlockMask, BlockMaskLaunch},
    modifier::{Modifier, ModifierLaunch},
    paged::{Pages, Resolved},
    ragged::Bounds,
};

/// The sizes and options of a problem.
///
/// The *rows* of a key head are the queries of all the heads in its group, in order of position.
/// Neighbouring rows so share their keys and see nearly the same number of them.
///
/// Packed sequences lie in a batch of one, and each has key heads of its own, which [share a matrix](Sizes::matrix) with those of
/// the others. Rows, positions and keys are counted from the start of that.
#[derive(CubeType, CubeLaunch)]
pub struct Sizes {
    pub key_heads: usize,
    /// The query heads of one sequence.
    pub heads: usize,
    pub rows: usize,
    pub scale: f32,
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    /// How many keys past its own position a query sees, plus `queries`, less the number of keys.
    reach: usize,
    lengths: ComptimeOption<Lengths>,
    pub bounds: ComptimeOption<Bounds>,
    pages: ComptimeOption<Pages>,
    window: ComptimeOption<usize>,
    softcap: ComptimeOption<f32>,
    mask: ComptimeOption<Mask>,
    pub mods: ComptimeOption<Modifier>,
    block_mask: ComptimeOption<BlockMask>,
    dropout: ComptimeOption<Dropout>,
    pub sinks: ComptimeOption<AnyView>,
    pub lse: ComptimeOption<ViewMut<f32>>,
    /// Whether a mask, an expression or a window may hide keys.
    #[cube(comptime)]
    pub hides: bool,
    #[cube(comptime)]
    pub masked: bool,
    /// Whether a mask or an expression changes each score in a way of its own.
    #[cube(comptime)]
    pub reads_scores: bool,
    #[cube(comptime)]
    pub is_capped: bool,
    #[cube(comptime)]
    pub is_ragged: bool,
    #[cube(comptime)]
    pub is_packed: bool,
    #[cube(comptime)]
    pub has_sinks: bool,
    /// Whether dropout changes weights.
    #[cube(comptime)]
    pub drops: bool,
    /// Whether the log-sum-exp is wanted.
    #[cube(comptime)]
    pub records: bool,
    /// Whether there is a block mask.
    #[cube(comptime)]
    pub skips: bool,
}

/// The number of keys of each sequence, where that is on the device.
#[derive(CubeType, CubeLaunch)]
pub struct Lengths {
    values: View<i32>,
    fault: IndexFault,
}

#[derive(CubeType, CubeLaunch)]
pub struct Mask {
    values: AnyView,
    #[cube(comptime)]
    boolean: bool,
}

#[derive(CubeType, CubeLaunch)]
pub struct Dropout {
    rate: f32,
    boost: f32,
    seed_low: u32,
    seed_high: u32,
}

/// The visible key range of one query: the keys from `first` up to `seen`, but for those that its row of the mask
/// hides.
#[derive(CubeType)]
pub struct VisibleKeys {
    /// Its number among all the rows of `q` and of the result.
    pub query: usize,
    pub first: usize,
    pub seen: usize,
    /// The number of keys less that of queries.
    pub shift: i32,
    mask_row: usize,
}

impl Attention {
    /// The launch argument for a forward kernel. It queues that of the block mask.
    pub(super) fn sizes(&self, launch: &mut Launch, problem: &Problem) -> Result<SizesLaunch> {
        let score = self.mods.as_ref().map(|mods| mods.of(&Expr::product())).transpose()?;
        let block_mask = self.block_mask(launch, problem)?;
        self.sizes_with(launch, problem, score.map(|score| Formula::new([&score])).as_ref(), block_mask)
    }

    /// The same with `formula` for the expressions.
    pub(super) fn sizes_with(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        formula: Option<&Formula>,
        block_mask: Option<BlockMaskLaunch>,
    ) -> Result<SizesLaunch> {
        let mods = match formula {
            Some(formula) => Some(ModifierLaunch::new(formula.indexed(launch)?, launch.expression_fault()?)),
            None => None,
        };
        let (hides, skips) =
            (problem.masked || problem.options.window.is_some() || mods.is_some(), block_mask.is_some());
        let Problem { key_heads, scale, group, queries, keys, causal, masked, options, .. } = *problem;
        let lengths = match &self.lengths {
            Some(lengths) => Some(LengthsLaunch::new(
                launch.rows(lengths).scalar(),
                launch.index_fault("lengths", keys + 1)?,
            )),
            None => None,
        };
        let mask = |mask: &Tensor| {
            let all = mask.broadcast_to([&problem.output.shape[..3], &[keys]].concat())?;
            Ok(MaskLaunch::new(launch.any_rows(&all)?.scalar(), mask.dtype() == DType::Bool))
        };
        let dropout = options.dropout.map(|(rate, seed)| {
            DropoutLaunch::new(rate, options.boost() as f32, words(seed)[0], words(seed)[1])
        });
        let lse = |lse: &Tensor| launch.rows_mut_of(&lse.reshape([lse.shape(), &[1]].concat())?, 1);
        Ok(SizesLaunch::new(
            key_heads,
            problem.output.shape[1],
            problem.rows(),
            scale,
            group,
            queries,
            keys,
            if causal { 1 } else { queries },
            lengths.into(),
            self.bounds.as_ref().map(|bounds| bounds.argument(launch)).into(),
            self.pages.as_ref().map(|pages: &Resolved| pages.argument(launch, &self.k)).into(),
            options.window.map(|window| window.min(keys)).into(),
            options.softcap.into(),
            self.mask.as_ref().map(mask).transpose()?.into(),
            mods.into(),
            block_mask.into(),
            dropout.into(),
            self.sinks
                .as_ref()
                .map(|sinks| launch.any_rows(sinks).map(|sinks| sinks.scalar()))
                .transpose()?
                .into(),
            options.lse.then(|| lse(&launch.outputs()[1])).transpose()?.into(),
            hides,
            masked,
            masked || formula.is_some(),
            options.softcap.is_some(),
            self.lengths.is_some(),
            self.bounds.is_some(),
            self.sinks.is_some(),
            options.dropout.is_some(),
            options.lse,
            skips,
        ))
    }
}

#[cube]
impl Sizes {
    /// Reports any length that is out of range. Every unit must call it.
    pub fn verify(&mut self) {
        #[comptime]
        if let ComptimeOption::Some(lengths) = &mut self.lengths {
            for at in range_stepped(ABSOLUTE_POS, lengths.values.len, CUBE_COUNT * CUBE_DIM as usize) {
                lengths.fault.checked::<i32>(lengths.values.get::<i32>(lengths.values.start(0usize), at), at);
            }
        }
    }

    /// The number, among all the rows of `q` and of the result, of `row` of `key_head`.
    pub fn query(&self, key_head: usize, row: usize) -> usize {
        (self.matrix(key_head) * self.group + row % self.group) * self.queries + row / self.group
    }

    /// The end of the keys of `key_head`.
    pub fn length(&self, key_head: usize) -> usize {
        let (_, mut keys) = self.keys_of(key_head);
        #[comptime]
        if let ComptimeOption::Some(lengths) = &self.lengths {
            let sequence = key_head / (self.key_heads / lengths.values.len);
            let length = lengths.values.get::<i32>(lengths.values.start(0usize), sequence);
            keys = min(max(length, 0i32) as usize, keys);
        }
        keys
    }

    /// The number of keys of `key_head` less that of queries.
    pub fn shift(&self, key_head: usize) -> i32 {
        self.length(key_head) as i32 - self.query_end(key_head) as i32
    }

    /// Whether a query of `key_head` at a position from `top` to `bottom` may see a key from `first` up to `end`.
    pub fn is_live(&self, key_head: usize, top: usize, bottom: usize, first: usize, end: usize) -> bool {
        let mut live = true;
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.block_mask {
            let each = self.heads / self.group;
            live = mask.is_live(key_head / each, key_head % each, top, bottom, first, end);
        }
        live
    }

    /// The end of the keys that `row` of `key_head` sees.
    pub fn seen(&self, key_head: usize, row: usize) -> usize {
        self.seen_by(key_head, row / self.group)
    }

    /// The end of the keys that the queries at `position` see.
    pub fn seen_by(&self, key_head: usize, position: usize) -> usize {
        let (keys, queries, (start, _)) =
            (self.length(key_head), self.query_end(key_head), self.keys_of(key_head));
        min(max(position + keys + self.reach, queries + start) - queries, keys)
    }

    /// Their start, rounded down to a multiple of `block`.
    pub fn first_by(&self, key_head: usize, position: usize, block: usize) -> usize {
        let (mut first, _) = self.keys_of(key_head);
        #[comptime]
        if let ComptimeOption::Some(window) = &self.window {
            let behind = self.query_end(key_head) + *window;
            first = max(first, (max(position + self.length(key_head) + 1, behind) - behind) / block * block);
        }
        first
    }

    /// The least and the greatest number of a key less the position of a query that sees it.
    pub fn diagonals(&self, key_head: usize) -> (i32, i32) {
        let (shift, mut lowest) = (self.shift(key_head), i32::MIN.runtime());
        #[comptime]
        if let ComptimeOption::Some(window) = &self.window {
            lowest = shift - min(*window, self.length(key_head)) as i32 + 1;
        }
        (lowest, shift + (self.reach as i32 - 1))
    }

    /// The range of the positions that see any key from `first` up to `end`.
    pub fn watchers(&self, key_head: usize, first: usize, end: usize) -> (usize, usize) {
        let (keys, (start, queries)) = (self.length(key_head), self.queries_of(key_head));
        let mut last = queries;
        #[comptime]
        if let ComptimeOption::Some(window) = &self.window {
            last -= min(max(keys + 1, end + *window) - end - *window, queries);
        }
        (max(first + queries + 1, keys + self.reach + start) - keys - self.reach, last)
    }

    /// What query number `query`, which is at `position` and of `key_head`, sees.
    pub fn visible(&self, key_head: usize, position: usize, query: usize) -> VisibleKeys {
        let mut mask_row = 0usize;
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.mask {
            mask_row = mask.values.start(query);
        }
        VisibleKeys {
            query,
            first: self.first_by(key_head, position, 1usize),
            seen: self.seen_by(key_head, position),
            shift: self.shift(key_head),
            mask_row,
        }
    }

    /// What `row` of `key_head` sees.
    pub fn row_visible(&self, key_head: usize, row: usize) -> VisibleKeys {
        self.visible(key_head, row / self.group, self.query(key_head, row))
    }

    /// What [`key_row`](Self::key_row) needs to know of the keys or values of `key_head`.
    pub fn top<E: Numeric>(&self, view: &View<E>, key_head: usize) -> usize {
        #[comptime]
        match &self.pages {
            ComptimeOption::Some(pages) => pages.top(key_head),
            ComptimeOption::None => view.start(key_head),
        }
    }

    /// Where key or value number `key` starts.
    pub fn key_row<E: Numeric>(&self, view: &View<E>, top: usize, key_head: usize, key: usize) -> usize {
        #[comptime]
        match &self.pages {
            ComptimeOption::Some(pages) => pages.row::<E>(view, top, key_head, key),
            ComptimeOption::None => top + key * view.pitch,
        }
    }

    /// Whether key number `key` may lie anywhere, and not just after the one before it.
    pub fn starts_page(&self, key: usize) -> bool {
        let mut starts = false;
        #[comptime]
        if let ComptimeOption::Some(pages) = &self.pages {
            starts = key.is_multiple_of(comptime!(pages.slots));
        }
        starts
    }

    /// The softcap, if it [has one](Self::is_capped).
    pub fn cap(&self) -> f32 {
        #[comptime]
        match &self.softcap {
            ComptimeOption::Some(cap) => *cap,
            ComptimeOption::None => 1.0f32.runtime(),
        }
    }

    /// Scaled scores, under any cap.
    pub fn capped<N: Size>(&self, scores: Vector<f32, N>) -> Vector<f32, N> {
        #[comptime]
        match &self.softcap {
            ComptimeOption::Some(cap) => tanh::<N>(scores * Vector::new(1.0f32 / *cap)) * Vector::new(*cap),
            ComptimeOption::None => scores,
        }
    }

    /// The slope of [`capped`](Self::capped) at `scores`.
    pub fn cap_slope<N: Size>(&self, scores: Vector<f32, N>) -> Vector<f32, N> {
        let mut slope = Vector::<f32, N>::new(1.0f32);
        #[comptime]
        if let ComptimeOption::Some(cap) = &self.softcap {
            let bent = tanh::<N>(scores * Vector::new(1.0f32 / *cap));
            slope -= bent * bent;
        }
        slope
    }

    /// What the mask and the window add to the scores of the keys from `key` on: minus infinity hides one.
    pub fn bias<N: Size>(&self, visible: &VisibleKeys, key: usize) -> Vector<f32, N> {
        let (zeros, hidden) = (Vector::<f32, N>::new(0.0f32), Vector::<f32, N>::new(minus_infinity()));
        let mut bias = zeros;
        #[comptime]
        if let ComptimeOption::Some(mask) = &self.mask {
            let values = mask.values.load::<f32, N>(visible.mask_row, key);
            bias = if comptime!(mask.boolean) {
                select_many(values.equal(&zeros), hidden, zeros)
            } else {
                values
            };
        }
        select_many(counting::<N>(key).less_than(&Vector::new(visible.first as u32)), hidden, bias)
    }

    /// The scaled scores of the keys from `key` on, once the options have had their say.
    pub fn adjusted<N: Size>(
        &mut self,
        scores: Vector<f32, N>,
        visible: &VisibleKeys,
        key: usize,
    ) -> Vector<f32, N> {
        let mut result = self.capped::<N>(scores);
        if comptime!(self.hides) {
            let (values, bias) = (self.evaluate_row::<N>(visible, key, result), self.bias::<N>(visible, key));
            result = self.modified::<N>(
                &values,
                result,
                bias,
                counting::<N>(key).less_than(&Vector::new(visible.seen as u32)),
            );
        }
        result
    }

    /// One of those.
    pub fn adjust(&mut self, score: f32, visible: &VisibleKeys, key: usize) -> f32 {
        self.adjusted::<Const<1>>(Vector::new(score), visible, key).extract(0usize)
    }

    /// `weights`, with zeros where dropout takes that of a key for a query.
    pub fn kept<N: Size>(
        &self,
        weights: Vector<f32, N>,
        queries: Vector<u32, N>,
        keys: Vector<u32, N>,
    ) -> Vector<f32, N> {
        let mut kept = weights;
        #[comptime]
        if let ComptimeOption::Some(dropout) = &self.dropout {
            let draws = uniform::<N>(dropout.seed_low, dropout.seed_high, keys, queries);
            kept *= select_many(
                draws.less_than(&Vector::new(dropout.rate)),
                Vector::new(0.0f32),
                Vector::new(1.0f32),
            );
        }
        kept
    }

    /// One of those.
    pub fn keep(&self, weight: f32, visible: &VisibleKeys, key: usize) -> f32 {
        self.kept::<Const<1>>(Vector::new(weight), Vector::new(visible.query as u32), Vector::new(key as u32))
            .extract(0usize)
    }

    /// What the weights that dropout keeps are multiplied by.
    pub fn boost(&self) -> f32 {
        let mut boost = 1.0f32;
        #[comptime]
        if let ComptimeOption::Some(dropout) = &self.dropout {
            boost = dropout.boost;
        }
        boost
    }
}

/// `scores + bias`, but minus infinity where `bias` is, even for NaN.
#[cube]
pub fn biased<N: Size>(scores: Vector<f32, N>, bias: Vector<f32, N>) -> Vector<f32, N> {
    select_many(is_hidden::<N>(bias), bias, scores + bias)
}

/// Where `scores` are minus infinity.
#[cube]
pub fn is_hidden<N: Size>(scores: Vector<f32, N>) -> Vector<bool, N> {
    Vector::<u32, N>::reinterpret(scores).equal(&Vector::new(0xff80_0000u32))
}
