//! The gradients of an expression's tensors.

use kiln_launch::{
    Args, Case, Check, DType, Device, Draw, Fill, Launch, Layout, Listed, Op, OpLaunch, Output, Result,
    Steps, Summary, Tensor, Wanted, only,
};
use kiln_tile::expr::{Expr, Formula, MAX_TENSORS};

use crate::{Map, Reduce, Reduction};

/// The name of the gradient of each of an expression's tensors.
pub(crate) const GRADS: [&str; MAX_TENSORS] = [
    "grad_x0", "grad_x1", "grad_x2", "grad_x3", "grad_x4", "grad_x5", "grad_x6", "grad_x7", "grad_x8",
    "grad_x9", "grad_x10", "grad_x11",
];

/// The gradient of each float tensor of a [`Map`], with the shape and type of that tensor: `grad_x0` for the first to
/// appear in the expression, `grad_x1` for the second, and so on.
///
/// Each is one pass over the expression's [slope](Expr::slope_in), which is not stored. `grad` counts among the
/// expression's tensors. Positions and random numbers need every tensor to have the result's shape.
#[derive(Clone, Debug)]
pub struct MapBackward {
    map: Map,
    grad: Tensor,
    names: &'static [&'static str],
    wanted: Wanted,
}

impl Map {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> MapBackward {
        MapBackward { map: self, grad: grad.clone(), names: &GRADS, wanted: Wanted::default() }
    }
}

impl MapBackward {
    only!();

    fn floats(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        self.names
            .iter()
            .copied()
            .zip(self.map.formula.tensors())
            .filter(|(_, tensor)| tensor.dtype().is_float())
    }
}

/// Within another operator: queues the sums of `terms`, which have `shape`, over the dimensions along which `out` is
/// broadcast to that.
pub fn sum_to(launch: &mut Launch, terms: Expr, shape: &[usize], out: &Tensor) -> Result<()> {
    let out = &out.reshape([&vec![1; shape.len() - out.rank()], out.shape()].concat())?;
    let dims: Vec<_> =
        (0..shape.len()).filter(|&dim| out.shape()[dim] != shape[dim]).map(|dim| dim as isize).collect();
    if dims.is_empty() {
        return launch.run(&Map::like(terms, out), &[out]).map(drop);
    }
    launch.run(&Reduce::new(Reduction::Sum, terms, dims).keep_dims(true).dtype(out.dtype()), &[out]).map(drop)
}

/// On the host: the gradient of `tensor` through `expr`, given `grad` over `shape`.
pub fn reference_gradient(expr: &Expr, tensor: &Tensor, shape: &[usize], grad: &[f64]) -> Result<Vec<f64>> {
    let slopes = Formula::new([&expr.slope_in(tensor)]).reference(shape, &[], DType::F64)?;
    let (own, mut sums) = (Layout::contiguous(tensor.shape())?, vec![0.0; tensor.numel()]);
    let strides =
        own.strides().iter().zip(own.shape()).map(|(&stride, &len)| if len == 1 { 0 } else { stride });
    let strides: Vec<_> = std::iter::repeat_n(0, shape.len() - tensor.rank()).chain(strides).collect();
    for ((at, slope), grad) in Layout::new(shape, &strides, 0)?.positions().zip(slopes).zip(grad) {
        sums[at] += slope * grad;
    }
    Ok(sums)
}

impl Op for MapBackward {
    const NAME: &str = "map_backward";
    const ERROR_FLOOR: f64 = 0.1;
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.map.formula.inputs().chain([("grad", &self.grad)]).collect()
    }

    fn problem(&self) -> Result<Summary> {
        let (check, (output, _)) = (Check(Self::NAME), self.map.types()?);
        check
            .argument(output.dtype.is_float(), || format!("a result of {} has no gradient", output.dtype))?;
        check.like("grad", &self.grad, &output)?;
        let flops = 2 * self.map.formula.flops() * output.numel();
        self.wanted
            .summary(check, self.floats().map(|(name, tensor)| (name, Some(Output::like(tensor)), flops)))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        for (name, tensor) in self.floats() {
            if let Some(out) = launch.output(name) {
                sum_to(launch, self.map.expr.slope_in(tensor) * &self.grad, self.grad.shape(), &out)?;
            }
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let grad = self.grad.to_f64()?;
        let of = |(name, tensor)| {
            Ok((name, reference_gradient(&self.map.expr, tensor, self.grad.shape(), &grad)?))
        };
        Ok(self.wanted.keep(self.floats().map(of).collect::<Result<Vec<_>>>()?))
    }
}

impl Listed for MapBackward {
    const ALIASES: &[&str] = &[
        "add_backward",
        "sub_backward",
        "mul_backward",
        "div_backward",
        "pow_backward",
        "maximum_backward",
        "minimum_backward",
        "atan2_backward",
        "remainder_backward",
        "fmod_backward",
    ];

    fn from_args(args: &mut Args) -> Result<Self> {
        let (text, names): (String, &[_]) = match args.optional_alias(Self::ALIASES)? {
            Some(alias) => (format!("a b {}", alias.trim_end_matches("_backward")), &["grad_a", "grad_b"]),
            None => (args.attr("expr")?, &GRADS),
        };
        let map = Map::new(Expr::from_postfix(&text, args)?);
        Ok(Self { names, wanted: Wanted::from_args(args)?, ..map.backward(&args.tensor("grad")?) })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let pair = || {
            let a = Case::new().random("a", dtype, [4, 1, 35]);
            a.filled("b", dtype, [6, 35], Fill::Values(vec![0.5, -2.0, 0.25])).random(
                "grad",
                dtype,
                [4, 6, 35],
            )
        };
        let chain =
            pair().filled("n", DType::I32, [35], Fill::Below(3)).attr("expr", "a b mul n add tanh a mul");
        let functions =
            ["atan2_backward", "remainder_backward"].map(|function| pair().attr("function", function));
        [chain.clone(), chain.attr("only", ["grad_x1"])].into_iter().chain(functions).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(0..=3);
        let case = Case::new().random("a", dtype, &shape).another("grad");
        case.random("b", dtype, draw.broadcastable(&shape)).attr("function", "mul_backward")
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        let case = Case::new().random("a", DType::F32, [4096, 2048]).another("b").another("grad");
        vec![case.attr("function", "atan2_backward")]
    }
}
