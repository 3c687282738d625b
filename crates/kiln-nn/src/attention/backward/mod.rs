//! The gradients of attention: [fused in tiles](tiles), or else [a band of queries at a time](bands).

mod bands;
pub(super) mod cases;
mod centre;
pub(super) mod learned;
mod statistics;
pub(super) mod tiles;

use kiln_launch::{
    Args, Check, Cost, DType, Device, Launch, Op, OpLaunch, Output, Plan, Result, Rounded, Summary, Tensor,
    Variant, Wanted, only,
};
use kiln_tile::lang::TileSizes;
use serde::{Deserialize, Serialize};

use super::{Attention, Host, Problem, reference};

/// The gradients `grad_q`, `grad_k` and `grad_v` of an [`Attention`], and `grad_sinks` if it has those.
///
/// The weights are computed again, and all is in `f32` until each result is rounded once. Beside copies of the tensors,
/// it takes 8 bytes for each score of one band of queries, in every head. A band has up to 256 queries; it is taller
/// only for many more queries than keys, so memory stays linear. A query that sees no key adds nothing. The
/// tensors must be finite, but for keys and values past their `lengths`, whose gradients are zero.
///
/// Tensor cores take a half type with heads of up to 128 and no expression or learned mask, and need only 12 bytes for each query. As in
/// PyTorch's fused kernels, they round the weights and the gradient of the scores to that type. Each term of a result is then
/// off by up to 2^-8 of its size in bf16, and 2^-11 in f16. For f16 they are scaled first, so that they stay in its range.
#[derive(Clone, Debug)]
pub struct AttentionBackward {
    pub(super) forward: Attention,
    pub(super) grad: Tensor,
    pub(super) saved: Option<[Tensor; 2]>,
    pub(super) wanted: Wanted,
    learned: Vec<Tensor>,
    learns_mask: bool,
}

impl AttentionBackward {
    only!();

    /// Takes the forward pass's result and its [log-sum-exp](Attention::log_sum_exp), which saves a pass over the scores. Their
    /// rounding then enters the gradients, as in FlashAttention. So hide a whole row by minus infinity or a bool mask: a huge
    /// finite bias leaves `lse` no digits.
    pub fn saved(self, out: &Tensor, lse: &Tensor) -> Self {
        Self { saved: Some([out.clone(), lse.clone()]), ..self }
    }

    /// Adds the result `grad_mask`, for a float [`mask`](Attention::mask) that is a learned bias. It has that one's shape, and
    /// takes 4 more bytes for each score of a band.
    pub fn learning_mask(self) -> Self {
        Self { learns_mask: true, ..self }
    }

    /// Adds a result: the gradient of a float `tensor` that [`score_mod`](Attention::score_mod) reads, such as a table of
    /// biases. These are named `grad_0` to `grad_3`. Each place that reads it takes 8 more bytes for each score of a band.
    pub fn learning(mut self, tensor: &Tensor) -> Self {
        self.learned.push(tensor.clone());
        self
    }
}

impl Attention {
    /// Its gradients, given `grad` for its result.
    pub fn backward(mut self, grad: &Tensor) -> AttentionBackward {
        self.options.lse = false;
        let (learned, wanted) = Default::default();
        AttentionBackward {
            forward: self,
            grad: grad.clone(),
            saved: None,
            wanted,
            learned,
            learns_mask: false,
        }
    }
}

/// A checked call for the gradients of attention.
#[derive(Debug, PartialEq)]
pub struct Gradients {
    pub(super) forward: Problem,
    pub(super) summary: Summary,
    /// Whether the gradient of the scores is needed in memory.
    stores_scores: bool,
}

/// The names of the gradients of `q`, `k` and `v`.
pub(super) const NAMES: [&str; 3] = ["grad_q", "grad_k", "grad_v"];

impl AttentionBackward {
    /// Checks it for the `forward` problem, whose results are `out` and `lse`.
    pub(super) fn check(&self, check: Check, forward: Problem, [out, lse]: [Output; 2]) -> Result<Gradients> {
        let Attention { q, k, v, mask, sinks, .. } = &self.forward;
        check.like("grad", &self.grad, &out)?;
        if let Some(saved) = &self.saved {
            check.like("result", &saved[0], &out)?;
            check.like("lse", &saved[1], &lse)?;
        }
        let mask = mask.as_ref().filter(|mask| self.learns_mask && mask.dtype().is_float());
        check.argument(mask.is_some() == self.learns_mask, || {
            "only a `mask` of floats has a gradient".into()
        })?;
        learned::check(check, &self.forward, &self.learned)?;
        let work = |passes: usize| forward.work().saturating_mul(passes);
        let learned =
            learned::NAMES.into_iter().zip(&self.learned).map(|(name, tensor)| (name, Some(tensor), 0));
        let results =
            [(NAMES[0], Some(q), work(2)), (NAMES[1], Some(k), work(2)), (NAMES[2], Some(v), work(1))]
                .into_iter()
                .chain([("grad_sinks", sinks.as_ref(), 0), ("grad_mask", mask, 0)])
                .chain(learned)
                .map(|(name, like, flops)| (name, like.map(Output::like), flops));
        let summary = self.wanted.summary(check, results)?.reading(&self.inputs());
        Ok(Gradients { forward, summary, stores_scores: self.learns_mask && self.wanted.has("grad_mask") })
    }

    /// The wanted among `all`, one after another.
    pub(super) fn select(&self, problem: &Problem, all: reference::Gradients) -> Vec<f64> {
        let mask = self.forward.mask.as_ref().filter(|_| self.learns_mask).map(|mask| {
            let (mut sums, shape) = (vec![0.0; mask.numel()], problem.scores());
            for (at, grad) in all.bias.iter().enumerate() {
                let digits =
                    shape.iter().rev().scan(at, |rest, len| Some(std::mem::replace(rest, *rest / len) % len));
                let own = digits.zip(mask.shape().iter().rev());
                sums[own
                    .fold((0, 1), |(at, stride), (digit, len)| (at + digit % len * stride, stride * len))
                    .0] += grad;
            }
            ("grad_mask", sums)
        });
        let sinks = problem.has_sinks.then_some(("grad_sinks", all.sinks));
        let learned = learned::NAMES.into_iter().zip(all.learned);
        self.wanted.keep(NAMES.into_iter().zip(all.qkv).chain(sinks).chain(mask).chain(learned))
    }

    fn host<'a>(&self, problem: &'a Problem) -> Result<Host<'a>> {
        let mut host = Host::learning(&self.forward, problem, &self.learned)?;
        host.save(&self.saved)?;
        Ok(host)
    }
}

pub(super) fn saved_from_args(args: &mut Args) -> Result<Option<[Tensor; 2]>> {
    args.optional_tensor("result").map(|out| Ok([out, args.tensor("lse")?])).transpose()
}

/// The ways to the gradients. A problem has only one, so that their rounding does not depend on the tuner.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Method {
    /// A band at a time, by other operators.
    Bands,
    /// Fused, on tensor cores.
    Mma(TileSizes),
    /// Fused, in `f32`.
    Tiles(TileSizes),
}

impl Variant for Method {
    const NAMES: &[&str] = &["steps", "mma", "tiles"];
    const CLAIMS: &[(&str, &[&str])] = &[("mma", &["HMMA"])];

    fn name(&self) -> &'static str {
        match self {
            Self::Bands => "steps",
            Self::Mma(_) => "mma",
            Self::Tiles(_) => "tiles",
        }
    }
}

/// The tensors of a call, all with the dimensions of an [`Attention`].
pub(super) struct Call<'a> {
    pub forward: &'a Attention,
    pub problem: &'a Problem,
    pub grad: Tensor,
    pub saved: Option<[Tensor; 2]>,
    /// The wanted among [`NAMES`].
    pub outs: [Option<Tensor>; 3],
}

impl Call<'_> {
    pub fn queue(self, launch: &mut Launch, method: Method, learned: &[Tensor]) -> Result<()> {
        let statistics = self.statistics(launch)?;
        let forward = &Attention { v: self.centred_values(launch, learned)?, ..self.forward.clone() };
        let call = Call { forward, ..self };
        match method {
            Method::Bands => call.in_bands(launch, &statistics, learned)?,
            Method::Mma(sizes) => call.in_tiles(launch, &statistics, sizes, true)?,
            Method::Tiles(sizes) => call.in_tiles(launch, &statistics, sizes, false)?,
        }
        call.sink_gradient(launch, &statistics)
    }
}

/// The items of `Op` that only read a [`Gradients`].
macro_rules! from_gradients {
    () => {
        const OUTPUT: &str = "grad_q";
        const ERROR_FLOOR: f64 = 0.1;
        type Problem = Gradients;
        type Variant = Method;

        fn output(problem: &Gradients) -> Output {
            problem.summary.output().clone()
        }

        fn output_name(problem: &Gradients) -> &'static str {
            problem.summary.name().unwrap_or(Self::OUTPUT)
        }

        fn further_outputs(problem: &Gradients) -> Vec<(&'static str, Output)> {
            problem.summary.further_outputs()
        }

        fn cost(problem: &Gradients) -> Cost {
            problem.summary.cost()
        }

        fn cost_is_exact(Gradients { forward, .. }: &Gradients) -> bool {
            forward.options.window.is_none() && !forward.ragged && forward.packed.is_none()
        }
    };
}

pub(super) use from_gradients;

impl Op for AttentionBackward {
    const NAME: &str = "attention_backward";
    from_gradients!();

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let saved = self.saved.iter().flat_map(|saved| ["result", "lse"].into_iter().zip(saved));
        Op::inputs(&self.forward).into_iter().chain([("grad", &self.grad)]).chain(saved).collect()
    }

    fn problem(&self) -> Result<Gradients> {
        let problem = self.forward.problem()?;
        let lse = Output { shape: problem.output.shape[..3].to_vec(), dtype: DType::F32 };
        let results = [problem.output.clone(), lse];
        self.check(Check(Self::NAME), problem, results)
    }

    fn plans(problem: &Gradients, device: &Device) -> Vec<Plan<Method>> {
        let sizes = tiles::mma_sizes(&problem.forward, device).filter(|_| !problem.stores_scores);
        vec![Plan::of_steps(sizes.map_or(Method::Bands, Method::Mma), device)]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Gradients,
        &method: &Method,
        _: &Tensor,
    ) -> Result<()> {
        let (grad, saved, outs) =
            (self.grad.clone(), self.saved.clone(), NAMES.map(|name| launch.output(name)));
        Call { forward: &self.forward, problem: &problem.forward, grad, saved, outs }.queue(
            launch,
            method,
            &self.learned,
        )
    }

    fn reference(&self, Gradients { forward, .. }: &Gradients) -> Result<Vec<f64>> {
        Ok(self.select(forward, self.host(forward)?.backward(&self.grad.to_f64()?)))
    }

    fn rounded_reference(&self, problem: &Gradients, method: &Method) -> Result<Option<Rounded>> {
        let rounded = || {
            let bounds = self.host(&problem.forward)?.rounding_bounds(&self.grad.to_f64()?);
            Ok(Rounded { values: self.reference(problem)?, bounds: self.select(&problem.forward, bounds) })
        };
        matches!(method, Method::Mma(_)).then(rounded).transpose()
    }
}
