//! Reductions over any dimensions.

mod fold;
mod kernels;
mod statistic;

use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Layout, Listed, Op, OpLaunch, Output, Plan,
    Result, Summary, Tensor,
};
use kiln_tile::{
    expr::{Expr, Formula},
    math::Fold,
    order::host_winner,
};
use serde::Deserialize;

use self::{
    fold::{Directions, Goal, Method},
    statistic::Statistic,
};
use crate::{Map, other_types};

/// What a [`Reduce`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// Of nothing it is 0. That of integers or bools is an i64.
    Sum,
    /// Of nothing it is 1. It overflows or underflows only if the result does. That of integers or bools is an i64.
    Prod,
    /// Of floats, with no overflow. Of equal values it is exact, and of nothing it is NaN.
    Mean,
    /// The variance of floats, from their distances to the mean. Of too few it is NaN or infinity.
    Var,
    /// The greatest. Of nothing it is an error.
    #[serde(rename = "amax")]
    Max,
    /// The least. Of nothing it is an error.
    #[serde(rename = "amin")]
    Min,
    /// `log(sum(exp(x)))` of floats, with no overflow. Of nothing it is minus infinity.
    LogSumExp,
    /// The Euclidean norm of floats. It overflows or underflows only if the result does. Of nothing it is 0.
    Norm,
}

/// A [`Reduction`] of a tensor, or of an [`Expr`] that is never stored.
///
/// NaN gives NaN. Sums are made in short runs, in the expression's arithmetic, so their error is a few
/// roundings of the sum of the terms' sizes, at any length. A product rounds once for each factor. The order is
/// fixed for a device and a layout. `Var` and `LogSumExp` add a tensor to the expression.
#[derive(Clone, Debug)]
pub struct Reduce {
    reduction: Reduction,
    expr: Expr,
    formula: Formula,
    dims: Vec<isize>,
    keep_dims: bool,
    correction: f64,
    dtype: Option<DType>,
}

/// A checked [`Reduce`].
struct Extent {
    /// The expression's shape and type. Rank 0 counts as one element.
    input: Output,
    /// That shape, with the reduced lengths as one.
    kept: Vec<usize>,
    /// The elements in each result.
    count: usize,
    output: Output,
}

impl Reduce {
    /// Over the dimensions `dims`, which are dropped. With none, each element is reduced by itself.
    pub fn new(reduction: Reduction, x: impl Into<Expr>, dims: impl IntoIterator<Item = isize>) -> Self {
        let (expr, dims) = (x.into(), dims.into_iter().collect());
        Self {
            reduction,
            formula: Formula::new([&expr]),
            expr,
            dims,
            keep_dims: false,
            correction: 1.0,
            dtype: None,
        }
    }

    /// Whether the result keeps the dimensions, with a length of one.
    pub fn keep_dims(self, keep_dims: bool) -> Self {
        Self { keep_dims, ..self }
    }

    /// Divides a variance by the count less this, in place of less 1.
    pub fn correction(self, correction: f64) -> Self {
        Self { correction, ..self }
    }

    /// Gives a result of floats this float type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    fn extent(&self) -> Result<Extent> {
        let check = Check(Self::NAME);
        self.formula.check_leaves(check, false, false)?;
        let is_truth = self.formula.is_truth();
        let mut input = self.formula.check(check, if is_truth { DType::I32 } else { DType::F32 })?;
        check.argument(!self.formula.tensors().is_empty(), || "the expression has no tensor".into())?;
        let rank = input.shape.len();
        input.shape.resize(rank.max(1), 1);
        let mut reduced = vec![false; input.shape.len()];
        for &dim in &self.dims {
            let repeats = std::mem::replace(&mut reduced[check.dim(dim, &input.shape)?], true);
            check.argument(!repeats, || format!("dimension {dim} is named twice in {:?}", self.dims))?;
        }
        let dims = || input.shape.iter().copied().zip(reduced.iter().copied());
        let count = dims().filter(|&(_, reduced)| reduced).map(|(len, _)| len).product();
        let kept: Vec<_> = dims().map(|(len, reduced)| if reduced { 1 } else { len }).collect();
        let shape = kept.iter().zip(&reduced).take(rank).filter(|(_, reduced)| self.keep_dims || !**reduced);

        let natural = match self.reduction {
            Reduction::Sum | Reduction::Prod if is_truth || !input.dtype.is_float() => DType::I64,
            Reduction::Max | Reduction::Min => {
                check.shape(count > 0, || {
                    format!("the dimensions {:?} of shape {:?} are empty", self.dims, input.shape)
                })?;
                if is_truth { DType::Bool } else { input.dtype }
            }
            reduction => {
                check.argument(input.dtype.is_float(), || {
                    format!("there is no {reduction:?} in {}; cast to f32 first", input.dtype)
                })?;
                input.dtype
            }
        };
        let dtype = self.dtype.unwrap_or(natural);
        check.argument(dtype == natural || dtype.is_float() && natural.is_float(), || {
            format!("a result of {natural} cannot be {dtype}")
        })?;
        check.argument(self.correction.is_finite(), || {
            format!("`correction` is {}, but must be finite", self.correction)
        })?;
        let output = Output::new(shape.map(|(&len, _)| len).collect(), dtype)?;
        Ok(Extent { input, kept, count, output })
    }

    fn divisor(&self, count: usize) -> f64 {
        (count as f64 - self.correction).max(0.0)
    }

    /// The result for one list of values, on the host.
    fn of(&self, values: &[f64]) -> f64 {
        let (each, count) = (values.iter().copied(), values.len() as f64);
        let extreme = |upper| each.clone().reduce(|a, b| host_winner(a, b, upper)).unwrap_or(0.0);
        match self.reduction {
            Reduction::Sum => each.fold(0.0, |sum, value| sum + value),
            Reduction::Prod => {
                let (mantissa, exponent) = each.fold((1.0, 0), |(product, exponent): (f64, i32), value| {
                    let (value, own) = libm::frexp(value);
                    let (product, more) = libm::frexp(product * value);
                    (product, exponent.saturating_add(own + more))
                });
                libm::ldexp(mantissa, exponent)
            }
            Reduction::Norm => {
                each.fold(
                    0.0,
                    |norm, value| if value.is_nan() || norm.is_nan() { f64::NAN } else { value.hypot(norm) },
                )
            }
            Reduction::Mean => each.sum::<f64>() / count,
            Reduction::Var => {
                let mean = each.clone().sum::<f64>() / count;
                each.map(|value| (value - mean).powi(2)).sum::<f64>() / self.divisor(values.len())
            }
            Reduction::Max => extreme(true),
            Reduction::Min => extreme(false),
            Reduction::LogSumExp => {
                let shift = Some(extreme(true)).filter(|shift| shift.is_finite()).unwrap_or(0.0);
                each.map(|value| (value - shift).exp()).sum::<f64>().ln() + shift
            }
        }
    }
}

/// A checked [`Reduce`].
#[derive(Debug, PartialEq)]
pub struct Problem {
    summary: Summary,
    reduction: Reduction,
    arithmetic: DType,
    directions: Directions,
}

impl Op for Reduce {
    const NAME: &str = "reduce";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Problem;
    type Variant = Method;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.formula.inputs().collect()
    }

    fn problem(&self) -> Result<Problem> {
        let Extent { input, kept, output, .. } = self.extent()?;
        let is_wide = output.dtype == DType::I64 && !input.dtype.is_float();
        let arithmetic = if is_wide { DType::I64 } else { input.dtype.arithmetic() };
        let directions = Directions::of(&self.formula, &input.shape, &kept, arithmetic)?;
        let Self { reduction, expr: _, formula, dims, keep_dims, correction, dtype } = self;
        let options = (*reduction as u8, formula, dims, keep_dims, correction.to_bits(), dtype);
        let summary = Summary::new(output, (1 + self.formula.flops()) * input.numel()).options(options);
        Ok(Problem {
            summary: summary.reading(&self.inputs()),
            reduction: *reduction,
            arithmetic,
            directions,
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.summary.output().clone()
    }

    fn cost(problem: &Problem) -> Cost {
        problem.summary.cost()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Method>> {
        problem.directions.methods(device).into_iter().map(|method| Plan::of_steps(method, device)).collect()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("reduction", problem.reduction as usize), ("along_rows", problem.directions.along_rows.into())]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        &Problem { arithmetic, .. }: &Problem,
        &method: &Method,
        _: &Tensor,
    ) -> Result<()> {
        let outs = &launch.outputs();
        let Extent { input, kept, count, output } = self.extent()?;
        let (x, out) = (&self.expr, &outs[0].reshape(&kept)?);
        if count == 0 {
            return launch.run(&Map::like(self.of(&[]), out), &[out]).map(drop);
        }
        let counts = output.dtype == DType::I64;
        // An `f32` would miscount, and only `Map` reports a division by zero.
        let miscounts = counts && input.dtype.is_float() && count > 1 << f32::MANTISSA_DIGITS;
        if miscounts || self.formula.divides_integers(arithmetic) {
            let dtype = if self.formula.is_truth() {
                DType::Bool
            } else if input.dtype.is_float() || counts {
                arithmetic
            } else {
                input.dtype
            };
            let stored = Expr::from(launch.run(&Map::new(x).dtype(dtype), &[])?);
            let reduce = Self {
                formula: Formula::new([&stored]),
                expr: stored,
                dtype: Some(output.dtype),
                ..self.clone()
            };
            return launch.run(&reduce, &[&outs[0]]).map(drop);
        }
        let fold = |launch: &mut Launch, statistic, x: Expr, out: Option<&Tensor>| {
            let out = out.map_or_else(|| launch.temporary(&kept, arithmetic), |out| Ok(out.clone()))?;
            let (formula, goal) =
                (Formula::new([&x]), Goal { statistic, arithmetic, count, divisor: self.divisor(count) });
            formula.check(Check(Self::NAME), arithmetic)?;
            fold::fold(launch, goal, &formula, &input.shape, &out, method).map(|()| Expr::from(out))
        };
        let [sum, product, max, min] = [Fold::Sum, Fold::Product, Fold::Max, Fold::Min].map(Statistic::Plain);
        match self.reduction {
            Reduction::Sum => fold(launch, sum, x.clone(), Some(out))?,
            Reduction::Prod if counts => fold(launch, product, x.clone(), Some(out))?,
            Reduction::Prod => fold(launch, Statistic::Product, x.clone(), Some(out))?,
            Reduction::Max => fold(launch, max, x.clone(), Some(out))?,
            Reduction::Min => fold(launch, min, x.clone(), Some(out))?,
            Reduction::Mean => fold(launch, Statistic::Mean, x.clone(), Some(out))?,
            Reduction::Norm => fold(launch, Statistic::Norm, x.clone(), Some(out))?,
            Reduction::Var => {
                let distance = x - fold(launch, Statistic::Mean, x.clone(), None)?;
                fold(launch, Statistic::Variance, distance, Some(out))?
            }
            Reduction::LogSumExp => {
                let shift = fold(launch, max, x.clone(), None)?;
                let shift = shift.abs().lt(f64::INFINITY).select(&shift, 0.0);
                let total = fold(launch, sum, (x - &shift).exp(), None)?;
                launch.run(&Map::like(total.log() + shift, out), &[out])?.into()
            }
        };
        Ok(())
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let Extent { input, kept, output, .. } = self.extent()?;
        let strides = Layout::contiguous(&kept)?
            .strides()
            .iter()
            .zip(&kept)
            .map(|(&stride, &len)| if len == 1 { 0 } else { stride })
            .collect::<Vec<_>>();
        let mut lists = vec![Vec::new(); output.numel()];
        let targets = Layout::new(&input.shape, &strides, 0)?.positions();
        targets
            .zip(self.formula.reference(&input.shape, &[], problem.arithmetic)?)
            .for_each(|(at, value)| lists[at].push(value));
        Ok(lists.iter().map(|values| self.of(values)).collect())
    }
}

impl Listed for Reduce {
    const ALIASES: &[&str] = &["sum", "mean", "var", "amax", "amin", "logsumexp", "prod", "norm"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let dims = crate::dims_from_args(args)?;
        let text = args.optional_attr("expr")?.unwrap_or_else(|| "x".to_string());
        let reduce = Self::new(args.attr("function")?, Expr::from_postfix(&text, args)?, dims);
        Ok(reduce
            .keep_dims(args.optional_attr("keepdim")?.unwrap_or(false))
            .correction(args.optional_attr("correction")?.unwrap_or(1.0)))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let mut cases = vec![
            case("sum", dtype, &[5, 33, 70], Fill::Below(3), &[0, 2]),
            // A plain running sum in `f32` would be far off.
            case("mean", dtype, &[300_001], Fill::Values(vec![100.1; 300_001]), &[0]),
            case("sum", dtype, &[3000, 40], Fill::Values(vec![0.1; 120_000]), &[0]),
            case("logsumexp", dtype, &[4, 300], Fill::Uniform(300.0), &[1]),
            case("sum", dtype, &[9, 50], Fill::Uniform(1.0), &[0])
                .random("y", dtype, [9, 1])
                .attr("expr", "x y mul abs"),
        ];
        for &function in Self::ALIASES.iter().filter(|_| dtype == DType::F32) {
            let specials = Fill::Values(
                [[3.0, 2.0, 5.0], [1.0, nan, 4.0], [-inf, -inf, -inf], [-3.0, -2.0, -1.0], [inf, 1.0, 2.0]]
                    .concat(),
            );
            cases.extend([0, 1].map(|dim| case(function, dtype, &[5, 3], specials.clone(), &[dim])));
            cases.extend([0, 1].map(|dim| case(function, dtype, &[37, 45], Fill::Uniform(2.5), &[dim])));
            cases.extend(
                (!function.starts_with('a')).then(|| case(function, dtype, &[2, 0], Fill::Below(1), &[1])),
            );
        }
        for dtype in other_types(dtype) {
            let whole = |(function, dim)| case(function, dtype, &[40, 9000], Fill::Below(1 << 31), &[dim]);
            cases.extend([("sum", 1), ("amin", 1), ("amax", 0)].map(whole));
        }
        cases.push(case("sum", dtype, &[3, 70], Fill::Uniform(1.0), &[1]).attr("expr", "x 0 gt"));
        cases.push(
            case("amax", DType::I64, &[2], Fill::Values(vec![2f64.powi(32), 0.0]), &[0])
                .attr("expr", "x 0 gt"),
        );
        cases.push(case("var", dtype, &[3], Fill::Values(vec![1.0, 2.0, 3.0]), &[0]).attr("correction", 3));
        cases.push(case("amax", dtype, &[], Fill::Uniform(1.0), &[-1]));
        cases
    }

    fn long_cases() -> Vec<Case> {
        let both = |function| {
            [[1, 3 << 18], [3 << 13, 32]].map(|shape| {
                case(function, DType::F32, &shape, Fill::Uniform(1.0), &[isize::from(shape[0] == 1)])
                    .alternating(&["x"])
            })
        };
        ["sum", "mean", "var", "norm", "logsumexp"].into_iter().flat_map(both).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=4);
        let dims: Vec<_> = (0..shape.len() as isize).filter(|_| draw.flag()).collect();
        let function = draw.pick(&["sum", "amax", "mean", "var", "norm"]);
        case(function, dtype, &shape, Fill::Below(9), &dims).attr("keepdim", draw.flag())
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let kinds = [("sum", 1), ("sum", 0), ("amax", 1), ("var", 1), ("logsumexp", 1)];
        let sized = |shape: [usize; 2]| {
            kinds.map(|(function, dim)| case(function, DType::F32, &shape, Fill::Below(9), &[dim]))
        };
        [sized([256, 512]), sized([4096, 2048])].concat()
    }
}

fn case(function: &str, dtype: DType, shape: &[usize], fill: Fill, dims: &[isize]) -> Case {
    Case::new().filled("x", dtype, shape, fill).attr("function", function).attr("dim", dims)
}
