//! The gradients of a layer or root-mean-square norm.

use kiln_array::{Reduce, Reduction};
use kiln_launch::{
    Args, Case, Check, DType, Device, DeviceKind, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, Wanted, launch, only,
};

use super::{Norm, case, kernels::norm_backward_kernel};

/// The runs of rows that keep a CPU, and a GPU, busy.
const RUNS: [usize; 2] = [64, 1024];

/// The most rows in a run, so that its sums stay accurate.
const LONGEST_RUN: usize = 128;

/// The gradients `grad_x` and, where the [`Norm`] has those, `grad_weight` and `grad_bias`, each with the type of
/// its tensor. They are computed from `x` in `f32`, and rounded once. With no rows, the last two are zeros.
///
/// The norm must have no residual: take that of its `sum`, whose gradient is that of both terms.
#[derive(Clone, Debug)]
pub struct NormBackward<const CENTERED: bool> {
    norm: Norm<CENTERED>,
    grad: Tensor,
    wanted: Wanted,
}

impl<const CENTERED: bool> Norm<CENTERED> {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> NormBackward<CENTERED> {
        NormBackward { norm: self, grad: grad.clone(), wanted: Wanted::default() }
    }
}

impl<const CENTERED: bool> NormBackward<CENTERED> {
    only!();
}

/// The results of any norm's backward pass.
pub(super) fn summary(
    check: Check,
    wanted: &Wanted,
    x: &Tensor,
    weight: &Option<Tensor>,
    bias: &Option<Tensor>,
) -> Result<Summary> {
    let [weight, bias] = [weight, bias].map(|own| own.as_ref().map(Output::like));
    wanted.summary(
        check,
        [
            ("grad_x", Some(Output::like(x)), 12 * x.numel()),
            ("grad_weight", weight, 0),
            ("grad_bias", bias, 0),
        ],
    )
}

impl<const CENTERED: bool> Op for NormBackward<CENTERED> {
    const NAME: &str = if CENTERED { "layer_norm_backward" } else { "rms_norm_backward" };
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        Op::inputs(&self.norm).into_iter().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, Norm { x, residual, weight, bias, .. }) = (Check(Self::NAME), &self.norm);
        check.argument(residual.is_none(), || {
            "the norm must have no residual; take that of its `sum`".into()
        })?;
        check.like("grad", &self.grad, &self.norm.problem()?.axis.input)?;
        summary(check, &self.wanted, x, weight, bias)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = ["grad_weight", "grad_bias"].map(|name| launch.output(name));
        let (Norm { x, weight, eps, .. }, axis) = (&self.norm, self.norm.problem()?.axis);
        let each = axis
            .rows()
            .div_ceil(RUNS[usize::from(matches!(launch.device().kind, DeviceKind::Gpu(_)))])
            .clamp(1, LONGEST_RUN);
        let runs = axis.rows().div_ceil(each);
        let [weight_sums, bias_sums] = outs.each_ref().map(|given| {
            given.as_ref().map(|_| launch.temporary(&[runs, axis.width()], DType::F32)).transpose()
        });
        let sums = [weight_sums?, bias_sums?];
        if x.numel() > 0 {
            let grad_x =
                launch.output("grad_x").map_or_else(|| launch.temporary(x.shape(), x.dtype()), Ok)?;
            let passes = axis.replan(launch)?;
            let weight = weight.as_ref().map(|weight| launch.any_rows(weight)).transpose()?;
            let (x, grad, out) = (launch.rows(x), launch.rows(&self.grad), launch.rows_mut(&grad_x)?);
            let [weight_sums, bias_sums] =
                sums.each_ref().map(|sums| sums.as_ref().map(|sums| launch.rows_mut(sums)).transpose());
            // SAFETY: all rows are as long as `weight`, and the sums have one for each run.
            unsafe {
                launch!(
                    launch,
                    norm_backward_kernel::launch_unchecked,
                    launch.lanes(),
                    x,
                    None.into(),
                    weight.into(),
                    grad,
                    out,
                    weight_sums?.into(),
                    bias_sums?.into(),
                    axis.rows(),
                    each,
                    *eps,
                    CENTERED,
                    passes,
                    launch.elem(&self.grad)?
                );
            }
        }
        let total = |(sums, out): (&Tensor, &Tensor)| {
            launch.run(&Reduce::new(Reduction::Sum, sums, [0]).dtype(out.dtype()), &[out]).map(drop)
        };
        sums.iter().flatten().zip(outs.iter().flatten()).try_for_each(total)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        self.norm.problem()?.host(CENTERED).backward(
            &self.wanted,
            &self.norm.x,
            &self.grad,
            &self.norm.weight,
            &self.norm.bias,
        )
    }
}

impl<const CENTERED: bool> Listed for NormBackward<CENTERED> {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self {
            wanted: Wanted::from_args(args)?,
            ..Norm::from_args(args)?.backward(&args.tensor("grad")?)
        })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let plain = Case::new().random("x", dtype, [70]).attr("eps", 1e-5);
        let cases = [
            case(dtype, &[3, 7, 5003], dtype).random("bias", DType::F32, [5003]),
            case(dtype, &[0, 8], dtype),
            case(dtype, &[1101, 32], dtype),
            plain,
            case(dtype, &[9, 32], dtype).random("bias", dtype, [32]).attr("only", ["grad_bias"]),
        ];
        cases.map(|case| case.another("grad")).into()
    }

    fn long_cases() -> Vec<Case> {
        let tall = case(DType::F32, &[100_003, 3], DType::F32).random("bias", DType::F32, [3]);
        Norm::<CENTERED>::long_cases()
            .into_iter()
            .chain([tall])
            .map(|case| case.another("grad").constant(&["grad"]))
            .collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, &[draw.size(1..=9), 32 * draw.size(1..=3)], dtype).another("grad")
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[4096, 2048], DType::F32).another("grad")]
    }
}
