//! Linear layers, with their norm, bias, activation and residual fused in.

use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, Output, Plan, Result, Tensor,
};

use kiln_tile::expr::{Expr, Formula};

use crate::{
    Activation, Precision, Weight,
    product::{Kernel, Norm, Operands, Problem, check_then},
};

/// `activation(norm(x) @ weight.T + bias) + residual`, in one kernel.
///
/// `x` is [.., inputs] and the result [.., outputs], of the same type. `weight` and `bias` may have
/// any float type: they are widened as they are read, and `x` is never rounded to theirs. All
/// arithmetic is in `f32`, and the result is rounded once. Tensor cores take it if `x` and `weight`
/// have one type, and there is no norm.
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
    /// `x @ weight.T`. `weight` is a `&Tensor` of [outputs, inputs], or a packed [`&Weight`](Weight).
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
    /// input. The normalized values are not rounded.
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
        let (right, parts) = self.weight.right(check)?;
        check.shape(self.gated == (parts == 2), || {
            let (outputs, inputs) = (right.size().1, right.size().0);
            match self.gated {
                true => format!("`weight` has shape [{outputs}, {inputs}], but a gated one must be [2, outputs, inputs]"),
                false => format!("`weight` has shape [2, {outputs}, {inputs}], but must be [outputs, inputs] unless it is gated"),
            }
        })?;
        Ok(Operands {
            left: self.x.clone(),
            norm: self.norm.clone(),
            right,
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
        check.float("weight", self.weight.tensor())?;
        let operands = self.operands()?;
        let (inputs, outputs) = operands.right.size();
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

    fn launch(&self, launch: &mut Launch, problem: &Problem, kernel: &Kernel, out: &Tensor) -> Result<()> {
        self.operands()?.launch(launch, problem, kernel, out)
    }

    fn cost(problem: &Problem) -> Cost {
        problem.cost()
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        problem.settings()
    }

    fn sample(&self, problem: &Problem, _: &str) -> Option<Fill> {
        problem.sample()
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let mut operands = self.operands()?;
        if let Some(source) = &self.unpacked {
            operands.right = Weight::from(source).right(Check(Self::NAME))?.0;
        }
        operands.reference(problem)
    }
}

impl Listed for Linear {
    const VARIANTS: &[&str] = Kernel::FOR_FLOATS;

    fn from_args(args: &mut Args) -> Result<Self> {
        let (x, weight) = (args.tensor("x")?, args.tensor("weight")?);
        let packed = args.optional_attr("packed")?.unwrap_or(false);
        let norm = match args.optional_tensor("norm_weight") {
            Some(weight) => Some(Norm { weight, eps: args.attr("eps")? }),
            None => None,
        };
        Ok(Self {
            x,
            norm,
            then: crate::then_from_args(args)?,
            gated: args.optional_attr("gated")?.unwrap_or(false),
            weight: if packed { Weight::pack(&weight)? } else { Weight::from(&weight) },
            unpacked: packed.then_some(weight),
            bias: args.optional_tensor("bias"),
            residual: args.optional_tensor("residual"),
            activation: args.optional_attr("activation")?.unwrap_or_default(),
            precision: args.optional_attr("precision")?.unwrap_or_default(),
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases = Vec::new();
        for packed in [false, true] {
            let narrow = |rows| layer(DType::F32, dtype, &[rows, 576], 192);
            let fused = |rows| {
                let case = layer(dtype, dtype, &[2, rows, 72], 100).random("bias", dtype, [100]);
                case.random("residual", dtype, [2, rows, 100]).attr("activation", "gelu")
            };
            let empty = layer(dtype, dtype, &[2, 0], 5).random("bias", DType::F32, [5]);
            let all = [
                narrow(1),
                gated(normed(narrow(1), dtype)),
                normed(narrow(70), dtype),
                gated(fused(3)),
                fused(19),
                gated(fused(40)),
                empty,
            ];
            cases.extend(all.map(|case| case.attr("packed", packed)));
        }
        cases.push(
            layer(dtype, dtype, &[136, 520], 40).random("bias", DType::F32, [40]).attr("activation", "relu"),
        );
        for (rows, inputs) in [(1, 520), (40, 72)] {
            let case = layer(dtype, dtype, &[rows, inputs], 40).random("x0", dtype, [rows, 40]).random(
                "x1",
                DType::F32,
                [rows, 1],
            );
            cases.push(case.attr("then", "product tanh x0 mul x1 add 0.25 maximum"));
        }
        if dtype == DType::F32 {
            // TF32 holds these exactly.
            let whole = Case::new().filled("x", dtype, [20, 12], Fill::Below(2048));
            cases.push(
                whole.filled("weight", dtype, [24, 12], Fill::Below(2048)).attr("precision", "reduced"),
            );
        }
        let extremes = vec![f64::NAN, -100.0, -20.625, -1.0, 0.0, 0.5, 45.0, 100.0];
        cases.extend(ACTIVATIONS.map(|activation| {
            Case::new()
                .filled("x", dtype, [8, 1], Fill::Values(extremes.clone()))
                .filled("weight", dtype, [1, 1], Fill::Values(vec![1.0]))
                .attr("activation", activation)
        }));
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (mut shape, outputs) = (draw.shape(1..=3), draw.width());
        let mut case = layer(dtype, draw.pick(DType::FLOATS), &shape, outputs);
        if draw.flag() {
            case = case.random("bias", draw.pick(DType::FLOATS), [outputs]);
        }
        if draw.flag() {
            case = normed(case, draw.pick(DType::FLOATS));
        }
        if draw.flag() {
            shape.pop();
            shape.push(outputs);
            case = case.random("residual", dtype, draw.broadcastable(&shape));
        }
        if draw.flag() {
            case = gated(case);
        }
        case.attr("activation", draw.pick(&ACTIVATIONS)).attr("packed", draw.flag())
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            // The layers of a 7B model, for a prompt and for decoding.
            let layers = [(4096, 4096), (4096, 12288), (4096, 11008), (11008, 4096)];
            let at = |rows| {
                layers.map(|(inputs, outputs)| layer(DType::BF16, DType::BF16, &[rows, inputs], outputs))
            };
            return [4096, 1].into_iter().flat_map(at).collect();
        }
        vec![
            layer(DType::F32, DType::F32, &[1, 576], 49152),
            layer(DType::F32, DType::BF16, &[1, 576], 49152).attr("packed", true),
            layer(DType::F32, DType::F32, &[512, 576], 3072),
            layer(DType::F32, DType::BF16, &[512, 576], 3072).attr("packed", true),
        ]
    }
}

const ACTIVATIONS: [&str; 5] = ["copy", "relu", "silu", "gelu", "gelu_tanh"];

fn normed(layer: Case, weight: DType) -> Case {
    let inputs = layer.inputs[1].shape[1];
    layer.random("norm_weight", weight, [inputs]).attr("eps", 0.01)
}

fn gated(mut layer: Case) -> Case {
    let doubled = layer.inputs.iter_mut().filter(|input| ["weight", "bias"].contains(&input.name));
    doubled.for_each(|input| input.shape.insert(0, 2));
    layer.attr("gated", true)
}

fn layer(dtype: DType, weight: DType, x: &[usize], outputs: usize) -> Case {
    Case::new().random("x", dtype, x).random("weight", weight, [outputs, x[x.len() - 1]])
}
