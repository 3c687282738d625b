//! Linear layers, with their norm, bias, activation and residual fused in.

mod backward;
mod backward_cases;
mod cases;
mod expert_gradient;

pub use backward::LinearBackward;

use kiln_launch::{Check, Cost, Device, Fill, Op, OpLaunch, Output, Plan, Result, Rounded, Tensor};
use kiln_tile::expr::{Expr, Formula};

use crate::{
    Activation, Experts, Precision, Weight,
    gemm::{Kernel, Norm, Operands, Problem, check_then, routing::Choice},
};

/// The most rows of a result of experts. Their places in blocks then fit an `i32`.
const MAX_PAIRS: usize = 1 << 28;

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
    x: Tensor,
    experts: Option<Tensor>,
    norm: Option<Norm>,
    weight: Weight,
    /// What a case's weight was packed from, so that the reference checks the packing too.
    unpacked: Option<Tensor>,
    bias: Option<Tensor>,
    residual: Option<Tensor>,
    activation: Activation,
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
            experts: None,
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

    /// A mixture of experts: each token through each of its `experts`, which are [.., chosen] of i32, i64 or u32. `x` is
    /// [.., 1 or chosen, inputs], the result [.., chosen, outputs], and a bias has a first dimension of experts. `weights`
    /// is a `&Tensor` of [experts, outputs, inputs], or [`&Experts`](Experts).
    ///
    /// The tokens are sorted by expert on the device, so the call can be recorded, and an expert's weights are read once for
    /// all its tokens that fit a block. An expert out of range is an error when the result is read.
    pub fn experts(x: &Tensor, experts: &Tensor, weights: impl Into<Experts>) -> Self {
        Self { experts: Some(experts.clone()), ..Self::new(x, &weights.into().0) }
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

    /// The shape of its weight, without the inputs.
    fn outputs_shape(&self, outputs: usize) -> Vec<usize> {
        self.weight.experts().into_iter().chain(self.gated.then_some(2)).chain([outputs]).collect()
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
        let choice = self.experts.clone().zip(self.weight.experts()).map(|(experts, count)| Choice {
            experts,
            count,
            table: None,
        });
        let mut lhs = self.x.clone();
        if let Some(Choice { experts, .. }) = &choice {
            let (shape, rank) = (self.x.shape(), experts.rank());
            check.index("experts", experts)?;
            check.limit(experts.numel(), MAX_PAIRS, || format!("a choice of {} experts", experts.numel()))?;
            let fits = rank > 0
                && shape.len() == rank + 1
                && shape[..rank - 1] == experts.shape()[..rank - 1]
                && [1, experts.shape()[rank - 1]].contains(&shape[rank - 1]);
            check.shape(fits, || {
                format!("`experts` has shape {:?} and `x` {shape:?}, but they must be [.., chosen] and [.., 1 or chosen, inputs]", experts.shape())
            })?;
            lhs = lhs.broadcast_to([experts.shape(), &shape[rank..]].concat())?;
        }
        Ok(Operands {
            lhs,
            choice,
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
        inputs.extend(self.experts.iter().map(|experts| ("experts", experts)));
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
            check.has_shape("bias", bias, &self.outputs_shape(outputs))?;
        }
        if let Some(residual) = &self.residual {
            check.dtype("residual", residual, &[self.x.dtype()])?;
            check.broadcast("residual", residual, &shape)?;
        }
        self.then.iter().try_for_each(|then| check_then(check, then, &shape, self.x.dtype()))?;
        // Of many experts, few may be read.
        let unread = self.experts.as_ref().zip(self.weight.experts()).map_or(0, |(experts, count)| {
            self.weight.bytes() / count.max(1) * count.saturating_sub(experts.numel())
        });
        operands.problem(shape, self.inputs().iter().map(|(_, input)| input.bytes()).sum::<usize>() - unread)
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

    fn cost_is_exact(problem: &Problem) -> bool {
        problem.experts.is_none()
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
            operands.rhs = Weight::plain(source, self.experts.is_some()).rhs(Check(Self::NAME))?.0;
        }
        operands.reference(problem, false)
    }

    fn rounded_reference(&self, problem: &Problem, kernel: &Kernel) -> Result<Option<Rounded>> {
        let operands = self.operands()?;
        let rounds = kernel.rounds() && (self.norm.is_some() || operands.rhs.format().is_some());
        rounds.then(|| operands.reference(problem, true).map(Rounded::from)).transpose()
    }
}
