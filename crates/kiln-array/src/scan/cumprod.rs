//! Running products.

use kiln_launch::{
    Args, Case, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};
use kiln_tile::{
    axis::Axis,
    expr::{Expr, Formula},
};

use super::{LinearScanBackward, kernels::Recurrence};
use crate::Map;

/// The running products of `x` along `dim`. Those of integers and bools are i64, and wrap.
///
/// Floats are multiplied in `f32` or `f64`, which may round once for each factor. A product overflows or underflows only if
/// it or an earlier one is out of range.
#[derive(Clone, Debug)]
pub struct Cumprod {
    x: Tensor,
    dim: isize,
}

impl Cumprod {
    /// The running products of `x` along `dim`.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim }
    }

    /// Its gradient `grad_x`, given `grad` for its result. It divides by nothing, so `x` may have zeros.
    pub fn backward(self, grad: &Tensor) -> LinearScanBackward {
        LinearScanBackward::of_product(&self.x, self.dim, grad)
    }
}

impl Op for Cumprod {
    const NAME: &str = "cumprod";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Summary;
    type Variant = Steps;

    kiln_launch::inputs!(x);

    fn problem(&self) -> Result<Summary> {
        Axis::of(Self::NAME, &self.x, self.dim)?;
        let dtype = if self.x.dtype().is_float() { self.x.dtype() } else { DType::I64 };
        Ok(Summary::new(Output { dtype, ..Output::like(&self.x) }, self.x.numel()).options(self.dim))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let (Axis { input, dim }, arithmetic) =
            (Axis::of(Self::NAME, &self.x, self.dim)?, out.dtype().arithmetic());
        let (one, formula) = (
            launch.run(&Map::new(1).dtype(arithmetic), &[])?,
            Formula::new(&[Expr::from(&self.x), 0.into()]),
        );
        let product = Recurrence {
            formula: &formula,
            initial: Some(&one),
            dim,
            is_reversed: false,
            is_product: true,
            arithmetic,
        };
        product.launch(launch, &out.reshape(input.shape)?)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let mut x = self.x.to_f64()?;
        for line in Axis::of(Self::NAME, &self.x, self.dim)?.positions() {
            line.into_iter().fold((1.0, 1i64), |(float, whole), at| {
                let (float, whole) = (float * x[at], whole.wrapping_mul(x[at] as i64));
                x[at] = if self.x.dtype().is_float() { float } else { whole as f64 };
                (float, whole)
            });
        }
        Ok(x)
    }
}

impl Listed for Cumprod {
    const MODERATE: &[&str] = &["x"];

    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self::new(&args.tensor("x")?, args.attr("dim")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let mut cases = vec![
            near_one(dtype, &[9, 300], 1),
            near_one(dtype, &[150, 70], 0),
            near_one(dtype, &[5, 53, 37], 2),
            case(dtype, &[5], Fill::Values(vec![2.0, f64::INFINITY, -1.0, 0.0, 2.0]), 0),
            case(dtype, &[], Fill::Below(3), 0),
        ];
        if dtype == DType::F32 {
            // The factors of a chunk are out of range together, and no result is.
            let swings = [vec![1e-30], vec![1.0; 99], vec![1e30; 2], vec![1.0; 1000]].concat();
            cases.push(case(dtype, &[swings.len()], Fill::Values(swings), 0));
            cases.push(case(DType::I32, &[3000], Fill::Values(vec![3.0, -1.0, 7.0]), 0));
        }
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=3);
        case(dtype, &shape, Fill::Uniform(1.0), draw.size(0..=shape.len() - 1))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        [1, 0].map(|dim| near_one(DType::F32, &[4096, 2048], dim)).into()
    }
}

/// Factors whose products stay near 1.
pub(super) fn near_one(dtype: DType, shape: &[usize], dim: usize) -> Case {
    case(
        dtype,
        shape,
        Fill::Values(vec![1.25, -0.875, 0.8, 1.0, 8.0 / 7.0, 0.5, 2.0, 1.0, -1.0, 1.5, 2.0 / 3.0]),
        dim,
    )
}

fn case(dtype: DType, shape: &[usize], fill: Fill, dim: usize) -> Case {
    Case::new().filled("x", dtype, shape, fill).attr("dim", dim)
}
