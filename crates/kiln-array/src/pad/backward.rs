//! The gradient of padding.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};

use super::{Pad, Padding};
use crate::{Add, Cast, Flip, Reduce, Reduction, remap::sources};

/// The gradient `grad_x` of a [`Pad`] of floats. A border's is added to its source in `f32` or `f64`, and rounded once.
#[derive(Clone, Debug)]
pub struct PadBackward {
    pad: Pad,
    grad: Tensor,
}

impl Pad {
    /// Its gradient, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> PadBackward {
        PadBackward { pad: self, grad: grad.clone() }
    }
}

impl Op for PadBackward {
    const NAME: &str = "pad_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    kiln_launch::inputs!(grad);

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.dtype("x", &self.pad.x, &[DType::FLOATS, &[DType::F64]].concat())?;
        check.like("grad", &self.grad, self.pad.problem()?.output())?;
        Ok(Summary::new(Output::like(&self.pad.x), self.grad.numel().saturating_sub(self.pad.x.numel())))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        if self.pad.cuts.any() {
            let (whole, first, last) = self.pad.uncut()?;
            let grad = launch.run(&Pad::new(&self.grad, last.0), &[])?;
            let rest = launch.run(&whole.backward(&grad), &[])?;
            return launch.run(&Pad::new(&rest, first.0), &[out]).map(drop);
        }
        let (mode, mut grad) = (self.pad.mode, self.grad.clone());
        if mode != Padding::Constant {
            grad = launch.run(&Cast::new(&grad, grad.dtype().arithmetic()), &[])?;
        }
        for (dim, [before, after]) in self.pad.dims() {
            let (len, dim) = (out.shape()[dim], dim as isize);
            let inner = grad.slice(dim, before..before + len)?;
            for (border, is_first) in [(0..before, true), (before + len..before + len + after, false)] {
                let (width, border) = (border.len(), grad.slice(dim, border)?);
                // The terms, and how far from which end of the dimension they go.
                let (terms, skipped, at_start) = match mode {
                    _ if width == 0 => continue,
                    Padding::Constant => continue,
                    Padding::Reflect => (launch.run(&Flip::new(&border, [dim]), &[])?, 1, is_first),
                    Padding::Replicate => (
                        launch.run(&Reduce::new(Reduction::Sum, &border, [dim]).keep_dims(true), &[])?,
                        0,
                        is_first,
                    ),
                    Padding::Circular => {
                        (launch.run(&Cast::new(&border, border.dtype()), &[])?, 0, !is_first)
                    }
                };
                let count = if mode == Padding::Replicate { 1 } else { width };
                let start = if at_start { skipped } else { len - skipped - count };
                let sums = inner.slice(dim, start..start + count)?;
                launch.run(&Add::new(&sums, &terms), &[&sums])?;
            }
            grad = inner;
        }
        Cast::store(launch, &grad, out)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let (pad, first, last) = self.pad.uncut()?;
        let (shape, grad) = (pad.problem()?.output().shape.clone(), self.grad.to_f64()?);
        let grad = last.restore(grad, &shape)?;
        let Some(rules) = pad.rules() else {
            return Ok(pad.inside(&shape)?.positions().map(|at| grad[at]).collect());
        };
        let mut sums = vec![0.0; pad.x.numel()];
        sources(&pad.x, &shape, &rules)?.into_iter().zip(grad).for_each(|(at, grad)| sums[at] += grad);
        first.restore(sums, self.pad.x.shape())
    }
}

impl Listed for PadBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Pad::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Pad::cases(dtype).into_iter().filter(|case| case.inputs[0].dtype == dtype).map(with_grad).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        with_grad(Pad::arbitrary(dtype, draw))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        Pad::benchmarks(device).into_iter().skip(1).map(with_grad).collect()
    }
}

fn with_grad(case: Case) -> Case {
    let (dtype, mut shape) = (case.inputs[0].dtype, case.inputs[0].shape.clone());
    let widths: Vec<[isize; 2]> = serde_json::from_value(case.attrs["widths"].clone()).unwrap_or_default();
    shape
        .iter_mut()
        .rev()
        .zip(widths.iter().rev())
        .for_each(|(len, [before, after])| *len = len.saturating_add_signed(before + after));
    case.random("grad", dtype, shape)
}
