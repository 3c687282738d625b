//! The sum of two tensors.

use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Error, Fill, Listed, Op, OpLaunch, Output, Plan, Result,
    Tensor, broadcast_shapes,
};
use kiln_tile::{
    expr::{Binary, Formula, map},
    spread::Spread,
};

/// `a + b`, for numbers of one type whose shapes broadcast: the simplest [`Map`](crate::Map), with no
/// expression to build at each call.
///
/// Floats are rounded once, and NaN and infinity follow IEEE 754. Integers wrap.
#[derive(Clone, Debug)]
pub struct Add {
    a: Tensor,
    b: Tensor,
}

impl Add {
    /// The sum of `a` and `b`.
    pub fn new(a: &Tensor, b: &Tensor) -> Self {
        Self { a: a.clone(), b: b.clone() }
    }
}

impl Op for Add {
    const NAME: &str = "add";
    const IN_PLACE: &[&str] = &["a", "b"];
    const FULLY_DESCRIBED: bool = true;
    /// The result, and the bytes of the inputs.
    type Problem = (Output, usize);
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("a", &self.a), ("b", &self.b)]
    }

    fn problem(&self) -> Result<Self::Problem> {
        let Self { a, b } = self;
        Check(Self::NAME)
            .argument(a.dtype() != DType::Bool, || "`a` is bool, but must hold numbers".into())?;
        Check(Self::NAME).dtype("b", b, &[a.dtype()])?;
        let shape = broadcast_shapes(a.shape(), b.shape()).ok_or_else(|| {
            let reason = format!("shapes {:?} of `a` and {:?} of `b` do not broadcast", a.shape(), b.shape());
            Error::Shape { op: Self::NAME, reason }
        })?;
        Ok((Output::new(shape, a.dtype())?, a.bytes() + b.bytes()))
    }

    fn output((output, _): &Self::Problem) -> Output {
        output.clone()
    }

    fn plans((output, _): &Self::Problem, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(output.numel(), device)
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Self::Problem, _: &Spread, out: &Tensor) -> Result<()> {
        map(launch, &Formula::binary(Binary::Add, &self.a, &self.b), &[out], out.dtype().arithmetic())
    }

    fn cost((output, read): &Self::Problem) -> Cost {
        Cost { flops: output.numel(), bytes: read + output.bytes() }
    }

    fn reference(&self, (output, _): &Self::Problem) -> Result<Vec<f64>> {
        let [a, b] = [&self.a, &self.b].map(|input| input.broadcast_to(&output.shape)?.to_f64());
        Ok(a?.into_iter().zip(b?).map(|(a, b)| a + b).collect())
    }
}

impl Listed for Add {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { a: args.tensor("a")?, b: args.tensor("b")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        vec![
            Case::new().filled("a", DType::I32, [3, 5], Fill::Below(1 << 29)).filled(
                "b",
                DType::I32,
                [5],
                Fill::Below(1 << 29),
            ),
            case(dtype, &[], &[]),
            case(dtype, &[3, 0], &[1]),
            case(dtype, &[4, 1, 35], &[6, 35]),
            case(dtype, &[9, 5003], &[9, 1]),
            Case::new().filled("a", dtype, [4], Fill::Values(vec![nan, inf, inf, 1.0])).filled(
                "b",
                dtype,
                [4],
                Fill::Values(vec![1.0, 1.0, -inf, -inf]),
            ),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(0..=4);
        case(dtype, &draw.broadcastable(&shape), &draw.broadcastable(&shape))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        [[256, 512], [4096, 2048]].map(|shape| case(DType::F32, &shape, &shape)).into()
    }
}

fn case(dtype: DType, a: &[usize], b: &[usize]) -> Case {
    Case::new().random("a", dtype, a).random("b", dtype, b)
}
