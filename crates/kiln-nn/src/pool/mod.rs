//! Pooling over windows of an image, and its gradient.

mod cases;

use std::ops::Range;

use kiln_array::{Cast, Map};
use kiln_launch::{
    Check, DType, Launch, Layout, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, tensor_map::Slide,
};
use kiln_tile::{
    expr::Expr,
    order::host_winner,
    window::{Gather, Window, places},
};

/// The most taps: an `f32` must count them.
const MAX_TAPS: usize = 1 << 24;

/// What a [`Pool`] makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Its greatest value, exactly. Padding never wins.
    Max,
    /// Its mean, summed in `f32` and rounded once. Padding counts as zeros, unless it is [left out](Pool::count_padding).
    Mean,
}

/// `max_pool2d` or `avg_pool2d`, as in PyTorch, for floats of [batch, channels, height, width].
///
/// NaN reaches the results whose windows hold it. An empty batch gives an empty result, and an empty image is an error.
#[derive(Clone, Debug)]
pub struct Pool {
    pooling: Pooling,
    x: Tensor,
    window: Window,
    channels_last: bool,
    ceil_mode: bool,
    counts_padding: bool,
}

/// The gradient `grad_x` of a [`Pool`], summed in `f32` and rounded once. Among equal greatest values, or among
/// NaN, the first in row-major order gets it.
#[derive(Clone, Debug)]
pub struct PoolBackward {
    pool: Pool,
    grad: Tensor,
}

impl Pool {
    /// Over windows of `size` that lie side by side, with no padding.
    pub fn new(pooling: Pooling, x: &Tensor, size: [usize; 2]) -> Self {
        let window = Window(size.map(|taps| Slide { taps, stride: taps, padding: 0, dilation: 1 }));
        Self { pooling, x: x.clone(), window, channels_last: false, ceil_mode: false, counts_padding: true }
    }

    /// The distance between two windows, down and across.
    pub fn stride(mut self, stride: [usize; 2]) -> Self {
        [self.window.0[0].stride, self.window.0[1].stride] = stride;
        self
    }

    /// The padding on either side, down and across. It may be half the size.
    pub fn padding(mut self, padding: [usize; 2]) -> Self {
        [self.window.0[0].padding, self.window.0[1].padding] = padding;
        self
    }

    /// Whether a last window may reach past the padding, as long as it starts before that.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether a mean counts the padding. It never counts what lies past that.
    pub fn count_padding(self, counts_padding: bool) -> Self {
        Self { counts_padding, ..self }
    }

    /// Takes `x`, and gives the result, with the channels as the last dimension. That is fastest.
    pub fn channels_last(self) -> Self {
        Self { channels_last: true, ..self }
    }

    /// Its gradient, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> PoolBackward {
        PoolBackward { pool: self, grad: grad.clone() }
    }

    /// Where the batch, the height, the width and the channels are.
    fn order(&self) -> [usize; 4] {
        if self.channels_last { [0, 1, 2, 3] } else { [0, 2, 3, 1] }
    }

    fn taps(&self) -> usize {
        self.window.0[0].taps.saturating_mul(self.window.0[1].taps)
    }

    /// Checks the window along one `side`, which has `len` pixels, and gives the number of its places.
    fn places(&self, side: usize, len: usize) -> Result<usize> {
        let slide = self.window.0[side];
        let extra = if self.ceil_mode { slide.stride.saturating_sub(1) } else { 0 };
        let count = places(Check(Self::NAME), &slide, len.saturating_add(extra))?;
        Ok(count - usize::from(self.ceil_mode && (count - 1) * slide.stride >= len + slide.padding))
    }

    /// The indices of the padded image that a mean counts, along one `side`.
    fn counted(&self, side: usize) -> Range<usize> {
        let (len, padding) = (self.x.shape()[self.order()[1 + side]], self.window.0[side].padding);
        if self.counts_padding { 0..len + 2 * padding } else { padding..len + padding }
    }

    /// The number of taps over what a mean counts of them, as [down, across, 1] for a result of `size`, unless that is 1.
    fn correction(&self, launch: &mut Launch, size: &[usize]) -> Result<Option<Expr>> {
        if self.pooling == Pooling::Max || !self.ceil_mode && self.counts_padding {
            return Ok(None);
        }
        let mut along = |side: usize| {
            let (Slide { taps, stride, .. }, counted) = (self.window.0[side], self.counted(side));
            let start = Expr::position() * stride as i64;
            let count =
                (&start + taps as i64).minimum(counted.end as i64) - start.maximum(counted.start as i64);
            let shape = &[size[side], 1, 1][..3 - side];
            launch
                .run(&Map::new(count).shape(shape).dtype(DType::I32), &[])
                .map(|counts| taps as f64 / Expr::from(counts))
        };
        let factors = Map::new(along(0)? * along(1)?);
        launch.run(&factors, &[]).map(|factors| Some(factors.into()))
    }

    /// For each result in row-major order, the row-major positions in `x` that its window holds, and what a mean counts.
    fn windows(&self) -> Result<impl Iterator<Item = (Vec<usize>, f64)>> {
        let counted = [0, 1].map(|side| self.counted(side));
        let ([batch, down, across, channel], window) = (self.order(), self.window);
        let (from, to) =
            (Layout::contiguous(self.x.shape())?, Layout::contiguous(&self.problem()?.output().shape)?);
        Ok((0..to.numel()).map(move |at| {
            let (place, steps) =
                (|dim: usize| at / to.strides()[dim].max(1) % to.shape()[dim], from.strides());
            let pixels = window.taps().filter_map(|tap| {
                window.source([down, across].map(place), tap, [down, across].map(|dim| from.shape()[dim]))
            });
            let count = |(side, dim): (usize, usize)| {
                let Slide { taps, stride, .. } = window.0[side];
                (0..taps).filter(|tap| counted[side].contains(&(place(dim) * stride + tap))).count() as f64
            };
            let positions = pixels
                .map(|[y, x]| {
                    place(batch) * steps[batch]
                        + y * steps[down]
                        + x * steps[across]
                        + place(channel) * steps[channel]
                })
                .collect();
            (positions, count((0, down)) * count((1, across)))
        }))
    }
}

impl Op for Pool {
    const NAME: &str = "pool";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Summary> {
        let (check, [_, down, across, _]) = (Check(Self::NAME), self.order());
        check.float("x", &self.x)?;
        let names = if self.channels_last {
            ["batch", "height", "width", "channels"]
        } else {
            ["batch", "channels", "height", "width"]
        };
        let mut shape = check.dims("x", &self.x, names)?;
        check.shape(shape[down].min(shape[across]) > 0, || {
            format!("the images of shape {shape:?} are empty")
        })?;
        for Slide { taps, padding, .. } in self.window.0 {
            check.argument(padding <= taps / 2, || {
                format!("a padding of {padding} is more than half the size {taps}")
            })?;
        }
        check.limit(self.taps(), MAX_TAPS, || format!("a window of {} taps", self.taps()))?;
        [shape[down], shape[across]] = [self.places(0, shape[down])?, self.places(1, shape[across])?];
        let output = Output::new(shape.into(), self.x.dtype())?;
        let flops = output.numel().saturating_mul(self.taps());
        Ok(Summary::new(output, flops))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let gather = match self.pooling {
            Pooling::Max => Gather::Max,
            Pooling::Mean => Gather::Mean,
        };
        let (x, out) = (self.x.permute(self.order())?, out.permute(self.order())?);
        let then = self
            .correction(launch, &out.shape()[1..])?
            .map_or(Expr::product(), |factors| Expr::product() * factors);
        self.window.gather(launch, gather, [&x, &out], None, &then)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let x = self.x.to_f64()?;
        let pool = |(window, count): (Vec<usize>, f64)| match self.pooling {
            Pooling::Max => window.iter().fold(f64::NEG_INFINITY, |best, &at| host_winner(best, x[at], true)),
            Pooling::Mean => window.iter().map(|&at| x[at]).sum::<f64>() / count,
        };
        Ok(self.windows()?.map(pool).collect())
    }
}

impl Op for PoolBackward {
    const NAME: &str = "pool_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.pool.x), ("grad", &self.grad)]
    }

    fn problem(&self) -> Result<Summary> {
        Check(Self::NAME).like("grad", &self.grad, self.pool.problem()?.output())?;
        Ok(Summary::new(Output::like(&self.pool.x), self.grad.numel().saturating_mul(self.pool.taps())))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let (Pool { pooling, x, window, .. }, order) = (&self.pool, self.pool.order());
        let (grad, out) = (self.grad.permute(order)?, outs[0].permute(order)?);
        if let Some(factors) = self.pool.correction(launch, &grad.shape()[1..])? {
            let (scaled, sums) =
                (launch.run(&Map::new(factors * &grad), &[])?, launch.temporary(out.shape(), DType::F32)?);
            window.scatter(launch, [&scaled, &sums], None)?;
            return Cast::store(launch, &sums, &out);
        } else if *pooling == Pooling::Mean {
            return window.scatter(launch, [&grad, &out], None);
        }
        let choices = launch.temporary(grad.shape(), DType::F32)?;
        window.gather(launch, Gather::Choice, [&x.permute(order)?, &choices], None, &Expr::product())?;
        window.scatter(launch, [&grad, &out], Some(&choices))
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let x = self.pool.x.to_f64()?;
        let mut sums = vec![0.0; x.len()];
        for ((window, count), grad) in self.pool.windows()?.zip(self.grad.to_f64()?) {
            let better = |best: usize, at: usize| {
                if !x[best].is_nan() && (x[at].is_nan() || x[at] > x[best]) { at } else { best }
            };
            match self.pool.pooling {
                Pooling::Max => sums[window.iter().copied().fold(window[0], better)] += grad,
                Pooling::Mean => window.iter().for_each(|&at| sums[at] += grad / count),
            }
        }
        Ok(sums)
    }
}
