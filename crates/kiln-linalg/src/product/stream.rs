//! The CPU's product for a few rows, whose time is that of reading the right operand.
//!
//! Nothing is packed. A core takes a run of panels, each one vector of columns wide, and keeps a
//! panel's sums in registers while it reads down the depth. With packed weights its whole share is
//! one unbroken stream, which the hardware prefetches.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    registers::zeros,
    spread::{Spread, core_grid, share},
    team::Team,
};

use super::{
    Kernel, Operands, Order, Problem, cores::panel_start, epilogue::Epilogue, group::Group,
    prologue::Prologue,
};

pub(super) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    Plan { variant: Kernel::Stream, grid: core_grid(cpu.cores, problem.work()), lanes, scratch: 0 }
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m`.
    unsafe {
        launch!(
            launch,
            stream_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&operands.left),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(operands.right.tensor()),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows(out),
            problem.batch,
            problem.m,
            problem.row_group(),
            problem.order == Order::Panels,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn stream_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    left: &View<E>,
    prologue: &Prologue<G>,
    right: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut View<E>,
    batch: usize,
    m: usize,
    #[comptime] group: usize,
    #[comptime] in_panels: bool,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let (groups, panels) = (m.div_ceil(group), out.len.div_ceil(lanes));
    let tasks = share(batch * panels * groups, Spread::Cores);
    let mut chosen = Group::new(group);
    let mut finished = zeros::<N>(comptime!(parts * group));
    for task in tasks.start..tasks.end {
        let (matrix, panel) = (task / (panels * groups), task / groups % panels);
        let top = task % groups * group;
        let (first_row, rows) = (matrix * m + top, min(group, m - top));
        if task == tasks.start || groups > 1 || panel == 0 {
            chosen.choose::<E, G, N>(left, prologue, first_row, rows, Team::Core);
        }
        for part in 0..parts {
            let (start, col) = panel_start::<W, N>(right, matrix, panel * parts + part, parts, in_panels);
            let sums = multiply::<E, G, W, N>(left, prologue, &chosen, right, start, col, group);
            #[unroll]
            for row in 0..group {
                finished[part * group + row] = sums[row];
            }
        }
        for row in 0..rows {
            let scale = Vector::new(chosen.scales[row]);
            let (first, last) = (finished[row] * scale, finished[(parts - 1) * group + row] * scale);
            epilogue.store::<N>(out, first_row + row, panel * lanes, first, last);
        }
    }
}

/// The product of the `chosen` rows with the panel whose top is at (`start`, `col`).
#[cube]
fn multiply<E: Numeric, G: Numeric, W: Numeric, N: Size>(
    left: &View<E>,
    prologue: &Prologue<G>,
    chosen: &Group,
    right: &View<W>,
    start: usize,
    col: usize,
    #[comptime] group: usize,
) -> Array<Vector<f32, N>> {
    let lanes = N::value();
    let mut factors = Array::<f32>::new(comptime!(group * lanes));
    let mut sums = zeros::<N>(group);
    for first in range_stepped(0, left.len, lanes) {
        // The fewer instructions a step takes, the more loads are in flight. So the left operand is
        // widened and weighed a vector at a time, out here.
        #[unroll]
        for row in 0..group {
            let values = prologue.weigh::<N>(left.load::<N>(chosen.starts[row], first), first);
            #[unroll]
            for lane in 0..lanes {
                factors[comptime!(row * lanes + lane)] = values.extract(lane);
            }
        }
        for k in 0..min(lanes, left.len - first) {
            let values = right.load::<N>(start + (first + k) * right.pitch, col);
            #[unroll]
            for row in 0..group {
                sums[row] = fma(Vector::new(factors[row * lanes + k]), values, sums[row]);
            }
        }
    }
    sums
}
