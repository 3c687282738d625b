//! The GEMM for a few rows against a B that is contiguous along K, as an unpacked
//! weight does.
//!
//! A team takes one column for a group of rows. Its members read the column once, in vectors along
//! K, and add up their lanes at the end.

use cubecl::prelude::*;
use kiln_launch::{Device, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::Fold,
    registers::zeros,
    sum::{Carries, PLAIN_TERMS},
    team::{self, Team},
};

use super::{
    Kernel, Operands, Problem, cpu::packing::prefetch_for, epilogue::Epilogue, prologue::Prologue,
    row_group::Group,
};

/// How far ahead a processor prefetches the columns, in bytes.
const LEAD: usize = 4096;

pub(super) fn plans(problem: &Problem, device: &Device) -> impl Iterator<Item = Plan<Kernel>> {
    let tasks = problem.batch * problem.n * problem.m.div_ceil(problem.row_group());
    let lanes = device.lanes_of(problem.rhs);
    Team::plans(tasks, problem.k, device)
        .into_iter()
        .map(move |plan| Plan { lanes, ..plan.map(Kernel::Dots) })
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    team: Team,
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
            problem.k > PLAIN_TERMS * team.members(launch.device()) * launch.lanes(),
            team,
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
    #[comptime] team: Team,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let groups = m.div_ceil(group);
    let tasks = team::rows(batch * out.len * groups, team);
    let k_len = team::columns::<N>(lhs.len, team);
    let parts = comptime!(epilogue.parts);
    let mut finished = Array::<f32>::new(comptime!(parts * group));
    let mut chosen = Group::new(group);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let matrix = task / (out.len * groups);
        let col = task / groups % out.len;
        let top = task % groups * group;
        let (first_row, rows) = (matrix * m + top, min(group, m - top));
        if task == tasks.start || groups > 1 || col < tasks.step {
            chosen.choose::<E, G, N>(lhs, prologue, first_row, rows, team);
        }
        for part in 0..parts {
            let column = columns.start(matrix * parts + part) + col * columns.pitch;
            let mut acc = zeros::<N>(group);
            let mut carries = Carries::<N>::new(group, long);
            for k in range_stepped(k_len.start, k_len.end, k_len.step) {
                prefetch_for::<W, N>(columns, column + k, LEAD);
                let values = prologue.weigh::<N>(columns.load::<N>(column, k), k);
                #[unroll]
                for row in 0..group {
                    acc[row] = fma(lhs.load::<N>(chosen.starts[row], k), values, acc[row]);
                }
                carries.count::<Vector<f32, N>>(&mut acc, 1usize);
            }
            carries.finish::<Vector<f32, N>>(&mut acc);
            for row in 0..rows {
                finished[part * group + row] =
                    team::reduce::<f32, N>(acc[row], Fold::Sum, team) * chosen.scales[row];
            }
        }
        if team::member(team) == 0 {
            for row in 0..rows {
                let (first, last) = (finished[row], finished[(parts - 1) * group + row]);
                epilogue.store::<Const<1>>(out, first_row + row, col, Vector::new(first), Vector::new(last));
            }
        }
    }
}
