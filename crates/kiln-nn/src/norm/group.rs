//! Group normalization and its gradients, from reductions and expressions. These take any layout, and fill the
//! device however few the groups are. Dense channels on a CPU have [kernels of their own](group_cpu).

use std::ops::Range;

use kiln_array::{Cast, Expr, Map, Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Fill, Launch, Listed, MAX_RANK, Op, OpLaunch,
    Output, Plan, Result, Summary, Tensor, Wanted, only, variants,
};

use super::{
    Host,
    backward::summary,
    check_affine,
    group_cpu::{self, Pieces},
};
use crate::named;

/// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over each group of channels of each sample.
///
/// `x` is [batch, channels, ..] with any strides. `weight` and `bias` have a float for each channel. It is computed
/// in `f32` and rounded once. A group of equal values gives its bias exactly. NaN spoils its own group.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    pub(super) x: Tensor,
    pub(super) groups: usize,
    pub(super) weight: Option<Tensor>,
    pub(super) bias: Option<Tensor>,
    pub(super) eps: f32,
}

/// The gradients `grad_x` and, where the [`GroupNorm`] has those, `grad_weight` and `grad_bias`, each with the
/// type of its tensor. They are computed from `x` in `f32`, and rounded once.
#[derive(Clone, Debug)]
pub struct GroupNormBackward {
    norm: GroupNorm,
    grad: Tensor,
    pub(super) wanted: Wanted,
}

impl GroupNorm {
    /// With the channels of `x` in this many groups.
    pub fn new(x: &Tensor, groups: usize, eps: f32) -> Self {
        Self { x: x.clone(), groups, weight: None, bias: None, eps }
    }

    /// Scales each channel.
    pub fn weight<'a>(self, weight: impl Into<Option<&'a Tensor>>) -> Self {
        Self { weight: weight.into().cloned(), ..self }
    }

    /// Then adds to each channel.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> GroupNormBackward {
        GroupNormBackward { norm: self, grad: grad.clone(), wanted: Wanted::default() }
    }

    /// The view of a tensor like `x` as [batch, group, channel, ..].
    fn grouped(&self, tensor: &Tensor) -> Result<Tensor> {
        let shape = tensor.shape();
        tensor.reshape([&[shape[0], self.groups, shape[1] / self.groups], &shape[2..]].concat())
    }

    /// The view of a value for each channel that broadcasts to that.
    fn by_channel(&self, tensor: &Tensor) -> Result<Tensor> {
        tensor.reshape(
            [vec![1, self.groups, tensor.numel() / self.groups], vec![1; self.x.rank() - 2]].concat(),
        )
    }

    fn weighted(&self, values: Expr) -> Result<Expr> {
        Ok(match &self.weight {
            Some(weight) => values * self.by_channel(weight)?,
            None => values,
        })
    }

    /// A statistic of `values` over each group.
    fn reduce(&self, launch: &mut Launch, reduction: Reduction, values: Expr) -> Result<Expr> {
        let reduce = Reduce::new(reduction, values, 2..=self.x.rank() as isize);
        launch.run(&reduce.keep_dims(true).dtype(DType::F32), &[]).map(Expr::from)
    }

    /// The normalized `x`, and in each group its slope, its mean and its variance.
    ///
    /// The mean is kept in two parts, since one `f32` may be off by more than the values' spread. The first need only
    /// be within a few standard deviations, as that of any sixteenth of a group is. All is halved, so that no
    /// distance overflows.
    fn normalized(&self, launch: &mut Launch) -> Result<[Expr; 4]> {
        let x = self.grouped(&self.x)?;
        let dim = (2..x.rank()).find(|&dim| x.shape()[dim] >= 16);
        let dim = dim.or((2..x.rank()).max_by_key(|&dim| x.shape()[dim])).unwrap_or(2);
        let sample = x.slice(dim as isize, 0..x.shape()[dim].div_ceil(16))?;
        let estimate = self.reduce(launch, Reduction::Mean, Expr::from(sample) * 0.5)?;
        let roughly = Expr::from(x) * 0.5 - &estimate;
        let rest = self.reduce(launch, Reduction::Mean, roughly.clone())?;
        let centered = &roughly - &rest;
        let deviation =
            self.reduce(launch, Reduction::Norm, &centered * (self.host().len as f64).sqrt().recip())?;
        // `1 / hypot(deviation, floor)`.
        let floor = Expr::from(f64::from(self.eps).sqrt() / 2.0);
        let (larger, smaller) = (deviation.maximum(&floor), deviation.minimum(&floor));
        let ratio = smaller / &larger;
        let scale = Expr::from(launch.run(&Map::new((&ratio * &ratio + 1.0).rsqrt() / larger), &[])?);
        Ok([centered * &scale, scale * 0.5, (estimate + rest) * 2.0, &deviation * &deviation * 4.0])
    }

    /// Whether each channel is a group. Its normalized values then add up to zero, so `grad` may lose its mean before it meets
    /// them. That keeps the digits of their sum.
    pub(super) fn has_lone_channels(&self) -> bool {
        self.x.shape()[1] == self.groups
    }

    /// Queues the result by the first guess, and the groups' means and variances into `statistics`, which is [2, all groups].
    pub(super) fn with_statistics(
        &self,
        launch: &mut Launch,
        out: &Tensor,
        statistics: &Tensor,
    ) -> Result<()> {
        let problem = self.problem()?;
        self.queue(
            launch,
            problem.pieces_for(problem.plans(launch.device())[0].variant),
            out,
            Some(statistics),
        )
    }

    fn queue(
        &self,
        launch: &mut Launch,
        pieces: Option<Pieces>,
        out: &Tensor,
        statistics: Option<&Tensor>,
    ) -> Result<()> {
        if let Some(pieces) = pieces {
            let x = pieces.rows(&self.x)?;
            return write_rows(launch, out, pieces, |launch, out| {
                group_cpu::forward(launch, self, [&x, out], statistics)
            });
        }
        let [normalized, _, mean, variance] = self.normalized(launch)?;
        for (all, (row, statistic)) in
            statistics.into_iter().flat_map(|all| [(all, (0, &mean)), (all, (1, &variance))])
        {
            let own = all
                .select(0, row)?
                .reshape([&[self.x.shape()[0], self.groups], &vec![1; self.x.rank() - 1][..]].concat())?;
            launch.run(&Map::like(statistic, &own), &[&own])?;
        }
        let (mut result, out) = (self.weighted(normalized)?, self.grouped(out)?);
        if let Some(bias) = &self.bias {
            result = result + self.by_channel(bias)?;
        }
        launch.run(&Map::like(result, &out), &[&out]).map(drop)
    }

    fn host(&self) -> Host {
        let (channels, spread) = (self.x.shape()[1], self.x.shape()[2..].iter().product());
        Host { len: channels / self.groups * spread, spread, channels, centered: true, eps: self.eps }
    }
}

variants! {
    /// The ways to compute a [`GroupNorm`] and its gradients.
    pub enum Method {
        /// A CPU's core takes a whole group.
        Cores = "cores",
        /// By reductions and expressions.
        Reductions = "reductions",
    }
}

/// A checked [`GroupNorm`], or its gradients.
#[derive(Debug, PartialEq)]
pub struct Problem {
    summary: Summary,
    /// The groups of all samples.
    groups: usize,
    /// The rows of a channel, if the inputs suit [`Method::Cores`].
    pieces: Option<Pieces>,
}

impl Problem {
    /// The rows that `method` takes, if it takes any.
    fn pieces_for(&self, method: Method) -> Option<Pieces> {
        self.pieces.filter(|_| method == Method::Cores)
    }

    fn plans(&self, device: &Device) -> Vec<Plan<Method>> {
        let methods = match device.kind {
            DeviceKind::Cpu(cpu) if self.pieces.is_some_and(|pieces| pieces.len >= device.lanes()) => {
                if self.groups < cpu.cores {
                    &[Method::Reductions, Method::Cores][..]
                } else {
                    &[Method::Cores, Method::Reductions]
                }
            }
            _ => &[Method::Reductions],
        };
        methods.iter().map(|&method| Plan::of_steps(method, device)).collect()
    }
}

/// Calls `kernel` with the [rows](Pieces::rows) of `out`, or with those of a temporary if it has none.
fn write_rows(
    launch: &mut Launch,
    out: &Tensor,
    pieces: Pieces,
    kernel: impl FnOnce(&mut Launch, &Tensor) -> Result<()>,
) -> Result<()> {
    if let Ok(rows) = pieces.rows(out) {
        return kernel(launch, &rows);
    }
    let dense = launch.temporary(out.shape(), out.dtype())?;
    kernel(launch, &pieces.rows(&dense)?)?;
    Cast::store(launch, &dense, out)
}

impl Op for GroupNorm {
    const NAME: &str = "group_norm";
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named([("x", &self.x)], [("weight", &self.weight), ("bias", &self.bias)])
    }

    fn problem(&self) -> Result<Problem> {
        let (check, shape, groups) = (Check(Self::NAME), self.x.shape(), self.groups);
        check.float("x", &self.x)?;
        check.limit(shape.len(), MAX_RANK - 1, || format!("a rank of {}", shape.len()))?;
        check.shape(shape.len() >= 2 && groups > 0 && shape[1].is_multiple_of(groups), || {
            format!("`x` has shape {shape:?}, but must be [batch, channels, ..] with the channels in {groups} groups")
        })?;
        check_affine(check, &self.weight, &self.bias, shape[1])?;
        check.not_negative("eps", self.eps)?;
        let summary = Summary::new(Output::like(&self.x), 8 * self.x.numel()).reading(&self.inputs());
        Ok(Problem { summary, groups: shape[0] * groups, pieces: Pieces::of(self) })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
        problem.plans(device)
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("groups", problem.groups)]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        &method: &Method,
        out: &Tensor,
    ) -> Result<()> {
        self.queue(launch, problem.pieces_for(method), out, None)
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        self.host().forward(self.x.to_f64()?, &self.weight, &self.bias)
    }
}

fn sum(launch: &mut Launch, values: Expr, dims: Range<isize>) -> Result<Tensor> {
    launch.run(&Reduce::new(Reduction::Sum, values, dims).keep_dims(true).dtype(DType::F32), &[])
}

impl GroupNormBackward {
    only!();

    /// Queues `grad_x`, and gives two sums over each channel's pixels, from which all else follows: of `grad`
    /// times the normalized `x`, and of `grad`.
    fn by_reductions(&self, launch: &mut Launch, grad_x: &Tensor) -> Result<[Tensor; 2]> {
        let norm = &self.norm;
        let ([normalized, scale, ..], grad, out) =
            (norm.normalized(launch)?, Expr::from(norm.grouped(&self.grad)?), norm.grouped(grad_x)?);
        let pixels = 3..norm.x.rank() as isize + 1;
        let (sums, len) = (sum(launch, grad.clone(), pixels.clone())?, norm.host().len as f64);
        let centred =
            if norm.has_lone_channels() { &grad - Expr::from(&sums) * len.recip() } else { grad.clone() };
        let products = sum(launch, &normalized * centred, pixels)?;
        let [slope, mean] = [&products, &sums]
            .map(|sums| sum(launch, norm.weighted(sums.into())?, 2..3).map(|total| Expr::from(total) / len));
        launch
            .run(&Map::like((norm.weighted(grad)? - mean? - normalized * slope?) * scale, &out), &[&out])?;
        Ok([products, sums])
    }
}

impl Op for GroupNormBackward {
    const NAME: &str = "group_norm_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.norm.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Problem> {
        let forward = self.norm.problem()?;
        Check(Self::NAME).like("grad", &self.grad, forward.summary.output())?;
        let summary =
            summary(Check(Self::NAME), &self.wanted, &self.norm.x, &self.norm.weight, &self.norm.bias)?
                .reading(&self.inputs());
        Ok(Problem {
            summary,
            pieces: forward.pieces.filter(|pieces| pieces.rows(&self.grad).is_ok()),
            ..forward
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn output_name(problem: &Problem) -> &'static str {
        problem.summary.name().unwrap_or(Self::OUTPUT)
    }

    fn further_outputs(problem: &Problem) -> Vec<(&'static str, Output)> {
        problem.summary.further_outputs()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
        problem.plans(device)
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("groups", problem.groups)]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        &method: &Method,
        _: &Tensor,
    ) -> Result<()> {
        let norm = &self.norm;
        let grad_x =
            &launch.output("grad_x").map_or_else(|| launch.temporary(norm.x.shape(), norm.x.dtype()), Ok)?;
        let [batch, channels] = [0, 1].map(|dim| norm.x.shape()[dim]);
        let (count, [products, sums]) = match problem.pieces_for(method) {
            Some(pieces) => {
                let (x, grad) = (pieces.rows(&norm.x)?, pieces.rows(&self.grad)?);
                let totals = launch.temporary(&[2, batch * channels * pieces.count], DType::F32)?;
                write_rows(launch, grad_x, pieces, |launch, out| {
                    group_cpu::backward(launch, norm, [&x, &grad, out], &totals)
                })?;
                (pieces.count, [totals.select(0, 0)?, totals.select(0, 1)?])
            }
            None => (1, self.by_reductions(launch, grad_x)?),
        };
        let terms = [("grad_weight", products), ("grad_bias", sums)]
            .map(|(name, term)| Some((term, launch.output(name)?)));
        terms.into_iter().flatten().try_for_each(|(term, out)| {
            let total = Reduce::new(Reduction::Sum, term.reshape([batch, channels, count])?, [0, 2]);
            launch.run(&total.dtype(out.dtype()), &[&out]).map(drop)
        })
    }

    fn reference(&self, _: &Problem) -> Result<Vec<f64>> {
        self.norm.host().backward(&self.wanted, &self.norm.x, &self.grad, &self.norm.weight, &self.norm.bias)
    }
}

impl Listed for GroupNorm {
    fn from_args(args: &mut Args) -> Result<Self> {
        let [weight, bias] = ["weight", "bias"].map(|name| args.optional_tensor(name));
        Ok(Self { x: args.tensor("x")?, groups: args.attr("groups")?, weight, bias, eps: args.attr("eps")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let tiny =
            Case::new().filled("x", dtype, [3, 40], Fill::Uniform(1e-3)).attr("groups", 2).attr("eps", 1e-5);
        vec![case(dtype, &[2, 12, 9, 7], 4), case(dtype, &[1, 6, 9, 7], 1), case(dtype, &[0, 4, 3], 2), tiny]
    }

    fn long_cases() -> Vec<Case> {
        [[1, 2, 700, 700], [4, 3, 256, 256]]
            .map(|shape| case(DType::F32, &shape, 1).alternating(&["x"]))
            .into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[2, 6, 32 * draw.size(1..=2)], draw.pick(&[2, 3]))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[8, 256, 64, 64], 32)]
    }
}

impl Listed for GroupNormBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..GroupNorm::from_args(args)?.backward(&args.tensor("grad")?)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let frozen = case(dtype, &[2, 12, 9, 7], 4).attr("only", ["grad_bias"]);
        GroupNorm::cases(dtype).into_iter().chain([frozen]).map(|case| case.another("grad")).collect()
    }

    fn long_cases() -> Vec<Case> {
        GroupNorm::long_cases().into_iter().map(|case| case.another("grad")).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        GroupNorm::arbitrary(dtype, draw).another("grad")
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        GroupNorm::benchmarks(device).into_iter().map(|case| case.another("grad")).collect()
    }
}

fn case(dtype: DType, shape: &[usize], groups: usize) -> Case {
    let case = Case::new().random("x", dtype, shape).attr("groups", groups).attr("eps", 1e-5);
    case.random("weight", dtype, [shape[1]]).random("bias", dtype, [shape[1]])
}
