//! The GEMM on a GPU for a few rows, against a B that is contiguous along N.
//!
//! A unit takes a vector of columns, for a group of rows and one split of K. A cube so reads whole
//! lines of B, once, and sums nothing across units.

use cubecl::prelude::*;
use kiln_launch::{Device, Gpu, Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    registers::zeros,
    spread::{CUBE_UNITS, cube_grid},
    sum::Carries,
};

use super::split_k::SplitK;
use crate::gemm::{Kernel, Operands, Order, Problem, epilogue::Epilogue};

pub(crate) fn plan(problem: &Problem, device: &Device, gpu: Gpu) -> Option<Plan<Kernel>> {
    let lanes = device.lanes_of(problem.rhs);
    let tasks = problem.batch * problem.m.div_ceil(problem.row_group()) * problem.n.div_ceil(lanes);
    // Its cubes are light, so it takes several times as many to keep the memory busy.
    let split = SplitK::of(problem, tasks.div_ceil(4 * CUBE_UNITS), gpu);
    let grid = cube_grid((split.0 * tasks).div_ceil(CUBE_UNITS));
    let plan = Plan { variant: Kernel::Columns(split), grid, lanes, scratch: split.scratch(problem) };
    (problem.order == Order::AlongColumns && problem.is_splittable() && problem.eps.is_none()).then_some(plan)
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    split: SplitK,
    out: &Tensor,
) -> Result<()> {
    operands.run_split(launch, split, out, |launch, operands, out| {
        let [lhs, _, rhs, bias] = operands.elems(launch)?;
        // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m` and K to `k`.
        unsafe {
            launch!(
                launch,
                columns_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&operands.lhs).scalar(),
                launch.matrices(operands.rhs.tensor()),
                operands.epilogue(launch, launch.lanes())?,
                launch.rows_mut(out)?,
                problem.batch,
                problem.m,
                split.0,
                split.k_len(problem),
                problem.row_group(),
                split.is_long(problem),
                [lhs, rhs, launch.elem(out)?, bias],
            );
        }
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn columns_kernel<E: Numeric, W: Numeric, O: Numeric, B: Numeric, N: Size>(
    lhs: &View<E>,
    rhs: &View<W>,
    epilogue: &Epilogue<O, B>,
    out: &mut ViewMut<O>,
    batch: usize,
    m: usize,
    splits: usize,
    k_len: usize,
    #[comptime] group: usize,
    #[comptime] long: bool,
    #[define(E, W, O, B)] _elems: [ElemType; 4],
) {
    let (vectors, groups) = (out.len.div_ceil(N::value()), m.div_ceil(group));
    for task in range_stepped(ABSOLUTE_POS, splits * batch * groups * vectors, CUBE_COUNT * CUBE_DIM as usize)
    {
        let (col, top) = (task % vectors * N::value(), task / vectors % groups * group);
        let (matrix, share) = (task / vectors / groups % batch, task / vectors / groups / batch);
        let mut starts = Array::<usize>::new(group);
        #[unroll]
        for row in 0..group {
            starts[row] = lhs.start(matrix * m + min(top + row, m - 1));
        }
        let first_line = rhs.start(matrix);
        let mut acc = zeros::<N>(group);
        let mut carries = Carries::<N>::new(group, long);
        for k in share * k_len..min(share * k_len + k_len, lhs.len) {
            let values = rhs.load::<N>(first_line + k * rhs.pitch, col);
            #[unroll]
            for row in 0..group {
                acc[row] = fma(Vector::new(lhs.get::<f32>(starts[row], k)), values, acc[row]);
            }
            carries.count::<Vector<f32, N>>(&mut acc, 1usize);
        }
        carries.finish::<Vector<f32, N>>(&mut acc);
        let mut finished = Array::<Vector<f32, N>>::new(group);
        #[unroll]
        for row in 0..group {
            finished[row] = acc[row];
        }
        for row in 0..min(group, m - top) {
            epilogue.store::<N>(
                out,
                (share * batch + matrix) * m + top + row,
                col,
                finished[row],
                finished[row],
            );
        }
    }
}
