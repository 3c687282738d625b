//! The gradients of the functions of one value.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Listed, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor,
};
use kiln_tile::expr::{Expr, Unary};

use crate::Map;

/// The gradient of `x` through `function`, given `grad` for its result: [`Expr::backward`] by itself.
///
/// It is computed from `x` in `f32` or `f64`, and rounded once. NaN in `x` gives NaN, unless the slope is constant between steps.
#[derive(Clone, Debug)]
pub struct UnaryBackward {
    function: Unary,
    x: Tensor,
    grad: Tensor,
}

impl UnaryBackward {
    /// `grad` has the shape and type of `x`.
    pub fn new(function: Unary, x: &Tensor, grad: &Tensor) -> Self {
        Self { function, x: x.clone(), grad: grad.clone() }
    }
}

impl Op for UnaryBackward {
    const NAME: &str = "unary_backward";
    const OUTPUT: &str = "grad_x";
    const ERROR_FLOOR: f64 = 0.1;
    const IN_PLACE: &[&str] = &["x", "grad"];
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x), ("grad", &self.grad)]
    }

    fn problem(&self) -> Result<Summary> {
        Check(Self::NAME).dtype("x", &self.x, &[DType::FLOATS, &[DType::F64]].concat())?;
        Check(Self::NAME).like("grad", &self.grad, &Output::like(&self.x))?;
        Ok(Summary::new(Output::like(&self.x), 2 * self.x.numel()))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, out: &Tensor) -> Result<()> {
        launch.run(&Map::new(Expr::from(&self.x).backward(self.function, &self.grad)), &[out]).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let pairs = self.x.to_f64()?.into_iter().zip(self.grad.to_f64()?);
        Ok(pairs.map(|(x, grad)| grad * self.function.reference_slope(x)).collect())
    }
}

impl Listed for UnaryBackward {
    const ALIASES: &[&str] = Unary::BACKWARD_NAMES.split_at(Unary::OF_FLOATS.len()).0;

    fn from_args(args: &mut Args) -> Result<Self> {
        let name: String = args.attr("function")?;
        let function = serde_json::from_value(name.trim_end_matches("_backward").into());
        let function = function
            .map_err(|error| kiln_launch::Error::Argument { op: Self::NAME, reason: error.to_string() })?;
        Ok(Self { function, x: args.tensor("x")?, grad: args.tensor("grad")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let functions = if dtype == DType::F32 { Unary::OF_FLOATS } else { &[Unary::Gelu] };
        let fill = |function: Unary| match [-2.0, 2.0].map(|x| function.reference(x).is_nan()) {
            [true, true] => Fill::Uniform(0.99),
            [true, false] => Fill::Values((21..=230).map(|at| f64::from(at) / 20.0).collect()),
            _ => Fill::Uniform(6.0),
        };
        let one = |&function: &Unary| {
            Case::new()
                .filled("x", dtype, [3, 70], fill(function))
                .another("grad")
                .attr("function", function.name())
        };
        functions.iter().map(one).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        Case::new().random("x", dtype, draw.shape(0..=2)).another("grad").attr("function", "relu")
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![
            Case::new()
                .random("x", DType::F32, [4096, 2048])
                .another("grad")
                .attr("function", "gelu_backward"),
        ]
    }
}
