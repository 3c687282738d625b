//! The GEMM of integers or of `f64`, in their own arithmetic.
//!
//! A team takes a square tile of the result, and each member some of its vectors.

use cubecl::prelude::*;
use kiln_launch::{
    Device, Launch, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, ViewMut, launch,
    tensor_map::Transfer,
};
use kiln_tile::{
    team::{self, Team, Tiling},
    tile::Tile,
};

use super::{Kernel, Operands, Problem, gpu::split_k::SplitK, gpu::tasks::Work};

const SIDE: usize = 32;

pub(super) fn plans(problem: &Problem, device: &Device) -> impl Iterator<Item = Plan<Kernel>> {
    let tiles = problem.batch * problem.m.div_ceil(SIDE) * problem.n.div_ceil(SIDE);
    let narrowed = |plan: Plan<_>| Plan { lanes: plan.lanes.min(SIDE), ..plan.map(Kernel::Exact) };
    Tiling::plans(tiles, device).into_iter().map(narrowed)
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    team: Team,
    out: &Tensor,
) -> Result<()> {
    let [lhs, rhs] = operands.maps([SIDE; 3], None)?.map(|map| map.transfer(Transfer::Copy).build(launch));
    // SAFETY: `out` has the sizes in `problem`, and the kernel tests every store against them.
    unsafe {
        launch!(
            launch,
            exact_kernel::launch_unchecked,
            launch.lanes(),
            TensorMapInputsLaunch::new(lhs?, rhs?),
            launch.rows_mut(out)?,
            SplitK::WHOLE.work(problem),
            team,
            [launch.elem(&operands.lhs)?, launch.elem(out)?],
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn exact_kernel<E: Numeric, T: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, E>,
    out: &mut ViewMut<T>,
    work: &Work,
    #[comptime] team: Team,
    #[define(E, T)] _elems: [ElemType; 2],
) {
    let (mut lhs, mut rhs) = (Tile::<E>::new(&inputs.lhs, team), Tile::<E>::new(&inputs.rhs, team));
    let (own, count) = (team::columns::<N>(SIDE * SIDE, team), team::share_of::<N>(SIDE * SIDE, team));
    let mut acc = Array::<Vector<T, N>>::new(count);
    let tasks = team::rows(work.tasks::<E, E>(inputs), team);
    for number in range_stepped(tasks.start, tasks.end, tasks.step) {
        let task = work.task::<E, E>(inputs, number);
        for index in 0..count {
            acc[index] = Vector::new(T::from_int(0));
        }
        for first in range_stepped(0, inputs.lhs.cols(), SIDE) {
            lhs.load(&inputs.lhs, inputs.lhs.matrix(task.matrix, task.top, first));
            rhs.load(&inputs.rhs, inputs.rhs.matrix(task.matrix, first, task.col));
            for k in 0..min(SIDE, inputs.lhs.cols() - first) {
                for index in 0..count {
                    let at = own.start + index * own.step;
                    acc[index] += Vector::new(lhs.get::<T>(at / SIDE, k)) * rhs.vector::<T, N>(k, at % SIDE);
                }
            }
        }
        for index in 0..count {
            let at = own.start + index * own.step;
            let (row, col) = (task.top + at / SIDE, task.col + at % SIDE);
            if row < inputs.lhs.rows() && col < out.len {
                out.store::<T, N>(out.start(task.first_row + row), col, acc[index]);
            }
        }
    }
}
