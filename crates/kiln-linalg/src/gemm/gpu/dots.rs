//! The GEMM on a GPU for a few rows against a B that is contiguous along K, as a weight is.
//!
//! A team takes four columns of each part, so that one load of A serves several of B. Its members read 16 bytes of each at a time,
//! and add up their sums at the end.

use cubecl::prelude::*;
use kiln_launch::{Device, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::Fold,
    registers::zeros,
    sum::{Carries, PLAIN_TERMS},
    team::{self, Team},
};

use super::few_rows::{FewRows, Readers, pick};
use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue};

const COLUMNS: usize = 4;
type Columns = Const<COLUMNS>;

pub(crate) fn plans(problem: &Problem, device: &Device) -> impl Iterator<Item = Plan<Kernel>> {
    let tasks = problem.batch * problem.n.div_ceil(COLUMNS) * problem.m.div_ceil(problem.row_group());
    let lanes = device.lanes_of(problem.rhs);
    Team::plans(tasks, problem.k, device)
        .into_iter()
        .map(move |plan| Plan { lanes, ..plan.map(Kernel::Dots) })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    team: Team,
    out: &Tensor,
) -> Result<()> {
    let is_long = problem.k > PLAIN_TERMS * team.members(launch.device());
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m` and columns to `n`.
    unsafe {
        launch!(
            launch,
            dots_kernel::launch_unchecked,
            launch.lanes(),
            problem.row_group(),
            launch.rows(&operands.lhs),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(&operands.rhs.tensor().transpose(-1, -2)?),
            operands.epilogue(launch, 1)?,
            launch.rows_mut(out)?.scalar(),
            problem.batch,
            problem.m,
            Readers { team, plane: launch.device().plane(), is_long },
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn dots_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size, R: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    columns: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    batch: usize,
    m: usize,
    #[comptime] readers: Readers,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let (height, team, parts) = (R::value(), comptime!(readers.team), comptime!(epilogue.parts));
    let (bands, across) = (m.div_ceil(height), out.len.div_ceil(COLUMNS));
    let routing = &epilogue.routing;
    let (tasks, k_len) =
        (team::rows(routing.batch(batch) * across * bands, team), team::columns::<N>(lhs.len, team));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, left, top) =
            (task / (across * bands), task / bands % across * COLUMNS, task % bands * height);
        let mut rows = FewRows::<R>::new::<E>(
            lhs,
            routing,
            matrix * m + top,
            min(height, routing.height(matrix, m) - top),
        );
        let expert = routing.matrix(matrix);
        let mut acc = zeros::<Columns>(comptime!(parts * height));
        let mut carries = Carries::<Columns>::new(comptime!(parts * height), comptime!(readers.is_long));
        for k in range_stepped(k_len.start, k_len.end, k_len.step) {
            let values = rows.read::<E, G, N>(lhs, prologue, k);
            #[unroll]
            for line in 0..comptime!(parts * COLUMNS) {
                let (part, col) = comptime!((line / COLUMNS, line % COLUMNS));
                let start =
                    columns.start(expert * parts + part) + min(left + col, out.len - 1) * columns.pitch;
                let weights = columns.load::<N>(start, k);
                #[unroll]
                for row in 0..height {
                    let mut sums = acc[part * height + row];
                    #[unroll]
                    for lane in 0..N::value() {
                        sums.insert(
                            col,
                            fma(values[row].extract(lane), weights.extract(lane), sums.extract(col)),
                        );
                    }
                    acc[part * height + row] = sums;
                }
            }
            carries.count::<Vector<f32, Columns>>(&mut acc, N::value());
        }
        carries.finish::<Vector<f32, Columns>>(&mut acc);
        let scales = rows.scales::<E, G, N>(lhs, prologue, routing, 1usize, readers);
        #[unroll]
        for at in 0..comptime!(parts * height) {
            let sums = team::reduce_each::<f32, Columns>(acc[at], Fold::Sum, team, comptime!(readers.plane));
            acc[at] = sums * Vector::new(scales.extract(comptime!(at % height)));
        }
        let results = team::columns::<Const<1>>(rows.count * COLUMNS, team);
        for at in range_stepped(results.start, results.end, results.step) {
            let (row, col) = (at / COLUMNS, at % COLUMNS);
            let (mut first, mut last) = (acc[0usize], acc[comptime!((parts - 1) * height)]);
            #[unroll]
            for other in 1..height {
                first = select(row == other, acc[other], first);
                last = select(row == other, acc[(parts - 1) * height + other], last);
            }
            if left + col < out.len {
                let (first, last) =
                    (Vector::new(pick::<Columns>(first, col)), Vector::new(pick::<Columns>(last, col)));
                epilogue.store::<Const<1>>(out, rows.first + row, left + col, first, last);
            }
        }
    }
}
