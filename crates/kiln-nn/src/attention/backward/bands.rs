//! The gradients of attention for a band of queries at a time, so that memory stays linear in the length.
//!
//! Two matmuls give a band's scores and the gradient of its weights. A kernel over their rows makes of these the
//! weights and the gradient of the scores, in place. Three more matmuls give the results.

use std::{cmp::Reverse, ops::Range};

use cubecl::prelude::*;
use kiln_array::{Cast, Expr, Map, Reduce, Reduction};
use kiln_launch::{DType, DeviceKind, Launch, Result, Tensor, ViewMut, launch};
use kiln_linalg::Matmul;
use kiln_tile::{
    expr::Formula,
    math::{Fold, counting, decay, minus_infinity},
    sum::{PLAIN_TERMS, Sum},
    team::{self, Team},
};

use super::{
    Call,
    learned::{self, Learned, Terms},
    statistics::{INVERSE, MAX, MEAN},
};
use crate::attention::{
    Problem,
    mask::{Sizes, VisibleKeys},
};

/// The queries in a band, on a CPU and on a GPU.
const BANDS: [usize; 2] = [128, 256];

/// A band's keys start and end at multiples of this, so that bands share their kernels.
const ALIGNMENT: usize = 32;

impl Problem {
    /// The keys that any of these queries sees, and a few more.
    fn keys_of(&self, band: &Range<usize>) -> Range<usize> {
        let own = |query: usize| (query + self.keys).saturating_sub(self.queries);
        let end =
            if self.causal { own(band.end).next_multiple_of(ALIGNMENT).min(self.keys) } else { self.keys };
        let start = self
            .options
            .window
            .filter(|_| !self.ragged)
            .map_or(0, |window| own(band.start + 1).saturating_sub(window));
        start.min(end) / ALIGNMENT * ALIGNMENT..end
    }
}

/// What the bands share.
struct Shared<'a> {
    /// `k` and `v` as `f32`, and their gradients so far.
    wide: [Tensor; 2],
    acc: [Option<Tensor>; 2],
    /// That of the mask, with four dimensions.
    mask_acc: Option<Tensor>,
    statistics: &'a Tensor,
    /// The expressions, with their slopes.
    formula: Option<Formula>,
    learned: Vec<Learned>,
}

impl Call<'_> {
    pub(super) fn in_bands(
        &self,
        launch: &mut Launch,
        statistics: &Tensor,
        learned: &[Tensor],
    ) -> Result<()> {
        let (problem, [_, grad_k, grad_v]) = (self.problem, &self.outs);
        let wide = [self.widened(launch, &self.forward.k)?, self.widened(launch, &self.forward.v)?];
        let grad_mask = launch.output("grad_mask");
        let grad_mask =
            grad_mask.map(|out| out.reshape([&[1; 4][out.rank()..], out.shape()].concat())).transpose()?;
        let [key_acc, value_acc, mask_acc] = [grad_k, grad_v, &grad_mask]
            .map(|out| out.as_ref().map(|out| launch.run(&Map::new(0).shape(out.shape()), &[])).transpose());
        let height = BANDS[usize::from(matches!(launch.device().kind, DeviceKind::Gpu(_)))];
        // Each band adds a term to the gradients' sums, so very many queries take taller ones, as far as memory stays
        // linear.
        let tallest = height.saturating_mul(problem.queries) / problem.keys.max(1);
        let height = height.max(problem.queries.div_ceil(PLAIN_TERMS / 2).min(tallest));
        let ends = (1..=problem.queries).rev().step_by(height).filter(|_| self.forward.q.numel() > 0);
        let mut bands: Vec<_> = ends.map(|end| end.saturating_sub(height)..end).collect();
        // The largest goes first, so that the others fit its temporaries.
        bands.sort_by_key(|band| Reverse(band.len() * problem.keys_of(band).len()));
        let (formula, learned) = learned::start(launch, self.forward, learned)?;
        let shared =
            Shared { wide, acc: [key_acc?, value_acc?], mask_acc: mask_acc?, statistics, formula, learned };
        for band in bands {
            launch.scope(|launch| self.band(launch, band, &shared))?;
        }
        let learned = shared
            .learned
            .iter()
            .zip(learned::NAMES)
            .map(|(own, name)| (Some(own.acc.clone()), launch.output(name)));
        let [key_acc, value_acc] = shared.acc;
        let sums: Vec<_> =
            [(key_acc, grad_k.clone()), (value_acc, grad_v.clone()), (shared.mask_acc, grad_mask)]
                .into_iter()
                .chain(learned)
                .filter_map(|(acc, out)| acc.zip(out))
                .collect();
        sums.iter().try_for_each(|(acc, out)| Cast::store(launch, acc, out))
    }

    /// `k` or `v` as `f32`, with zeros past each sequence's length.
    fn widened(&self, launch: &mut Launch, x: &Tensor) -> Result<Tensor> {
        let Some(lengths) = &self.forward.lengths else { return Cast::dense(launch, x, DType::F32) };
        let (batch, keys) = (lengths.numel(), self.problem.keys);
        let inside = Expr::position().remainder(keys.max(1) as i64).lt(lengths.reshape([batch, 1, 1, 1])?);
        let inside = launch.run(&Map::new(inside).shape([batch, 1, keys, 1]).dtype(DType::F32), &[])?;
        launch.run(&Map::new(Expr::from(inside).select(x, 0.0)).dtype(DType::F32), &[])
    }

    fn band(&self, launch: &mut Launch, band: Range<usize>, shared: &Shared) -> Result<()> {
        let (problem, Shared { wide, acc, mask_acc, statistics, formula, learned }) = (self.problem, shared);
        let (keys, grad_q) = (
            problem.keys_of(&band),
            self.outs[0].as_ref().map(|all| all.slice(2, band.clone())).transpose()?,
        );
        if keys.is_empty() {
            return grad_q.map_or(Ok(()), |grad_q| launch.run(&Map::like(0, &grad_q), &[&grad_q]).map(drop));
        }
        let [k, v] = wide.each_ref().map(|all| all.slice(2, keys.clone()));
        let (k, rows) = (k?, problem.group * band.len());
        // The queries of a group's heads are the rows of one matrix.
        let [q, grad] = [&self.forward.q, &self.grad].map(|all| {
            Cast::dense(launch, &all.slice(2, band.clone())?, DType::F32)?.reshape([
                k.shape()[0],
                k.shape()[1],
                rows,
                all.shape()[3],
            ])
        });
        let (q, grad) = (q?, grad?);
        let scores = launch.run(&Matmul::new(&q, &k.transpose(2, 3)?), &[])?;
        let slopes = launch.run(&Matmul::new(&grad, &v?.transpose(2, 3)?), &[])?;

        let plan = Team::plans(problem.key_heads * rows, keys.len(), launch.device()).swap_remove(0);
        launch.replan(&plan)?;
        let sizes = self.forward.sizes_with(launch, problem, formula.as_ref(), None)?;
        let terms = learned::terms(launch, learned, [problem.key_heads * rows, keys.len()])?;
        let biases = mask_acc.as_ref().map(|_| launch.temporary(scores.shape(), DType::F32)).transpose()?;
        // SAFETY: the views have a row of these keys for each of these queries.
        unsafe {
            launch!(
                launch,
                weights_kernel::launch_unchecked,
                plan.lanes,
                launch.rows_mut(&scores)?,
                launch.rows_mut(&slopes)?,
                biases.as_ref().map(|biases| launch.rows_mut(biases)).transpose()?.into(),
                launch.matrices_mut(statistics)?.scalar(),
                sizes,
                learned::argument(launch, &terms)?,
                band.start,
                band.len(),
                keys.start,
                self.saved.is_some(),
                plan.variant
            );
        }

        learned::add(launch, learned, &terms, band.len())?;
        if let (Some(acc), Some(biases)) = (mask_acc, biases) {
            let [batch, heads, ..] = problem.scores();
            let biases = biases.reshape([batch, heads, band.len(), keys.len()])?;
            add_to_mask(launch, acc, &biases, [band, keys.clone()])?;
        }
        if let Some(grad_q) = grad_q {
            let wide_grad_q = launch.run(&Matmul::new(&slopes, &k), &[])?;
            Cast::store(launch, &wide_grad_q.reshape(grad_q.shape())?, &grad_q)?;
        }
        for ((left, right), acc) in [(slopes, q), (scores, grad)].iter().zip(acc) {
            if let Some(acc) = acc {
                let acc = acc.slice(2, keys.clone())?;
                launch
                    .run(&Matmul::new(&left.transpose(2, 3)?, right).then(Expr::product() + &acc), &[&acc])?;
            }
        }
        Ok(())
    }
}

/// Adds `grads`, the gradient of the scores of these queries and keys, to that of a mask that is broadcast to them.
fn add_to_mask(launch: &mut Launch, acc: &Tensor, grads: &Tensor, ranges: [Range<usize>; 2]) -> Result<()> {
    let shared: Vec<_> = (0..4).filter(|&dim| acc.shape()[dim as usize] == 1).collect();
    let mut own = (2..4).zip(ranges).filter(|(dim, _)| !shared.contains(dim));
    let part = own.try_fold(acc.clone(), |part, (dim, range)| part.slice(dim, range))?;
    let sum = match shared[..] {
        [] => grads.clone(),
        _ => launch.run(&Reduce::new(Reduction::Sum, grads, shared).keep_dims(true), &[])?,
    };
    launch.run(&Map::new(Expr::from(&part) + sum), &[&part]).map(drop)
}

/// The scores of the keys from `key` on, given their dot products.
#[cube]
fn scores_of<N: Size>(
    sizes: &mut Sizes,
    visible: &VisibleKeys,
    products: Vector<f32, N>,
    key: usize,
) -> Vector<f32, N> {
    let scores = sizes.adjusted::<N>(products * Vector::new(sizes.scale), visible, key);
    select_many(
        counting::<N>(key).less_than(&Vector::new(visible.seen as u32)),
        scores,
        Vector::new(minus_infinity()),
    )
}

/// The statistics of the query whose row is at `start`.
#[cube]
fn softmax<N: Size>(
    products: &ViewMut<f32>,
    slopes: &ViewMut<f32>,
    sizes: &mut Sizes,
    visible: &VisibleKeys,
    start: usize,
    first: usize,
    #[comptime] team: Team,
) -> (f32, f32, f32) {
    let (cols, query) = (team::columns::<N>(products.len, team), Vector::<u32, N>::new(visible.query as u32));
    let mut row_maxes = Vector::<f32, N>::min_value();
    for col in range_stepped(cols.start, cols.end, cols.step) {
        row_maxes =
            max(row_maxes, scores_of::<N>(sizes, visible, products.load::<N>(start, col), first + col));
    }
    let row_max = team::reduce::<f32, N>(row_maxes, Fold::Max, team);
    let mut denominators = Sum::<f32, N>::new(true);
    let mut acc = Sum::<f32, N>::new(true);
    for col in range_stepped(cols.start, cols.end, cols.step) {
        let weights = decay::<N>(
            scores_of::<N>(sizes, visible, products.load::<N>(start, col), first + col)
                - Vector::new(row_max),
            team,
        );
        denominators.add(weights);
        acc.add_product(
            sizes.kept::<N>(weights, query, counting::<N>(first + col)),
            slopes.load::<N>(start, col),
        );
    }
    let sum = team::reduce::<f32, N>(denominators.value(), Fold::Sum, team);
    let inverse = sizes.inverse(visible, sizes.denominator(visible, row_max, sum));
    (row_max, inverse, team::reduce::<f32, N>(acc.value(), Fold::Sum, team) * inverse)
}

/// A team takes a row. `products` become the weights as they meet `v`, and `slopes` the gradient of those dot products.
/// `biases` get the gradient of the scores.
#[cube(launch_unchecked, address_type = "dynamic")]
fn weights_kernel<N: Size>(
    products: &mut ViewMut<f32>,
    slopes: &mut ViewMut<f32>,
    biases: &mut ComptimeOption<ViewMut<f32>>,
    statistics: &mut ViewMut<f32>,
    sizes: &mut Sizes,
    terms: &mut ComptimeOption<Terms>,
    top: usize,
    height: usize,
    first: usize,
    #[comptime] is_saved: bool,
    #[comptime] team: Team,
) {
    sizes.verify();
    let (rows, cols) =
        (team::rows(sizes.key_heads * sizes.group * height, team), team::columns::<N>(products.len, team));
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let (head, position, start) = (row / height, top + row % height, products.start(row));
        let visible = sizes.visible(head / sizes.group, position, head * sizes.queries + position);
        let (query, boost) =
            (Vector::<u32, N>::new(visible.query as u32), Vector::<f32, N>::new(sizes.boost()));
        let (top, pitch) = (statistics.start(head), statistics.pitch);
        let (row_max, inverse, mean) = if comptime!(is_saved) {
            (
                statistics.get::<f32>(top + MAX * pitch, position),
                statistics.get::<f32>(top + INVERSE * pitch, position),
                statistics.get::<f32>(top + MEAN * pitch, position),
            )
        } else {
            let (row_max, inverse, mean) =
                softmax::<N>(&*products, &*slopes, sizes, &visible, start, first, team);
            if team::member(team) == 0 {
                statistics.set::<f32>(top + MAX * pitch, position, row_max);
                statistics.set::<f32>(top + INVERSE * pitch, position, inverse);
                statistics.set::<f32>(top + MEAN * pitch, position, mean);
            }
            (row_max, inverse, mean)
        };
        let (row_max, inverse, mean) =
            (Vector::new(row_max), Vector::new(inverse), Vector::new(mean) * boost);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let (own, scale) = (products.load::<N>(start, col), Vector::new(sizes.scale));
            let weights =
                decay::<N>(scores_of::<N>(sizes, &visible, own, first + col) - row_max, team) * inverse;
            let kept = sizes.kept::<N>(weights, query, counting::<N>(first + col)) * boost;
            let mut slope = kept * slopes.load::<N>(start, col) - weights * mean;
            #[comptime]
            if let ComptimeOption::Some(biases) = biases {
                biases.store::<f32, N>(start, col, slope);
            }
            #[comptime]
            if let ComptimeOption::Some(mods) = &sizes.mods {
                let values = sizes.evaluate_row::<N>(&visible, first + col, sizes.capped::<N>(own * scale));
                #[comptime]
                if let ComptimeOption::Some(terms) = terms {
                    terms.store::<N>(&mods.formula, &values, slope, row, col);
                }
                slope = learned::chained::<N>(slope, mods.formula.result::<N>(&values, 1usize));
            }
            let slope = slope * sizes.cap_slope::<N>(own * scale) * scale;
            products.store::<f32, N>(start, col, kept);
            slopes.store::<f32, N>(start, col, slope);
        }
    }
}
