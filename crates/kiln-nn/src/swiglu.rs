//! The gate of a Llama-style feed-forward layer.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Cost, DType, Device, Draw, Fill, Launch, Listed, Op, Output, Plan, Result, Tensor,
};
use kiln_tile::{
    activation::{Activation, activate},
    elementwise::{Binary, Pair, zip},
    spread::Spread,
};

/// `silu(gate) * up`, for floats of one type whose shapes broadcast.
///
/// It is computed in `f32` and rounded once. NaN gives NaN.
#[derive(Clone, Debug)]
pub struct SwiGlu {
    gate: Tensor,
    up: Tensor,
}

impl SwiGlu {
    /// `up`, gated by `gate`.
    pub fn new(gate: &Tensor, up: &Tensor) -> Self {
        Self { gate: gate.clone(), up: up.clone() }
    }
}

#[cube]
impl Binary for SwiGlu {
    fn apply<N: Size>(gate: Vector<f32, N>, up: Vector<f32, N>) -> Vector<f32, N> {
        activate::<N>(gate, Activation::Silu) * up
    }
}

impl Op for SwiGlu {
    const NAME: &str = "swiglu";
    const IN_PLACE: &[&str] = &["gate", "up"];
    const FULLY_DESCRIBED: bool = true;
    type Problem = Pair;
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("gate", &self.gate), ("up", &self.up)]
    }

    fn problem(&self) -> Result<Pair> {
        Pair::check(Self::NAME, ("gate", &self.gate), ("up", &self.up))
    }

    fn output(pair: &Pair) -> Output {
        pair.output.clone()
    }

    fn plans(pair: &Pair, device: &Device) -> Vec<Plan<Spread>> {
        Spread::plans(pair.output.numel(), device)
    }

    fn launch(&self, launch: &mut Launch, _: &Pair, spread: &Spread, out: &Tensor) -> Result<()> {
        zip::<Self>(launch, *spread, [&self.gate, &self.up], out)
    }

    fn cost(pair: &Pair) -> Cost {
        pair.cost(4)
    }

    fn reference(&self, pair: &Pair) -> Result<Vec<f64>> {
        pair.reference([&self.gate, &self.up], |gate, up| Activation::Silu.reference(gate) * up)
    }
}

impl Listed for SwiGlu {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self { gate: args.tensor("gate")?, up: args.tensor("up")? })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let extremes = vec![f64::NAN, -1000.0, -100.0, 0.0, 100.0, 1000.0, f64::INFINITY];
        vec![
            case(dtype, &[40, 515], &[40, 515]),
            Case::new().filled("gate", dtype, [7], Fill::Values(extremes)).random("up", dtype, []),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(0..=3);
        case(dtype, &shape, &draw.broadcastable(&shape))
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![case(DType::F32, &[4096, 2048], &[4096, 2048])]
    }
}

fn case(dtype: DType, gate: &[usize], up: &[usize]) -> Case {
    Case::new().filled("gate", dtype, gate, Fill::Uniform(8.0)).random("up", dtype, up)
}
