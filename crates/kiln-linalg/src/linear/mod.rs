//! Linear layers, with their norm, bias, activation and residual fused in.

mod cases;

use kiln_launch::{Check, Cost, Device, Fill, Op, OpLaunch, Output, Plan, Result, Rounded, Tensor};
use kiln_tile::expr::{Expr, Formula};

use crate::{
    Activation, Precision, Weight,
    gemm::{Kernel, Norm, Operands, Problem, check_then},
};

/// `activation(norm(x) @ weight.T + bias) + residual`, in one kernel.
///
/// `x` is [.., inputs] and the result [.., outputs], of the same type. `weight` and `bias` may have
/// any float type, and `weight` may be [quantized](Weight::quantized): they are widened as they are read, and
/// `x` is not rounded to theirs, unless the [`Precision`] allows it. All arithmetic is in `f32`, and the result is rounded once.
///
/// Tensor cores take a half `x` if `weight` has its type or is quantized. They round normalized inputs and dequantized
/// weights to that type. Each rounding moves a term of a sum by up to 2^-8 of its size in bf16, and 2^-11 in f16.
#[derive(Clone, Debug)]
pub struct Linear {
    pub(crate) x: Tensor,
    norm: Option<Norm>,
    pub(crate) weight: Weight,
    /// What a case's weight was packed from, so that the reference checks the packing too.
    unpacked: Option<Tensor>,
    pub(crate) bias: Option<Tensor>,
    residual: Option<Tensor>,
    pub(crate) activation: Activation,
    then: Option<Formula>,
    gated: bool,
    precision: Precision,
}

impl Linear {
    /// `x @ weight.T`. `weight` is a `&Tensor` of [outputs, inputs], or a [`&Weight`](Weight).
    pub fn new(x: &Tensor, weight: impl Into<Weight>) -> Self {
        let activation = Activation::Identity;
        Self {
            x: x.clone(),
            norm: None,
            weight: weight.into(),
            unpacked: None,
            bias: None,
            residual: None,
            activation,
            then: None,
            gated: false,
            precision: Precision::Full,
        }
    }

    /// First applies an RMS norm to the rows of `x`, with one `weight` of any float type for each
    /// input. Only tensor cores round the normalized values.
    pub fn rms_norm(self, weight: &Tensor, eps: f32) -> Self {
        Self { norm: Some(Norm { weight: weight.clone(), eps }), ..self }
    }

    /// Adds `bias`, with one value for each output, before the activation.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Applies `activation`.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Makes it a gated unit, as in Llama's feed-forward layer. The weight is then
    /// [2, outputs, inputs] and a bias [2, outputs]; the first part's activated result multiplies the
    /// second part's.
    pub fn gated(self) -> Self {
        Self { gated: true, ..self }
    }

    /// Adds `residual` after the activation. It has the type of `x`, and broadcasts to the result.
    pub fn residual<'a>(self, residual: impl Into<Option<&'a Tensor>>) -> Self {
        Self { residual: residual.into().cloned(), ..self }
    }

    /// Ends with `expr` of [`Expr::product`], in the same kernel and before any rounding. Its tensors are floats
    /// or bools that broadcast to the result, and one may be the output.
    pub fn then(self, expr: Expr) -> Self {
        Self { then: Some(Formula::new([&expr])), ..self }
    }

    /// Chooses how much the operands may be rounded.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Whether it is only a product, a bias and an activation, with a weight that is not packed.
    pub(crate) fn is_plain(&self) -> bool {
        self.norm.is_none()
            && self.residual.is_none()
            && self.then.is_none()
            && !self.gated
            && self.weight.tensor().rank() == 2
    }

    fn operands(&self) -> Result<Operands> {
        let check = Check(Self::NAME);
        let (rhs, parts) = self.weight.rhs(check)?;
        check.shape(self.gated == (parts == 2), || {
            let (outputs, inputs) = (rhs.size().1, rhs.size().0);
            match self.gated {
                true => format!("`weight` has shape [{outputs}, {inputs}], but a gated one must be [2, outputs, inputs]"),
                false => format!("`weight` has shape [2, {outputs}, {inputs}], but must be [outputs, inputs] unless it is gated"),
            }
        })?;
        Ok(Operands {
            lhs: self.x.clone(),
            norm: self.norm.clone(),
            scales: None,
            rhs,
            parts,
            bias: self.bias.clone(),
            residual: self.residual.clone(),
            then: self.then.clone(),
            activation: self.activation,
            precision: self.precision,
        })
    }
}

impl Op for Linear {
    const NAME: &str = "linear";
    const IN_PLACE: &[&str] =
        &["residual", "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11"];
    const ERROR_FLOOR: f64 = 0.1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Kernel;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let mut inputs = vec![("x", &self.x), ("weight", self.weight.tensor())];
        inputs.extend(self.norm.iter().map(|norm| ("norm_weight", &norm.weight)));
        inputs.extend(self.bias.iter().map(|bias| ("bias", bias)));
        inputs.extend(self.residual.iter().map(|residual| ("residual", residual)));
        inputs.extend(self.then.iter().flat_map(Formula::inputs));
        inputs
    }

    fn problem(&self) -> Result<Problem> {
        let check = Check(Self::NAME);
        check.float("x", &self.x)?;
        let operands = self.operands()?;
        let (inputs, outputs) = operands.rhs.size();
        check.shape(self.x.shape().last() == Some(&inputs), || {
            format!("`x` has shape {:?}, but `weight` takes {inputs} inputs", self.x.shape())
        })?;
        let shape = operands.result_shape();
        if let Some(Norm { weight, eps }) = &self.norm {
            check.float("norm_weight", weight)?;
            check.has_shape("norm_weight", weight, &[inputs])?;
            check.not_negative("eps", *eps)?;
        }
        if let Some(bias) = &self.bias {
            check.float("bias", bias)?;
            check.has_shape("bias", bias, &[2, outputs][usize::from(!self.gated)..])?;
        }
        if let Some(residual) = &self.residual {
            check.dtype("residual", residual, &[self.x.dtype()])?;
            check.broadcast("residual", residual, &shape)?;
        }
        self.then.iter().try_for_each(|then| check_then(check, then, &shape, self.x.dtype()))?;
        operands.problem(shape, self.inputs().iter().map(|(_, input)| input.bytes()).sum())
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Kernel>> {
        problem.plans(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        kernel: &Kernel,
        out: &Tensor,
    ) -> Result<()> {
        self.operands()?.launch(launch, problem, kernel, out)
    }

    fn cost(problem: &Problem) -> Cost {
        problem.cost()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        problem.settings()
    }

    fn sample(&self, problem: &Problem, input: &str) -> Option<Fill> {
        problem.sample(input)
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let mut operands = self.operands()?;
        if let Some(source) = &self.unpacked {
            operands.rhs = Weight::from(source).rhs(Check(Self::NAME))?.0;
        }
        operands.reference(problem, false)
    }

    fn rounded_reference(&self, problem: &Problem, kernel: &Kernel) -> Result<Option<Rounded>> {
        let operands = self.operands()?;
        let rounds = kernel.rounds() && (self.norm.is_some() || operands.rhs.format().is_some());
        rounds.then(|| operands.reference(problem, true).map(Rounded::from)).transpose()
    }
}
