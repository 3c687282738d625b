//! The gradients of attention: [on tensor cores](gpu::backward), or else for a band of queries at a time, so that memory stays linear
//! in the length.
//!
//! Two matmuls give a band's scores and the gradient of its weights. A kernel over their rows makes of these the
//! weights and the gradient of the scores, in place. Three more matmuls give the results.

use std::{cmp::Reverse, ops::Range};

use cubecl::prelude::*;
use kiln_array::{Cast, Expr, Map};
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Launch, Listed, Op, OpLaunch, Output, Plan,
    Result, Rounded, Summary, Tensor, Variant, ViewMut, launch,
};
use kiln_linalg::Matmul;
use kiln_tile::{
    expr::Formula,
    lang::TileSizes,
    math::{Fold, counting, decay, minus_infinity},
    sum::{PLAIN_TERMS, Sum},
    team::{self, Team},
};
use serde::{Deserialize, Serialize};

use super::{
    Attention, Host, Problem, cases, gpu,
    learned::{self, Learned, Terms},
    mask::{Sizes, VisibleKeys},
};

/// The queries in a band, on a CPU and on a GPU.
const BANDS: [usize; 2] = [128, 256];

/// A band's keys start and end at multiples of this, so that bands share their kernels.
const ALIGNMENT: usize = 32;

/// The gradients `grad_q`, `grad_k` and `grad_v` of an [`Attention`] with no `lengths` and no `lse`.
///
/// The weights are computed again, and all is in `f32` until each result is rounded once. Beside copies of the tensors,
/// it takes 8 bytes for each score of one band of queries, in every head. A band has up to 256 queries; it is taller
/// only for many more queries than keys, so memory stays linear. A query that sees no key adds nothing. All four
/// tensors must be finite.
///
/// Tensor cores take a half type with heads of up to 128 and no expression, and need only 12 bytes for each query. As in
/// PyTorch's fused kernels, they round the weights and the gradient of the scores to that type. Each term of a result is then
/// off by up to 2^-8 of its size in bf16, and 2^-11 in f16. For f16 they are scaled first, so that they stay in its range.
#[derive(Clone, Debug)]
pub struct AttentionBackward {
    forward: Attention,
    grad: Tensor,
    learned: Vec<Tensor>,
}

impl AttentionBackward {
    /// Adds a result: the gradient of a float `tensor` that [`score_mod`](Attention::score_mod) reads, such as a table of
    /// biases. These are named `grad_0` to `grad_3`. Each place that reads it takes 8 more bytes for each score of a band.
    pub fn learning(mut self, tensor: &Tensor) -> Self {
        self.learned.push(tensor.clone());
        self
    }
}

impl Attention {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> AttentionBackward {
        AttentionBackward { forward: self, grad: grad.clone(), learned: Vec::new() }
    }
}

impl Problem {
    /// The keys that any of these queries sees, and a few more.
    fn keys_of(&self, band: &Range<usize>) -> Range<usize> {
        let own = |query: usize| (query + self.keys).saturating_sub(self.queries);
        let end =
            if self.causal { own(band.end).next_multiple_of(ALIGNMENT).min(self.keys) } else { self.keys };
        let start = self.options.window.map_or(0, |window| own(band.start + 1).saturating_sub(window));
        start.min(end) / ALIGNMENT * ALIGNMENT..end
    }
}

/// What the bands share.
struct Shared {
    /// `k` and `v` as `f32`, and their gradients so far.
    wide: [Tensor; 2],
    acc: [Tensor; 2],
    /// The expressions, with their slopes.
    formula: Option<Formula>,
    learned: Vec<Learned>,
}

impl AttentionBackward {
    fn band(
        &self,
        launch: &mut Launch,
        problem: &Problem,
        band: Range<usize>,
        Shared { wide, acc, formula, learned }: &Shared,
        grad_q: &Tensor,
    ) -> Result<()> {
        let (keys, grad_q) = (problem.keys_of(&band), grad_q.slice(2, band.clone())?);
        if keys.is_empty() {
            return launch.run(&Map::like(0, &grad_q), &[&grad_q]).map(drop);
        }
        let [k, v, grad_k, grad_v] =
            [&wide[0], &wide[1], &acc[0], &acc[1]].map(|all| all.slice(2, keys.clone()));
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
        // SAFETY: both views have a row of these keys for each of these queries.
        unsafe {
            launch!(
                launch,
                weights_kernel::launch_unchecked,
                plan.lanes,
                launch.rows_mut(&scores)?,
                launch.rows_mut(&slopes)?,
                sizes,
                learned::argument(launch, &terms)?,
                band.start,
                band.len(),
                keys.start,
                plan.variant
            );
        }

        learned::add(launch, learned, &terms, band.len())?;
        let wide_grad_q = launch.run(&Matmul::new(&slopes, &k), &[])?;
        Cast::store(launch, &wide_grad_q.reshape(grad_q.shape())?, &grad_q)?;
        [(slopes, q, grad_k?), (scores, grad, grad_v?)].iter().try_for_each(|(left, right, acc)| {
            launch
                .run(&Matmul::new(&left.transpose(2, 3)?, right).then(Expr::product() + acc), &[acc])
                .map(drop)
        })
    }
}

/// A checked [`AttentionBackward`].
#[derive(Debug, PartialEq)]
pub struct Gradients {
    forward: Problem,
    summary: Summary,
}

/// The ways to the gradients. A problem has only one, so that their rounding does not depend on the tuner.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    /// A band at a time, by other operators.
    Bands,
    /// Fused, on tensor cores.
    Mma(TileSizes),
}

impl Variant for Method {
    const NAMES: &[&str] = &["steps", "mma"];
    const CLAIMS: &[(&str, &[&str])] = &[("mma", &["HMMA"])];

    fn name(&self) -> &'static str {
        Self::NAMES[usize::from(*self != Self::Bands)]
    }
}

impl Op for AttentionBackward {
    const NAME: &str = "attention_backward";
    const OUTPUT: &str = "grad_q";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Gradients;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Op::inputs(&self.forward).into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Gradients> {
        let (check, problem, Attention { q, k, v, .. }) =
            (Check(Self::NAME), self.forward.problem()?, &self.forward);
        check.argument(!problem.ragged && !problem.options.lse, || {
            "the forward pass must have no `lengths`, for which a mask serves, and no `lse`".into()
        })?;
        check.like("grad", &self.grad, &problem.output)?;
        let summary = Summary::new(Output::like(q), problem.work().saturating_mul(5));
        let summary = summary.and("grad_k", Output::like(k)).and("grad_v", Output::like(v));
        learned::check(check, &self.forward, &self.learned)?;
        let named = learned::NAMES.into_iter().zip(&self.learned);
        let summary = named.fold(summary, |summary, (name, tensor)| summary.and(name, Output::like(tensor)));
        Ok(Gradients { forward: problem, summary: summary.reading(&self.inputs()) })
    }

    fn output(problem: &Gradients) -> Output {
        problem.summary.output().clone()
    }

    fn further_outputs(problem: &Gradients) -> Vec<(&'static str, Output)> {
        problem.summary.further_outputs()
    }

    fn cost(problem: &Gradients) -> Cost {
        problem.summary.cost()
    }

    fn cost_is_exact(problem: &Gradients) -> bool {
        problem.forward.options.window.is_none()
    }

    fn plans(problem: &Gradients, device: &Device) -> Vec<Plan<Method>> {
        vec![Plan::of_steps(
            gpu::backward::sizes(&problem.forward, device).map_or(Method::Bands, Method::Mma),
            device,
        )]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Gradients,
        &method: &Method,
        _: &Tensor,
    ) -> Result<()> {
        let (outs, problem, Attention { q, k, v, .. }) = (&launch.outputs(), &problem.forward, &self.forward);
        if let Method::Mma(sizes) = method {
            return gpu::backward::launch(launch, &self.forward, problem, &self.grad, sizes);
        }
        let wide = [Cast::dense(launch, k, DType::F32)?, Cast::dense(launch, v, DType::F32)?];
        let [grad_k, grad_v] = [k, v].map(|like| launch.run(&Map::new(0).shape(like.shape()), &[]));
        let (acc, height) =
            ([grad_k?, grad_v?], BANDS[usize::from(matches!(launch.device().kind, DeviceKind::Gpu(_)))]);
        // Each band adds a term to the gradients' sums, so very many queries take taller ones, as far as memory stays
        // linear.
        let tallest = height.saturating_mul(problem.queries) / problem.keys.max(1);
        let height = height.max(problem.queries.div_ceil(PLAIN_TERMS / 2).min(tallest));
        let ends = (1..=problem.queries).rev().step_by(height).filter(|_| q.numel() > 0);
        let mut bands: Vec<_> = ends.map(|end| end.saturating_sub(height)..end).collect();
        // The largest goes first, so that the others fit its temporaries.
        bands.sort_by_key(|band| Reverse(band.len() * problem.keys_of(band).len()));
        let (formula, learned) = learned::start(launch, &self.forward, &self.learned)?;
        let shared = Shared { wide, acc, formula, learned };
        for band in bands {
            launch.scope(|launch| self.band(launch, problem, band, &shared, &outs[0]))?;
        }
        let sums = shared.acc.iter().chain(shared.learned.iter().map(|learned| &learned.acc));
        sums.zip(&outs[1..]).try_for_each(|(acc, out)| Cast::store(launch, acc, out))
    }

    fn reference(&self, problem: &Gradients) -> Result<Vec<f64>> {
        Ok(Host::learning(&self.forward, &problem.forward, &self.learned)?.backward(&self.grad.to_f64()?))
    }

    fn rounded_reference(&self, problem: &Gradients, &method: &Method) -> Result<Option<Rounded>> {
        let rounded = || {
            let bounds = Host::new(&self.forward, &problem.forward)?.rounding_bounds(&self.grad.to_f64()?);
            Ok(Rounded { values: self.reference(problem)?, bounds })
        };
        (method != Method::Bands).then(rounded).transpose()
    }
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

/// A team takes a row. `products` become the weights as they meet `v`, and `slopes` the gradient of those dot products.
#[cube(launch_unchecked, address_type = "dynamic")]
fn weights_kernel<N: Size>(
    products: &mut ViewMut<f32>,
    slopes: &mut ViewMut<f32>,
    sizes: &mut Sizes,
    terms: &mut ComptimeOption<Terms>,
    top: usize,
    height: usize,
    first: usize,
    #[comptime] team: Team,
) {
    let (rows, cols) =
        (team::rows(sizes.key_heads * sizes.group * height, team), team::columns::<N>(products.len, team));
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let (head, position, start) = (row / height, top + row % height, products.start(row));
        let visible = sizes.visible(head / sizes.group, position, head * sizes.queries + position);
        let (query, boost) =
            (Vector::<u32, N>::new(visible.query as u32), Vector::<f32, N>::new(sizes.boost()));
        let mut row_maxes = Vector::<f32, N>::min_value();
        for col in range_stepped(cols.start, cols.end, cols.step) {
            row_maxes =
                max(row_maxes, scores_of::<N>(sizes, &visible, products.load::<N>(start, col), first + col));
        }
        let row_max = Vector::new(team::reduce::<f32, N>(row_maxes, Fold::Max, team));
        let mut denominators = Sum::<f32, N>::new(true);
        let mut acc = Sum::<f32, N>::new(true);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let weights = decay::<N>(
                scores_of::<N>(sizes, &visible, products.load::<N>(start, col), first + col) - row_max,
                team,
            );
            denominators.add(weights);
            acc.add_product(
                sizes.kept::<N>(weights, query, counting::<N>(first + col)),
                slopes.load::<N>(start, col),
            );
        }
        let inverse = Vector::new(
            sizes.inverse(&visible, team::reduce::<f32, N>(denominators.value(), Fold::Sum, team)),
        );
        let mean = Vector::new(team::reduce::<f32, N>(acc.value(), Fold::Sum, team)) * inverse * boost;
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let (own, scale) = (products.load::<N>(start, col), Vector::new(sizes.scale));
            let weights =
                decay::<N>(scores_of::<N>(sizes, &visible, own, first + col) - row_max, team) * inverse;
            let kept = sizes.kept::<N>(weights, query, counting::<N>(first + col)) * boost;
            let mut slope = kept * slopes.load::<N>(start, col) - weights * mean;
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

impl Listed for AttentionBackward {
    const MODERATE: &[&str] = Attention::MODERATE;

    fn from_args(args: &mut Args) -> Result<Self> {
        let (forward, learning) =
            (Attention::from_args(args)?, args.optional_attr("learning")?.unwrap_or(false));
        let read = forward.mods.iter().flat_map(|mods| mods.formula.tensors());
        let learned = read.filter(|tensor| learning && tensor.dtype().is_float()).cloned().collect();
        Ok(Self { learned, ..forward.backward(&args.tensor("grad")?) })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let edges = [cases::causal(dtype, [1, 1], [300, 32], 32), cases::causal(dtype, [2, 1], [0, 32], 32)];
        let options = cases::with_options(dtype).into_iter().chain(cases::wide(dtype));
        let mods = cases::with_mods(dtype).map(|case| case.attr("learning", true));
        let mods = mods.into_iter().take(if dtype == DType::F32 { usize::MAX } else { 1 });
        options.chain(edges).chain(mods).map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        let tall = Case::new()
            .random("q", DType::F32, [1, 1, 200_003, 1])
            .values("k", DType::F32, [1, 1, 2, 1], &[1.0, 0.0])
            .values("v", DType::F32, [1, 1, 2, 1], &[1.0, -1.0]);
        [cases::long(2, 200_003), tall].map(|case| with_grad(case).constant(&["q", "grad"])).into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(
            cases::case(dtype, 2, [4, 2], [32, 32 * draw.size(1..=3)], [32; 2]).attr("causal", draw.flag()),
        )
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            return [128, 64]
                .map(|dim| with_grad(cases::causal(DType::BF16, [4096 / dim; 2], [4096; 2], dim)))
                .into();
        }
        [256, 1024].map(|length| with_grad(cases::causal(DType::F32, [8, 8], [length; 2], 64))).into()
    }
}

fn with_grad(case: Case) -> Case {
    let (dtype, shape) =
        (case.inputs[0].dtype, [&case.inputs[0].shape[..3], &case.inputs[2].shape[3..]].concat());
    case.random("grad", dtype, shape)
}
