//! Interpolation and adaptive pooling, which change the lengths of a line, an image or a volume.
//!
//! Both are separable, and so are a pass for each dimension. A [table] has the window of each result and its weights.

mod cases;
mod pass;
mod reference;
mod table;

use kiln_array::Cast;
use kiln_launch::{Check, DType, Launch, Op, OpLaunch, Output, Result, Steps, Summary, Tensor};
use pass::Pass;
use serde::Deserialize;
use table::Filter;

/// The longest dimension. An `f32` counts its indices.
const MAX_LEN: usize = 1 << 24;

/// How a [`Resize`] makes a result from the pixels around it. The meanings are PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Resampling {
    /// The pixel under the result's first corner.
    Nearest,
    /// The one under its centre.
    NearestExact,
    /// Linear, bilinear or trilinear.
    #[serde(alias = "bilinear", alias = "trilinear")]
    Linear,
    /// Keys's cubic, with `a` of -0.75, or of -0.5 if it is antialiased.
    #[serde(alias = "bicubic")]
    Cubic,
    /// The mean of the pixels that the result touches: `adaptive_avg_pool2d` and its kin.
    Area,
    /// Their greatest, or NaN: `adaptive_max_pool2d` and its kin.
    Max,
}

/// `x`, which is floats of [batch, channels] and then one to three lengths, with those lengths changed to `size`.
/// The batch may be left out.
///
/// Positions are exact, sums are in `f32`, and the result is rounded once. A length may be up to 2^24.
#[derive(Clone, Debug)]
pub struct Resize {
    x: Tensor,
    size: Vec<usize>,
    mode: Resampling,
    aligns_corners: bool,
    antialiases: bool,
    channels_last: bool,
}

/// The gradient `grad_x` of a [`Resize`], summed in `f32` and rounded once. Among equal greatest values, or among NaN, the
/// first in row-major order gets it.
#[derive(Clone, Debug)]
pub struct ResizeBackward {
    resize: Resize,
    grad: Tensor,
}

impl Resize {
    /// With pixels as little squares, whose outer edges stay where they are.
    pub fn new(x: &Tensor, size: impl AsRef<[usize]>, mode: Resampling) -> Self {
        Self {
            x: x.clone(),
            size: size.as_ref().to_vec(),
            mode,
            aligns_corners: false,
            antialiases: false,
            channels_last: false,
        }
    }

    /// Whether the centres of the corner pixels stay instead. Only `Linear` and `Cubic` take it.
    pub fn align_corners(self, aligns_corners: bool) -> Self {
        Self { aligns_corners, ..self }
    }

    /// Whether the filter widens as the image shrinks, as in Pillow. Only `Linear` and `Cubic` take it.
    pub fn antialias(self, antialiases: bool) -> Self {
        Self { antialiases, ..self }
    }

    /// Takes `x`, and gives the result, with the channels as the last dimension.
    pub fn channels_last(self) -> Self {
        Self { channels_last: true, ..self }
    }

    /// Its gradient, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> ResizeBackward {
        ResizeBackward { resize: self, grad: grad.clone() }
    }

    fn first_length(&self) -> usize {
        self.x.rank() - self.size.len() - usize::from(self.channels_last)
    }

    /// Each dimension that changes, with its filter, from the last to the first.
    fn filters(&self) -> Vec<(usize, Filter)> {
        let (&Self { mode, aligns_corners, antialiases, .. }, first) = (self, self.first_length());
        let filter = |(dim, &out): (usize, &usize)| {
            (dim, Filter { mode, aligns_corners, antialiases, len: self.x.shape()[dim], out })
        };
        let all: Vec<_> = (first..).zip(&self.size).map(filter).collect();
        all.into_iter().rev().filter(|(_, filter)| filter.len != filter.out).collect()
    }

    /// Those in the order that is fastest. A pass along the last dimension has no dense vectors, so it comes when the data is least.
    fn ordered(&self) -> Vec<(usize, Filter)> {
        let mut filters = self.filters();
        if self.mode != Resampling::Max {
            filters.sort_by_key(
                |(dim, filter)| if filter.out < filter.len { *dim as isize } else { 8 - *dim as isize },
            );
        }
        filters
    }
}

/// Runs `pass` for each of `steps`, which have a dimension and its new length, from `x` to `out` by way of `f32`.
fn chain(
    launch: &mut Launch,
    [x, out]: [&Tensor; 2],
    steps: &[(usize, usize)],
    mut pass: impl FnMut(&mut Launch, usize, [&Tensor; 2]) -> Result<()>,
) -> Result<()> {
    let mut from = x.clone();
    for (number, &(dim, len)) in steps.iter().enumerate() {
        let to =
            if number + 1 == steps.len() { out.clone() } else { temporary_like(launch, &from, dim, len)? };
        pass(launch, number, [&from, &to])?;
        from = to;
    }
    if steps.is_empty() { Cast::store(launch, x, out) } else { Ok(()) }
}

/// A temporary of `f32` with the order of `like` in memory, and its shape but for `len` along `dim`.
fn temporary_like(launch: &mut Launch, like: &Tensor, dim: usize, len: usize) -> Result<Tensor> {
    let mut order: Vec<_> = (0..like.rank()).collect();
    order.sort_by_key(|&own| std::cmp::Reverse(like.layout().strides()[own]));
    let shape: Vec<_> = order.iter().map(|&own| if own == dim { len } else { like.shape()[own] }).collect();
    let mut back: Vec<_> = (0..like.rank()).collect();
    back.sort_by_key(|&place| order[place]);
    launch.temporary(&shape, DType::F32)?.permute(back)
}

impl Op for Resize {
    const NAME: &str = "interpolate";
    const FULLY_DESCRIBED: bool = true;
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    kiln_launch::inputs!(x);

    fn problem(&self) -> Result<Summary> {
        let (check, Self { x, size, mode, aligns_corners, antialiases, channels_last }) =
            (Check(Self::NAME), self);
        check.float("x", x)?;
        check.shape((1..=3).contains(&size.len()) && [1, 2].contains(&x.rank().wrapping_sub(size.len())), || {
            format!("`x` has shape {:?}, but must have any batch, then channels and a length for each of the size {size:?}", x.shape())
        })?;
        let mut shape = x.shape().to_vec();
        for (len, &out) in shape[self.first_length()..].iter_mut().zip(size) {
            check.shape(out.min(*len) > 0, || {
                format!("shape {:?} cannot get the size {size:?}: a length is zero", x.shape())
            })?;
            check.limit(out.max(*len), MAX_LEN, || format!("a length of {}", out.max(*len)))?;
            *len = out;
        }
        check.argument(
            !(*aligns_corners || *antialiases) || matches!(mode, Resampling::Linear | Resampling::Cubic),
            || format!("{mode:?} takes neither `align_corners` nor `antialias`"),
        )?;
        let output = Output::new(shape, x.dtype())?;
        let flops = 4 * output.numel().max(x.numel());
        Ok(Summary::new(output, flops).options((mode, aligns_corners, antialiases, channels_last)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (filters, pass) =
            (self.ordered(), if self.mode == Resampling::Max { Pass::Max } else { Pass::Sum });
        let steps: Vec<_> = filters.iter().map(|(dim, filter)| (*dim, filter.out)).collect();
        chain(launch, [&self.x, out], &steps, |launch, number, ends| {
            let (dim, filter) = filters[number];
            filter.table(launch)?.apply(launch, pass, dim, ends, None)
        })
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.on_host(None)
    }
}

impl Op for ResizeBackward {
    const NAME: &str = "interpolate_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        let x = (self.resize.mode == Resampling::Max).then_some(("x", &self.resize.x));
        x.into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let forward = self.resize.problem()?;
        Check(Self::NAME).like("grad", &self.grad, forward.output())?;
        Ok(Summary::new(Output::like(&self.resize.x), forward.cost().flops))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (mut passes, mut values) = (Vec::new(), self.resize.x.clone());
        for (dim, filter) in self.resize.ordered() {
            let (table, mut choices) = (filter.table(launch)?, None);
            if self.resize.mode == Resampling::Max {
                let [chosen, greatest] = [(); 2].map(|()| temporary_like(launch, &values, dim, filter.out));
                let (chosen, greatest) = (chosen?, greatest?);
                table.apply(launch, Pass::Choice, dim, [&values, &chosen], None)?;
                table.apply(launch, Pass::Max, dim, [&values, &greatest], None)?;
                (values, choices) = (greatest, Some(chosen));
            }
            passes.insert(0, (dim, filter.len, table, choices));
        }
        let steps: Vec<_> = passes.iter().map(|&(dim, len, ..)| (dim, len)).collect();
        chain(launch, [&self.grad, out], &steps, |launch, number, ends| {
            let (dim, _, table, choices) = &passes[number];
            table.apply(launch, Pass::Back, *dim, ends, choices.as_ref())
        })
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.resize.on_host(Some(self.grad.to_f64()?))
    }
}
