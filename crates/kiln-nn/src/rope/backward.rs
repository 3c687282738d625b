//! The gradient of a rotary position embedding.

use kiln_launch::{
    Args, Case, Check, DType, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor,
};

use super::{Rope, case};

/// The gradient `grad_x` of a [`Rope`] with no cache: `grad`, rotated back. Its error and its checks of positions
/// are those of the forward pass.
#[derive(Clone, Debug)]
pub struct RopeBackward {
    back: Rope,
    forward: Output,
}

impl Rope {
    /// Its gradient, given `grad` for its result. It does not read `x`.
    pub fn backward(self, grad: &Tensor) -> RopeBackward {
        RopeBackward {
            forward: Output::like(&self.x),
            back: Self { x: grad.clone(), direction: -1.0, ..self },
        }
    }
}

impl Op for RopeBackward {
    const NAME: &str = "rope_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        [("grad", &self.back.x)].into_iter().chain(Op::inputs(&self.back).split_off(1)).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        check.argument(self.back.cache.is_none(), || "the forward pass must have no `cache`".into())?;
        check.like("grad", &self.back.x, &self.forward)?;
        Ok(Summary::new(self.forward.clone(), Rope::cost(&self.back.problem()?).flops))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        launch.run(&self.back, &[out]).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.back.reference(&self.back.problem()?)
    }
}

impl Listed for RopeBackward {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Rope::from_args(args)?.backward(&args.tensor("grad")?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        vec![case([dtype, dtype, DType::I64], [2, 3, 11, 64], 12).attr("interleaved", true).another("grad")]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case([dtype, DType::F32, DType::I32], [2, 2, draw.size(1..=9), 64], 32).another("grad")
    }
}
