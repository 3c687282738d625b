//! Sampling images at given points.

mod cases;
mod kernels;

use kernels::{blend_kernel, corners_kernel, grid_gradient_kernel, splat_kernel};
use kiln_array::{Cast, Map};
use kiln_launch::{
    Check, DType, Device, DeviceKind, Launch, MAX_NARROW, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, Wanted, launch, only,
};
use kiln_tile::spread::Spread;
use serde::Deserialize;

/// The longest side. An `f32` counts its half pixels.
const MAX_SIDE: usize = 1 << 22;

/// A smaller coordinate counts as zero, as PyTorch's rounding makes it. The slope has a step there.
const NEARLY_ZERO: f32 = 1e-12;

/// What lies outside the image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Border {
    /// Zeros.
    #[default]
    Zeros,
    /// The nearest pixel of the edge.
    #[serde(rename = "border")]
    Replicate,
    /// Mirror images.
    Reflection,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Sampling {
    border: Border,
    aligns_corners: bool,
    is_nearest: bool,
}

/// `grid_sample`, as in PyTorch: `x`, which is floats of [batch, channels, height, width], interpolated bilinearly at the
/// points of `grid`. That is [batch, down, across, 2] of any float type, with x and then y from -1 to 1.
///
/// The result is [batch, channels, down, across], summed in `f32` and rounded once. A point with NaN gives NaN, unless its
/// other coordinate is outside.
#[derive(Clone, Debug)]
pub struct GridSample {
    x: Tensor,
    grid: Tensor,
    sampling: Sampling,
}

/// The gradients `grad_x` and `grad_grid` of a [`GridSample`], summed in `f32` in a fixed order, and rounded once. It takes
/// memory for the result and twice `x`, in `f32`.
#[derive(Clone, Debug)]
pub struct GridSampleBackward {
    sample: GridSample,
    grad: Tensor,
    wanted: Wanted,
}

/// The channels in a vector. A CPU copies the images so that those lie side by side.
fn lanes(device: &Device, channels: usize) -> usize {
    if matches!(device.kind, DeviceKind::Cpu(_)) && channels >= 8 {
        device.lanes().min(channels.next_power_of_two())
    } else {
        1
    }
}

/// The view of [batch, channels, ..] with the channels last.
fn channels_last(images: &Tensor) -> Result<Tensor> {
    images.permute([0, 2, 3, 1])
}

impl GridSample {
    /// With zeros around the image, and -1 and 1 at its outer edges.
    pub fn new(x: &Tensor, grid: &Tensor) -> Self {
        Self { x: x.clone(), grid: grid.clone(), sampling: Sampling::default() }
    }

    /// What lies outside the image.
    pub fn border(self, border: Border) -> Self {
        Self { sampling: Sampling { border, ..self.sampling }, ..self }
    }

    /// Whether -1 and 1 are the centres of the corner pixels.
    pub fn align_corners(self, aligns_corners: bool) -> Self {
        Self { sampling: Sampling { aligns_corners, ..self.sampling }, ..self }
    }

    /// Whether it takes the nearest pixel, with ties to the even one.
    pub fn nearest(self, is_nearest: bool) -> Self {
        Self { sampling: Sampling { is_nearest, ..self.sampling }, ..self }
    }

    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> GridSampleBackward {
        GridSampleBackward { sample: self, grad: grad.clone(), wanted: Wanted::default() }
    }

    fn points(&self) -> usize {
        self.grid.numel() / 2
    }

    /// Queues the pixels and the weights of each point as [point, corner], and any `slopes` as [point, x or y, corner].
    fn corners(&self, launch: &mut Launch, slopes: Option<&Tensor>) -> Result<[Tensor; 2]> {
        let (points, shape) = (self.points(), self.x.shape());
        let (pixels, weights) =
            (launch.temporary(&[points, 4], DType::I32)?, launch.temporary(&[points, 4], DType::F32)?);
        let spread = Spread::tasks(launch, points, 32 * points, 4)?;
        // SAFETY: each has a row for each point, and `slopes` two.
        unsafe {
            launch!(
                launch,
                corners_kernel::launch_unchecked,
                launch.rows(&self.grid).scalar(),
                launch.rows_mut(&pixels)?,
                launch.rows_mut(&weights)?,
                slopes.map(|slopes| launch.rows_mut(slopes)).transpose()?.into(),
                points,
                points / shape[0],
                shape[2] as i32,
                shape[3] as i32,
                self.sampling,
                spread,
                launch.elem(&self.grid)?,
            );
        }
        Ok([pixels, weights])
    }

    /// On the host, for each point and channel: its place in the result, and each of its pixels' place in `x` with its weight
    /// and the slopes of that.
    fn terms(&self, mut visit: impl FnMut(usize, usize, usize, [f64; 3])) -> Result<()> {
        let ([_, channels, height, width], Sampling { border, aligns_corners, is_nearest }) =
            (std::array::from_fn(|dim| self.x.shape()[dim]), self.sampling);
        let side = |coordinate: f64, len: usize| {
            let coordinate = if coordinate.abs() < f64::from(NEARLY_ZERO) { 0.0 } else { coordinate };
            let (last, mut slope) = (len as f64 - 1.0, (len - usize::from(aligns_corners)) as f64 / 2.0);
            let folded = (coordinate + 1.0).rem_euclid(4.0);
            let is_mirrored = border == Border::Reflection && folded >= 2.0;
            let inside = if border == Border::Reflection { 1.0 - (folded - 2.0).abs() } else { coordinate };
            let mut place = inside * slope + last / 2.0;
            if border != Border::Zeros && (place <= 0.0 || place >= last) || is_nearest {
                slope = 0.0;
            }
            place = if border == Border::Zeros { place } else { place.clamp(0.0, last) };
            place = if is_nearest { place.round_ties_even() } else { place };
            let (first, slope) = (place.floor(), if is_mirrored { -slope } else { slope });
            let both = [(first, 1.0 - (place - first), -slope), (first + 1.0, place - first, slope)];
            both.into_iter().filter(move |(pixel, ..)| pixel.is_nan() || (0.0..=last).contains(pixel))
        };
        let each = self.grid.shape()[1] * self.grid.shape()[2];
        for (point, &[x, y]) in self.grid.to_f64()?.as_chunks().0.iter().enumerate() {
            for ((x, of_x, by_x), (y, of_y, by_y)) in
                side(x, width).flat_map(|x| side(y, height).map(move |y| (x, y)))
            {
                for plane in (0..channels).map(|channel| point / each * channels + channel) {
                    let pixel = (plane * height + y as usize) * width + x as usize;
                    visit(point, plane * each + point % each, pixel, [of_x * of_y, by_x * of_y, of_x * by_y]);
                }
            }
        }
        Ok(())
    }
}

impl Op for GridSample {
    const NAME: &str = "grid_sample";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    kiln_launch::inputs!(x, grid);

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.float("x", &self.x).and(check.float("grid", &self.grid))?;
        let [batch, channels, height, width] =
            check.dims("x", &self.x, ["batch", "channels", "height", "width"])?;
        let [_, down, across, _] = check.dims("grid", &self.grid, ["batch", "down", "across", "2"])?;
        check.has_shape("grid", &self.grid, &[batch, down, across, 2])?;
        check
            .shape(height.min(width) > 0, || format!("the images of shape {:?} are empty", self.x.shape()))?;
        check.limit(height.max(width), MAX_SIDE, || format!("a side of {}", height.max(width)))?;
        check
            .limit(batch.saturating_mul(height * width), MAX_NARROW, || "the number of all pixels".into())?;
        let output = Output::new(vec![batch, channels, down, across], self.x.dtype())?;
        let flops = 8 * output.numel();
        Ok(Summary::new(output, flops).options(self.sampling))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let ([pixels, weights], mut x, channels) =
            (self.corners(launch, None)?, channels_last(&self.x)?, out.shape()[1]);
        let (lanes, out) = (lanes(launch.device(), channels), channels_last(out)?);
        let mut to = out.clone();
        if lanes > 1 {
            x = Cast::dense(launch, &x, x.dtype())?;
            to =
                if out.layout().is_contiguous() { to } else { launch.temporary(out.shape(), out.dtype())? };
        }
        let spread = Spread::tasks(launch, out.numel() / lanes, 8 * out.numel(), lanes)?;
        let [pixels, weights] = [pixels, weights].map(|table| launch.rows_of(&table, 4));
        // SAFETY: the pixels are rows of `x`, and all others have a row for each point.
        unsafe {
            let (from, to) = (launch.rows(&x), launch.rows_mut(&to)?);
            launch!(
                launch,
                blend_kernel::launch_unchecked,
                lanes,
                from,
                pixels,
                weights,
                to,
                self.points(),
                spread,
                launch.elem(&out)?
            );
        }
        if to.is(&out) { Ok(()) } else { Cast::store(launch, &to, &out) }
    }

    fn reference(&self, summary: &Summary) -> Result<Vec<f64>> {
        let (x, mut sums) = (self.x.to_f64()?, vec![0.0; summary.output().numel()]);
        self.terms(|_, at, pixel, [weight, ..]| {
            sums[at] += if weight == 0.0 { 0.0 } else { weight * x[pixel] }
        })?;
        Ok(sums)
    }
}

impl GridSampleBackward {
    only!();
}

impl Op for GridSampleBackward {
    const NAME: &str = "grid_sample_backward";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.sample.inputs().into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, forward, GridSample { x, grid, .. }) =
            (Check(Self::NAME), self.sample.problem()?, &self.sample);
        check.like("grad", &self.grad, forward.output())?;
        self.wanted.summary(
            check,
            [("grad_x", x), ("grad_grid", grid)]
                .map(|(name, own)| (name, Some(Output::like(own)), forward.cost().flops)),
        )
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        if self.grad.numel() == 0 {
            return launch
                .outputs()
                .iter()
                .try_for_each(|out| launch.run(&Map::like(0, out), &[out]).map(drop));
        }
        let (points, channels, x) =
            (self.sample.points(), self.grad.shape()[1], channels_last(&self.sample.x)?);
        let slopes = launch.temporary(&[points, 2, 4], DType::F32)?;
        let [pixels, weights] = self.sample.corners(launch, Some(&slopes))?;
        let (grad, lanes) =
            (Cast::dense(launch, &channels_last(&self.grad)?, DType::F32)?, lanes(launch.device(), channels));
        if let Some(out) = launch.output("grad_x") {
            let sums = launch.run(&Map::new(0.0).shape([&x.shape()[..3], &[2, channels]].concat()), &[])?;
            let (images, work) = (x.shape()[0], 16 * grad.numel());
            let spread = Spread::tasks(launch, images * channels.div_ceil(lanes), work, lanes)?;
            // SAFETY: `sums` has a matrix for each pixel, and all others a row for each point.
            unsafe {
                let [pixels, weights] = [&pixels, &weights].map(|table| launch.rows_of(table, 4));
                let (grad, sums) = (launch.rows(&grad), launch.matrices_mut(&sums)?);
                launch!(
                    launch,
                    splat_kernel::launch_unchecked,
                    lanes,
                    grad,
                    pixels,
                    weights,
                    sums,
                    images,
                    points / images,
                    spread
                );
            }
            Cast::store(launch, &sums.select(3, 0)?, &channels_last(&out)?)?;
        }
        let Some(out) = launch.output("grad_grid") else { return Ok(()) };
        let x = if lanes > 1 { Cast::dense(launch, &x, x.dtype())? } else { x };
        let spread = Spread::tasks(launch, points, 4 * grad.numel(), lanes)?;
        // SAFETY: the pixels are rows of `x`, `slopes` has two rows for each point, and all others one.
        unsafe {
            let [pixels, slopes] = [&pixels, &slopes].map(|table| launch.rows_of(table, 4));
            let (to, elems) = (launch.rows_mut(&out)?.scalar(), [launch.elem(&x)?, launch.elem(&out)?]);
            let (x, grad) = (launch.rows(&x), launch.rows(&grad));
            launch!(
                launch,
                grid_gradient_kernel::launch_unchecked,
                lanes,
                x,
                grad,
                pixels,
                slopes,
                to,
                points,
                spread,
                elems
            );
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (x, grad) = (self.sample.x.to_f64()?, self.grad.to_f64()?);
        let (mut grad_x, mut grad_grid) = (vec![0.0; x.len()], vec![0.0; self.sample.grid.numel()]);
        self.sample.terms(|point, at, pixel, [weight, by_x, by_y]| {
            grad_x[pixel] += grad[at] * weight;
            grad_grid[2 * point] += grad[at] * x[pixel] * by_x;
            grad_grid[2 * point + 1] += grad[at] * x[pixel] * by_y;
        })?;
        Ok(self.wanted.keep([("grad_x", grad_x), ("grad_grid", grad_grid)]))
    }
}
