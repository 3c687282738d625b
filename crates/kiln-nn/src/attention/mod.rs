//! Flash attention: an online softmax over blocks of keys, with no score matrix in memory.

mod backward;
mod block_mask;
mod cases;
mod cpu;
mod denominator;
mod gpu;
mod mask;
mod modifier;
mod mods;
mod options;
mod paged;
mod plan;
mod problem;
mod ragged;
mod reference;

pub use backward::AttentionBackward;
use gpu::{hopper, tiles};
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, OpLaunch, Output, Plan, Result,
    Tensor,
};
use mods::Mods;
pub use mods::ScoreIndices;
use options::Options;
pub use paged::{PageTable, PagedAppend, PagedAttention};
use plan::Kernel;
use problem::Problem;
pub use ragged::{RaggedAttention, RaggedAttentionBackward};
use reference::Host;

use crate::named;

/// The longest query, key or value vector that [`Attention`] takes.
pub const MAX_HEAD_DIM: usize = 512;

/// `softmax(q @ k.T * scale) @ v`, for floats of one type.
///
/// Tensors are [batch, heads, length, dim]. `k` and `v` may have fewer heads than `q`, each shared by
/// a group of neighbouring query heads, and `v` may have another dim. They are read in place, so a
/// slice of a KV cache costs no copy. All arithmetic is in `f32`, and the result is rounded once.
///
/// On tensor cores the weights are rounded to the inputs' half type before they meet `v`, as in PyTorch's
/// fused kernels. That adds an error of at most one rounding of the largest element of `v`.
///
/// A query that sees no key gives zeros. NaN in a key that a query does not see does not reach its
/// result; `v` must be finite.
#[derive(Clone, Debug)]
pub struct Attention {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Option<Tensor>,
    mask: Option<Tensor>,
    mods: Option<Mods>,
    sinks: Option<Tensor>,
    /// Where the sequences start, if they are packed into a batch of one.
    bounds: Option<ragged::Resolved>,
    /// Where the keys of each sequence are, if `k` and `v` are pools of pages.
    pages: Option<paged::Resolved>,
    causal: bool,
    scale: Option<f32>,
    options: Options,
}

impl Attention {
    /// The attention of every query to every key.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor) -> Self {
        let [q, k, v] = [q, k, v].map(Tensor::clone);
        Self {
            q,
            k,
            v,
            lengths: None,
            mask: None,
            mods: None,
            sinks: None,
            bounds: None,
            pages: None,
            causal: false,
            scale: None,
            options: Options::default(),
        }
    }

    /// Whether a query sees only the keys up to its own. The *last* query lines up with the last
    /// key, unlike PyTorch's `is_causal`, so a step against a cache needs no mask.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Uses only the first `lengths[b]` keys of sequence `b`, as if `k` and `v` ended there. `lengths`
    /// has an i32 for each. One that is negative or past the keys is an error when the result is read.
    pub fn lengths(self, lengths: &Tensor) -> Self {
        Self { lengths: Some(lengths.clone()), ..self }
    }

    /// Scales the scores by `scale`, in place of `1 / sqrt(dim)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys where a bool `mask` is false, or adds a float one to the scores: there minus infinity hides.
    /// It broadcasts to [batch, heads, queries, keys]. The forward pass skips blocks that are wholly hidden.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Hides the keys that lie `window` or more before a query's own. They cost no time.
    pub fn window(mut self, window: usize) -> Self {
        self.options.window = Some(window);
        self
    }

    /// Replaces each scaled score by `cap * tanh(score / cap)`, before any mask is added.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Gives each head a logit that joins its softmax and has no value, so that the weights add up to less than 1. `sinks` has
    /// a float for each head of `q`. It is not scaled, capped or masked, and it counts in `lse`.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// Drops each weight with probability `rate`, and divides the others by `1 - rate`. Which ones depends on `seed`
    /// and the shapes alone, so it is the same on every backend and in the backward pass.
    pub fn dropout(mut self, rate: f32, seed: u64) -> Self {
        self.options.dropout = (rate != 0.0).then_some((rate, seed));
        self
    }

    /// Adds a second result, `lse`: for each query, the logarithm of the sum of `exp` of its scores, as `f32` of
    /// [batch, heads, length]. It is minus infinity for a query that sees no key.
    pub fn log_sum_exp(mut self) -> Self {
        self.options.lse = true;
        self
    }
}

impl Op for Attention {
    const NAME: &str = "attention";
    const ERROR_FLOOR: f64 = 0.1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Kernel;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let mut inputs = named(
            [("q", &self.q), ("k", &self.k), ("v", &self.v)],
            [("lengths", &self.lengths), ("mask", &self.mask), ("sinks", &self.sinks)],
        );
        inputs.extend(self.mods.iter().flat_map(|mods| mods.formula.inputs()));
        inputs
    }

    fn problem(&self) -> Result<Problem> {
        self.check(Check(Self::NAME))
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn further_outputs(problem: &Problem) -> Vec<(&'static str, Output)> {
        let lse = || ("lse", Output { shape: problem.output.shape[..3].to_vec(), dtype: DType::F32 });
        problem.options.lse.then(lse).into_iter().collect()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Kernel>> {
        problem.plans(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        self.queue(launch, problem, kernel, out)
    }

    fn cost(problem: &Problem) -> Cost {
        let vectors = problem.key_heads * (problem.rows() + problem.keys);
        let bytes = vectors * (problem.dim + problem.value_dim) * problem.output.dtype.size();
        Cost { flops: problem.work().saturating_mul(2), bytes }
    }

    fn cost_is_exact(problem: &Problem) -> bool {
        !(problem.ragged || problem.masked || problem.has_mask_mod) && problem.options.window.is_none()
    }

    fn extra_tolerance(problem: &Problem, kernel: &Kernel, largest: &dyn Fn(&str) -> f64) -> f64 {
        let rounding = match (kernel, problem.output.dtype) {
            // A weight below f16's normal range is off by up to 2^-25 of the greatest.
            (Kernel::Mma(_) | Kernel::MmaLarge(_) | Kernel::Hopper(_), DType::F16) => {
                2f64.powi(-11) + problem.keys as f64 * 2f64.powi(-25)
            }
            (Kernel::Mma(_) | Kernel::MmaLarge(_) | Kernel::Hopper(_), _) => 2f64.powi(-8),
            _ => return 0.0,
        };
        rounding * largest("v") * problem.options.boost()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        let mods = problem.mods.as_ref().map(|(program, _)| ("mods", program.fingerprint()));
        [("causal", problem.causal.into())]
            .into_iter()
            .chain(problem.options.settings())
            .chain(mods)
            .collect()
    }

    fn sample(&self, problem: &Problem, input: &str) -> Option<Fill> {
        match input {
            // A cache that fills up is half full on average.
            "lengths" => {
                Some(Fill::Values(vec![(problem.keys / 2 + 1).max(problem.queries).min(problem.keys) as f64]))
            }
            // Peaked weights keep the results from averaging out to less than the error allowed. Much
            // larger scores would magnify their own rounding.
            "q" => Some(Fill::Uniform(
                8.0 / (f64::from(problem.scale.abs()) * (problem.dim as f64).sqrt()).max(1.0),
            )),
            // Integers may be indices, of which only zero is sure to be in range.
            _ => {
                let mut inputs = self.mods.iter().flat_map(|mods| mods.formula.inputs());
                inputs
                    .any(|(name, tensor)| name == input && matches!(tensor.dtype(), DType::I32 | DType::I8))
                    .then_some(Fill::Below(1))
            }
        }
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        Ok(Host::new(self, problem)?.forward())
    }
}

impl Attention {
    fn queue(&self, launch: &mut Launch, problem: &Problem, kernel: &Kernel, out: &Tensor) -> Result<()> {
        match *kernel {
            Kernel::Cores { tile_rows } => cpu::prefill::launch(launch, self, problem, tile_rows, out),
            Kernel::StepCores => cpu::decode::launch(launch, self, problem, out),
            Kernel::Tiles(sizes) => tiles::launch(launch, self, problem, sizes, false, out),
            Kernel::Mma(sizes) | Kernel::MmaLarge(sizes) => {
                tiles::launch(launch, self, problem, sizes, true, out)
            }
            Kernel::Hopper(blocks) => hopper::launch(launch, self, problem, blocks, out),
            Kernel::StepCubes { splits } => gpu::decode::launch(launch, self, problem, splits, out),
        }
    }
}

impl Listed for Attention {
    const MODERATE: &[&str] = &["q", "k"];
    const UNREACHED: &[(&str, &str)] = &[("mma_large", "only CUDA has it")];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            q: args.tensor("q")?,
            k: args.tensor("k")?,
            v: args.tensor("v")?,
            lengths: args.optional_tensor("lengths"),
            mask: args.optional_tensor("mask"),
            mods: Mods::from_args(args)?,
            sinks: args.optional_tensor("sinks"),
            bounds: None,
            pages: None,
            options: Options::from_args(args)?,
            causal: args.optional_attr("causal")?.unwrap_or(false),
            scale: args.optional_attr("scale")?,
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        cases::fixed(dtype).into_iter().chain(cases::wide(dtype).skip(1)).collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![cases::long(9, 200_003)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        cases::arbitrary(dtype, draw)
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        cases::benchmarks(device)
    }
}
