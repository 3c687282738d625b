//! The CPU's GEMM for a few rows against a B that is contiguous along K, as an unpacked weight is.
//!
//! A core takes one column for a group of rows. It reads the column once, in vectors along K, and adds up their lanes at the end.

use cubecl::prelude::*;
use kiln_launch::{Device, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{Fold, fold_lanes},
    registers::zeros,
    spread::{Spread, share},
    sum::{Carries, PLAIN_TERMS},
    team::Team,
};

use super::packing::prefetch_for;
use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue};

/// How far ahead a processor prefetches the columns, in bytes.
const LEAD: usize = 4096;

pub(crate) fn plans(problem: &Problem, device: &Device) -> impl Iterator<Item = Plan<Kernel>> {
    let tasks = problem.batch * problem.n * problem.m.div_ceil(problem.row_group());
    let lanes = device.lanes_of(problem.rhs);
    Team::plans(tasks, problem.k, device)
        .into_iter()
        .map(move |plan| Plan { lanes, ..plan.map(Kernel::Dots) })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m`. Panels have
    // no plan with this kernel.
    unsafe {
        launch!(
            launch,
            dots_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&operands.lhs),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(&operands.rhs.tensor().transpose(-1, -2)?),
            operands.epilogue(launch, 1)?,
            launch.rows_mut(out)?.scalar(),
            problem.batch,
            problem.m,
            problem.row_group(),
            problem.k > PLAIN_TERMS * launch.lanes(),
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn dots_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    columns: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    batch: usize,
    m: usize,
    #[comptime] group: usize,
    #[comptime] long: bool,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let (routing, groups) = (&epilogue.routing, m.div_ceil(group));
    let tasks = share(routing.batch(batch) * out.len * groups, Spread::Cores);
    let parts = comptime!(epilogue.parts);
    let mut finished = Array::<f32>::new(comptime!(parts * group));
    let (mut starts, mut scales) = (Array::<usize>::new(group), Array::<f32>::new(group));
    for task in tasks.start..tasks.end {
        let matrix = task / (out.len * groups);
        let col = task / groups % out.len;
        let top = task % groups * group;
        let (first_row, rows) = (matrix * m + top, min(group, routing.height(matrix, m) - top));
        if task == tasks.start || groups > 1 || col == 0 {
            // If the rows run out, the last one repeats.
            #[unroll]
            for row in 0..group {
                starts[row] = lhs.start(routing.row(first_row + min(row.runtime(), rows - 1)));
            }
            for row in 0..rows {
                scales[row] =
                    prologue.scale::<E, N>(lhs, lhs.start(routing.row(first_row + row)), Team::Core);
            }
        }
        for part in 0..parts {
            let column = columns.start(routing.matrix(matrix) * parts + part) + col * columns.pitch;
            let mut acc = zeros::<N>(group);
            let mut carries = Carries::<N>::new(group, long);
            for k in range_stepped(0, lhs.len, N::value()) {
                prefetch_for::<W, N>(columns, column + k, LEAD);
                let values = prologue.weigh::<N>(columns.load::<N>(column, k), k);
                #[unroll]
                for row in 0..group {
                    acc[row] = fma(lhs.load::<N>(starts[row], k), values, acc[row]);
                }
                carries.count::<Vector<f32, N>>(&mut acc, 1usize);
            }
            carries.finish::<Vector<f32, N>>(&mut acc);
            for row in 0..rows {
                finished[part * group + row] = fold_lanes::<f32, N>(acc[row], Fold::Sum) * scales[row];
            }
        }
        for row in 0..rows {
            let (first, last) = (finished[row], finished[(parts - 1) * group + row]);
            epilogue.store::<Const<1>>(out, first_row + row, col, Vector::new(first), Vector::new(last));
        }
    }
}
