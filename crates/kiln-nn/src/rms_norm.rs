//! Root-mean-square normalization.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, Output, Plan, Result, Tensor,
    View, launch,
};
use kiln_tile::{
    axis::Axis,
    math::{Fold, inverse_root_mean},
    row::{Passes, Row},
    team,
};

/// `x / sqrt(mean(x^2) + eps) * weight` along the last dimension.
///
/// It is computed in `f32` and rounded once, so the sum of squares must fit an `f32`. `weight` may
/// have any float type. A row that holds NaN gives all NaN.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    x: Tensor,
    weight: Option<Tensor>,
    eps: f32,
}

impl RmsNorm {
    /// The rows of `x`, normalized.
    pub fn new(x: &Tensor, eps: f32) -> Self {
        Self { x: x.clone(), weight: None, eps }
    }

    /// Scales each row by `weight`, which has one value for each column.
    pub fn weight<'a>(self, weight: impl Into<Option<&'a Tensor>>) -> Self {
        Self { weight: weight.into().cloned(), ..self }
    }
}

/// A checked [`RmsNorm`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    axis: Axis,
    eps: f32,
}

impl Op for RmsNorm {
    const NAME: &str = "rms_norm";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Passes;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        [("x", &self.x)].into_iter().chain(self.weight.iter().map(|weight| ("weight", weight))).collect()
    }

    fn problem(&self) -> Result<Problem> {
        let check = Check(Self::NAME);
        check.dim(-1, self.x.shape())?;
        let axis = Axis::check(Self::NAME, &self.x, -1)?;
        if let Some(weight) = &self.weight {
            check.float("weight", weight)?;
            check.has_shape("weight", weight, &[axis.width()])?;
        }
        check.not_negative("eps", self.eps)?;
        Ok(Problem { axis, eps: self.eps })
    }

    fn output(Problem { axis, .. }: &Problem) -> Output {
        axis.input.clone()
    }

    fn plans(Problem { axis, .. }: &Problem, device: &Device) -> Vec<Plan<Passes>> {
        axis.passes(device)
    }

    fn launch(
        &self,
        launch: &mut Launch,
        Problem { axis, .. }: &Problem,
        passes: &Passes,
        out: &Tensor,
    ) -> Result<()> {
        // SAFETY: `x` and `out` have one shape, and `weight` is as long as their rows.
        unsafe {
            launch!(
                launch,
                rms_norm_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&self.x),
                self.weight.as_ref().map(|weight| launch.rows(weight)).into(),
                launch.rows(out),
                axis.rows(),
                self.eps,
                *passes,
                [launch.elem(out)?, launch.elem(self.weight.as_ref().unwrap_or(out))?],
            );
        }
        Ok(())
    }

    fn cost(Problem { axis, .. }: &Problem) -> Cost {
        Cost { flops: 4 * axis.input.numel(), bytes: 2 * axis.input.bytes() }
    }

    fn reference(&self, Problem { axis, .. }: &Problem) -> Result<Vec<f64>> {
        let width = axis.width();
        let weight = self.weight.as_ref().map_or(Ok(vec![1.0; width]), Tensor::to_f64)?;
        let mut x = self.x.to_f64()?;
        for row in x.chunks_mut(width) {
            let mean = row.iter().map(|value| value * value).sum::<f64>() / width as f64;
            let root = (mean + f64::from(self.eps)).sqrt();
            row.iter_mut().zip(&weight).for_each(|(value, weight)| *value *= weight / root);
        }
        Ok(x)
    }
}

impl Listed for RmsNorm {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { x: args.tensor("x")?, weight: args.optional_tensor("weight"), eps: args.attr("eps")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let unweighted =
            |shape: [usize; 2], fill| Case::new().filled("x", dtype, shape, fill).attr("eps", 1e-5);
        vec![
            case(dtype, &[7, 1], dtype),
            case(dtype, &[40, 576], DType::BF16),
            case(dtype, &[7, 5003], dtype),
            unweighted([3, 2048], Fill::Uniform(1000.0)),
            unweighted([3, 64], Fill::Uniform(1e-4)),
            unweighted([2, 2], Fill::Values(vec![0.0, 0.0, f64::NAN, 1.0])),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &draw.shape(1..=4), draw.pick(DType::FLOATS))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            return [DType::BF16, DType::F32].map(|dtype| case(dtype, &[16384, 4096], dtype)).into();
        }
        vec![case(DType::F32, &[4096, 2048], DType::F32)]
    }
}

fn case(dtype: DType, shape: &[usize], weight: DType) -> Case {
    let case = Case::new().random("x", dtype, shape).attr("eps", 1e-5);
    case.random("weight", weight, &shape[shape.len() - 1..])
}

/// A team takes a row: one pass for the sum of squares, and one to scale it.
#[cube(launch_unchecked, address_type = "dynamic")]
fn rms_norm_kernel<E: Numeric, W: Numeric, N: Size>(
    x: &View<E>,
    weight: &ComptimeOption<View<W>>,
    out: &mut View<E>,
    count: usize,
    eps: f32,
    #[comptime] passes: Passes,
    #[define(E, W)] _elems: [ElemType; 2],
) {
    let team = comptime!(passes.team);
    let held = comptime!(passes.held.is_some());
    let rows = team::rows(count, team);
    for number in range_stepped(rows.start, rows.end, rows.step) {
        let (row, to) = (Row::<N>::new::<E>(x, number, 0.0f32, passes), out.start(number));
        let mut squares = Vector::<f32, N>::new(0.0f32);
        #[unroll(held)]
        for index in 0..row.count() {
            let values = row.get::<E>(x, index);
            squares = fma(values, values, squares);
        }
        let scale = Vector::new(inverse_root_mean(row.reduce(squares, Fold::Sum), x.len, eps));
        #[unroll(held)]
        for index in 0..row.count() {
            if row.has(index) {
                let mut values = row.get::<E>(x, index) * scale;
                #[comptime]
                if let ComptimeOption::Some(weight) = weight {
                    values *= weight.load::<N>(weight.start(0usize), row.col(index));
                }
                out.store::<f32, N>(to, row.col(index), values);
            }
        }
    }
}
