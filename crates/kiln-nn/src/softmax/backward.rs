//! The gradient of a softmax, or of its logarithm.

use cubecl::{ir::FloatKind, prelude::*};
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Launch, Listed, Op, Output, Result, Stepwise, Summary, Tensor,
    View, launch,
};
use kiln_tile::{
    math::{Fold, minus_infinity},
    row::{Passes, Row},
    team,
};

use super::{Softmax, case, logged, peak_of};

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

impl Stepwise for SoftmaxBackward {
    const NAME: &str = "softmax_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.01;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.forward.x), ("grad", &self.grad)]
    }

    fn describe(&self) -> Result<Summary> {
        Check(<Self as Stepwise>::NAME).like("grad", &self.grad, &self.forward.problem()?.output)?;
        Ok(Summary::new(Output::like(&self.grad), 8 * self.grad.numel()))
    }

    fn steps(&self, launch: &mut Launch, outs: &[Tensor]) -> Result<()> {
        let axis = self.forward.problem()?.axis;
        let passes = axis.replan(launch)?;
        let [x, grad, out] = [&self.forward.x, &self.grad, &outs[0]]
            .map(|tensor| axis.last(tensor).map(|view| launch.rows(&view)));
        // SAFETY: the views have one shape, and the kernel stays inside it.
        unsafe {
            launch!(
                launch,
                softmax_backward_kernel::launch_unchecked,
                launch.lanes(),
                x?,
                grad?,
                out?,
                axis.rows(),
                self.forward.log,
                passes,
                launch.elem(&self.grad)?
            );
        }
        Ok(())
    }

    fn reference(&self) -> Result<Vec<f64>> {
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
        [case(dtype, &[7, 5003], 1), logged(case(dtype, &[7, 301], 1)), hidden]
            .map(|case| case.another("grad"))
            .into()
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

/// A team takes a row, and passes over it for the peak, for the two sums, and for the result. As in the forward
/// pass, a core parks the exponentials in an `f32` result.
#[cube(launch_unchecked, address_type = "dynamic")]
fn softmax_backward_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    grad: &View<E>,
    out: &mut View<E>,
    count: usize,
    #[comptime] logs: bool,
    #[comptime] passes: Passes,
    #[define(E)] elem: ElemType,
) {
    let held = comptime!(passes.held.is_some());
    let park = comptime!(passes.team == team::Team::Core && elem == ElemType::Float(FloatKind::F32));
    let rows = team::rows(count, comptime!(passes.team));
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (row, grads) = (
            Row::<N>::new::<E>(x, number, minus_infinity(), passes),
            Row::<N>::new::<E>(grad, number, 0.0f32, passes),
        );
        let (peak, to) = (peak_of::<E, N>(&row, x, held), out.start(number));
        // The peak's terms are kept apart, since beside them the others would round away.
        let mut peak_totals = Vector::<f32, N>::new(0.0f32);
        let mut peak_sums = Vector::<f32, N>::new(0.0f32);
        let mut totals = row.sum();
        let mut sums = row.sum();
        #[unroll(held)]
        for index in 0..row.count() {
            let (weights, given) = (row.weights::<E>(x, index, peak), grads.get::<E>(grad, index));
            let at_peak = weights.floor();
            peak_totals += at_peak;
            totals.add(weights - at_peak);
            if comptime!(park) {
                out.store::<f32, N>(to, row.col(index), weights);
            }
            if comptime!(logs) {
                sums.add(given);
            } else {
                // Where many tie for the peak, only a lane's first goes apart, so that this sum stays short.
                let apart = select_many(peak_totals.equal(&at_peak), at_peak, Vector::new(0.0f32));
                peak_sums = fma(given, apart, peak_sums);
                sums.add_product(given, weights - apart);
            }
        }
        let (scale, sum) = (
            Vector::new(1.0f32 / row.reduce(peak_totals + totals.value(), Fold::Sum)),
            Vector::new(row.reduce(peak_sums + sums.value(), Fold::Sum)),
        );
        #[unroll(held)]
        for index in 0..row.count() {
            let raw = if comptime!(park) {
                out.load::<N>(to, row.col(index))
            } else {
                row.weights::<E>(x, index, peak)
            };
            let (weights, given) = (raw * scale, grads.get::<E>(grad, index));
            let results =
                if comptime!(logs) { given - weights * sum } else { weights * (given - sum * scale) };
            if row.has(index) {
                out.store::<f32, N>(to, row.col(index), results);
            }
        }
    }
}
