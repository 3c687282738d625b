//! Softmax along one dimension.

mod backward;

pub use backward::SoftmaxBackward;
use cubecl::{ir::FloatKind, prelude::*};
use kiln_launch::{
    Args, Case, Cost, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Plan, Result, Tensor, View,
    ViewMut, launch,
};
use kiln_tile::{
    axis::Axis,
    elementary::log_1p,
    math::{Fold, minus_infinity},
    row::{Passes, Row},
    team::{self, Team},
};

/// `exp(x) / sum(exp(x))` along `dim`, computed in `f32` without overflow.
///
/// Minus infinity gives 0. As in PyTorch, a row gives all NaN if it holds NaN or plus infinity, or
/// nothing but minus infinity.
#[derive(Clone, Debug)]
pub struct Softmax {
    x: Tensor,
    dim: isize,
    log: bool,
}

impl Softmax {
    /// The softmax of `x` along `dim`.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim, log: false }
    }

    /// Gives the logarithm, as `x - log(sum(exp(x)))`, which does not underflow.
    pub fn log(self) -> Self {
        Self { log: true, ..self }
    }
}

/// A checked [`Softmax`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    axis: Axis,
    output: Output,
    log: bool,
}

impl Op for Softmax {
    const NAME: &str = "softmax";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Passes;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Problem> {
        Ok(Problem {
            axis: Axis::check(Self::NAME, &self.x, self.dim)?,
            output: Output::like(&self.x),
            log: self.log,
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Passes>> {
        problem.axis.passes(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        passes: &Passes,
        out: &Tensor,
    ) -> Result<()> {
        let axis = &problem.axis;
        // SAFETY: the two views have one shape, and the kernel stays inside it.
        unsafe {
            launch!(
                launch,
                softmax_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&axis.last(&self.x)?),
                launch.rows_mut(&axis.last(out)?)?,
                axis.rows(),
                self.log,
                *passes,
                launch.elem(out)?,
            );
        }
        Ok(())
    }

    fn cost(problem: &Problem) -> Cost {
        Cost { flops: 5 * problem.output.numel(), bytes: 2 * problem.output.bytes() }
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("dim", problem.axis.dim), ("log", problem.log.into())]
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let mut x = self.x.to_f64()?;
        for row in problem.axis.positions() {
            let row_max = row.iter().map(|&at| x[at]).fold(f64::NEG_INFINITY, f64::max);
            let denominator: f64 = row.iter().map(|&at| (x[at] - row_max).exp()).sum();
            let result = |x: f64| {
                if self.log { x - row_max - denominator.ln() } else { (x - row_max).exp() / denominator }
            };
            row.iter().for_each(|&at| x[at] = result(x[at]));
        }
        Ok(x)
    }
}

impl Listed for Softmax {
    const ALIASES: &[&str] = &["log_softmax"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let log = args.optional_alias(&["log_softmax", "log_softmax_backward"])?.is_some();
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")?, log })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let specials = [[6e4, 0.0, -inf], [-6e4, -6e4, -inf], [nan, 1.0, 2.0], [inf, 1.0, 2.0], [-inf; 3]];
        vec![
            case(dtype, &[], 0),
            case(dtype, &[3, 0], 1),
            case(dtype, &[7, 5003], 1),
            case(dtype, &[5, 37, 12], 1),
            // Weights of every size, down to those that vanish.
            Case::new()
                .values("x", dtype, [300], &std::array::from_fn::<_, 300, _>(|at| at as f64 * -0.37))
                .attr("dim", 0),
            Case::new().filled("x", dtype, [64, 64], Fill::Diagonal(1000.0)).attr("dim", -1),
            Case::new().filled("x", dtype, [5, 3], Fill::Values(specials.concat())).attr("dim", -1),
            logged(case(dtype, &[7, 5003], 1)),
            logged(Case::new().values("x", dtype, [5, 3], &specials.concat()).attr("dim", -1)),
        ]
    }

    fn long_cases() -> Vec<Case> {
        let long = Case::new().values("x", DType::F32, [1 << 20], &one_dominant(1 << 20)).attr("dim", 0);
        vec![long.clone(), logged(long)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=4);
        case(dtype, &shape, shape.len() - draw.size(1..=shape.len()))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            return [DType::BF16, DType::F32].map(|dtype| case(dtype, &[16384, 4096], 1)).into();
        }
        let sized = |shape: [usize; 2]| case(DType::F32, &shape, 1);
        vec![sized([256, 512]), sized([4096, 2048]), logged(sized([4096, 2048]))]
    }
}

fn case(dtype: DType, shape: &[usize], dim: usize) -> Case {
    Case::new().filled("x", dtype, shape, Fill::Uniform(8.0)).attr("dim", dim)
}

/// Logits whose first outweighs each of the others by less than `f32` resolves.
pub(crate) fn one_dominant(len: usize) -> Vec<f64> {
    (0..len).map(|at| if at == 0 { 17.0 } else { 0.0 }).collect()
}

fn logged(case: Case) -> Case {
    case.attr("function", "log_softmax")
}

/// The greatest value of a row of `x`, in every lane.
#[cube]
pub(crate) fn row_max_of<E: Numeric, N: Size>(
    row: &Row<N>,
    x: &View<E>,
    #[comptime] held: bool,
) -> Vector<f32, N> {
    let mut lane_max = Vector::<f32, N>::new(minus_infinity());
    #[unroll(held)]
    for index in 0..row.count() {
        lane_max = max(lane_max, row.get::<E>(x, index));
    }
    Vector::new(row.reduce(lane_max, Fold::Max))
}

/// A team takes a row, and passes over it for the maximum, the sum and the result. The exponentials
/// replace a row that is held. A core parks them in an `f32` result, since it is short of arithmetic and
/// not of cache.
#[cube(launch_unchecked, address_type = "dynamic")]
fn softmax_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    out: &mut ViewMut<E>,
    count: usize,
    #[comptime] logs: bool,
    #[comptime] passes: Passes,
    #[define(E)] elem: ElemType,
) {
    let team = comptime!(passes.team);
    let held = comptime!(passes.held.is_some());
    let park = comptime!(!logs && team == Team::Core && elem == ElemType::Float(FloatKind::F32));
    let rows = team::rows(count, team);
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (mut row, to) = (Row::<N>::new::<E>(x, number, minus_infinity(), passes), out.start(number));
        let row_max = row_max_of::<E, N>(&row, x, held);
        // What the logits are lessened by for the logarithm, and else what the weights are multiplied by.
        let normalizer = if comptime!(logs) {
            log_1p::<N>(Vector::new(row.weights_except_max::<E>(x, row_max)))
        } else {
            let mut sum = row.sum();
            #[unroll(held)]
            for index in 0..row.count() {
                let weights = row.weights::<E>(x, index, row_max);
                sum.add(weights);
                if comptime!(held) {
                    row.set(index, weights);
                } else if comptime!(park) {
                    out.store::<f32, N>(to, row.col(index), weights);
                }
            }
            Vector::new(1.0f32 / row.total(&sum))
        };
        #[unroll(held)]
        for index in 0..row.count() {
            let results = if comptime!(logs) {
                row.get::<E>(x, index) - row_max - normalizer
            } else if comptime!(held) {
                row.get::<E>(x, index) * normalizer
            } else if comptime!(park) {
                out.load::<N>(to, row.col(index)) * normalizer
            } else {
                row.weights::<E>(x, index, row_max) * normalizer
            };
            if row.has(index) {
                out.store::<f32, N>(to, row.col(index), results);
            }
        }
    }
}
