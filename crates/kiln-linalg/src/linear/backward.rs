//! The gradients of a linear layer.

use kiln_array::{Cast, Expr, Map, Reduce, Reduction, ScatterAdd, sum_to};
use kiln_launch::{
    Check, DType, DeviceKind, Fill, Launch, Op, OpLaunch, Output, Result, Rounded, Steps, Summary, Tensor,
    Wanted, only,
};

use super::expert_gradient::expert_gradient;
use crate::{
    Activation, Linear, Matmul, Weight,
    expand::expand,
    gemm::{Operands, Rhs},
    quantized::GROUP,
};

/// The most weights that are unpacked at a time, unless that is less than a group of each row.
const MAX_EXPANDED: usize = 1 << 23;

/// The gradients `grad_x`, `grad_weight`, `grad_bias` and `grad_residual` of a [`Linear`], for those tensors that it has,
/// each with the shape and type of its tensor. [`only`](Self::only) leaves out the work for a frozen one.
///
/// The layer may have every option but a norm and an expression. A packed weight's gradient is a plain tensor. A quantized
/// weight has none, and with a half `x` a GPU rounds it to that type as in the forward pass, unless there is an activation
/// or a gate. Their inputs are computed again, in `f32`. Sums are in `f32`, and each result is rounded once.
#[derive(Clone, Debug)]
pub struct LinearBackward {
    pub(super) layer: Linear,
    pub(super) grad: Tensor,
    pub(super) wanted: Wanted,
}

impl Linear {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> LinearBackward {
        LinearBackward { layer: self, grad: grad.clone(), wanted: Wanted::default() }
    }

    /// The product of `x` with `weight`, by the same experts if there are any.
    fn again(&self, x: &Tensor, weight: &Weight) -> Self {
        Self { experts: self.experts.clone(), ..Self::new(x, weight) }
    }

    /// One part of its weight's or its bias's gradient. `after` dimensions follow that of the parts.
    fn part_of(&self, tensor: &Tensor, part: usize, after: isize) -> Result<Tensor> {
        if self.gated { tensor.select(-1 - after, part as isize) } else { Ok(tensor.clone()) }
    }
}

impl LinearBackward {
    only!();

    /// The type that the products take. Half operands stay so, for tensor cores, unless a gradient would be rounded on the way.
    fn dtype(&self, rhs: &Rhs) -> DType {
        let (layer, own) = (&self.layer, self.layer.x.dtype());
        let suits = match rhs {
            Rhs::Panels(words, panels) if panels.format.is_some() => {
                matches!(words.context().device().kind, DeviceKind::Gpu(_))
                    && (panels.fits_f16 || own != DType::F16)
            }
            _ => layer.weight.dtype() == Some(own),
        };
        if suits && layer.activation == Activation::Identity && !layer.gated { own } else { DType::F32 }
    }

    /// The gradient of each part's sums.
    fn part_grads(&self, launch: &mut Launch, x: &Tensor, dtype: DType) -> Result<Vec<Tensor>> {
        let (layer, function) = (&self.layer, self.layer.activation.unary());
        let sums = |part: usize| {
            let bias = layer.bias.as_ref().map(|bias| layer.part_of(bias, part, 1)).transpose()?;
            Ok::<_, kiln_launch::Error>(
                layer.again(x, &layer.weight.part(part)?).bias(&bias).precision(layer.precision),
            )
        };
        let (product, grad) = (Expr::product(), Expr::from(&self.grad));
        let back =
            |sums: &Expr, grad: Expr| function.map_or(grad.clone(), |function| sums.backward(function, grad));
        if layer.gated {
            let first = Expr::from(launch.run(&sums(0)?, &[])?);
            let gate = function.map_or(first.clone(), |function| first.unary(function));
            Ok(vec![
                launch.run(&sums(1)?.then(back(&first, &grad * product)), &[])?,
                launch.run(&Map::new(grad * gate), &[])?,
            ])
        } else if function.is_some() {
            Ok(vec![launch.run(&sums(0)?.then(back(&product, grad)), &[])?])
        } else {
            Ok(vec![Cast::dense(launch, &self.grad, dtype)?])
        }
    }

    fn grad_x(&self, launch: &mut Launch, operands: &Operands, grads: &[Tensor], out: &Tensor) -> Result<()> {
        let (layer, (inputs, outputs)) = (&self.layer, operands.rhs.size());
        let is_shared = operands.lhs.shape() != out.shape();
        let mut grads = grads.to_vec();
        if is_shared {
            // The sum over a token's experts is rounded once.
            grads = grads.iter().map(|grad| Cast::dense(launch, grad, DType::F32)).collect::<Result<_>>()?;
        }
        let is_direct = !is_shared && grads[0].dtype() == out.dtype();
        let sums =
            if is_direct { out.clone() } else { launch.temporary(operands.lhs.shape(), grads[0].dtype())? };
        let (experts, is_stack) = (layer.weight.experts(), layer.experts.is_some());
        for (part, grad) in grads.iter().enumerate() {
            let multiply = |launch: &mut Launch, transposed: &Tensor, to: &Tensor| {
                let product = layer
                    .again(grad, &Weight::plain(transposed, is_stack))
                    .residual((part > 0).then_some(to));
                launch.run(&product, &[to]).map(drop)
            };
            match layer.weight.part(part)?.rhs(Check(Self::NAME))?.0 {
                Rhs::Matrices(transposed) => multiply(launch, &transposed, &sums)?,
                Rhs::Panels(words, panels) => {
                    let slab =
                        (MAX_EXPANDED / (experts.unwrap_or(1) * outputs).max(1) / GROUP).max(1) * GROUP;
                    for range in (0..inputs).step_by(slab).map(|first| first..inputs.min(first + slab)) {
                        launch.scope(|launch| {
                            let shape: Vec<_> = experts.into_iter().chain([range.len(), outputs]).collect();
                            let plain = launch.temporary(
                                &shape,
                                layer.weight.dtype().unwrap_or(self.dtype(&operands.rhs)),
                            )?;
                            if plain.numel() > 0 {
                                expand(launch, &words, panels.format, range.clone(), &plain)?;
                            }
                            multiply(launch, &plain, &sums.slice(-1, range)?)
                        })?;
                    }
                }
            }
        }
        if is_direct { Ok(()) } else { sum_to(launch, Expr::from(&sums), sums.shape(), out) }
    }

    /// Those of the weight and of the bias, for one part.
    fn grad_parameters(
        &self,
        launch: &mut Launch,
        operands: &Operands,
        x: &Tensor,
        grad: &Tensor,
        part: usize,
    ) -> Result<()> {
        let (layer, (inputs, outputs)) = (&self.layer, operands.rhs.size());
        let rows = grad.shape()[..grad.rank() - 1].iter().product();
        let flat = grad.reshape([rows, outputs])?;
        if let Some(out) = launch.output("grad_weight") {
            let out = layer.part_of(&out, part, 2)?;
            match &operands.choice {
                Some(choice) => {
                    expert_gradient(launch, choice, &x.broadcast_to(operands.lhs.shape())?, grad, &out)?
                }
                None => weight_gradient(launch, &x.reshape([rows, inputs])?, &flat, out)?,
            }
        }
        let Some(out) = launch.output("grad_bias") else { return Ok(()) };
        let out = layer.part_of(&out, part, 1)?;
        let Some(experts) = &layer.experts else {
            return launch
                .run(&Reduce::new(Reduction::Sum, &flat, [0]).dtype(out.dtype()), &[&out])
                .map(drop);
        };
        let (index, terms) = (
            Cast::dense(launch, experts, experts.dtype())?.reshape([rows])?,
            Cast::dense(launch, &flat, DType::F32)?,
        );
        let sums = launch.run(&Map::new(0.0).shape(out.shape()), &[])?;
        launch.run(&ScatterAdd::slices(&sums, 0, &index, &terms), &[&sums])?;
        Cast::store(launch, &sums, &out)
    }

    /// If it `rounds`, so are quantized weights.
    fn exact(&self, rounds: bool) -> Result<Vec<f64>> {
        let (layer, operands) = (&self.layer, self.layer.operands()?);
        let ((inputs, outputs), parts, dtype) = (operands.rhs.size(), operands.parts, layer.x.dtype());
        let read = |tensor: &Option<Tensor>| tensor.as_ref().map_or(Ok(Vec::new()), Tensor::to_f64);
        let (x, grad, bias, experts) =
            (layer.x.to_f64()?, self.grad.to_f64()?, read(&layer.bias)?, read(&layer.experts)?);
        let weight: Vec<_> = operands
            .rhs
            .to_f64()?
            .into_iter()
            .map(|own| if rounds { dtype.round(own) } else { own })
            .collect();
        let [mut grad_x, mut grad_weight, mut grad_bias] =
            [&x, &weight, &bias].map(|values| vec![0.0; values.len()]);
        let sharers = (operands.lhs.numel() / x.len().max(1)).max(1);
        for (at, &grad) in grad.iter().enumerate() {
            let (row, output) = (at / outputs, at % outputs);
            let matrix = |part: usize| experts.get(row).map_or(0, |&expert| expert as usize) * parts + part;
            let (first, own) =
                (row / sharers * inputs, |part, k| weight[(matrix(part) * inputs + k) * outputs + output]);
            let sum = |part| {
                (0..inputs).map(|k| x[first + k] * own(part, k)).sum::<f64>()
                    + bias.get(matrix(part) * outputs + output).unwrap_or(&0.0)
            };
            let slope = layer.activation.unary().map_or(1.0, |function| function.reference_slope(sum(0)));
            let grads = if layer.gated {
                vec![grad * slope * sum(1), grad * layer.activation.reference(sum(0))]
            } else {
                vec![grad * slope]
            };
            for (part, grad) in grads.into_iter().enumerate() {
                let line = matrix(part) * outputs + output;
                for k in 0..inputs {
                    grad_x[first + k] += grad * own(part, k);
                    grad_weight[line * inputs + k] += grad * x[first + k];
                }
                grad_bias.get_mut(line).into_iter().for_each(|sum| *sum += grad);
            }
        }
        grad_weight.retain(|_| layer.weight.dtype().is_some());
        let of_residual = |residual: &Tensor| {
            kiln_array::reference_gradient(&residual.into(), residual, self.grad.shape(), &grad)
        };
        let grad_residual = layer.residual.as_ref().map_or(Ok(Vec::new()), of_residual)?;
        Ok(self.wanted.keep([
            ("grad_x", grad_x),
            ("grad_weight", grad_weight),
            ("grad_bias", grad_bias),
            ("grad_residual", grad_residual),
        ]))
    }
}

/// Queues `grad.T @ x`.
fn weight_gradient(launch: &mut Launch, x: &Tensor, grad: &Tensor, out: Tensor) -> Result<()> {
    // A product is fastest into rows, which in some frameworks run along the outputs.
    let (product, out) = match out.layout().strides() {
        [1, _] => (Matmul::new(&x.transpose(0, 1)?, grad), out.transpose(0, 1)?),
        _ => (Matmul::new(&grad.transpose(0, 1)?, x), out),
    };
    let is_direct = out.dtype() == x.dtype();
    let sums = launch.run(&product, is_direct.then_some(&out).as_slice())?;
    if is_direct { Ok(()) } else { Cast::store(launch, &sums, &out) }
}

impl Op for LinearBackward {
    const NAME: &str = "linear_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let read = Op::inputs(&self.layer).into_iter().filter(|(name, _)| *name != "residual");
        read.chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, layer) = (Check(Self::NAME), &self.layer);
        check.argument(layer.norm.is_none() && layer.then.is_none(), || {
            "the layer may have no norm and no expression; run those as `RmsNorm` and `Map`, which have gradients".into()
        })?;
        let (problem, (inputs, outputs)) = (layer.problem()?, layer.operands()?.rhs.size());
        check.like("grad", &self.grad, &Linear::output(&problem))?;
        let shape = [layer.outputs_shape(outputs), vec![inputs]].concat();
        let (weight, flops) =
            (layer.weight.dtype().map(|dtype| Output { shape, dtype }), Linear::cost(&problem).flops);
        let results = [
            ("grad_x", Some(Output::like(&layer.x)), flops),
            ("grad_weight", weight, flops),
            ("grad_bias", layer.bias.as_ref().map(Output::like), 0),
            ("grad_residual", layer.residual.as_ref().map(Output::like), 0),
        ];
        self.wanted.summary(check, results)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let (layer, operands) = (&self.layer, self.layer.operands()?);
        if let Some(out) = launch.output("grad_residual") {
            sum_to(launch, Expr::from(&self.grad), self.grad.shape(), &out)?;
        }
        if ["grad_x", "grad_weight", "grad_bias"].iter().all(|name| launch.output(name).is_none()) {
            return Ok(());
        }
        let dtype = self.dtype(&operands.rhs);
        let reads_x =
            launch.output("grad_weight").is_some() || layer.gated || layer.activation != Activation::Identity;
        let x = if reads_x { Cast::dense(launch, &layer.x, dtype)? } else { layer.x.clone() };
        let grads = self.part_grads(launch, &x, dtype)?;
        if let Some(out) = launch.output("grad_x") {
            launch.scope(|launch| self.grad_x(launch, &operands, &grads, &out))?;
        }
        let each =
            |(part, grad)| launch.scope(|launch| self.grad_parameters(launch, &operands, &x, grad, part));
        grads.iter().enumerate().try_for_each(each)
    }

    fn sample(&self, _: &Summary, input: &str) -> Option<Fill> {
        self.layer.sample(&self.layer.problem().ok()?, input)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.exact(false)
    }

    fn rounded_reference(&self, _: &Summary, _: &Steps) -> Result<Option<Rounded>> {
        let rhs = self.layer.operands()?.rhs;
        (rhs.format().is_some() && self.dtype(&rhs) != DType::F32)
            .then(|| self.exact(true).map(Rounded::from))
            .transpose()
    }
}
