//! Attention over a pool of pages. Each token counts as a sequence of one query, so the kernels are those of
//! decoding, with another way to find a key.

mod append;
mod table;

pub use append::PagedAppend;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Plan, Result, Tensor,
};
pub use table::PageTable;
pub(super) use table::{Pages, Resolved};

use super::{
    Attention, Kernel, Problem,
    options::{Options, forward_options},
};
use crate::named;

/// Causal attention for the newest tokens of several sequences, over their keys and values in a shared pool.
///
/// `q` is [tokens, heads, dim], and the pools are [page, heads, slot, dim], of one float type. Slots that no sequence
/// uses may hold anything, and padding tokens give zeros. All else is as in [`Attention`]. It is shaped for
/// decoding: a long prompt is faster through that.
#[derive(Clone, Debug)]
pub struct PagedAttention {
    /// It has `q` and the pools as they were given.
    attention: Attention,
    table: PageTable,
}

impl PagedAttention {
    /// The tokens' own keys and values must be in the pools already: see [`PagedAppend`].
    pub fn new(q: &Tensor, k_pages: &Tensor, v_pages: &Tensor, table: &PageTable) -> Self {
        Self { attention: Attention::new(q, k_pages, v_pages), table: table.clone() }
    }

    forward_options!(scale(scale: f32), window(window: usize), softcap(cap: f32), sinks(sinks: &Tensor));

    fn for_each_token(&self) -> Result<Attention> {
        Ok(Attention { q: one_each(&self.attention.q)?, ..self.attention.clone() })
    }
}

/// The view of [tokens, heads, dim] as sequences of one token.
fn one_each(tensor: &Tensor) -> Result<Tensor> {
    let shape = tensor.shape();
    tensor.reshape([shape[0], shape[1], 1, shape[2]])
}

impl Op for PagedAttention {
    const NAME: &str = "paged_attention";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Problem;
    type Variant = Kernel;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let Attention { q, k, v, sinks, .. } = &self.attention;
        [named([("q", q), ("k_pages", k), ("v_pages", v)], [("sinks", sinks)]), self.table.inputs().into()]
            .concat()
    }

    fn problem(&self) -> Result<Problem> {
        let (check, Attention { q, k, v, .. }) = (Check(Self::NAME), &self.attention);
        let [tokens, ..] = check.dims("q", q, ["tokens", "heads", "dim"])?;
        let keys = self.table.check(check, [k, v], tokens)?;
        // The first slot stands in for each token's keys.
        let [k, v] =
            [k, v].map(|pool| pool.as_strided([tokens, pool.shape()[1], 1, pool.shape()[3]], [0; 4], 0));
        let problem = Attention { k: k?, v: v?, ..self.for_each_token()? }.check(check)?;
        Ok(Problem { keys, ragged: true, suits_tma: false, ..problem })
    }

    fn output(Problem { output, .. }: &Problem) -> Output {
        Output { shape: [0, 1, 3].map(|dim| output.shape[dim]).into(), dtype: output.dtype }
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Kernel>> {
        problem.step_plans(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        let pages = self.table.resolve(launch, &self.attention.k, out.shape()[0])?;
        let attention = self.for_each_token()?.lengths(&pages.seen);
        Attention { pages: Some(pages), ..attention }.queue(launch, problem, kernel, &one_each(out)?)
    }

    fn cost(problem: &Problem) -> Cost {
        Attention::cost(problem)
    }

    fn cost_is_exact(_: &Problem) -> bool {
        false
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        problem.options.settings().collect()
    }

    fn sample(&self, problem: &Problem, input: &str) -> Option<Fill> {
        let own = self.table.sample(input, &self.attention.k, problem.output.shape[0]);
        own.or_else(|| self.attention.sample(problem, input))
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let (Problem { dim, value_dim, group, scale, options, .. }, Attention { q, k, v, sinks, .. }) =
            (problem.clone(), &self.attention);
        let (tokens, heads, slots) = (q.shape()[0], q.shape()[1], k.shape()[2]);
        let (q, k, v) = (q.to_f64()?, k.to_f64()?, v.to_f64()?);
        let sinks = sinks.as_ref().map_or(Ok(vec![f64::NEG_INFINITY; heads]), Tensor::to_f64)?;
        let (places, mut out) = (self.table.places(tokens, slots)?, vec![0.0; problem.output.numel()]);
        for (row, (query, result)) in q.chunks(dim).zip(out.chunks_mut(value_dim)).enumerate() {
            let keys = places[row / heads]
                .iter()
                .rev()
                .take(options.window.unwrap_or(usize::MAX))
                .map(|(page, slot)| ((page * heads + row % heads) / group) * slots + slot);
            let score = |key: usize| {
                let score =
                    f64::from(scale) * query.iter().zip(&k[key * dim..]).map(|(q, k)| q * k).sum::<f64>();
                options.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh())
            };
            let logits = keys.clone().map(score).chain([sinks[row % heads]]);
            let row_max = logits.clone().fold(f64::NEG_INFINITY, f64::max);
            let denominator: f64 = logits.map(|logit| (logit - row_max).exp()).sum();
            for key in keys {
                let weight = (score(key) - row_max).exp() / denominator;
                result.iter_mut().zip(&v[key * value_dim..]).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Ok(out)
    }
}

impl Listed for PagedAttention {
    const MODERATE: &[&str] = &["q", "k_pages"];
    const VARIANTS: &[&str] = &["step_cores", "step_cubes", "step_split"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let paged = Self::new(
            &args.tensor("q")?,
            &args.tensor("k_pages")?,
            &args.tensor("v_pages")?,
            &PageTable::from_args(args)?,
        );
        let options = Options {
            window: args.optional_attr("window")?,
            softcap: args.optional_attr("softcap")?,
            ..Options::default()
        };
        let (scale, sinks) = (args.optional_attr("scale")?, args.optional_tensor("sinks"));
        Ok(Self { attention: Attention { scale, sinks, options, ..paged.attention }, ..paged })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, DType::I32, [4, 2, 16, 64], &[(1, 70), (0, 9), (21, 21), (5, 33), (3, 2)], 2),
            case(dtype, DType::I64, [2, 1, 5, 7], &[(1, 300)], 0),
            case(dtype, DType::I32, [4, 2, 16, 64], &[(0, 0)], 1),
            case(dtype, DType::I32, [4, 2, 16, 64], &[(1, 700), (4, 40), (2, 301)], 1)
                .attr("window", 300)
                .attr("softcap", 2.0)
                .values("sinks", dtype, [4], &[4.0, -1.0, 200.0, f64::NEG_INFINITY]),
        ]
    }

    fn long_cases() -> Vec<Case> {
        vec![
            case(DType::F32, DType::I32, [1, 1, 16, 2], &[(1, 200_003)], 0).constant(&["k_pages", "v_pages"]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let sequences: Vec<_> =
            (0..draw.size(1..=3)).map(|_| (draw.size(0..=3), draw.size(0..=70))).collect();
        case(dtype, DType::I32, [4, 2, 16, draw.width()], &sequences, 1)
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let sequences: Vec<_> = (1..=16).map(|at| (1, 128 * at)).collect();
        vec![case(DType::F32, DType::I32, [9, 3, 16, 64], &sequences, 0)]
    }
}

fn case(
    dtype: DType,
    index: DType,
    [heads, key_heads, slots, dim]: [usize; 4],
    sequences: &[(usize, usize)],
    padding: usize,
) -> Case {
    let tokens = sequences.iter().map(|(count, _)| count).sum::<usize>() + padding;
    PageTable::case(
        Case::new().filled("q", dtype, [tokens, heads, dim], Fill::Uniform(4.0)),
        index,
        [key_heads, slots, dim],
        sequences,
    )
}
