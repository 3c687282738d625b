//! The GEMM with quantized weights on a GPU.
//!
//! For a few rows, a cube takes a panel and reads it once. A unit has one of its columns and every sixteenth group,
//! and the accumulators meet in shared memory. For many rows, the weight is first expanded to `f32` in scratch memory.

use cubecl::prelude::*;
use kiln_launch::{Check, DType, Device, Launch, Plan, Result, Tensor, Variant, View, ViewMut, launch};
use kiln_tile::{
    spread::{CUBE_UNITS, cube_grid},
    sum::{Carries, PLAIN_TERMS},
    team::Team,
};

use crate::gemm::{
    Kernel, Operands, Order, Precision, Problem, Rhs, epilogue::Epilogue, prologue::Prologue,
    row_group::Group as Chosen,
};
use crate::{
    embedding::copy_rows,
    quantized::{GROUP, QUADS, decode::Group},
    weight::GPU_PANEL,
};

/// The most weights that are expanded: 1 GiB of them.
const MAX_EXPANDED: usize = 1 << 28;

/// The units that share a column.
const SPLITS: usize = CUBE_UNITS / GPU_PANEL;

pub(crate) fn plan(problem: &Problem) -> Plan<Kernel> {
    let tasks = problem.n.div_ceil(GPU_PANEL) * problem.m.div_ceil(problem.row_group());
    Plan { variant: Kernel::PanelCubes, grid: cube_grid(tasks), lanes: 4, scratch: 0 }
}

pub(crate) fn expanded_plan(problem: &Problem, device: &Device) -> Option<Plan<Kernel>> {
    let fits =
        problem.parts * problem.k * problem.n <= MAX_EXPANDED.min(device.max_buffer_bytes / size_of::<f32>());
    fits.then_some(Plan { variant: Kernel::Expanded, grid: cube_grid(1), lanes: 1, scratch: 0 })
}

pub(crate) fn launch_expanded(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    let Problem { parts, k, n, .. } = *problem;
    let columns = launch.temporary(&[k, parts * n], DType::F32)?;
    copy_rows(launch, &operands.rhs, None, &columns.transpose(0, 1)?)?;
    let rhs = if parts == 1 { columns } else { columns.reshape([k, parts, n])?.transpose(0, 1)? };
    let operands = Operands { rhs: Rhs::Matrices(rhs), precision: Precision::Full, ..operands.clone() };
    let problem = operands.problem(problem.output.shape.clone(), 0)?;
    let mut plans = problem.plans(launch.device());
    plans.retain(|plan| Kernel::is_proven(plan.variant.name(), launch.device()));
    Check("linear").argument(!plans.is_empty(), || "the expanded product has no plan".into())?;
    launch.replan(&plans[0])?;
    operands.launch(launch, &problem, &plans[0].variant, out)
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m` and tests columns.
    unsafe {
        launch!(
            launch,
            panel_kernel::launch_unchecked,
            launch.rows(&operands.lhs),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(operands.rhs.tensor()).scalar(),
            operands.epilogue(launch, 1)?,
            launch.rows_mut(out)?.scalar(),
            problem.m,
            problem.row_group(),
            problem.k > PLAIN_TERMS * SPLITS,
            problem.order,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn panel_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    rhs: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    m: usize,
    #[comptime] height: usize,
    #[comptime] long: bool,
    #[comptime] order: Order,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let parts = comptime!(epilogue.parts);
    let (unit, bands) = (UNIT_POS as usize, m.div_ceil(height));
    let (lane, share) = (unit % GPU_PANEL, unit / GPU_PANEL);
    let mut partial = Shared::<[f32]>::new_slice(comptime!(parts * height * CUBE_UNITS));
    let mut chosen = Chosen::new(height);
    for task in range_stepped(CUBE_POS, out.len.div_ceil(GPU_PANEL) * bands, CUBE_COUNT) {
        let (panel, first_row) = (task / bands, task % bands * height);
        let rows = min(height, m - first_row);
        chosen.choose::<E, G, Const<4>>(lhs, prologue, first_row, rows, Team::Cube);
        for part in 0..parts {
            let top = rhs.start(panel * parts + part);
            let mut acc = kiln_tile::sum::accumulators(height);
            let mut carries = Carries::<Const<1>>::new(height, long);
            for index in range_stepped(share, lhs.len / GROUP, SPLITS) {
                let group =
                    Group::<Const<1>>::read::<W>(rhs, top, lane, index, comptime!(order.format().unwrap()));
                for quad in 0..QUADS {
                    let (numbers, col) = (group.quad::<W>(rhs, quad), index * GROUP + 4 * quad);
                    let mut weights = Vector::<f32, Const<4>>::empty();
                    #[unroll]
                    for byte in 0..4usize {
                        weights.insert(byte, group.weight(numbers, quad, byte).extract(0usize));
                    }
                    let weighed = prologue.weigh::<Const<4>>(weights, col);
                    #[unroll]
                    for row in 0..height {
                        let values = lhs.load::<Const<4>>(chosen.starts[row], col);
                        #[unroll]
                        for byte in 0..4usize {
                            acc[row] = fma(values.extract(byte), weighed.extract(byte), acc[row]);
                        }
                    }
                }
                carries.count::<f32>(&mut acc, GROUP);
            }
            carries.finish::<f32>(&mut acc);
            #[unroll]
            for row in 0..height {
                partial[(part * height + row) * CUBE_UNITS + unit] = acc[row];
            }
        }
        sync_cube();
        // A share finishes the row of its number.
        if share < rows && panel * GPU_PANEL + lane < out.len {
            let mut first = 0.0f32;
            let mut last = 0.0f32;
            for other in range_stepped(lane, CUBE_UNITS, GPU_PANEL) {
                first += partial[share * CUBE_UNITS + other];
                last += partial[((parts - 1) * height + share) * CUBE_UNITS + other];
            }
            let scale = chosen.scales[share];
            let (row, col) = (first_row + share, panel * GPU_PANEL + lane);
            epilogue.store::<Const<1>>(out, row, col, Vector::new(first * scale), Vector::new(last * scale));
        }
        sync_cube();
    }
}
