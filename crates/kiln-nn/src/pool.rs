//! Pooling over windows of an image, and its gradient.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Error, Layout, Listed, Op, OpLaunch, Output, Result, Steps,
    Summary, Tensor, tensor_map::Slide,
};
use kiln_tile::{
    expr::Expr,
    order::host_winner,
    window::{Gather, Window},
};

/// The most taps: an `f32` must count them.
const MAX_TAPS: usize = 1 << 24;

/// What a [`Pool`] makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pooling {
    /// Its greatest value, exactly. Padding never wins.
    Max,
    /// Its mean, summed in `f32` and rounded once. Padding counts as zeros.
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
        Self { pooling, x: x.clone(), window, channels_last: false }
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

    /// For each result in row-major order, the row-major positions in `x` that its window holds.
    fn windows(&self) -> Result<impl Iterator<Item = Vec<usize>>> {
        let ([batch, down, across, channel], window) = (self.order(), self.window);
        let (from, to) =
            (Layout::contiguous(self.x.shape())?, Layout::contiguous(&self.problem()?.output().shape)?);
        Ok((0..to.numel()).map(move |at| {
            let (place, steps) =
                (|dim: usize| at / to.strides()[dim].max(1) % to.shape()[dim], from.strides());
            let pixels = window.taps().filter_map(|tap| {
                window.source([down, across].map(place), tap, [down, across].map(|dim| from.shape()[dim]))
            });
            pixels
                .map(|[y, x]| {
                    place(batch) * steps[batch]
                        + y * steps[down]
                        + x * steps[across]
                        + place(channel) * steps[channel]
                })
                .collect()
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
        [shape[down], shape[across]] = self.window.check(check, [shape[down], shape[across]])?;
        let output = Output::new(shape.into(), self.x.dtype())?;
        let flops = output.numel().saturating_mul(self.taps());
        Ok(Summary::new(output, flops))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let gather = match self.pooling {
            Pooling::Max => Gather::Max,
            Pooling::Mean => Gather::Mean,
        };
        self.window.gather(
            launch,
            gather,
            [&self.x.permute(self.order())?, &out.permute(self.order())?],
            None,
            &Expr::product(),
        )
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let x = self.x.to_f64()?;
        let pool = |window: Vec<usize>| match self.pooling {
            Pooling::Max => window.iter().fold(f64::NEG_INFINITY, |best, &at| host_winner(best, x[at], true)),
            Pooling::Mean => window.iter().map(|&at| x[at]).sum::<f64>() / self.taps() as f64,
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
        if *pooling == Pooling::Mean {
            return window.scatter(launch, [&grad, &out], None);
        }
        let choices = launch.temporary(grad.shape(), DType::F32)?;
        window.gather(launch, Gather::Choice, [&x.permute(order)?, &choices], None, &Expr::product())?;
        window.scatter(launch, [&grad, &out], Some(&choices))
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let x = self.pool.x.to_f64()?;
        let mut sums = vec![0.0; x.len()];
        for (window, grad) in self.pool.windows()?.zip(self.grad.to_f64()?) {
            let better = |best: usize, at: usize| {
                if !x[best].is_nan() && (x[at].is_nan() || x[at] > x[best]) { at } else { best }
            };
            match self.pool.pooling {
                Pooling::Max => sums[window.iter().copied().fold(window[0], better)] += grad,
                Pooling::Mean => window.iter().for_each(|&at| sums[at] += grad / self.pool.taps() as f64),
            }
        }
        Ok(sums)
    }
}

impl Listed for Pool {
    const ALIASES: &[&str] = &["max_pool2d", "avg_pool2d"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let function = args.optional_alias(&[Self::ALIASES, PoolBackward::ALIASES].concat())?;
        let function = function
            .ok_or_else(|| Error::Argument { op: Self::NAME, reason: "`function` is missing".into() })?;
        let pooling = if function.starts_with("max") { Pooling::Max } else { Pooling::Mean };
        let pool = Self::new(pooling, &args.tensor("x")?, args.attr("size")?)
            .stride(args.attr("stride")?)
            .padding(args.attr("padding")?);
        Ok(Self { channels_last: args.optional_attr("channels_last")?.unwrap_or(false), ..pool })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let specials = Case::new().values(
            "x",
            dtype,
            [1, 1, 2, 6],
            &[-inf, -inf, 2.0, 2.0, 1.0, nan, -inf, -inf, 2.0, 1.0, 3.0, nan],
        );
        let both = |function| {
            let image = |shape: [usize; 4]| Case::new().random("x", dtype, shape);
            [
                case(image([2, 5, 17, 14]), function, [3, 2, 1]),
                case(image([2, 9, 8, 64]), function, [2, 3, 0]).attr("channels_last", true),
                case(specials.clone(), function, [2, 1, 1]),
            ]
        };
        Self::ALIASES.iter().copied().flat_map(both).collect()
    }

    fn long_cases() -> Vec<Case> {
        vec![case(
            Case::new().random("x", DType::F32, [1, 1, 512, 512]).constant(&["x"]),
            "avg_pool2d",
            [512, 512, 0],
        )]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (image, size) =
            (Case::new().random("x", dtype, [2, 3, draw.size(4..=9), draw.size(4..=9)]), draw.size(1..=4));
        case(image, draw.pick(Self::ALIASES), [size, draw.size(1..=3), draw.size(0..=size / 2)])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let image = |shape: [usize; 4]| Case::new().random("x", DType::F32, shape);
        let last = |function| case(image([8, 112, 112, 64]), function, [3, 2, 1]).attr("channels_last", true);
        vec![last("max_pool2d"), last("avg_pool2d"), case(image([8, 64, 112, 112]), "max_pool2d", [3, 2, 1])]
    }
}

impl Listed for PoolBackward {
    const ALIASES: &[&str] = &["max_pool2d_backward", "avg_pool2d_backward"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Pool::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Pool::cases(dtype).into_iter().map(with_grad).collect()
    }

    fn long_cases() -> Vec<Case> {
        let image = Case::new().random("x", DType::F32, [1, 1, 1, 4000]);
        let wide = image
            .attr("function", "avg_pool2d")
            .attr("size", [1, 2000])
            .attr("stride", [1, 1])
            .attr("padding", [0, 0]);
        vec![wide.random("grad", DType::F32, [1, 1, 1, 2001]).constant(&["grad"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(Pool::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        Pool::benchmarks(device).into_iter().take(2).map(with_grad).collect()
    }
}

fn case(image: Case, function: &str, [size, stride, padding]: [usize; 3]) -> Case {
    image
        .attr("function", function)
        .attr("size", [size; 2])
        .attr("stride", [stride; 2])
        .attr("padding", [padding; 2])
}

fn with_grad(case: Case) -> Case {
    let [size, stride, padding] =
        ["size", "stride", "padding"].map(|name| case.attrs[name][0].as_u64().unwrap_or(1) as usize);
    let (dtype, mut shape) = (case.inputs[0].dtype, case.inputs[0].shape.clone());
    let down = if case.attrs.contains_key("channels_last") { 1 } else { 2 };
    shape[down..down + 2].iter_mut().for_each(|len| *len = (*len + 2 * padding - size) / stride + 1);
    case.random("grad", dtype, shape)
}
