//! The GEMM on a GPU for very many rows against quantized weights, by way of a copy in floats. That is unpacked once, and not
//! for each row of tiles.

use kiln_launch::{Check, DType, Device, Launch, Plan, Result, Tensor, Variant};
use kiln_tile::spread::cube_grid;

use crate::{
    expand::expand,
    gemm::{Kernel, Operands, Precision, Problem, Rhs},
};

/// The most weights that are expanded: 1 GiB of them in `f32`.
const MAX_EXPANDED: usize = 1 << 28;

/// If it `rounds`, the copy has the type of A, for tensor cores.
pub(crate) fn plan(problem: &Problem, device: &Device, rounds: bool) -> Option<Plan<Kernel>> {
    let fits =
        problem.parts * problem.k * problem.n <= MAX_EXPANDED.min(device.max_buffer_bytes / size_of::<f32>());
    fits.then_some(Plan { variant: Kernel::Expanded { rounds }, grid: cube_grid(1), lanes: 1, scratch: 0 })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    rounds: bool,
    out: &Tensor,
) -> Result<()> {
    let Problem { parts, k, n, .. } = *problem;
    let rhs = launch.temporary(
        &[parts, k, n][usize::from(parts == 1)..],
        if rounds { out.dtype() } else { DType::F32 },
    )?;
    expand(launch, operands.rhs.tensor(), operands.rhs.format(), 0..k, &rhs)?;
    let operands = Operands { rhs: Rhs::Matrices(rhs), precision: Precision::Full, ..operands.clone() };
    let problem = operands.problem(problem.output.shape.clone(), 0)?;
    let mut plans = problem.plans(launch.device());
    plans.retain(|plan| {
        Kernel::is_proven(plan.variant.name(), launch.device()) && plan.variant.rounds() == rounds
    });
    Check("linear").argument(!plans.is_empty(), || "the expanded product has no plan".into())?;
    launch.replan(&plans[0])?;
    operands.launch(launch, &problem, &plans[0].variant, out)
}
