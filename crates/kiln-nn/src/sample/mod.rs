//! Drawing a token from logits.

mod kernel;
mod split;

use kernel::sample_kernel;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Fill, Listed, Op, OpLaunch, Output, Plan,
    Result, Tensor, Variant, launch,
};
use kiln_tile::team::Team;
use serde::{Deserialize, Serialize};

use crate::named;

/// The most logits in a row: `f32` counts that many exactly.
const MAX_LEN: usize = 1 << 24;

/// The least temperature and share that are told from each other.
const TINY: f32 = 1e-30;

/// A token for each row of `logits`, which is [rows, tokens] of floats. The result is i32.
///
/// It is drawn from `softmax(logits / temperature)`, among the tokens that [`top_k`](Self::top_k) and then
/// [`top_p`](Self::top_p) keep, as in transformers. Equal logits are kept or dropped together. A row gives -1 if
/// it holds NaN, or its greatest logit is infinite. It may have at most 2^24 tokens.
#[derive(Clone, Debug)]
pub struct Sample {
    logits: Tensor,
    uniform: Option<Tensor>,
    settings: Settings,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Settings {
    temperature: f32,
    top_k: usize,
    top_p: f32,
}

impl Settings {
    /// One over the temperature.
    fn coldness(self) -> f32 {
        1.0 / self.temperature.clamp(TINY, 1.0 / TINY)
    }

    fn share(self) -> f32 {
        self.top_p.max(TINY)
    }
}

/// The kernels of [`Sample`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// A team takes a row.
    Rows(Team),
    /// Many cubes share one.
    Split,
}

impl Variant for Method {
    const NAMES: &[&str] = &["cores", "planes", "cubes", "split"];
    const BASELINES: &[&str] = Team::BASELINES;

    fn name(&self) -> &'static str {
        if let Self::Rows(team) = self { team.name() } else { "split" }
    }
}

impl Sample {
    /// Takes the first of the greatest logits.
    pub fn greedy(logits: &Tensor) -> Self {
        let settings = Settings { temperature: 0.0, top_k: usize::MAX, top_p: 1.0 };
        Self { logits: logits.clone(), uniform: None, settings }
    }

    /// Takes the first token at which the probabilities so far add up to more than `uniform`. That has a random
    /// `f32` from 0 up to 1 for each row. A `temperature` of zero is greedy.
    pub fn new(logits: &Tensor, uniform: &Tensor, temperature: f32) -> Self {
        let greedy = Self::greedy(logits);
        Self {
            uniform: Some(uniform.clone()),
            settings: Settings { temperature, ..greedy.settings },
            ..greedy
        }
    }

    /// Keeps only the `top_k` likeliest tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { settings: Settings { top_k, ..self.settings }, ..self }
    }

    /// Keeps only the fewest likeliest tokens whose probabilities add up to `top_p`.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { settings: Settings { top_p, ..self.settings }, ..self }
    }
}

/// A checked [`Sample`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    rows: usize,
    len: usize,
    dtype: DType,
    settings: Settings,
}

impl Op for Sample {
    const NAME: &str = "sample";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named([("logits", &self.logits)], [("uniform", &self.uniform)])
    }

    fn problem(&self) -> Result<Problem> {
        let (check, settings @ Settings { temperature, top_k, top_p }) = (Check(Self::NAME), self.settings);
        check.float("logits", &self.logits)?;
        let [rows, len] = check.dims("logits", &self.logits, ["rows", "tokens"])?;
        check.shape(len > 0, || "`logits` has no tokens to choose from".into())?;
        check.limit(len, MAX_LEN, || format!("a row of {len} logits"))?;
        if let Some(uniform) = &self.uniform {
            check.like("uniform", uniform, &Output::new(vec![rows], DType::F32)?)?;
        }
        check.not_negative("temperature", temperature)?;
        check.argument(top_k > 0, || "`top_k` is 0, but must keep a token".into())?;
        check.argument(top_p > 0.0 && top_p <= 1.0, || {
            format!("`top_p` is {top_p}, but must be above 0 and at most 1")
        })?;
        Ok(Problem { rows, len, dtype: self.logits.dtype(), settings })
    }

    fn output(problem: &Problem) -> Output {
        Output { shape: vec![problem.rows], dtype: DType::I32 }
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
        let mut plans: Vec<_> = Team::plans(problem.rows, problem.len, device)
            .into_iter()
            .map(|plan| plan.map(Method::Rows))
            .collect();
        if let (DeviceKind::Gpu(gpu), Some(split)) = (device.kind, split::plan(problem, device.lanes())) {
            plans.insert(if problem.rows < 2 * gpu.multiprocessors { 0 } else { plans.len() }, split);
        }
        plans
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        method: &Method,
        out: &Tensor,
    ) -> Result<()> {
        let settings = problem.settings;
        let uniform = self.uniform.as_ref().filter(|_| settings.temperature > 0.0);
        let &Method::Rows(team) = method else {
            return split::launch(launch, &self.logits, uniform, problem, out);
        };
        // SAFETY: `uniform` and `out` have an element for each row of `logits`.
        unsafe {
            launch!(
                launch,
                sample_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&self.logits),
                uniform.map(|uniform| launch.rows(uniform).scalar()).into(),
                launch.rows_mut(out)?.scalar(),
                settings.coldness(),
                settings.top_k.min(problem.len),
                settings.share(),
                team,
                launch.elem(&self.logits)?,
            );
        }
        Ok(())
    }

    fn cost(&Problem { rows, len, dtype, .. }: &Problem) -> Cost {
        Cost { flops: rows * len, bytes: rows * len * dtype.size() }
    }

    /// Variants add up in different orders, and must not differ by a token for that.
    fn sample(&self, _: &Problem, input: &str) -> Option<Fill> {
        (input == "uniform").then(|| Fill::Values(vec![0.0]))
    }

    fn reference(&self, &Problem { rows, len, settings, .. }: &Problem) -> Result<Vec<f64>> {
        let uniform = self.uniform.as_ref().map_or(Ok(vec![0.0; rows]), Tensor::to_f64)?;
        let draw = |(row, uniform): (&[f64], f64)| {
            let mut kept = row.to_vec();
            kept.sort_by(|a, b| b.total_cmp(a));
            if row.iter().any(|logit| logit.is_nan()) || !kept[0].is_finite() {
                return -1.0;
            }
            let row_max = kept[0];
            if settings.temperature == 0.0 {
                return row.iter().take_while(|&&logit| logit < row_max).count() as f64;
            }
            // A token whose weight `f32` cannot hold is never drawn.
            let weight = |logit: f64| {
                let weight = ((logit - row_max) / f64::from(settings.temperature)).exp();
                if weight < f64::from(f32::MIN_POSITIVE) { 0.0 } else { weight }
            };
            // The sums of the weights so far, where a logit below `least` has none.
            let sums = |logits: &[f64], least: f64| -> Vec<f64> {
                let weights = logits.iter().map(|&logit| if logit < least { 0.0 } else { weight(logit) });
                weights.scan(0.0, |sum, weight| Some(*sum + weight).inspect(|new| *sum = *new)).collect()
            };
            let shares = sums(&kept, kept[settings.top_k.min(len) - 1]);
            let last = shares.partition_point(|&sum| sum < f64::from(settings.top_p) * shares[len - 1]);
            let shares =
                sums(row, kept[if settings.top_p < 1.0 { last } else { settings.top_k.min(len) - 1 }]);
            shares.partition_point(|&sum| sum <= uniform * shares[len - 1]) as f64
        };
        Ok(self.logits.to_f64()?.chunks(len).zip(uniform).map(draw).collect())
    }
}

impl Listed for Sample {
    fn from_args(args: &mut Args) -> Result<Self> {
        let logits = args.tensor("logits")?;
        let Some(uniform) = args.optional_tensor("uniform") else { return Ok(Self::greedy(&logits)) };
        let sample = Self::new(&logits, &uniform, args.attr("temperature")?);
        let top_k = args.optional_attr("top_k")?.unwrap_or(usize::MAX);
        Ok(sample.top_k(top_k).top_p(args.optional_attr("top_p")?.unwrap_or(1.0)))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let rows =
            [[1.0, nan, 2.0], [1.0, inf, 2.0], [-inf; 3], [-inf, 3.0, -inf], [-2.0, -1.0, -1.0], [0.0; 3]];
        let odd = Case::new().values("logits", dtype, [6, 3], rows.as_flattened());
        let spread = |[a, b, c]: [f64; 3]| [&[a], &[-inf; 1049][..], &[b], &[-inf; 1049], &[c]].concat();
        vec![
            Case::new().random("logits", dtype, [3, 4100]),
            case(dtype, 9, 3000, 0.7),
            case(dtype, 9, 3000, 1.3).attr("top_k", 40).attr("top_p", 0.9),
            case(dtype, 9, 70, 1e-35).attr("top_p", 1e-40),
            // The first token's weight is subnormal.
            drawn(Case::new().values("logits", dtype, [1, 2], &[-96.0, 0.0]), 1.0),
            drawn(odd.clone(), 1.0).attr("top_k", 1),
            drawn(Case::new().values("logits", dtype, [6, 2101], &rows.map(spread).concat()), 1.0)
                .attr("top_k", 2),
            odd,
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let case = case(dtype, draw.size(1..=9), draw.width(), draw.pick(&[1.0, 0.0, 0.3, 5.0]));
        case.attr("top_k", draw.size(1..=100)).attr("top_p", draw.pick(&[1.0, 0.93, 0.31]))
    }
}

fn case(dtype: DType, rows: usize, len: usize, temperature: f64) -> Case {
    drawn(Case::new().filled("logits", dtype, [rows, len], Fill::Uniform(8.0)), temperature)
}

fn drawn(case: Case, temperature: f64) -> Case {
    let rows = case.inputs[0].shape[0];
    let uniform: Vec<_> = (0..rows).map(|row| (row as f64 * 0.618_034).fract()).collect();
    case.values("uniform", DType::F32, [rows], &uniform).attr("temperature", temperature)
}
