//! The gradients of a convolution, from products on views, so that memory stays linear in the image.

use kiln_array::{Cast, Expr, Map, Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Launch, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, tensor_map::Slide,
};

use super::{Conv, Geometry, cases, unview};
use crate::Matmul;

/// The most taps: each takes a few launches.
const MAX_TAPS: usize = 4096;

/// The gradients `grad_x`, `grad_weight` and, if there is a bias, `grad_bias` of a [`Conv`] with no expression,
/// each with the type of its tensor. Sums are in `f32`, and each result is rounded once. It takes up to 4,096 taps.
/// NaN or infinity may spoil more of a gradient than depends on it.
#[derive(Clone, Debug)]
pub struct ConvBackward {
    conv: Conv,
    grad: Tensor,
}

impl Conv {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> ConvBackward {
        ConvBackward { conv: self, grad: grad.clone() }
    }
}

impl Op for ConvBackward {
    const NAME: &str = "conv_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.conv.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, geometry, Conv { x, weight, bias, then, .. }) =
            (Check(Self::NAME), self.conv.geometry()?, &self.conv);
        check.argument(then.is_none(), || "the convolution must have no expression".into())?;
        check.like("grad", &self.grad, &geometry.output)?;
        let taps = geometry.window.0[0].taps * geometry.window.0[1].taps;
        check.limit(taps, MAX_TAPS, || format!("a window of {taps} taps"))?;
        let summary = Summary::new(Output::like(x), geometry.flops().saturating_mul(2));
        Ok(summary.and("grad_weight", Output::like(weight)).and("grad_bias", bias.as_ref().map(Output::like)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let geometry = self.conv.geometry()?;
        let (grad, grad_x) = (self.conv.image(&self.grad)?, self.conv.image(&outs[0])?);
        let grad_weight = launch.temporary(geometry.weight.shape(), DType::F32)?;
        let is_reversible = |slide: &Slide| slide.stride == 1 && slide.padding <= reach(slide);
        // Both ways to skip the taps work on as many pixels as the padded image has.
        let (slides, size) = (geometry.window.0, geometry.size);
        let is_thrifty =
            (size[0] + reach(&slides[0])) * (size[1] + reach(&slides[1])) <= 2 * size[0] * size[1];
        if slides.iter().all(is_reversible) && is_thrifty && !geometry.is_depthwise() && grad.numel() > 0 {
            launch.scope(|launch| geometry.grad_x_by_convolution(launch, &grad, &grad_x))?;
            launch.scope(|launch| geometry.grad_weight_by_shifts(launch, &grad, &grad_weight))?;
        } else {
            geometry.grads_by_taps(launch, &grad, &grad_x, &grad_weight)?;
        }
        Cast::store(launch, &grad_weight, &Conv::taps_first(&outs[1])?)?;
        outs.get(2).map_or(Ok(()), |out| {
            launch.run(&Reduce::new(Reduction::Sum, &grad, [0, 1, 2]).dtype(out.dtype()), &[out]).map(drop)
        })
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (geometry, conv) = (self.conv.geometry()?, &self.conv);
        let (x, weight, grad) =
            (geometry.image.to_f64()?, geometry.weight.to_f64()?, conv.image(&self.grad)?.to_f64()?);
        let (mut grad_x, mut grad_weight) = (vec![0.0; x.len()], vec![0.0; weight.len()]);
        geometry.terms(|i, w, o| {
            grad_x[i] += grad[o] * weight[w];
            grad_weight[w] += grad[o] * x[i];
        });
        let outputs = conv.bias.as_ref().map_or(0, Tensor::numel);
        let grad_bias = (0..outputs).map(|at| grad.iter().skip(at).step_by(outputs).sum()).collect();
        let grad_x = unview(&grad_x, &conv.x, conv.x.shape(), |tensor| conv.image(tensor))?;
        Ok([grad_x, unview(&grad_weight, &conv.x, conv.weight.shape(), Conv::taps_first)?, grad_bias]
            .concat())
    }
}

/// The distance from a window's first tap to its last.
fn reach(slide: &Slide) -> usize {
    (slide.taps - 1) * slide.dilation
}

/// The one tap of `weight`, which has the taps first.
fn at_tap(weight: &Tensor, [down, across]: [usize; 2]) -> Result<Tensor> {
    weight.slice(0, down..down + 1)?.slice(1, across..across + 1)?.reshape(&weight.shape()[2..])
}

impl Geometry {
    /// With a stride of 1, it is a convolution of `grad` with the weight mirrored, and its channels swapped.
    fn grad_x_by_convolution(&self, launch: &mut Launch, grad: &Tensor, grad_x: &Tensor) -> Result<()> {
        let (slides, [down, across, each, outputs]) =
            (self.window.0, std::array::from_fn(|dim| self.weight.shape()[dim]));
        let mirrored =
            launch.temporary(&[down, across, outputs / self.groups, self.groups * each], DType::F32)?;
        for tap in self.window.taps() {
            let to = self.by_group(&at_tap(&mirrored, [down - 1 - tap[0], across - 1 - tap[1]])?)?;
            Cast::store(launch, &self.by_group(&at_tap(&self.weight, tap)?)?, &to.transpose(1, 2)?)?;
        }
        let conv = Conv::new(grad, &mirrored.permute([3, 2, 0, 1])?)
            .padding(slides.map(|slide| reach(&slide) - slide.padding))
            .dilation(slides.map(|slide| slide.dilation));
        launch.run(&conv.groups(self.groups).channels_last(), &[grad_x]).map(drop)
    }

    /// With a stride of 1, the pixels that a tap meets are all those of the padded images, shifted. So one batched
    /// product gives every tap, once `grad` is as large as those images, with zeros where there is no result.
    fn grad_weight_by_shifts(&self, launch: &mut Launch, grad: &Tensor, grad_weight: &Tensor) -> Result<()> {
        let padded = self.window.padded(launch, &self.image, DType::F32, 0.0)?;
        let [batch, height, width, channels] = std::array::from_fn(|dim| padded.shape()[dim]);
        let ([down, across], [each, outputs]) = (self.window.0, [2, 3].map(|dim| self.weight.shape()[dim]));
        let pixels = batch * height * width - reach(&down) * width - reach(&across);

        let spread = launch.temporary(&[outputs, batch, height, width], DType::F32)?;
        launch.run(&Map::like(0, &spread), &[&spread])?;
        let results = spread.slice(2, 0..self.size[0])?.slice(3, 0..self.size[1])?;
        Cast::store(launch, &grad.permute([3, 0, 1, 2])?, &results)?;
        let left = spread.reshape([self.groups, 1, 1, outputs / self.groups, batch * height * width])?;
        let right = padded.as_strided(
            [self.groups, down.taps, across.taps, pixels, each],
            [each, down.dilation * width * channels, across.dilation * channels, channels, 1],
            0,
        )?;
        let out = self.by_group(grad_weight)?.transpose(3, 4)?;
        launch.run(&Matmul::new(&left.slice(4, 0..pixels)?, &right), &[&out]).map(drop)
    }

    /// Both gradients for any window, a tap at a time.
    fn grads_by_taps(
        &self,
        launch: &mut Launch,
        grad: &Tensor,
        grad_x: &Tensor,
        grad_weight: &Tensor,
    ) -> Result<()> {
        let Self { window, image, size, .. } = self;
        let (grad, weight) =
            (Cast::dense(launch, grad, DType::F32)?, Cast::dense(launch, &self.weight, DType::F32)?);
        let (padded, [grad_padded, grad_image]) =
            (window.padded(launch, image, DType::F32, 0.0)?, window.canvas(launch, image, DType::F32, 0.0)?);
        let pixels: usize = grad.shape()[..3].iter().product();
        let as_matrices = |image: &Tensor| self.by_group(&image.reshape([pixels, image.shape()[3]])?);
        for tap in window.taps() {
            let (x, grad_x) = (window.tap(&padded, *size, tap)?, window.tap(&grad_padded, *size, tap)?);
            let (weight, grad_weight) = (at_tap(&weight, tap)?, at_tap(grad_weight, tap)?);
            launch.scope(|launch| {
                let part = if self.is_depthwise() {
                    launch.run(
                        &Reduce::new(Reduction::Sum, Expr::from(&x) * &grad, [0, 1, 2]),
                        &[&grad_weight.reshape([self.groups])?],
                    )?;
                    Expr::from(&grad) * &weight
                } else {
                    // One buffer holds the tap's pixels, and then their gradient.
                    let (rows, grad) = (launch.run(&Cast::new(&x, DType::F32), &[])?, as_matrices(&grad)?);
                    launch.run(
                        &Matmul::new(&as_matrices(&rows)?.transpose(1, 2)?, &grad),
                        &[&self.by_group(&grad_weight)?],
                    )?;
                    launch.run(
                        &Matmul::new(&grad, &self.by_group(&weight)?.transpose(1, 2)?),
                        &[&as_matrices(&rows)?],
                    )?;
                    rows.into()
                };
                launch.run(&Map::new(part + &grad_x), &[&grad_x]).map(drop)
            })?;
        }
        Cast::store(launch, &grad_image, grad_x)
    }
}

impl Listed for ConvBackward {
    const ALIASES: &[&str] = &["conv1d_backward", "conv2d_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Conv::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let dilated = cases::case(dtype, &[2, 6, 9, 8], &[10, 3, 3, 2], 2).attr("dilation", [2, 3]);
        cases::fixed(dtype).into_iter().chain([dilated.attr("padding", [1, 3])]).map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        let long = |weight: &[usize], groups| {
            with_grad(cases::case(DType::F32, &[2, 2, 200, 200], weight, groups)).constant(&["x", "grad"])
        };
        vec![long(&[3, 2, 2, 2], 1), long(&[2, 1, 2, 2], 2)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(
            cases::case(dtype, &[2, 32, draw.size(5..=9), 7], &[32, 32, 2, 2], 1)
                .attr("stride", [draw.size(1..=2), 1]),
        )
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        cases::benchmarks().into_iter().take(1).map(with_grad).collect()
    }
}

/// Adds `grad` to a case whose channels come first.
fn with_grad(case: Case) -> Case {
    let (x, weight) = (&case.inputs[0].shape, &case.inputs[1].shape);
    let option = |name, dim: usize, default| {
        case.attrs.get(name).and_then(|list| list[dim - 2].as_u64()).map_or(default, |number| number as usize)
    };
    let side = |dim: usize| {
        (x[dim] + 2 * option("padding", dim, 0) - option("dilation", dim, 1) * (weight[dim] - 1) - 1)
            / option("stride", dim, 1)
            + 1
    };
    let (dtype, shape): (_, Vec<_>) =
        (case.inputs[0].dtype, [x[0], weight[0]].into_iter().chain((2..x.len()).map(side)).collect());
    case.random("grad", dtype, shape)
}
