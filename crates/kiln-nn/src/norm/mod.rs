//! Layer and root-mean-square normalization.

mod backward;
mod batch;
mod group;
mod group_cpu;
mod kernels;
mod reference;

pub use backward::NormBackward;
pub use batch::{BatchNorm, BatchNormBackward};
pub use group::{GroupNorm, GroupNormBackward};
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Plan, Result, Tensor,
    launch,
};
use kiln_tile::{axis::Axis, row::Passes};
use reference::Host;

use crate::named;

/// `x / sqrt(mean(x^2) + eps) * weight + bias` along the last dimension. See [`Norm`].
pub type RmsNorm = Norm<false>;

/// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last dimension. See [`Norm`].
pub type LayerNorm = Norm<true>;

/// A [`LayerNorm`] if `CENTERED`, and else an [`RmsNorm`].
///
/// It is computed in `f32` and rounded once. Neither a large mean nor values whose squares overflow cost any
/// accuracy. `weight` and `bias` may have any float type. A row that holds NaN gives all NaN.
#[derive(Clone, Debug)]
pub struct Norm<const CENTERED: bool> {
    x: Tensor,
    residual: Option<Tensor>,
    weight: Option<Tensor>,
    bias: Option<Tensor>,
    eps: f32,
}

impl<const CENTERED: bool> Norm<CENTERED> {
    /// The rows of `x`, normalized.
    pub fn new(x: &Tensor, eps: f32) -> Self {
        Self { x: x.clone(), residual: None, weight: None, bias: None, eps }
    }

    /// Scales each row by `weight`, which has one value for each column.
    pub fn weight<'a>(self, weight: impl Into<Option<&'a Tensor>>) -> Self {
        Self { weight: weight.into().cloned(), ..self }
    }

    /// Then adds `bias`, which has one value for each column.
    pub fn bias<'a>(self, bias: impl Into<Option<&'a Tensor>>) -> Self {
        Self { bias: bias.into().cloned(), ..self }
    }

    /// Normalizes `x + residual`, and gives that as a second result, `sum`. Both have one shape and type.
    pub fn residual<'a>(self, residual: impl Into<Option<&'a Tensor>>) -> Self {
        Self { residual: residual.into().cloned(), ..self }
    }
}

/// Requires a weight and a bias to have `len` floats.
fn check_affine(check: Check, weight: &Option<Tensor>, bias: &Option<Tensor>, len: usize) -> Result<()> {
    named([], [("weight", weight), ("bias", bias)]).into_iter().try_for_each(|(name, tensor)| {
        check.float(name, tensor)?;
        check.has_shape(name, tensor, &[len])
    })
}

/// A checked [`Norm`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    axis: Axis,
    eps: f32,
    /// Whether it has a residual, a weight and a bias.
    given: [bool; 3],
}

impl Problem {
    fn host(&self, centered: bool) -> Host {
        Host { len: self.axis.width(), spread: 1, channels: self.axis.width(), centered, eps: self.eps }
    }
}

impl<const CENTERED: bool> Op for Norm<CENTERED> {
    const NAME: &str = if CENTERED { "layer_norm" } else { "rms_norm" };
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Passes;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        named(
            [("x", &self.x)],
            [("residual", &self.residual), ("weight", &self.weight), ("bias", &self.bias)],
        )
    }

    fn problem(&self) -> Result<Problem> {
        let check = Check(Self::NAME);
        check.dim(-1, self.x.shape())?;
        let axis = Axis::check(Self::NAME, &self.x, -1)?;
        self.residual.iter().try_for_each(|residual| check.like("residual", residual, &axis.input))?;
        check_affine(check, &self.weight, &self.bias, axis.width())?;
        check.not_negative("eps", self.eps)?;
        Ok(Problem {
            axis,
            eps: self.eps,
            given: [&self.residual, &self.weight, &self.bias].map(Option::is_some),
        })
    }

    fn output(Problem { axis, .. }: &Problem) -> Output {
        axis.input.clone()
    }

    fn further_outputs(problem: &Problem) -> Vec<(&'static str, Output)> {
        problem.given[0].then(|| ("sum", problem.axis.input.clone())).into_iter().collect()
    }

    fn plans(Problem { axis, .. }: &Problem, device: &Device) -> Vec<Plan<Passes>> {
        axis.passes(device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        Problem { axis, .. }: &Problem,
        passes: &Passes,
        out: &Tensor,
    ) -> Result<()> {
        let [weight, bias] = [&self.weight, &self.bias]
            .map(|tensor| tensor.as_ref().map(|tensor| launch.any_rows(tensor)).transpose());
        let residual = self.residual.as_ref().map(|residual| launch.rows(residual));
        let sum = launch.outputs().get(1).map(|sum| launch.rows_mut(sum)).transpose()?;
        // SAFETY: `weight` and `bias` are as long as the rows of the others, which have one shape.
        unsafe {
            launch!(
                launch,
                kernels::norm_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&self.x),
                residual.into(),
                weight?.into(),
                bias?.into(),
                launch.rows_mut(out)?,
                sum.into(),
                axis.rows(),
                self.eps,
                CENTERED,
                *passes,
                launch.elem(out)?
            );
        }
        Ok(())
    }

    fn cost(Problem { axis, given, .. }: &Problem) -> Cost {
        Cost { flops: 4 * axis.input.numel(), bytes: if given[0] { 4 } else { 2 } * axis.input.bytes() }
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let mut sum = self.x.to_f64()?;
        if let Some(residual) = &self.residual {
            sum.iter_mut().zip(residual.to_f64()?).for_each(|(sum, residual)| *sum += residual);
        }
        let mut results = problem.host(CENTERED).forward(sum.clone(), &self.weight, &self.bias)?;
        results.extend(self.residual.iter().flat_map(|_| &sum));
        Ok(results)
    }
}

impl<const CENTERED: bool> Listed for Norm<CENTERED> {
    const ALIASES: &[&str] = if CENTERED { &["add_layer_norm"] } else { &["add_rms_norm"] };

    fn from_args(args: &mut Args) -> Result<Self> {
        let residual = match args.optional_alias(Self::ALIASES)? {
            Some(_) => Some(args.tensor("residual")?),
            None => args.optional_tensor("residual"),
        };
        let [weight, bias] = ["weight", "bias"].map(|name| args.optional_tensor(name));
        Ok(Self { x: args.tensor("x")?, residual, weight, bias, eps: args.attr("eps")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let unweighted =
            |shape: [usize; 2], fill| Case::new().filled("x", dtype, shape, fill).attr("eps", 1e-5);
        vec![
            case(dtype, &[7, 1], dtype),
            case(dtype, &[40, 576], DType::BF16).another("residual"),
            case(dtype, &[7, 5003], dtype).random("bias", DType::F32, [5003]).another("residual"),
            unweighted([3, 2048], Fill::Uniform(1000.0)),
            unweighted([3, 64], Fill::Uniform(1e-4)),
            unweighted([1, 15], Fill::Values((0..15).map(|at| 100.0 + f64::from(at * at) / 1e4).collect())),
            unweighted([2, 2], Fill::Values(vec![0.0, 0.0, f64::NAN, 1.0])),
        ]
    }

    fn long_cases() -> Vec<Case> {
        vec![Case::new().random("x", DType::F32, [1, 1 << 20]).alternating(&["x"]).attr("eps", 1e-5)]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &draw.shape(1..=4), draw.pick(DType::FLOATS))
    }

    fn benchmarks(device: &Device) -> Vec<Case> {
        if device.is_large() {
            return [DType::BF16, DType::F32].map(|dtype| case(dtype, &[16384, 4096], dtype)).into();
        }
        let sized = |shape: [usize; 2]| case(DType::F32, &shape, DType::F32);
        vec![sized([256, 512]), sized([4096, 2048]), sized([4096, 2048]).another("residual")]
    }
}

fn case(dtype: DType, shape: &[usize], weight: DType) -> Case {
    let case = Case::new().random("x", dtype, shape).attr("eps", 1e-5);
    case.random("weight", weight, &shape[shape.len() - 1..])
}
