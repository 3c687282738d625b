//! The gradients of a linear recurrence: the same recurrence, run the other way.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, Wanted, only,
};
use kiln_tile::expr::Expr;

use super::{LinearScan, cumprod::near_one};
use crate::{
    Cast, Map,
    map::{GRADS, reference_gradient, sum_to},
};

/// The gradient of each float tensor of a [`LinearScan`], with the shape and type of that tensor: `grad_x0` for the first
/// to appear in `a` and then `b`, `grad_x1` for the second, and so on, and last `grad_initial`.
///
/// It holds the states and their gradients in `f32` or `f64`. Those count as two of the expressions' tensors.
#[derive(Clone, Debug)]
pub struct LinearScanBackward {
    scan: LinearScan,
    /// The first state, if the scan has no tensor for it.
    start: f64,
    grad: Tensor,
    names: &'static [&'static str],
    wanted: Wanted,
}

impl LinearScan {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> LinearScanBackward {
        LinearScanBackward {
            scan: self,
            start: 0.0,
            grad: grad.clone(),
            names: &GRADS,
            wanted: Wanted::default(),
        }
    }
}

impl LinearScanBackward {
    only!();

    pub(super) fn of_product(x: &Tensor, dim: isize, grad: &Tensor) -> Self {
        Self { start: 1.0, names: &["grad_x"], ..LinearScan::new(x, 0, dim).backward(grad) }
    }

    fn floats(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.names
            .iter()
            .copied()
            .zip(self.scan.formula.tensors())
            .filter(|(_, tensor)| tensor.dtype().is_float())
    }
}

impl Op for LinearScanBackward {
    const NAME: &str = "linear_scan_backward";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Op::inputs(&self.scan).into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.like("grad", &self.grad, &self.scan.result(&self.scan.axis(check)?))?;
        let flops = (4 + self.scan.formula.flops()) * self.grad.numel();
        let initial = ("grad_initial", self.scan.initial.as_ref().map(Output::like), 0);
        self.wanted.summary(
            check,
            self.floats().map(|(name, tensor)| (name, Some(Output::like(tensor)), flops)).chain([initial]),
        )
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let (scan, axis) = (&self.scan, self.scan.axis(Check(Self::NAME))?);
        let (shape, arithmetic, dim, len) =
            (&axis.input.shape, axis.input.dtype.arithmetic(), axis.dim as isize, axis.width());
        if self.grad.numel() == 0 {
            return launch
                .outputs()
                .iter()
                .try_for_each(|out| launch.run(&Map::like(0.0, out), &[out]).map(drop));
        }
        // The steps in the order that the scan takes them.
        let steps = |tensor: &Tensor, range: std::ops::Range<usize>| {
            let range = if scan.is_reversed { len - range.end..len - range.start } else { range };
            tensor.broadcast_to(shape)?.slice(dim, range)
        };
        let part = |expr: &Expr, range: std::ops::Range<usize>| {
            expr.rebuild(expr, &|tensor| steps(tensor, range.clone()))
        };
        let [a, b] = &scan.terms;
        let (before, totals) = (launch.temporary(shape, arithmetic)?, launch.temporary(shape, arithmetic)?);
        let (first, last) = (steps(&before, 0..1)?.squeeze(dim)?, steps(&self.grad, len - 1..len)?);
        let start = scan.initial.as_ref().map_or(self.start.into(), Expr::from);
        let start = launch.run(&Map::like(start, &first), &[])?;
        Cast::store(launch, &start, &first)?;
        Cast::store(launch, &last, &steps(&totals, len - 1..len)?)?;
        if len > 1 {
            let forward = LinearScan::new(part(a, 0..len - 1)?, part(b, 0..len - 1)?, dim).initial(&start);
            forward.reversed(scan.is_reversed).recurrence(&axis).launch(launch, &steps(&before, 1..len)?)?;
            let back = LinearScan::new(part(a, 1..len)?, steps(&self.grad, 0..len - 1)?, dim)
                .initial(&last.squeeze(dim)?);
            back.reversed(!scan.is_reversed)
                .recurrence(&axis)
                .launch(launch, &steps(&totals, 0..len - 1)?)?;
        }
        let step = a * &before + b;
        for (name, tensor) in self.floats() {
            if let Some(out) = launch.output(name) {
                sum_to(launch, step.slope_in(tensor) * &totals, shape, &out)?;
            }
        }
        let Some(out) = launch.output("grad_initial") else { return Ok(()) };
        let at_first = |tensor: &Tensor| steps(tensor, 0..1)?.squeeze(dim);
        sum_to(launch, (a * &totals).rebuild(a, &at_first)?, first.shape(), &out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (mut scan, axis) = (self.scan.clone(), self.scan.axis(Check(Self::NAME))?);
        if scan.initial.is_none() {
            scan.initial = Some(self.grad.context().tensor(&[self.start as f32], &[])?);
        }
        let ([a, states], mut totals, shape) = (scan.states(&axis)?, self.grad.to_f64()?, &axis.input.shape);
        let (mut of_a, mut of_first) = (vec![0.0; a.len()], Vec::new());
        for (line, first) in scan.lines(&axis)? {
            let mut later = 0.0;
            for (step, &at) in line.iter().enumerate().rev() {
                totals[at] += later;
                of_a[at] = totals[at] * if step == 0 { first } else { states[line[step - 1]] };
                later = a[at] * totals[at];
            }
            of_first.push(later);
        }
        let mut results = Vec::new();
        for (name, tensor) in self.floats() {
            let [a, b] = [(0, &of_a), (1, &totals)]
                .map(|(term, grad)| reference_gradient(&scan.terms[term], tensor, shape, grad));
            results.push((name, a?.into_iter().zip(b?).map(|(a, b)| a + b).collect()));
        }
        if let Some(state) = &self.scan.initial {
            let kept = [&shape[..axis.dim], &shape[axis.dim + 1..]].concat();
            results.push(("grad_initial", reference_gradient(&state.into(), state, &kept, &of_first)?));
        }
        Ok(self.wanted.keep(results))
    }
}

impl Listed for LinearScanBackward {
    const ALIASES: &[&str] = &["cumprod_backward"];
    const MODERATE: &[&str] = LinearScan::MODERATE;

    fn from_args(args: &mut Args) -> Result<Self> {
        let (grad, wanted) = (args.tensor("grad")?, Wanted::from_args(args)?);
        if args.optional_alias(Self::ALIASES)?.is_some() {
            return Ok(Self { wanted, ..Self::of_product(&args.tensor("x")?, args.attr("dim")?, &grad) });
        }
        let is_plain = args.clone().optional_attr::<String>("expr")?.is_none();
        Ok(Self {
            names: if is_plain { &["grad_a", "grad_b"] } else { &GRADS },
            wanted,
            ..LinearScan::from_args(args)?.backward(&grad)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let zeros = Case::new().filled("x", dtype, [4, 9], Fill::Below(3)).attr("dim", 1);
        let products = [near_one(dtype, &[3, 90], 1), zeros]
            .map(|case| with_grad(case).attr("function", "cumprod_backward"));
        LinearScan::cases(dtype).into_iter().take(6).map(with_grad).chain(products).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(LinearScan::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        LinearScan::benchmarks(device).into_iter().take(1).map(with_grad).collect()
    }
}

fn with_grad(case: Case) -> Case {
    let terms = case.inputs.iter().filter(|input| input.name != "initial");
    let shape = terms.fold(Vec::new(), |shape, input| {
        kiln_launch::broadcast_shapes(&shape, &input.shape).unwrap_or(shape)
    });
    let dtype = case.inputs[0].dtype;
    case.random("grad", dtype, shape)
}
