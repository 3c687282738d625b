//! A tensor inside a border.

mod backward;
mod cuts;

pub use backward::PadBackward;
use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Layout, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};

use serde::Deserialize;

use self::cuts::Cuts;

use crate::{
    Cast, Map,
    remap::{Rule, remap, sources},
};

/// What a border holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Padding {
    /// One value.
    #[default]
    Constant,
    /// The mirror image of what lies inside the edge. It is narrower than the dimension.
    Reflect,
    /// The edge, repeated.
    Replicate,
    /// The other end. It is no wider than the dimension.
    Circular,
}

/// `x`, of any type, with a border. `x` is copied exactly, and may be empty if the border is constant.
#[derive(Clone, Debug)]
pub struct Pad {
    x: Tensor,
    widths: Vec<[usize; 2]>,
    cuts: Cuts,
    value: f64,
    mode: Padding,
}

impl Pad {
    /// `widths` has the zeros before and after each of the last dimensions, in their order.
    pub fn new(x: &Tensor, widths: impl AsRef<[[usize; 2]]>) -> Self {
        Self {
            x: x.clone(),
            widths: widths.as_ref().to_vec(),
            cuts: Cuts::default(),
            value: 0.0,
            mode: Padding::Constant,
        }
    }

    /// The same where a negative width cuts elements off, as in PyTorch: off the padded result, or in circular mode off `x`.
    pub fn signed(x: &Tensor, widths: impl AsRef<[[isize; 2]]>) -> Self {
        let part = |of: fn(isize) -> isize| {
            widths.as_ref().iter().map(|pair| pair.map(|width| of(width).unsigned_abs())).collect::<Vec<_>>()
        };
        Self { cuts: Cuts(part(|width| width.min(0))), ..Self::new(x, part(|width| width.max(0))) }
    }

    /// The same with no cuts, on what is left of `x`; the cuts that were made in `x`; and those to make in the result.
    fn uncut(&self) -> Result<(Self, Cuts, Cuts)> {
        let (all, none) = (self.cuts.clone(), Cuts::default());
        let (first, last) = if self.mode == Padding::Circular { (all, none) } else { (none, all) };
        Ok((Self { x: first.view(&self.x)?, cuts: Cuts::default(), ..self.clone() }, first, last))
    }

    /// Fills the border with `value`.
    pub fn value(self, value: f64) -> Self {
        Self { value, ..self }
    }

    /// Fills the border from `x` itself, unless `mode` is constant.
    pub fn mode(self, mode: Padding) -> Self {
        Self { mode, ..self }
    }

    /// The rule of each dimension, unless the border is constant.
    fn rules(&self) -> Option<Vec<(Rule, usize)>> {
        let rule = match self.mode {
            Padding::Constant => return None,
            Padding::Reflect => Rule::Reflect,
            Padding::Replicate => Rule::Replicate,
            Padding::Circular => Rule::Circular,
        };
        let mut rules = vec![(Rule::Same, 0); self.x.rank()];
        self.dims()
            .filter(|(_, widths)| *widths != [0; 2])
            .for_each(|(dim, [before, _])| rules[dim] = (rule, before));
        Some(rules)
    }

    /// Where the elements of `x` lie in a result of `shape`.
    fn inside(&self, shape: &[usize]) -> Result<Layout> {
        let whole = Layout::contiguous(shape)?;
        let offset = self.dims().map(|(dim, [before, _])| before * whole.strides()[dim]).sum();
        Layout::new(self.x.shape(), whole.strides(), offset)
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
        if self.cuts.any() {
            let (whole, _, last) = self.uncut()?;
            let shape = last.layout(&whole.problem()?.output().shape)?.shape().to_vec();
            return Ok(Summary::new(Output::new(shape, self.x.dtype())?, 0));
        }
        let (value, dtype) = (self.value, self.x.dtype());
        let range = *dtype.range().start() as f64..*dtype.range().end() as f64 + 1.0;
        Check(Self::NAME)
            .argument(dtype.is_float() || value.fract() == 0.0 && range.contains(&value), || {
                format!("the value {value} is no {dtype}")
            })?;
        for (dim, widths) in self.dims() {
            let (len, width, mode) = (shape[dim], widths[0].max(widths[1]), self.mode);
            let most = match mode {
                Padding::Reflect => len.saturating_sub(1),
                Padding::Replicate if len > 0 => usize::MAX,
                Padding::Replicate | Padding::Circular => len,
                Padding::Constant => usize::MAX,
            };
            Check(Self::NAME).shape(width <= most, || {
                format!("dimension {dim} has {len} elements, so {mode:?} padding takes at most {most}, and not {width}")
            })?;
        }
        self.dims().for_each(|(dim, [before, after])| {
            shape[dim] = shape[dim].saturating_add(before).saturating_add(after)
        });
        Ok(Summary::new(Output::new(shape, self.x.dtype())?, 0))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        if self.cuts.any() {
            let (whole, _, last) = self.uncut()?;
            let padded = launch.run(&whole, &[])?;
            return Cast::store(launch, &last.view(&padded)?, out);
        }
        if let Some(rules) = self.rules() {
            return remap(launch, &self.x, out, &rules);
        }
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

    fn reference(&self, summary: &Summary) -> Result<Vec<f64>> {
        if self.cuts.any() {
            let (whole, _, last) = self.uncut()?;
            let summary = whole.problem()?;
            let values = whole.reference(&summary)?;
            return Ok(last.layout(&summary.output().shape)?.positions().map(|at| values[at]).collect());
        }
        let (x, shape) = (self.x.to_f64()?, &summary.output().shape);
        if let Some(rules) = self.rules() {
            return Ok(sources(&self.x, shape, &rules)?.into_iter().map(|at| x[at]).collect());
        }
        let mut out = vec![self.value; summary.output().numel()];
        self.inside(shape)?.positions().zip(x).for_each(|(at, value)| out[at] = value);
        Ok(out)
    }
}

impl Listed for Pad {
    fn from_args(args: &mut Args) -> Result<Self> {
        let plain = Self::signed(&args.tensor("x")?, args.attr::<Vec<_>>("widths")?);
        Ok(plain
            .value(args.optional_attr("value")?.unwrap_or(0.0))
            .mode(args.optional_attr("mode")?.unwrap_or_default()))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![
            case(dtype, &[2, 5, 40], &[[1, 0], [3, 2]]).attr("value", 1),
            case(dtype, &[4], &[[0, 2]]),
            case(dtype, &[0], &[[2, 1]]),
            case(DType::I32, &[3], &[[1, 1]]),
            case(dtype, &[2, 9, 111], &[[8, 0], [3, 40]]).attr("mode", "reflect"),
            case(dtype, &[3, 1, 5, 32], &[[2, 3], [0, 7], [0, 0]]).attr("mode", "replicate"),
            case(dtype, &[4, 70], &[[4, 1], [70, 2]]).attr("mode", "circular"),
            case(dtype, &[4, 9], &[])
                .attr("widths", serde_json::json!([[-4, 5], [2, -1]]))
                .attr("mode", "replicate"),
            case(dtype, &[4, 9], &[])
                .attr("widths", serde_json::json!([[-2, 1], [3, -1]]))
                .attr("mode", "circular"),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (shape, mode) = (draw.shape(1..=2), draw.pick(&["constant", "reflect", "replicate", "circular"]));
        let most =
            if mode == "reflect" || mode == "circular" { shape[shape.len() - 1].min(4) - 1 } else { 3 };
        case(dtype, &shape, &[[draw.size(0..=most), draw.size(0..=most)]]).attr("mode", mode)
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let plain = case(DType::F32, &[16, 512, 1024], &[[1, 1], [1, 1]]);
        vec![plain.clone(), plain.attr("mode", "reflect")]
    }
}

fn case(dtype: DType, shape: &[usize], widths: &[[usize; 2]]) -> Case {
    Case::new().random("x", dtype, shape).attr("widths", serde_json::json!(widths)).attr("value", -3)
}
