//! Attention on sequences that are packed with no padding. The kernels are those of [`Attention`], on a batch of one.

mod backward;
mod bounds;
mod cases;

pub use backward::RaggedAttentionBackward;
pub(super) use bounds::{Bounds, MARGINS, Resolved};
use kiln_launch::{Check, Cost, DType, Device, Fill, Launch, Op, OpLaunch, Output, Plan, Result, Tensor};

use super::{Attention, Host, Kernel, Problem, options::forward_options};

/// [`Attention`] within each of several sequences that lie one after another.
///
/// `q`, `k` and `v` are [tokens, heads, dim]. Sequence `i` has the rows of `q` from `query_offsets[i]` up to `query_offsets[i + 1]`,
/// and those of `k` and `v` that `key_offsets` gives. Both are i32, or both i64. A sequence may be empty, and nothing that it holds
/// reaches another. Rows outside all sequences are padding: they may hold anything, and give zeros. An offset that is out of range
/// or out of order touches no other memory, and is an error when the result is read.
#[derive(Clone, Debug)]
pub struct RaggedAttention {
    /// It has the tensors as they were given.
    attention: Attention,
    offsets: [Tensor; 2],
}

impl RaggedAttention {
    /// For self-attention, give the same offsets twice.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor, query_offsets: &Tensor, key_offsets: &Tensor) -> Self {
        Self { attention: Attention::new(q, k, v), offsets: [query_offsets.clone(), key_offsets.clone()] }
    }

    forward_options!(
        causal(causal: bool), scale(scale: f32), window(window: usize), softcap(cap: f32), sinks(sinks: &Tensor),
        dropout(rate: f32, seed: u64)
    );

    /// Adds a second result, `lse`, as [`Attention::log_sum_exp`] does. It is [heads, tokens].
    pub fn log_sum_exp(self) -> Self {
        Self { attention: self.attention.log_sum_exp(), ..self }
    }

    fn as_batch(&self) -> Result<Attention> {
        let Attention { q, k, v, .. } = &self.attention;
        Ok(Attention { q: by_head(q)?, k: by_head(k)?, v: by_head(v)?, ..self.attention.clone() })
    }

    /// The same with its offsets, whose checks it queues.
    fn resolve(&self, launch: &mut Launch, problem: &Problem) -> Result<Attention> {
        let bounds = Resolved::new(launch, &self.offsets, [problem.queries, problem.keys])?;
        Ok(Attention { bounds: Some(bounds), ..self.as_batch()? })
    }

    fn host<'a>(&self, problem: &'a Problem) -> Result<Host<'a>> {
        let mut host = Host::new(&self.as_batch()?, problem)?;
        host.offsets = Some([self.offsets[0].to_f64()?, self.offsets[1].to_f64()?]);
        Ok(host)
    }
}

/// The view of [tokens, heads, dim] as [1, heads, tokens, dim].
fn by_head(tensor: &Tensor) -> Result<Tensor> {
    tensor.transpose(0, 1)?.unsqueeze(0)
}

/// Values of [heads, tokens, dim], in the order of this `shape`, which is [tokens, heads, dim].
fn by_token(values: &[f64], shape: &[usize]) -> Vec<f64> {
    let (tokens, heads, dim) = (shape[0], shape[1], shape[2]);
    (0..tokens * heads)
        .flat_map(|row| &values[(row % heads * tokens + row / heads) * dim..][..dim])
        .copied()
        .collect()
}

/// The `lse` of a problem.
fn log_sum_exp(problem: &Problem) -> Output {
    Output { shape: problem.output.shape[1..3].to_vec(), dtype: DType::F32 }
}

impl Op for RaggedAttention {
    const NAME: &str = "ragged_attention";
    const ERROR_FLOOR: f64 = 0.1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Kernel;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Op::inputs(&self.attention).into_iter().chain(bounds::NAMES.into_iter().zip(&self.offsets)).collect()
    }

    fn problem(&self) -> Result<Problem> {
        let (check, Attention { q, k, v, .. }) = (Check(Self::NAME), &self.attention);
        let names = ["tokens", "heads", "dim"];
        let ([.., dim], [keys, key_heads, _]) = (check.dims("q", q, names)?, check.dims("k", k, names)?);
        check.has_shape("k", k, &[keys, key_heads, dim])?;
        check.has_shape("v", v, &[keys, key_heads, check.dims("v", v, names)?[2]])?;
        let ([query_offsets, key_offsets], names) = (&self.offsets, bounds::NAMES);
        check.index(names[0], query_offsets)?;
        let [count] = check.dims(names[0], query_offsets, ["sequences + 1"])?;
        check.like(names[1], key_offsets, &Output::like(query_offsets))?;
        check.shape(count > 0, || {
            "the offsets are empty, but must have one more element than there are sequences".into()
        })?;
        let problem = Problem { packed: Some(count - 1), suits_tma: false, ..self.as_batch()?.check(check)? };
        let most =
            (problem.key_heads * problem.group).saturating_mul(problem.queries.max(keys) + count + MARGINS);
        check.limit(most, i32::MAX as usize / 2, || {
            format!("a count of {most} tokens and sequences in all heads")
        })?;
        Ok(problem)
    }

    fn output(Problem { output, .. }: &Problem) -> Output {
        Output { shape: [2, 1, 3].map(|dim| output.shape[dim]).into(), dtype: output.dtype }
    }

    fn further_outputs(problem: &Problem) -> Vec<(&'static str, Output)> {
        problem.options.lse.then(|| ("lse", log_sum_exp(problem))).into_iter().collect()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Kernel>> {
        problem.tile_plans(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        self.resolve(launch, problem)?.queue(launch, problem, kernel, &by_head(out)?)
    }

    fn cost(problem: &Problem) -> Cost {
        Attention::cost(problem)
    }

    fn cost_is_exact(_: &Problem) -> bool {
        false
    }

    fn extra_tolerance(problem: &Problem, kernel: &Kernel, largest: &dyn Fn(&str) -> f64) -> f64 {
        Attention::extra_tolerance(problem, kernel, largest)
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        Attention::settings(problem)
    }

    fn sample(&self, problem: &Problem, input: &str) -> Option<Fill> {
        let sequences = self.offsets[0].numel() - 1;
        let even = |len: usize| {
            Fill::Values((0..=sequences).map(|at| (at * len / sequences.max(1)).min(len) as f64).collect())
        };
        let own =
            bounds::NAMES.into_iter().zip([problem.queries, problem.keys]).find(|(name, _)| *name == input);
        own.map(|(_, len)| even(len)).or_else(|| self.attention.sample(problem, input))
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let all = self.host(problem)?.forward();
        let (out, lse) = all.split_at(problem.output.numel());
        Ok([&by_token(out, &Self::output(problem).shape), lse].concat())
    }
}
