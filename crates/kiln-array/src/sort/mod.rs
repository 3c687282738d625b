//! A stable merge sort, which for top-k keeps only the start of each run.
//!
//! Values become integer ranks, and travel with their positions. A first kernel makes short sorted runs by
//! insertion, or on a CPU long ones by radix. Each further one merges neighbouring runs: a unit finds where its stretch of the result begins in
//! both, by bisection, and merges from there. So the work is n log n, or n log k, and is spread evenly.

mod kernels;

use kernels::{DIGITS, finish_kernel, insert_kernel, merge_kernel, radix_kernel};
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Fill, Launch, Listed, MAX_NARROW, Op, OpLaunch,
    Output, Plan, Result, Summary, Tensor, ViewMutArg, launch, variants,
};
use kiln_tile::{axis::Axis, order, spread::Spread};

use crate::other_types;

/// The elements of a first run.
const RUN: usize = 8;

/// A core keeps a top of at most this many by insertion, over a stretch of this many.
const CORE_TOP: usize = 128;
const CORE_STRETCH: usize = 1 << 16;

/// The shortest row that a core sorts by radix, in stretches too.
const LEAST_RADIX: usize = 64;

/// The elements that a core merges after one bisection. A GPU's unit merges `RUN`.
const CORE_MERGE: usize = 2048;

/// `x` in order along `dim`, as `values`, and where each came from, as i32 `indices`.
///
/// Equal values keep their order, in either direction. NaN is the greatest value, and the two zeros are equal.
/// Values are copied exactly. It needs 16 bytes of temporaries for each element, or 24 for 64-bit types.
#[derive(Clone, Debug)]
pub struct Sort {
    x: Tensor,
    dim: isize,
    descending: bool,
    count: Option<usize>,
}

impl Sort {
    /// All of `x`, from the least.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim, descending: false, count: None }
    }

    /// The `k` greatest of `x`, from the greatest.
    pub fn top(x: &Tensor, k: usize, dim: isize) -> Self {
        Self { descending: true, count: Some(k), ..Self::new(x, dim) }
    }

    /// Whether the greatest comes first.
    pub fn descending(self, descending: bool) -> Self {
        Self { descending, ..self }
    }
}

variants! {
    /// How a [`Sort`] makes its first runs.
    pub enum Method {
        /// Long runs by radix, on a CPU.
        Radix = "radix",
        /// The top of a long stretch by insertion, on a CPU.
        Top = "top",
        /// Short runs by insertion.
        Merge = "merge",
    }
}

/// A checked [`Sort`], of rows of `len` elements of which the first `keep` are wanted.
#[derive(Debug, PartialEq)]
pub struct Problem {
    summary: Summary,
    len: usize,
    keep: usize,
}

/// The elements of a core's long run, in a row of `len`.
fn stretch(len: usize) -> usize {
    len.div_ceil(len.div_ceil(CORE_STRETCH).max(1))
}

/// The view of a temporary whose runs start anywhere in its rows.
fn runs_mut(launch: &Launch, runs: &Tensor) -> Result<ViewMutArg> {
    Ok(launch.rows_mut(runs)?.also_shifted_by(1))
}

impl Op for Sort {
    const NAME: &str = "sort";
    const OUTPUT: &str = "values";
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Problem> {
        let (check, axis) = (Check(Self::NAME), Axis::of(Self::NAME, &self.x, self.dim)?);
        let (len, mut values) = (axis.width(), Output::like(&self.x));
        check.limit(len, MAX_NARROW / 2, || format!("a dimension of {len}"))?;
        let count = self.count.unwrap_or(len);
        check.shape(count <= len && (count == 1 || self.x.rank() > 0), || {
            format!("`k` is {count}, but the dimension has {len} elements")
        })?;
        values.shape.get_mut(axis.dim).into_iter().for_each(|len| *len = count);
        let indices = Output { dtype: DType::I32, ..values.clone() };
        let summary = Summary::new(values, self.x.numel() * (count.max(2).ilog2() as usize));
        Ok(Problem { summary: summary.and("indices", indices).reading(&self.inputs()), len, keep: count })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn further_outputs(problem: &Problem) -> Vec<(&'static str, Output)> {
        problem.summary.further_outputs()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(&Problem { len, keep, .. }: &Problem, device: &Device) -> Vec<Plan<Method>> {
        let on_cores = matches!(device.kind, DeviceKind::Cpu(_)) && len > RUN;
        // Each with whether it can run, and whether it is likely to beat merging.
        let long = [
            (Method::Radix, on_cores && keep >= stretch(len), len >= LEAST_RADIX),
            (Method::Top, on_cores && keep <= CORE_TOP, len >= 16 * keep),
        ];
        let offered = |likely| long.into_iter().filter(move |way| way.1 && way.2 == likely).map(|way| way.0);
        let methods = offered(true).chain([Method::Merge]).chain(offered(false));
        methods.map(|method| Plan::of_steps(method, device)).collect()
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Problem, &method: &Method, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let axis = Axis::of(Self::NAME, &self.x, self.dim)?;
        let (rows, len, keep) = (axis.rows(), axis.width(), self.count.unwrap_or(axis.width()));
        let (x, on_cores) = (axis.last(&self.x)?, matches!(launch.device().kind, DeviceKind::Cpu(_)));
        let by_radix = method == Method::Radix;
        let mut width = if method == Method::Merge { RUN } else { stretch(len) };
        let shape = [rows, len.div_ceil(width) * width.min(keep)];
        let ([values, ranks], stored) = (order::elems(x.dtype(), launch.device())?, launch.elem(&x)?);
        let rank_type = order::rank_type(x.dtype());
        let runs = |launch: &mut Launch| {
            Ok::<_, kiln_launch::Error>([
                launch.temporary(&shape, rank_type)?,
                launch.temporary(&shape, DType::I32)?,
            ])
        };
        let mut sorted = runs(launch)?;
        let mut spare = (by_radix || width < len).then(|| runs(launch)).transpose()?;

        let spread = Spread::tasks(launch, rows * len.div_ceil(width), 8 * x.numel(), 1)?;
        let [to_ranks, to_places] = [runs_mut(launch, &sorted[0])?, runs_mut(launch, &sorted[1])?];
        // SAFETY: a row of the temporaries holds every run, each of at most `keep` elements.
        unsafe {
            if let (true, Some(spare), DeviceKind::Cpu(cpu)) = (by_radix, &spare, launch.device().kind) {
                let counts = launch.temporary(&[cpu.cores, DIGITS], DType::I32)?;
                let (x, [a, b, counts]) =
                    (launch.rows(&x), [&spare[0], &spare[1], &counts].map(|tensor| runs_mut(launch, tensor)));
                launch!(
                    launch,
                    radix_kernel::launch_unchecked,
                    x,
                    to_ranks,
                    to_places,
                    a?,
                    b?,
                    counts?,
                    rows,
                    width,
                    self.descending,
                    [stored, values, ranks]
                );
            } else {
                launch!(
                    launch,
                    insert_kernel::launch_unchecked,
                    launch.rows(&x),
                    to_ranks,
                    to_places,
                    rows,
                    width,
                    keep,
                    self.descending,
                    spread,
                    [stored, values, ranks]
                );
            }
        }
        while let Some(merged) = spare.as_mut().filter(|_| width < len) {
            let stretch = if on_cores { CORE_MERGE } else { RUN };
            let tasks = rows * len.div_ceil(2 * width) * (2 * width).min(keep).div_ceil(stretch);
            let spread = Spread::tasks(launch, tasks, 8 * sorted[0].numel(), 1)?;
            let [a, b] = sorted.each_ref().map(|tensor| launch.rows(tensor).also_shifted_by(1));
            let [c, d] = [runs_mut(launch, &merged[0])?, runs_mut(launch, &merged[1])?];
            // SAFETY: as above; merged runs take no more room than their halves.
            unsafe {
                launch!(
                    launch,
                    merge_kernel::launch_unchecked,
                    a,
                    b,
                    c,
                    d,
                    tasks,
                    len,
                    width,
                    keep,
                    stretch,
                    spread,
                    ranks
                )
            };
            std::mem::swap(&mut sorted, merged);
            width *= 2;
        }
        let stretch = if on_cores { CORE_MERGE } else { 1 };
        let spread = Spread::tasks(launch, rows * keep.div_ceil(stretch), rows * keep, 1)?;
        let (x, places) = (launch.rows(&x), launch.rows(&sorted[1]));
        let (values, indices) =
            (launch.rows_mut(&axis.last(&outs[0])?)?, launch.rows_mut(&axis.last(&outs[1])?)?);
        // SAFETY: the first `keep` places of each row are positions in that row of `x`.
        unsafe {
            launch!(
                launch,
                finish_kernel::launch_unchecked,
                x,
                places,
                values,
                indices,
                rows,
                stretch,
                spread,
                stored
            )
        };
        Ok(())
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        let (x, axis) = (self.x.to_f64()?, Axis::of(Self::NAME, &self.x, self.dim)?);
        let mut result = axis.clone();
        result.input.shape[axis.dim] = self.count.unwrap_or(axis.width());
        let (mut values, mut indices) = (vec![0.0; result.input.numel()], vec![0.0; result.input.numel()]);
        for (from, to) in axis.positions().zip(result.positions()) {
            let mut order: Vec<_> = (0..from.len()).collect();
            order.sort_by(|&a, &b| {
                let (a, b) =
                    if self.descending { (x[from[b]], x[from[a]]) } else { (x[from[a]], x[from[b]]) };
                a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
            });
            to.into_iter()
                .zip(order)
                .for_each(|(at, place)| (values[at], indices[at]) = (x[from[place]], place as f64));
        }
        Ok([values, indices].concat())
    }
}

impl Listed for Sort {
    const ALIASES: &[&str] = &["topk"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let (x, dim) = (args.tensor("x")?, args.attr("dim")?);
        Ok(match args.optional_alias(Self::ALIASES)? {
            Some(_) => {
                Self::top(&x, args.attr("k")?, dim).descending(args.optional_attr("largest")?.unwrap_or(true))
            }
            None => Self::new(&x, dim).descending(args.optional_attr("descending")?.unwrap_or(false)),
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let specials = Fill::Values(vec![
            1.0,
            f64::NAN,
            f64::NEG_INFINITY,
            0.0,
            f64::INFINITY,
            -0.0,
            -f64::NAN,
            1.0,
            -2.0,
        ]);
        let fixed = [
            case(dtype, &[9], specials.clone(), 0),
            case(dtype, &[9], specials, 0).attr("descending", true),
            case(dtype, &[3, 5003], Fill::Below(300), 1),
            case(dtype, &[70_001], Fill::Uniform(9.0), 0).attr("descending", true),
            top(case(dtype, &[2, 70_000], Fill::Uniform(1.0), 1), 50),
            top(case(dtype, &[2, 3000], Fill::Below(99), 1), 300),
            top(case(dtype, &[2, 5], Fill::Below(99), 1), 0),
            case(dtype, &[], Fill::Below(9), 0),
        ];
        fixed
            .into_iter()
            .chain(other_types(dtype).map(|dtype| case(dtype, &[2, 99], Fill::Uniform(2e9), 1)))
            .collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        let dim = draw.size(0..=shape.len() - 1);
        let all = case(dtype, &shape, Fill::Below(40), dim);
        if draw.flag() { top(all, draw.size(1..=shape[dim])) } else { all }
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let random = |shape: &[usize]| case(DType::F32, shape, Fill::Uniform(1.0), 1);
        vec![random(&[64, 2048]), random(&[1, 1 << 20]), top(random(&[64, 49152]), 50)]
    }
}

fn case(dtype: DType, shape: &[usize], fill: Fill, dim: usize) -> Case {
    Case::new().filled("x", dtype, shape, fill).attr("dim", dim)
}

fn top(case: Case, k: usize) -> Case {
    case.attr("function", "topk").attr("k", k)
}
