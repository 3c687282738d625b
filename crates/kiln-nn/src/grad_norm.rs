//! The norm of many tensors together.

use kiln_array::{Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, DType, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};
use kiln_tile::expr::NUMBERED;

/// The root of the sum of the squares of all elements of up to 32 float tensors, as an `f32` of rank 0. For more
/// tensors, take the norm of their norms.
///
/// Its error is that of a [`Reduce`], and only the result must fit an `f32`. NaN gives NaN, and no elements give 0.
#[derive(Clone, Debug)]
pub struct GradNorm(Vec<Tensor>);

impl GradNorm {
    /// That of `grads`.
    pub fn new<'a>(grads: impl IntoIterator<Item = &'a Tensor>) -> Self {
        Self(grads.into_iter().cloned().collect())
    }
}

impl Op for GradNorm {
    const NAME: &str = "grad_norm";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        NUMBERED.into_iter().zip(&self.0).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.limit(self.0.len(), NUMBERED.len(), || format!("a call with {} tensors", self.0.len()))?;
        self.inputs().into_iter().try_for_each(|(name, grad)| check.float(name, grad))?;
        Ok(Summary::new(
            Output::new(Vec::new(), DType::F32)?,
            self.0.iter().map(|grad| 2 * grad.numel()).sum(),
        ))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        let norms = launch.temporary(&[self.0.len()], DType::F32)?;
        for (at, grad) in self.0.iter().enumerate() {
            let norm = Reduce::new(Reduction::Norm, grad, 0..grad.rank() as isize);
            launch.run(&norm.dtype(DType::F32), &[&norms.slice(0, at..at + 1)?.reshape([])?])?;
        }
        launch.run(&Reduce::new(Reduction::Norm, norms, [0]), &[out]).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let values = self.0.iter().map(Tensor::to_f64).collect::<Result<Vec<_>>>()?;
        Ok(vec![values.iter().flatten().map(|value| value * value).sum::<f64>().sqrt()])
    }
}

impl Listed for GradNorm {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self(NUMBERED.into_iter().map_while(|name| args.optional_tensor(name)).collect()))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![Case::new().random("x0", dtype, [9, 5003]).random("x1", DType::F32, []).random("x2", dtype, [0])]
    }

    fn long_cases() -> Vec<Case> {
        vec![Case::new().random("x0", DType::F32, [1 << 20]).constant(&["x0"])]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        Case::new().random("x0", dtype, [32 * draw.size(1..=3)]).another("x1")
    }
}
