//! The gradients of a convolution. That of `x` is the transposed one. That of the weight is from GEMMs on views, so that
//! memory stays linear in the image.

use kiln_array::{Cast, Expr, Map, Pad, Reduce, Reduction};
use kiln_launch::{
    Check, DType, Launch, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, Wanted, only,
    tensor_map::Slide,
};

use super::{
    Conv,
    geometry::{Geometry, Planar, add_scaled, dot, reach, unview},
    planes::as_images,
};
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
    wanted: Wanted,
}

impl Conv {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> ConvBackward {
        ConvBackward { conv: self, grad: grad.clone(), wanted: Wanted::default() }
    }
}

impl ConvBackward {
    only!();

    pub(super) fn wanting(self, wanted: Wanted) -> Self {
        Self { wanted, ..self }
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
        let (taps, flops) = (geometry.slides.iter().map(|slide| slide.taps).product(), geometry.flops());
        check.limit(taps, MAX_TAPS, || format!("a window of {taps} taps"))?;
        let [x, weight] = [x, weight].map(|tensor| Some(Output::like(tensor)));
        self.wanted.summary(
            check,
            [
                ("grad_x", x, flops),
                ("grad_weight", weight, flops),
                ("grad_bias", bias.as_ref().map(Output::like), 0),
            ],
        )
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let (geometry, grad) = (self.conv.geometry()?, self.conv.volume(&self.grad)?);
        if grad.numel() == 0 {
            return launch
                .outputs()
                .iter()
                .try_for_each(|out| launch.run(&Map::like(0, out), &[out]).map(drop));
        }
        let geometry = geometry.evened(launch)?;
        let adjoint = geometry.adjoint(&grad)?;
        if let Some(out) = launch.output("grad_x") {
            let out = self.conv.volume(&out)?;
            launch.scope(|launch| {
                let is_exact = adjoint.geometry()?.output.shape == out.shape();
                let whole = launch.run(&adjoint, is_exact.then_some(&out).as_slice())?;
                let cropped =
                    (1..4).try_fold(whole, |view, dim| view.slice(dim, 0..out.shape()[dim as usize]))?;
                if is_exact { Ok(()) } else { Cast::store(launch, &cropped, &out) }
            })?;
        }
        if let Some(out) = launch.output("grad_weight") {
            let sums = launch.temporary(geometry.weight.shape(), DType::F32)?;
            if geometry.is_transposed {
                // An output padding past the stride has places of its own, where `x` counts as zeros.
                let (adjoint, x) = (adjoint.geometry()?, &geometry.x);
                let widths: Vec<_> =
                    (0..3).map(|dim| [0, adjoint.size[dim] - x.shape()[1 + dim]]).chain([[0; 2]]).collect();
                let x =
                    if widths == [[0; 2]; 4] { x.clone() } else { launch.run(&Pad::new(x, widths), &[])? };
                adjoint.grad_weight(launch, &x, &sums)?;
            } else {
                geometry.grad_weight(launch, &grad, &sums)?;
            }
            Cast::store(launch, &sums, &Conv::taps_first(&out)?)?;
        }
        launch.output("grad_bias").map_or(Ok(()), |out| {
            launch.run(&Reduce::new(Reduction::Sum, &grad, 0..4).dtype(out.dtype()), &[&out]).map(drop)
        })
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (geometry, conv) = (self.conv.geometry()?, &self.conv);
        let (x, weight, grad) =
            (geometry.x.to_f64()?, geometry.weight.to_f64()?, conv.volume(&self.grad)?.to_f64()?);
        let (mut grad_x, mut grad_weight) = (vec![0.0; x.len()], vec![0.0; weight.len()]);
        geometry.terms(|slid, at, placed, len| {
            if geometry.is_transposed {
                add_scaled(&mut grad_x[placed..], grad[slid], &weight[at..], len);
                add_scaled(&mut grad_weight[at..], grad[slid], &x[placed..], len);
            } else {
                grad_x[slid] += dot(&grad[placed..], &weight[at..], len);
                add_scaled(&mut grad_weight[at..], x[slid], &grad[placed..], len);
            }
        });
        let outputs = conv.bias.as_ref().map_or(0, Tensor::numel);
        Ok(self.wanted.keep([
            ("grad_x", unview(&grad_x, &conv.x, conv.x.shape(), |tensor| conv.volume(tensor))?),
            ("grad_weight", unview(&grad_weight, &conv.x, conv.weight.shape(), Conv::taps_first)?),
            ("grad_bias", (0..outputs).map(|at| grad.iter().skip(at).step_by(outputs).sum()).collect()),
        ]))
    }
}

impl Geometry {
    /// The convolution that takes `grad` back to `x`, or for a transposed one to something at least as long.
    fn adjoint(&self, grad: &Tensor) -> Result<Conv> {
        let conv = Conv::of_views(grad, &self.weight, &self.slides, self.groups)?;
        if self.is_transposed {
            return Ok(conv);
        }
        let unused = |dim: usize| {
            let slide = &self.slides[dim];
            (self.x.shape()[1 + dim] + 2 * slide.padding - reach(slide) - 1) % slide.stride
        };
        Ok(Conv { is_transposed: true, ..conv }.output_padding([0, 1, 2].map(unused)))
    }

    /// That of one that is not transposed, for each tap of the depth in turn.
    fn grad_weight(&self, launch: &mut Launch, grad: &Tensor, sums: &Tensor) -> Result<()> {
        if !self.is_volume() {
            return self.planar()?.grad_weight(launch, &grad.select(1, 0)?, &sums.select(0, 0)?);
        }
        let grad = as_images(&Cast::dense(launch, grad, DType::F32)?)?;
        let met = launch
            .temporary(&[&[self.x.shape()[0], self.size[0]], &self.x.shape()[2..]].concat(), DType::F32)?;
        (0..self.slides[0].taps).try_for_each(|tap| {
            self.copy_tap(launch, &self.x, tap, &(0..self.size[0]), &met)?;
            let sums = sums.select(0, tap as isize)?;
            launch.scope(|launch| {
                self.of_planes(as_images(&met)?, sums.clone()).grad_weight(launch, &grad, &sums)
            })
        })
    }
}

impl Planar {
    fn grad_weight(&self, launch: &mut Launch, grad: &Tensor, sums: &Tensor) -> Result<()> {
        // Shifts work on as many pixels as the padded image has.
        let (slides, size) = (self.window.0, self.size);
        let is_thrifty =
            (size[0] + reach(&slides[0])) * (size[1] + reach(&slides[1])) <= 2 * size[0] * size[1];
        if slides.iter().all(|slide: &Slide| slide.stride == 1) && is_thrifty && !self.is_depthwise() {
            self.grad_weight_by_shifts(launch, grad, sums)
        } else {
            self.grad_weight_by_taps(launch, grad, sums)
        }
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
        // The taps of a row are one wide matrix wherever their channels follow each other in memory.
        let together = if self.groups == 1 && across.dilation == 1 { across.taps } else { 1 };
        let right = padded.as_strided(
            [self.groups, down.taps, across.taps / together, pixels, together * each],
            [each, down.dilation * width * channels, across.dilation * channels, channels, 1],
            0,
        )?;
        let out = grad_weight.reshape([down.taps, across.taps / together, together * each, outputs])?;
        let out = self.by_group(&out)?.transpose(3, 4)?;
        launch.run(&Matmul::new(&left.slice(4, 0..pixels)?, &right), &[&out]).map(drop)
    }

    /// For any window, a row of taps at a time. A depthwise convolution takes one.
    fn grad_weight_by_taps(&self, launch: &mut Launch, grad: &Tensor, sums: &Tensor) -> Result<()> {
        let Self { window, image, size, .. } = self;
        let (grad, padded) =
            (Cast::dense(launch, grad, DType::F32)?, window.padded(launch, image, DType::F32, 0.0)?);
        let pixels: usize = grad.shape()[..3].iter().product();
        if self.is_depthwise() {
            return window.taps().try_for_each(|tap| {
                let products = Reduce::new(
                    Reduction::Sum,
                    Expr::from(window.tap(&padded, *size, tap)?) * &grad,
                    [0, 1, 2],
                );
                let sums = sums.select(0, tap[0] as isize)?.select(0, tap[1] as isize)?;
                launch.scope(|launch| launch.run(&products, &[&sums.reshape([self.groups])?]).map(drop))
            });
        }
        let (windows, grad) =
            (window.unfold(&padded, *size)?, self.by_group(&grad.reshape([pixels, grad.shape()[3]])?)?);
        let [down, across, each, outputs] = std::array::from_fn(|dim| sums.shape()[dim]);
        (0..down as isize).try_for_each(|row| {
            let out = self.by_group(&sums.select(0, row)?.reshape([across * each, outputs])?)?;
            launch.scope(|launch| {
                let met = Cast::dense(launch, &self.by_group(&windows.select(3, row)?)?, DType::F32)?;
                let met = met.reshape([self.groups, pixels, across * each])?;
                launch.run(&Matmul::new(&met.transpose(1, 2)?, &grad), &[&out]).map(drop)
            })
        })
    }
}
