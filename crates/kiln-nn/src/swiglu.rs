//! The gate of a Llama-style feed-forward layer.

use kiln_array::Map;
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, broadcast_shapes,
};
use kiln_tile::expr::{Expr, Formula, Unary, map};

/// `silu(gate) * up`, for floats of one type whose shapes broadcast.
///
/// It is computed in `f32` and rounded once. NaN gives NaN.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    gate: Tensor,
    up: Tensor,
}

impl SwiGlu {
    /// `up`, gated by `gate`.
    pub fn new(gate: &Tensor, up: &Tensor) -> Self {
        Self { gate: gate.clone(), up: up.clone() }
    }

    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> SwiGluBackward {
        SwiGluBackward { forward: self, grad: grad.clone() }
    }

    fn expr(&self) -> Expr {
        Expr::from(&self.gate).silu() * &self.up
    }
}

impl Op for SwiGlu {
    const NAME: &str = "swiglu";
    const FULLY_DESCRIBED: bool = true;
    const IN_PLACE: &[&str] = &["gate", "up"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("gate", &self.gate), ("up", &self.up)]
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.float("gate", &self.gate)?;
        check.dtype("up", &self.up, &[self.gate.dtype()])?;
        let (gate, up) = (self.gate.shape(), self.up.shape());
        let shape = broadcast_shapes(gate, up);
        check.shape(shape.is_some(), || {
            format!("shapes {gate:?} of `gate` and {up:?} of `up` do not broadcast")
        })?;
        let output = Output::new(shape.unwrap_or_default(), self.gate.dtype())?;
        let flops = 4 * output.numel();
        Ok(Summary::new(output, flops))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        map(launch, &Formula::new([&self.expr()]), &[out], DType::F32)
    }

    fn reference(&self, summary: &Summary) -> Result<Vec<f64>> {
        Map::new(self.expr()).reference(summary)
    }
}

/// The gradients `grad_gate` and `grad_up` of a [`SwiGlu`] whose inputs have one shape. They are computed from
/// those in `f32`, and rounded once. NaN gives NaN.
#[derive(Clone, Debug)]
pub struct SwiGluBackward {
    forward: SwiGlu,
    grad: Tensor,
}

impl Op for SwiGluBackward {
    const NAME: &str = "swiglu_backward";
    const FULLY_DESCRIBED: bool = true;
    const OUTPUT: &str = "grad_gate";
    const IN_PLACE: &[&str] = &["gate", "up", "grad"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.forward.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let output = self.forward.problem()?.output().clone();
        self.inputs()
            .into_iter()
            .try_for_each(|(name, input)| Check(Self::NAME).like(name, input, &output))?;
        Ok(Summary::new(Output::like(&self.grad), 10 * output.numel()).and("grad_up", output))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let (gate, grad) = (Expr::from(&self.forward.gate), Expr::from(&self.grad));
        let grads = [gate.backward(Unary::Silu, &grad * &self.forward.up), &gate * gate.sigmoid() * grad];
        map(launch, &Formula::new(&grads), &[&outs[0], &outs[1]], DType::F32)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (gate, up, grad) = (self.forward.gate.to_f64()?, self.forward.up.to_f64()?, self.grad.to_f64()?);
        let grad_gate = (0..grad.len()).map(|at| grad[at] * up[at] * Unary::Silu.reference_slope(gate[at]));
        Ok(grad_gate.chain((0..grad.len()).map(|at| grad[at] * Unary::Silu.reference(gate[at]))).collect())
    }
}

impl Listed for SwiGluBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(SwiGlu::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![case(dtype, &[40, 515], &[40, 515]).another("grad")]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(0..=2);
        case(dtype, &shape, &shape).another("grad")
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        SwiGlu::benchmarks(device).into_iter().map(|case| case.another("grad")).collect()
    }
}

impl Listed for SwiGlu {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { gate: args.tensor("gate")?, up: args.tensor("up")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let extremes = vec![f64::NAN, -1000.0, -100.0, 0.0, 100.0, 1000.0, f64::INFINITY];
        vec![
            case(dtype, &[40, 515], &[40, 515]),
            Case::new().filled("gate", dtype, [7], Fill::Values(extremes)).random("up", dtype, []),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(0..=3);
        case(dtype, &shape, &draw.broadcastable(&shape))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[4096, 2048], &[4096, 2048])]
    }
}

fn case(dtype: DType, gate: &[usize], up: &[usize]) -> Case {
    Case::new().filled("gate", dtype, gate, Fill::Uniform(8.0)).random("up", dtype, up)
}
