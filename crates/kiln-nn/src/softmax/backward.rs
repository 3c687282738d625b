//! The gradient of a softmax, or of its logarithm.

use cubecl::{ir::FloatKind, prelude::*};
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
    View, ViewMut, launch,
};
use kiln_tile::{
    math::{Fold, minus_infinity},
    order::is_finite,
    row::{Passes, Row},
    team,
};

use super::{Softmax, case, logged, row_max_of};

/// The gradient `grad_x` of a [`Softmax`]. It is computed from `x` in `f32`, and rounded once. A row whose
/// softmax is NaN gives NaN.
#[derive(Clone, Debug)]
pub struct SoftmaxBackward {
    forward: Softmax,
    grad: Tensor,
}

impl Softmax {
    /// Its gradient, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> SoftmaxBackward {
        SoftmaxBackward { forward: self, grad: grad.clone() }
    }
}

impl Op for SoftmaxBackward {
    const NAME: &str = "softmax_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.01;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.forward.x), ("grad", &self.grad)]
    }

    fn problem(&self) -> Result<Summary> {
        Check(Self::NAME).like("grad", &self.grad, &self.forward.problem()?.output)?;
        Ok(Summary::new(Output::like(&self.grad), 8 * self.grad.numel()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let axis = self.forward.problem()?.axis;
        let passes = axis.replan(launch)?;
        let [x, grad] =
            [&self.forward.x, &self.grad].map(|tensor| axis.last(tensor).map(|view| launch.rows(&view)));
        // SAFETY: the views have one shape, and the kernel stays inside it.
        unsafe {
            launch!(
                launch,
                softmax_backward_kernel::launch_unchecked,
                launch.lanes(),
                x?,
                grad?,
                launch.rows_mut(&axis.last(&outs[0])?)?,
                axis.rows(),
                self.forward.log,
                passes,
                launch.elem(&self.grad)?
            );
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (problem, log) = (self.forward.problem()?, self.forward.log);
        let (weights, mut grad) =
            (Softmax { log: false, ..self.forward.clone() }.reference(&problem)?, self.grad.to_f64()?);
        for row in problem.axis.positions() {
            row.iter().filter(|_| !log).for_each(|&at| grad[at] *= weights[at]);
            let total: f64 = row.iter().map(|&at| grad[at]).sum();
            row.iter().for_each(|&at| grad[at] -= weights[at] * total);
        }
        Ok(grad)
    }
}

impl Listed for SoftmaxBackward {
    const ALIASES: &[&str] = &["log_softmax_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Softmax::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let hidden = Case::new().values("x", dtype, [3], &[1.0, f64::NEG_INFINITY, 2.0]).attr("dim", 0);
        let far: Vec<_> = (0..3500).map(|at| 4096.0 + f64::from(at % 11) / 8.0).collect();
        let offset = |shape: [usize; 2]| case(dtype, &shape, 1).values("grad", dtype, shape, &far);
        [case(dtype, &[7, 5003], 1), logged(case(dtype, &[7, 301], 1)), hidden]
            .map(|case| case.another("grad"))
            .into_iter()
            .chain([[700, 5], [1, 3500]].map(offset))
            .collect()
    }

    fn long_cases() -> Vec<Case> {
        Softmax::long_cases().into_iter().map(|case| case.another("grad")).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        Softmax::arbitrary(dtype, draw).another("grad")
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[4096, 2048], 1).another("grad")]
    }
}

/// A team takes a row, and passes over it for the maximum, for the two sums, and for the result. As in the forward
/// pass, the exponentials replace a row that is held, and a core parks them in an `f32` result.
///
/// A softmax's gradient is centred on the weighted mean of `grad`. One more pass corrects that mean's rounding, which
/// shows where `grad` is far from zero or one weight dominates.
#[cube(launch_unchecked, address_type = "dynamic")]
fn softmax_backward_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    grad: &View<E>,
    out: &mut ViewMut<E>,
    count: usize,
    #[comptime] logs: bool,
    #[comptime] passes: Passes,
    #[define(E)] elem: ElemType,
) {
    let held = comptime!(passes.held.is_some());
    let park = comptime!(passes.team == team::Team::Core && elem == ElemType::Float(FloatKind::F32));
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let mut row = Row::<N>::new::<E>(x, number, minus_infinity(), passes);
        let grads = Row::<N>::new::<E>(grad, number, 0.0f32, passes);
        let (row_max, to) = (row_max_of::<E, N>(&row, x, held), out.start(number));
        let mut max_weights = Vector::<f32, N>::new(0.0f32);
        let mut denominator = row.sum();
        let mut sums = row.sum();
        #[unroll(held)]
        for index in 0..row.count() {
            let (weights, given) = (row.weights::<E>(x, index, row_max), grads.get::<E>(grad, index));
            if comptime!(held) {
                row.set(index, weights);
            } else if comptime!(park) {
                out.store::<f32, N>(to, row.col(index), weights);
            }
            if comptime!(logs) {
                // The maximum's weight is kept apart, since beside it the others would round away.
                max_weights += weights.floor();
                denominator.add(weights - weights.floor());
                sums.add(given);
            } else {
                denominator.add(weights);
                sums.add_product(given, weights);
            }
        }
        let scale = Vector::new(1.0f32 / row.reduce(max_weights + denominator.value(), Fold::Sum));
        let sum = Vector::new(row.total(&sums));
        let mean = sum * scale;
        let mut correction = Vector::<f32, N>::new(0.0f32);
        if comptime!(!logs) {
            let mut distances = row.sum();
            #[unroll(held)]
            for index in 0..row.count() {
                let weights = kept_weights::<E, N>(&row, x, &*out, to, index, row_max, held, park);
                distances.add_product(weights, grads.get::<E>(grad, index) - mean);
            }
            let offset = Vector::new(row.total(&distances)) * scale;
            correction = select_many(is_finite::<f32, N>(offset), offset, correction);
        }
        #[unroll(held)]
        for index in 0..row.count() {
            let weights = kept_weights::<E, N>(&row, x, &*out, to, index, row_max, held, park) * scale;
            let given = grads.get::<E>(grad, index);
            let results =
                if comptime!(logs) { given - weights * sum } else { weights * (given - mean - correction) };
            if row.has(index) {
                out.store::<f32, N>(to, row.col(index), results);
            }
        }
    }
}

/// The exponentials of vector number `index`, from where the first pass has left them, or else computed again.
#[cube]
fn kept_weights<E: Numeric, N: Size>(
    row: &Row<N>,
    x: &View<E>,
    out: &View<E>,
    to: usize,
    index: usize,
    row_max: Vector<f32, N>,
    #[comptime] held: bool,
    #[comptime] park: bool,
) -> Vector<f32, N> {
    if comptime!(held) {
        row.get::<E>(x, index)
    } else if comptime!(park) {
        out.load_or::<f32, N>(to, row.col(index), 0.0f32)
    } else {
        row.weights::<E>(x, index, row_max)
    }
}
