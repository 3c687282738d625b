//! The CPU's product for a few rows, whose time is that of reading the right operand.
//!
//! Nothing is packed. A core takes a run of panels, each one vector of columns wide, and keeps a
//! panel's sums in registers while it reads down the depth. With packed weights its whole share is
//! one unbroken stream, which the hardware prefetches.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Tensor, View, launch};
use kiln_tile::{
    math::blocks,
    registers::zeros,
    spread::{Spread, core_grid, share},
};

use super::{Kernel, Operands, Order, Problem, cores::panel_start, epilogue::Epilogue};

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
            launch.rows(&operands.left).scalar(),
            launch.matrices(operands.right.tensor()),
            operands.epilogue(|tensor| launch.rows(tensor))?,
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

#[cube(launch_unchecked)]
fn stream_kernel<E: Numeric, W: Numeric, B: Numeric, N: Size>(
    left: &View<E>,
    right: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut View<E>,
    batch: usize,
    m: usize,
    #[comptime] group: usize,
    #[comptime] in_panels: bool,
    #[define(E, W, B)] _elems: [ElemType; 3],
) {
    let lanes = N::value();
    let (groups, panels) = (blocks(m, group), blocks(out.len, lanes));
    let tasks = share(batch * panels * groups, Spread::Cores);
    for task in tasks.start..tasks.end {
        let matrix = task / (panels * groups);
        let col = task / groups % panels * lanes;
        let top = task % groups * group;
        let (first_row, rows) = (matrix * m + top, min(group, m - top));
        let starts = row_starts::<E>(left, first_row, rows, group);
        let (panel, panel_col) = panel_start::<W, N>(right, matrix, col, in_panels);
        let mut sums = zeros::<N>(group);
        for k in 0..left.len {
            let values = right.load::<N>(panel + k * right.pitch, panel_col);
            #[unroll]
            for row in 0..group {
                sums[row] = fma(Vector::new(left.get::<f32>(starts[row], k)), values, sums[row]);
            }
        }
        for row in 0..rows {
            epilogue.store::<N>(out, first_row + row, col, sums[row]);
        }
    }
}

/// Where each of `rows` rows starts. The last one repeats to fill the group.
#[cube]
pub(super) fn row_starts<E: Numeric>(
    left: &View<E>,
    first_row: usize,
    rows: usize,
    #[comptime] group: usize,
) -> Array<usize> {
    let mut starts = Array::<usize>::new(group);
    #[unroll]
    for row in 0..group {
        starts[row] = left.start(first_row + min(row.runtime(), rows - 1));
    }
    starts
}
