//! The gradients of a product: a sampled product, and a transposed one.

use kiln_array::{Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, DType, Draw, Launch, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
    Wanted, only,
};

use super::{Form, Spmm, cases::case};
use crate::{FLOATS, Sddmm, cases::Rows, dense::batched};

/// `grad_values` and `grad_x` of an [`Spmm`] of floats. Those of a broadcast operand are added up over the batch.
#[derive(Clone, Debug)]
pub struct SpmmBackward {
    forward: Spmm,
    /// As matrices.
    grad: Tensor,
    for_values: Sddmm,
    for_x: Spmm,
    wanted: Wanted,
}

impl SpmmBackward {
    only!();
}

impl Spmm {
    /// The operator for its gradients, given that of its result. A symmetric product has none. The first call on a
    /// pattern transposes that, and waits for it.
    pub fn backward(&self, grad: &Tensor) -> Result<SpmmBackward> {
        let (check, problem, Self { a, form, .. }) =
            (Check(<SpmmBackward as Op>::NAME), self.problem()?, self);
        check.dtype("values", a.values(), FLOATS)?;
        check.like("grad", grad, &problem.output)?;
        check.argument(!matches!(form, Form::Symmetric(_)), || {
            "a symmetric product has no gradients; store both triangles".into()
        })?;
        let (x, grad) = (self.matrices()?, grad.reshape(problem.shape())?);
        let (left, right, for_x) = match form {
            Form::Plain => (&grad, &x, Self::transposed(a, &grad)?),
            _ => (&x, &grad, Self::new(a, &grad)),
        };
        let for_values = Sddmm::new(a.pattern(), left, &right.transpose(-1, -2)?)?;
        Ok(SpmmBackward { forward: self.clone(), grad, for_values, for_x, wanted: Wanted::default() })
    }
}

/// Queues the operator that `typed` gives for a type, and adds its result up into the smaller `out` if need be.
fn add_up<O: Op>(launch: &mut Launch, typed: impl Fn(DType) -> O, out: &Tensor) -> Result<()> {
    let op = typed(out.dtype());
    let shape = O::output(&op.problem()?).shape;
    let out = out.reshape([&vec![1; shape.len() - out.rank()], out.shape()].concat())?;
    let dims: Vec<_> =
        (0..shape.len()).filter(|&dim| shape[dim] != out.shape()[dim]).map(|dim| dim as isize).collect();
    if dims.is_empty() {
        return launch.run(&op, &[&out]).map(drop);
    }
    let whole = launch.run(&typed(out.dtype().arithmetic()), &[])?;
    launch
        .run(&Reduce::new(Reduction::Sum, &whole, dims).keep_dims(true).dtype(out.dtype()), &[&out])
        .map(drop)
}

impl Op for SpmmBackward {
    const NAME: &str = "spmm_backward";
    const OUTPUT: &str = "grad_values";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let renamed = |(name, tensor)| (if name == "x" { "grad" } else { name }, tensor);
        let sampled = self.for_values.indices().into_iter().chain([("x", &self.forward.x)]);
        self.for_x.inputs().into_iter().map(renamed).chain(sampled).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let flops = Spmm::cost(&self.forward.problem()?).flops;
        let results = [("grad_values", self.forward.a.values()), ("grad_x", &self.forward.x)];
        self.wanted
            .summary(Check(Self::NAME), results.map(|(name, own)| (name, Some(Output::like(own)), flops)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        if let Some(out) = launch.output("grad_values") {
            launch.scope(|launch| add_up(launch, |dtype| self.for_values.clone().dtype(dtype), &out))?;
        }
        let Some(out) = launch.output("grad_x") else { return Ok(()) };
        let grad_x = out.reshape(self.forward.matrices()?.shape())?;
        add_up(launch, |dtype| Spmm { dtype, ..self.for_x.clone() }, &grad_x)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (forward, problem) = (&self.forward, self.forward.problem()?);
        let (values, x) = (forward.a.values(), &forward.matrices()?);
        let places = |operand: &Tensor, own| -> Result<Vec<usize>> {
            let dense = operand.context().empty(operand.shape(), operand.dtype())?;
            Ok(batched(&dense, own, &problem.batch)?.layout().positions().collect())
        };
        let (value_places, x_places, terms) = (places(values, 1)?, places(x, 2)?, forward.terms()?);
        let (values, x, grad) = (values.to_f64()?, x.to_f64()?, self.grad.to_f64()?);
        let (mut grad_values, mut grad_x) = (vec![0.0; values.len()], vec![0.0; x.len()]);
        let ([rows, cols], width) = (problem.pattern.shape(), problem.width);
        for matrix in 0..problem.matrices() {
            for (&[row, col, at], lane) in
                terms.iter().flat_map(|term| (0..width).map(move |lane| (term, lane)))
            {
                let (value, factor) =
                    (value_places[matrix * terms.len() + at], x_places[(matrix * cols + col) * width + lane]);
                let slope = grad[(matrix * rows + row) * width + lane];
                grad_values[value] += slope * x[factor];
                grad_x[factor] += slope * values[value];
            }
        }
        Ok(self.wanted.keep([("grad_values", grad_values), ("grad_x", grad_x)]))
    }
}

impl Listed for SpmmBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..Spmm::from_args(args)?.backward(&args.tensor("grad")?)?
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let rows = Rows::scattered([9; 150], 40);
        vec![
            case(dtype, &rows, 40, &[], &[3, 40, 8]).random("grad", dtype, [3, 150, 8]),
            case(dtype, &rows, 40, &[2], &[150]).random("grad", dtype, [2, 40]).attr("transpose", true),
            case(dtype, &Rows::scattered([0; 2], 4), 4, &[], &[4]).random("grad", dtype, [2]),
            case(dtype, &rows, 40, &[], &[40, 8]).random("grad", dtype, [150, 8]).attr("only", ["grad_x"]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (rows, cols, width, transpose) =
            (draw.size(1..=60), draw.size(1..=60), draw.width(), draw.flag());
        let [given, taken] = if transpose { [cols, rows] } else { [rows, cols] };
        let case = case(dtype, &Rows::arbitrary(rows, cols, draw), cols, &[], &[taken, width]);
        case.random("grad", dtype, [given, width]).attr("transpose", transpose)
    }
}
