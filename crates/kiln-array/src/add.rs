//! The sum of two tensors.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, Output, Plan, Result, Tensor,
};
use kiln_tile::{
    elementwise::{Binary, Pair, zip},
    spread::Spread,
};

/// `a + b`, for floats of one type whose shapes broadcast.
///
/// The sum is made in `f32` and rounded to that type. NaN and infinity follow IEEE 754.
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

#[cube]
impl Binary for Add {
    fn apply<N: Size>(a: Vector<f32, N>, b: Vector<f32, N>) -> Vector<f32, N> {
        a + b
    }
}

impl Op for Add {
    const NAME: &str = "add";
    const IN_PLACE: &[&str] = &["a", "b"];
    const FULLY_DESCRIBED: bool = true;
    type Problem = Pair;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("a", &self.a), ("b", &self.b)]
    }

    fn problem(&self) -> Result<Pair> {
        Pair::check(Self::NAME, ("a", &self.a), ("b", &self.b))
    }

    fn output(pair: &Pair) -> Output {
        pair.output.clone()
    }

    fn plans(pair: &Pair, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(pair.output.numel(), device)
    }

    fn launch(&self, launch: &mut Launch, _: &Pair, spread: &Spread, out: &Tensor) -> Result<()> {
        zip::<Self>(launch, *spread, [&self.a, &self.b], out)
    }

    fn cost(pair: &Pair) -> Cost {
        pair.cost(1)
    }

    fn reference(&self, pair: &Pair) -> Result<Vec<f64>> {
        pair.reference([&self.a, &self.b], |a, b| a + b)
    }
}

impl Listed for Add {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { a: args.tensor("a")?, b: args.tensor("b")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        vec![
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
        vec![case(DType::F32, &[4096, 2048], &[4096, 2048])]
    }
}

fn case(dtype: DType, a: &[usize], b: &[usize]) -> Case {
    Case::new().random("a", dtype, a).random("b", dtype, b)
}
