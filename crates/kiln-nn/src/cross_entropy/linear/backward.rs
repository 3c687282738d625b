//! The gradients of the fused loss.
//!
//! A chunk of tokens has whole rows of logits, so one pass gives the losses and all the gradients. But `grad_weight` is then a sum
//! over the chunks, which a half type cannot hold. For those a second pass makes it, over chunks of the classes.

use std::ops::Range;

use kiln_array::{Cast, Expr, Map, Reduce, Reduction};
use kiln_launch::{
    Check, DType, Launch, Op, OpLaunch, Output, Result, Rounded, Steps, Summary, Tensor, Wanted, only,
};
use kiln_linalg::Matmul;

use super::{Flat, LinearCrossEntropy, logits};

/// The gradients `grad_x`, `grad_weight` and any `grad_bias` of a [`LinearCrossEntropy`], and then its `loss`.
///
/// For a half type, the gradient of the logits is rounded to that before it meets `x` and `weight`, as it is between the two separate
/// operators. `grad_weight` then costs a second pass over the logits.
#[derive(Clone, Debug)]
pub struct LinearCrossEntropyBackward {
    forward: LinearCrossEntropy,
    grad: Tensor,
    pub(super) wanted: Wanted,
}

impl LinearCrossEntropy {
    /// Its gradients, given `grad`, of any float type, for each loss. Broadcast one value for that of their sum or mean.
    pub fn backward(self, grad: &Tensor) -> LinearCrossEntropyBackward {
        LinearCrossEntropyBackward { forward: self, grad: grad.clone(), wanted: Wanted::default() }
    }

    /// What a logit takes with its gradient.
    fn logit_bytes(&self) -> usize {
        size_of::<f32>() + if self.x.dtype() == DType::F32 { 0 } else { self.x.dtype().size() }
    }
}

/// What the pass over the tokens writes.
struct Results {
    grad_x: Option<Flat>,
    loss: Option<Flat>,
    /// The sums so far, in `f32`.
    grad_weight: Option<Tensor>,
    grad_bias: Option<Tensor>,
    /// Each token's log-sum-exp, for the second pass.
    lse: Option<Tensor>,
}

impl LinearCrossEntropyBackward {
    only!();

    fn token_chunk(&self, launch: &mut Launch, tokens: Range<usize>, results: &Results) -> Result<()> {
        let (forward, own) = (&self.forward, |all: &Tensor| all.slice(0, tokens.clone()));
        let chunk = forward.chunk(launch, tokens.clone())?;
        if let Some(loss) = &results.loss {
            chunk.launch(launch, None, &own(&loss.tensor)?)?;
        }
        if let Some(lse) = &results.lse {
            launch.run(&Reduce::new(Reduction::LogSumExp, &chunk.logits, [1]), &[&own(lse)?])?;
        }
        let slopes = chunk.logits.clone();
        launch.run(&chunk.backward(&own(&self.grad)?), &[&slopes])?;
        if let Some(acc) = &results.grad_bias {
            let sum = launch.run(&Reduce::new(Reduction::Sum, &slopes, [0]), &[])?;
            launch.run(&Map::new(Expr::from(acc) + sum), &[acc])?;
        }
        if let Some(grad_x) = &results.grad_x {
            let slopes = Cast::dense(launch, &slopes, forward.x.dtype())?;
            launch.run(&Matmul::new(&slopes, &forward.weight), &[&own(&grad_x.tensor)?])?;
        }
        if let Some(acc) = &results.grad_weight {
            let product = Matmul::new(&slopes.transpose(0, 1)?, &own(&forward.x)?);
            launch.run(
                &if tokens.start == 0 { product } else { product.then(Expr::product() + acc) },
                &[acc],
            )?;
        }
        Ok(())
    }

    fn class_chunk(
        &self,
        launch: &mut Launch,
        classes: Range<usize>,
        lse: &Tensor,
        grad_weight: &Tensor,
    ) -> Result<()> {
        let (LinearCrossEntropy { x, weight, bias, loss, .. }, own) =
            (&self.forward, |all: &Tensor| all.slice(0, classes.clone()));
        let logits = logits(launch, x, &own(weight)?, bias.as_ref().map(own).transpose()?.as_ref())?;
        // It comes before the small temporaries, which would take the room that the last chunk had for it.
        let rounded = launch.temporary(logits.shape(), x.dtype())?;
        // The target as a column of this chunk, and the numbers of those.
        let places = launch.run(
            &Map::new((Expr::from(&loss.target) - classes.start as i64).clamp(-1, classes.len() as i64))
                .dtype(DType::I32),
            &[],
        )?;
        let columns =
            launch.run(&Map::new(Expr::position()).shape([classes.len()]).dtype(DType::I32), &[])?;
        let counts =
            launch.run(&Map::new(Expr::from(&loss.target).ne(loss.ignore_index)).dtype(DType::F32), &[])?;
        let (smoothing, column) =
            (f64::from(loss.smoothing), |tensor: &Tensor| tensor.unsqueeze(1).map(Expr::from));
        let even = smoothing / self.forward.classes() as f64;
        let wanted = column(&places)?.eq(columns).select(1.0 - smoothing + even, even);
        let slopes = ((Expr::from(logits) - column(lse)?).exp() - wanted) * column(&self.grad)?;
        let slopes =
            launch.run(&Map::new(column(&counts)?.select(slopes, 0.0)).dtype(x.dtype()), &[&rounded])?;
        launch.run(&Matmul::new(&slopes.transpose(0, 1)?, x), &[&own(grad_weight)?]).map(drop)
    }

    /// `grad_x`, `grad_weight` and `grad_bias` for the `slopes` of the logits, with `of` each operand.
    fn host_products(&self, slopes: &[f64], of: fn(f64) -> f64) -> Result<[Vec<f64>; 3]> {
        let LinearCrossEntropy { x, weight, .. } = &self.forward;
        let (classes, inputs, x, weight) =
            (weight.shape()[0], weight.shape()[1], x.to_f64()?, weight.to_f64()?);
        let [mut grad_x, mut grad_weight, mut grad_bias] =
            [x.len(), weight.len(), classes].map(|len| vec![0.0; len]);
        for (at, slope) in slopes.iter().enumerate() {
            grad_bias[at % classes] += slope;
            for (in_x, in_weight) in (at / classes * inputs..).zip(at % classes * inputs..).take(inputs) {
                grad_x[in_x] += slope * of(weight[in_weight]);
                grad_weight[in_weight] += slope * of(x[in_x]);
            }
        }
        Ok([grad_x, grad_weight, grad_bias])
    }

    fn keep(&self, [x, weight, bias]: [Vec<f64>; 3], loss: Vec<f64>) -> Vec<f64> {
        let bias = self.forward.bias.as_ref().map(|_| ("grad_bias", bias));
        self.wanted
            .keep([("grad_x", x), ("grad_weight", weight)].into_iter().chain(bias).chain([("loss", loss)]))
    }
}

impl Op for LinearCrossEntropyBackward {
    const NAME: &str = "linear_cross_entropy_backward";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.forward.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, forward, LinearCrossEntropy { x, weight, bias, .. }) =
            (Check(Self::NAME), self.forward.problem()?, &self.forward);
        check.float("grad", &self.grad)?;
        check.has_shape("grad", &self.grad, &forward.output().shape)?;
        let product = forward.cost().flops;
        let results = [
            ("grad_x", Some(Output::like(x)), product.saturating_mul(2)),
            ("grad_weight", Some(Output::like(weight)), product),
            ("grad_bias", bias.as_ref().map(Output::like), 0),
            ("loss", Some(forward.output().clone()), 0),
        ];
        self.wanted.summary(check, results)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let (forward, tokens, classes) =
            (self.forward.flat(launch)?, self.forward.tokens(), self.forward.classes());
        let flat = Self {
            grad: Cast::dense(launch, &self.grad, DType::F32)?.reshape([tokens])?,
            forward,
            ..self.clone()
        };
        let [grad_x, loss] = [("grad_x", flat.forward.x.shape()), ("loss", &[tokens])]
            .map(|(name, shape)| launch.output(name).map(|out| Flat::new(launch, out, shape)).transpose());
        let (grad_weight, grad_bias) = (launch.output("grad_weight"), launch.output("grad_bias"));
        let (summed, by_class) = match self.forward.x.dtype() {
            DType::F32 if tokens > 0 => (grad_weight, None),
            _ => (None, grad_weight),
        };
        let results = Results {
            grad_x: grad_x?,
            loss: loss?,
            grad_weight: summed,
            grad_bias: grad_bias
                .as_ref()
                .map(|_| launch.run(&Map::new(0).shape([classes]), &[]))
                .transpose()?,
            lse: by_class.as_ref().map(|_| launch.temporary(&[tokens], DType::F32)).transpose()?,
        };
        let bytes = self.forward.logit_bytes();
        for chunk in self.forward.chunks(tokens, classes * bytes) {
            launch.scope(|launch| flat.token_chunk(launch, chunk, &results))?;
        }
        if let Some((lse, grad_weight)) = results.lse.zip(by_class) {
            for chunk in self.forward.chunks(classes, tokens * bytes) {
                launch.scope(|launch| flat.class_chunk(launch, chunk, &lse, &grad_weight))?;
            }
        }
        results.grad_x.iter().chain(&results.loss).try_for_each(|flat| flat.finish(launch))?;
        results.grad_bias.zip(grad_bias).map_or(Ok(()), |(sums, out)| Cast::store(launch, &sums, &out))
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (loss, logits) = (&self.forward.loss, self.forward.host_logits()?);
        Ok(self.keep(
            self.host_products(&loss.host_gradient(&logits, &self.grad)?, |x| x)?,
            loss.host_losses(&logits)?,
        ))
    }

    fn rounded_reference(&self, problem: &Summary, _: &Steps) -> Result<Option<Rounded>> {
        let (relative, least) = match self.forward.x.dtype() {
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            DType::BF16 => (2f64.powi(-8), 0.0),
            _ => return Ok(None),
        };
        let slopes = self.forward.loss.host_gradient(&self.forward.host_logits()?, &self.grad)?;
        let errors: Vec<_> = slopes.iter().map(|slope| (relative * slope.abs()).max(least)).collect();
        let [x, weight, bias] = self.host_products(&errors, f64::abs)?;
        let bounds = self.keep([x, weight, vec![0.0; bias.len()]], vec![0.0; self.forward.tokens()]);
        Ok(Some(Rounded { values: self.reference(problem)?, bounds }))
    }
}
