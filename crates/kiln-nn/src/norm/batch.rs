//! Batch normalization in training: a group norm of one sample, whose groups are the channels of the whole batch.

use kiln_array::{Cast, Map};
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, MAX_RANK, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, Wanted, only,
};

use super::{GroupNorm, GroupNormBackward, backward::summary, check_affine};
use crate::named;

/// `(x - mean) / sqrt(var + eps) * weight + bias`, with each channel's mean and biased variance over the batch. Those are
/// its further results `mean` and `var`, from which a [`Map`] updates running statistics.
///
/// `x` is [batch, channels, ..] with any strides. `weight` and `bias` have a float for each channel. It is computed in `f32`
/// and rounded once. A channel of equal values gives its bias exactly. With no values, the statistics are NaN.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    x: Tensor,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    eps: f32,
    statistics: DType,
}

/// The gradients `grad_x` and, where the [`BatchNorm`] has those, `grad_weight` and `grad_bias`, each with the type of its
/// tensor. They are computed from `x` in `f32`, and rounded once.
#[derive(Clone, Debug)]
pub struct BatchNormBackward {
    norm: BatchNorm,
    grad: Tensor,
    wanted: Wanted,
}

/// The view of [batch, channels, ..] as [1, channels, batch, ..].
fn as_sample(tensor: &Tensor) -> Result<Tensor> {
    tensor.transpose(0, 1)?.unsqueeze(0)
}

impl BatchNorm {
    /// With statistics of the type of `x`.
    pub fn new(x: &Tensor, eps: f32) -> Self {
        Self { x: x.clone(), weight: None, bias: None, eps, statistics: x.dtype() }
    }

    /// Scales each channel.
    pub fn weight<'a>(self, weight: impl Into<Option<&'a Tensor>>) -> Self {
        Self { weight: weight.into().cloned(), ..self }
    }

    /// Then adds to each channel.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Gives `mean` and `var` this float type.
    pub fn statistics(self, dtype: DType) -> Self {
        Self { statistics: dtype, ..self }
    }

    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> BatchNormBackward {
        BatchNormBackward { norm: self, grad: grad.clone(), wanted: Wanted::default() }
    }

    fn grouped(&self) -> Result<GroupNorm> {
        Ok(GroupNorm::new(&as_sample(&self.x)?, self.x.shape()[1], self.eps)
            .weight(&self.weight)
            .bias(&self.bias))
    }

    /// `values`, whose first are in the order of [`as_sample`], with those in the order of `x`.
    fn reordered(&self, mut values: Vec<f64>) -> Result<Vec<f64>> {
        let places = as_sample(&self.x.context().empty(self.x.shape(), self.x.dtype())?)?;
        places.layout().positions().zip(values.clone()).for_each(|(at, value)| values[at] = value);
        Ok(values)
    }
}

impl Op for BatchNorm {
    const NAME: &str = "batch_norm";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named([("x", &self.x)], [("weight", &self.weight), ("bias", &self.bias)])
    }

    fn problem(&self) -> Result<Summary> {
        let (check, shape, dtype) = (Check(Self::NAME), self.x.shape(), self.statistics);
        check.float("x", &self.x)?;
        check.limit(shape.len(), MAX_RANK - 2, || format!("a rank of {}", shape.len()))?;
        check.shape(shape.len() >= 2, || {
            format!("`x` has shape {shape:?}, but must be [batch, channels, ..]")
        })?;
        check.argument(DType::FLOATS.contains(&dtype), || format!("the statistics cannot be {dtype}"))?;
        check_affine(check, &self.weight, &self.bias, shape[1])?;
        check.not_negative("eps", self.eps)?;
        let (statistic, summary) =
            (Output::new(vec![shape[1]], dtype)?, Summary::new(Output::like(&self.x), 8 * self.x.numel()));
        Ok(summary.and("mean", statistic.clone()).and("var", statistic).options(self.eps.to_bits()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let statistics = launch.temporary(&[2, self.x.shape()[1]], DType::F32)?;
        if self.x.numel() == 0 {
            launch.run(&Map::like(f64::NAN, &statistics), &[&statistics])?;
        } else {
            self.grouped()?.with_statistics(launch, &as_sample(out)?, &statistics)?;
        }
        (0..)
            .zip(&launch.outputs()[1..])
            .try_for_each(|(row, out)| Cast::store(launch, &statistics.select(0, row)?, out))
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (norm, x, channels) = (self.grouped()?, as_sample(&self.x)?.to_f64()?, self.x.shape()[1]);
        let len = x.len() / channels;
        let mean = |channel: usize, of: &dyn Fn(f64) -> f64| {
            x[channel * len..][..len].iter().map(|&x| of(x)).sum::<f64>() / len as f64
        };
        let means: Vec<_> = (0..channels).map(|channel| mean(channel, &|x| x)).collect();
        let variances =
            (0..channels).map(|channel| mean(channel, &|x| (x - means[channel]).powi(2))).collect();
        let out = if len == 0 { Vec::new() } else { self.reordered(norm.reference(&norm.problem()?)?)? };
        Ok([out, means, variances].concat())
    }
}

impl BatchNormBackward {
    only!();

    fn grouped(&self) -> Result<GroupNormBackward> {
        let mut backward = self.norm.grouped()?.backward(&as_sample(&self.grad)?);
        backward.wanted = self.wanted.clone();
        Ok(backward)
    }
}

impl Op for BatchNormBackward {
    const NAME: &str = "batch_norm_backward";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.norm.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        Check(Self::NAME).like("grad", &self.grad, self.norm.problem()?.output())?;
        summary(Check(Self::NAME), &self.wanted, &self.norm.x, &self.norm.weight, &self.norm.bias)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, first: &Tensor) -> Result<()> {
        let mut outs = launch.outputs();
        if self.wanted.has("grad_x") {
            outs[0] = as_sample(first)?;
        }
        launch.run(&self.grouped()?, &outs.iter().collect::<Vec<_>>()).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let backward = self.grouped()?;
        let values = backward.reference(&backward.problem()?)?;
        if self.wanted.has("grad_x") { self.norm.reordered(values) } else { Ok(values) }
    }
}

impl Listed for BatchNorm {
    fn from_args(args: &mut Args) -> Result<Self> {
        let [weight, bias] = ["weight", "bias"].map(|name| args.optional_tensor(name));
        Ok(Self { weight, bias, ..Self::new(&args.tensor("x")?, args.attr("eps")?) })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[4, 6, 9, 7]),
            Case::new().random("x", dtype, [33, 40]).attr("eps", 1e-5),
            case(dtype, &[0, 4, 3]),
        ]
    }

    fn long_cases() -> Vec<Case> {
        vec![case(DType::F32, &[8, 2, 256, 256]).alternating(&["x"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[draw.size(2..=4), 6, 32 * draw.size(1..=2)])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[32, 64, 56, 56])]
    }
}

impl Listed for BatchNormBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..BatchNorm::from_args(args)?.backward(&args.tensor("grad")?)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let frozen = case(dtype, &[4, 6, 9]).attr("only", ["grad_x"]);
        BatchNorm::cases(dtype).into_iter().chain([frozen]).map(|case| case.another("grad")).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        BatchNorm::arbitrary(dtype, draw).another("grad")
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        BatchNorm::benchmarks(device).into_iter().map(|case| case.another("grad")).collect()
    }
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new().random("x", dtype, shape).attr("eps", 1e-5).random("weight", dtype, [shape[1]]).random(
        "bias",
        dtype,
        [shape[1]],
    )
}
