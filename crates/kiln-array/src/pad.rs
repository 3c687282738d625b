//! A tensor inside a border.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Layout, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};

use crate::{Cast, Map};

/// `x`, of any type, with a border of one value. `x` is copied exactly, and may be empty.
#[derive(Clone, Debug)]
pub struct Pad {
    x: Tensor,
    widths: Vec<[usize; 2]>,
    value: f64,
}

impl Pad {
    /// `widths` has the zeros before and after each of the last dimensions, in their order.
    pub fn new(x: &Tensor, widths: impl AsRef<[[usize; 2]]>) -> Self {
        Self { x: x.clone(), widths: widths.as_ref().to_vec(), value: 0.0 }
    }

    /// Fills the border with `value`.
    pub fn value(self, value: f64) -> Self {
        Self { value, ..self }
    }

    /// Each padded dimension, with its widths.
    fn dims(&self) -> impl Iterator<Item = (usize, [usize; 2])> {
        (self.x.rank() - self.widths.len()..).zip(self.widths.iter().copied())
    }
}

impl Op for Pad {
    const NAME: &str = "pad";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Summary> {
        let mut shape = self.x.shape().to_vec();
        Check(Self::NAME).shape(self.widths.len() <= shape.len(), || {
            format!("there are {} widths for shape {shape:?}", self.widths.len())
        })?;
        let (value, dtype) = (self.value, self.x.dtype());
        let end = 2f64.powi(8 * dtype.size() as i32 - 1);
        let range = if dtype == DType::Bool { 0.0..2.0 } else { -end..end };
        Check(Self::NAME)
            .argument(dtype.is_float() || value.fract() == 0.0 && range.contains(&value), || {
                format!("the value {value} is no {dtype}")
            })?;
        self.dims().for_each(|(dim, [before, after])| {
            shape[dim] = shape[dim].saturating_add(before).saturating_add(after)
        });
        Ok(Summary::new(Output::new(shape, self.x.dtype())?, 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let mut inner = out.clone();
        for (dim, [before, after]) in self.dims() {
            let end = before + self.x.shape()[dim];
            for border in
                [inner.slice(dim as isize, 0..before)?, inner.slice(dim as isize, end..end + after)?]
            {
                launch.run(&Map::like(self.value, &border), &[&border])?;
            }
            inner = inner.slice(dim as isize, before..end)?;
        }
        launch.run(&Cast::new(&self.x, self.x.dtype()), &[&inner]).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let whole = Layout::contiguous(&self.problem()?.output().shape)?;
        let offset = self.dims().map(|(dim, [before, _])| before * whole.strides()[dim]).sum();
        let mut out = vec![self.value; whole.numel()];
        Layout::new(self.x.shape(), whole.strides(), offset)?
            .positions()
            .zip(self.x.to_f64()?)
            .for_each(|(at, value)| out[at] = value);
        Ok(out)
    }
}

impl Listed for Pad {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            x: args.tensor("x")?,
            widths: args.attr("widths")?,
            value: args.optional_attr("value")?.unwrap_or(0.0),
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[2, 5, 40], &[[1, 0], [3, 2]]).attr("value", 1),
            case(dtype, &[4], &[[0, 2]]),
            case(dtype, &[0], &[[2, 1]]),
            case(DType::I32, &[3], &[[1, 1]]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &draw.shape(1..=2), &[[draw.size(0..=3), draw.size(0..=3)]])
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[16, 512, 1024], &[[1, 1], [1, 1]])]
    }
}

fn case(dtype: DType, shape: &[usize], widths: &[[usize; 2]]) -> Case {
    Case::new().random("x", dtype, shape).attr("widths", serde_json::json!(widths)).attr("value", -3)
}
