//! The gradients of a linear layer.

use kiln_array::{Cast, Expr, Map, Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};

use crate::{Linear, Matmul};

/// The gradients `grad_x`, `grad_weight` and, if there is a bias, `grad_bias` of a [`Linear`], each with the
/// type of its tensor.
///
/// The layer may have a bias and an activation, but nothing else, and its weight must not be packed. The
/// activation's input is computed again, in `f32`. Sums are in `f32`, and each result is rounded once.
#[derive(Clone, Debug)]
pub struct LinearBackward {
    layer: Linear,
    grad: Tensor,
}

impl Linear {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> LinearBackward {
        LinearBackward { layer: self, grad: grad.clone() }
    }
}

impl LinearBackward {
    /// The rows, inputs and outputs.
    fn sizes(&self) -> [usize; 3] {
        let (x, weight) = (self.layer.x.shape(), self.layer.weight.tensor().shape());
        [x[..x.len() - 1].iter().product(), weight[1], weight[0]]
    }
}

impl Op for LinearBackward {
    const NAME: &str = "linear_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Op::inputs(&self.layer).into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, Linear { x, weight, bias, .. }) = (Check(Self::NAME), &self.layer);
        check.argument(self.layer.is_plain(), || {
            "the layer may have only a bias and an activation, and its weight must not be packed".into()
        })?;
        let problem = self.layer.problem()?;
        check.like("grad", &self.grad, &Linear::output(&problem))?;
        let summary = Summary::new(Output::like(x), Linear::cost(&problem).flops.saturating_mul(2));
        Ok(summary
            .and("grad_weight", Output::like(weight.tensor()))
            .and("grad_bias", bias.as_ref().map(Output::like)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let ([rows, inputs, outputs], Linear { x, weight, bias, activation, .. }) =
            (self.sizes(), &self.layer);
        let function = activation.unary();
        // Half operands stay so, for tensor cores, unless something would be rounded on the way.
        let dtype =
            if function.is_none() && x.dtype() == weight.tensor().dtype() { x.dtype() } else { DType::F32 };
        let (x, weight) = (Cast::dense(launch, x, dtype)?.reshape([rows, inputs])?, weight.tensor());
        let mut grad = Cast::dense(launch, &self.grad, dtype)?.reshape([rows, outputs])?;
        if let Some(function) = function {
            grad = launch.run(
                &Linear::new(&x, weight).bias(bias).then(Expr::product().backward(function, &grad)),
                &[],
            )?;
        }
        let transposed = weight.transpose(0, 1)?;
        match outs[0].reshape([rows, inputs]) {
            Ok(out) if out.dtype() == dtype => drop(launch.run(&Linear::new(&grad, &transposed), &[&out])?),
            _ => {
                let wide = launch.run(&Linear::new(&grad, &transposed), &[])?;
                Cast::store(launch, &wide.reshape(outs[0].shape())?, &outs[0])?;
            }
        }
        // A product is fastest into rows, which in some frameworks run along the outputs.
        let (product, out) = match outs[1].layout().strides() {
            [1, _] => (Matmul::new(&x.transpose(0, 1)?, &grad), outs[1].transpose(0, 1)?),
            _ => (Matmul::new(&grad.transpose(0, 1)?, &x), outs[1].clone()),
        };
        let direct = out.dtype() == dtype;
        let sums = launch.run(&product, direct.then_some(&out).as_slice())?;
        if !direct {
            launch.run(&Map::like(&sums, &out), &[&out])?;
        }
        outs.get(2).map_or(Ok(()), |out| {
            launch.run(&Reduce::new(Reduction::Sum, &grad, [0]).dtype(out.dtype()), &[out]).map(drop)
        })
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let ([rows, inputs, outputs], layer) = (self.sizes(), &self.layer);
        let (x, weight, grad) = (layer.x.to_f64()?, layer.weight.tensor().to_f64()?, self.grad.to_f64()?);
        let bias = layer.bias.as_ref().map_or(Ok(Vec::new()), Tensor::to_f64)?;
        let [mut grad_x, mut grad_weight, mut grad_bias] =
            [&x, &weight, &bias].map(|values| vec![0.0; values.len()]);
        for (row, output) in (0..rows).flat_map(|row| (0..outputs).map(move |output| (row, output))) {
            let terms = (0..inputs).map(|at| (row * inputs + at, output * inputs + at));
            let sum = || {
                terms.clone().map(|(i, w)| x[i] * weight[w]).sum::<f64>() + bias.get(output).unwrap_or(&0.0)
            };
            let grad = grad[row * outputs + output]
                * layer.activation.unary().map_or(1.0, |function| function.reference_slope(sum()));
            for (i, w) in terms {
                grad_x[i] += grad * weight[w];
                grad_weight[w] += grad * x[i];
            }
            grad_bias.get_mut(output).into_iter().for_each(|sum| *sum += grad);
        }
        Ok([grad_x, grad_weight, grad_bias].concat())
    }
}

impl Listed for LinearBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Linear::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let biased = || case(dtype, dtype, &[2, 19], 72, 100).random("bias", dtype, [100]);
        vec![biased(), biased().attr("activation", "gelu"), case(dtype, DType::BF16, &[0], 8, 8)]
    }

    fn long_cases() -> Vec<Case> {
        let biased = case(DType::F32, DType::F32, &[100_003], 3, 2).random("bias", DType::F32, [2]);
        vec![biased.constant(&["x", "grad"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, dtype, &[draw.size(17..=40)], 32 * draw.size(1..=2), 32)
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, DType::F32, &[512], 576, 1536).random("bias", DType::F32, [1536])]
    }
}

fn case(dtype: DType, weight: DType, rows: &[usize], inputs: usize, outputs: usize) -> Case {
    let case = Case::new().random("x", dtype, [rows, &[inputs]].concat()).random(
        "weight",
        weight,
        [outputs, inputs],
    );
    case.random("grad", dtype, [rows, &[outputs]].concat())
}
