//! The GEMM on Hopper: persistent, warp-specialized, and fed by TMA.
//!
//! Each multiprocessor keeps one cube, which walks tiles of 128 by 256 in bands. Its producer keeps four
//! slices of K in flight, across the ends of tiles too. Each of two consumers holds 64 rows of accumulators
//! in registers, and sends them out through two boxes that TMA stores in turn. Two cubes form a cluster that
//! takes tiles one above the other, and each brings half of B to both.

use cubecl::prelude::*;
use kiln_launch::{
    Gpu, Launch, Plan, Result, Tensor, TensorMapInputs, TensorMapInputsLaunch, TileMapMut, launch,
    tensor_map::Transfer,
};
use kiln_tile::hopper::{self, GROUP, OWN, Operand, Ring, SIDE, Staging, sum_col, sum_row};
use kiln_tile::spread::banded;
use serde::{Deserialize, Serialize};

use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue};

const CONSUMERS: usize = 2;

/// The shape of a cube's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    pub(crate) staging: Staging,
    /// The boxes across a tile. Half of those of a gated GEMM are of each part.
    across: usize,
}

pub(crate) fn plan(problem: &Problem, gpu: Gpu) -> Option<Plan<Kernel>> {
    if !(gpu.has_wgmma() && problem.suits_tma && problem.half_input().is_some() && problem.k > 0) {
        return None;
    }
    let cluster = if problem.m > CONSUMERS * SIDE { 2 } else { 1 };
    let down = problem.batch * problem.m.div_ceil(cluster * CONSUMERS * SIDE);
    let tasks = |across: usize| down * problem.n.div_ceil(across / problem.parts * SIDE);
    let clusters = (gpu.multiprocessors / cluster).max(1);
    // Narrow tiles run a tenth slower, but may leave fewer multiprocessors idle in the last round.
    let narrow = 11 * tasks(2).div_ceil(clusters) < 20 * tasks(4).div_ceil(clusters);
    let (across, stages) = if narrow { (2, 6) } else { (4, 4) };
    let (stage_boxes, own_boxes) = (CONSUMERS + across, 2 * CONSUMERS);
    let staging = Staging { consumers: CONSUMERS, cluster, stages, stage_boxes, own_boxes };
    let grid = staging.grid(tasks(across).min(clusters));
    Some(Plan { variant: Kernel::Hopper(Blocks { staging, across }), grid, lanes: 2, scratch: 0 })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    blocks: Blocks,
    out: &Tensor,
) -> Result<()> {
    let operands = &operands.normalized(launch, out.dtype())?;
    let (lhs, result) =
        (operands.matrices(&operands.lhs, Some(out))?, operands.matrices(out, Some(&operands.lhs))?);
    let [lhs_map, rhs_map] = [&lhs, operands.rhs.tensor()]
        .map(|tensor| hopper::boxes(tensor).transfer(Transfer::Hardware).build(launch));
    let [elem, _, _, bias] = operands.elems(launch)?;
    // SAFETY: the maps keep boxes inside their tensors, and the kernel tests what the epilogue reads.
    unsafe {
        launch!(
            launch,
            hopper_kernel::launch_unchecked,
            TensorMapInputsLaunch::new(lhs_map?, rhs_map?),
            operands.epilogue(launch, launch.lanes())?,
            hopper::boxes(&result).build_mut(launch)?,
            problem.batch * problem.m / lhs.shape()[lhs.rank() - 2],
            blocks,
            [elem, bias],
        );
    }
    Ok(())
}

/// A cube's tile.
#[derive(CubeType)]
struct Corner {
    matrix: usize,
    top: usize,
    col: usize,
}

#[cube(launch_unchecked, address_type = "dynamic", cluster_dim = CubeDim::new_1d(blocks.staging.cluster as u32))]
fn hopper_kernel<E: Numeric, B: Numeric>(
    inputs: &TensorMapInputs<E, E>,
    epilogue: &Epilogue<E, B>,
    out: &mut TileMapMut<E>,
    matrices: usize,
    #[comptime] blocks: Blocks,
    #[define(E, B)] _elems: [ElemType; 2],
) {
    let (staging, parts) = comptime!((blocks.staging, epilogue.parts));
    let (cluster, wide) = comptime!((staging.cluster, blocks.across / parts));
    // SAFETY: every box that the kernel names is one of `staging`.
    let mut ring = unsafe { Ring::<E>::new(staging) };
    let down = out.rows().div_ceil(comptime!(cluster * CONSUMERS * SIDE));
    let across = out.cols().div_ceil(comptime!(wide * SIDE));
    let (first, tasks, stride) = (CUBE_POS / cluster, matrices * down * across, CUBE_COUNT / cluster);
    let k_len = inputs.lhs.cols();
    let mut step = 0u32;
    if ring.produces() {
        if ring.become_producer() {
            for task in range_stepped(first, tasks, stride) {
                let corner = corner(task, down, across, ring.rank(), cluster, wide);
                for k in range_stepped(0, k_len, SIDE) {
                    produce::<E>(&mut ring, inputs, &corner, k, step, parts, wide);
                    step += 1;
                }
            }
        }
    } else {
        ring.become_consumer();
        let mut acc = Array::<f32>::new(comptime!(blocks.across * OWN));
        let mut stored = 0usize;
        for task in range_stepped(first, tasks, stride) {
            let corner = corner(task, down, across, ring.rank(), cluster, wide);
            for k in range_stepped(0, k_len, SIDE) {
                ring.wait(step);
                let lhs =
                    Operand::lhs(ring.stage(step) + ring.consumer, comptime!(inputs.lhs.form.transposed));
                let rhs = Operand::rhs(ring.stage(step) + CONSUMERS, comptime!(inputs.rhs.form.transposed));
                hopper::multiply::<E>(&ring, &mut acc, &lhs, &rhs, k > 0);
                // One batch stays in flight, so the stage that is free is the one before.
                hopper::finish(&mut acc, 1usize);
                if k > 0 {
                    ring.release(step - 1);
                }
                step += 1;
            }
            hopper::finish(&mut acc, 0usize);
            ring.release(step - 1);

            let (unit, top) = (UNIT_POS as usize % GROUP, corner.top + ring.consumer * SIDE);
            let (rows, cols) = (out.rows(), out.cols());
            #[unroll]
            for chunk in 0..wide {
                let own = comptime!(staging.own_start()) + 2 * ring.consumer + stored % 2;
                ring.reserve();
                #[unroll]
                for pair in 0..OWN / 2 {
                    let (at, gate) = (chunk * OWN + 2 * pair, comptime!((parts - 1) * wide * OWN));
                    // What lies past the edges is never stored, so it may read any bias and residual.
                    let row = corner.matrix * rows + min(top + sum_row(unit, 2 * pair), rows - 1);
                    let col = min(corner.col + chunk * SIDE + sum_col(unit, 2 * pair), (cols - 1) / 2 * 2);
                    let values = epilogue.finish::<Const<2>>(
                        row,
                        col,
                        hopper::pair(&acc, at),
                        hopper::pair(&acc, at + gate),
                    );
                    ring.put(own, 2 * pair, values, comptime!(out.form));
                }
                let at = out.matrix(corner.matrix, top, corner.col + chunk * SIDE);
                ring.store(own, out, at);
                stored += 1;
            }
        }
    }
    ring.close();
}

#[cube]
fn corner(
    task: usize,
    down: usize,
    across: usize,
    rank: usize,
    #[comptime] cluster: usize,
    #[comptime] wide: usize,
) -> Corner {
    let (row, col) = banded(task % (down * across), down, across);
    Corner {
        matrix: task / (down * across),
        top: (row * cluster + rank) * CONSUMERS * SIDE,
        col: col * wide * SIDE,
    }
}

/// Fills the stage of `step` with the slice of K from `k` on.
#[cube]
fn produce<E: Numeric>(
    ring: &mut Ring<E>,
    inputs: &TensorMapInputs<E, E>,
    corner: &Corner,
    k: usize,
    step: u32,
    #[comptime] parts: usize,
    #[comptime] wide: usize,
) {
    ring.acquire(step);
    #[unroll]
    for index in 0..CONSUMERS {
        ring.load(step, index, &inputs.lhs, inputs.lhs.matrix(corner.matrix, corner.top + index * SIDE, k));
    }
    #[unroll]
    for index in 0..comptime!(parts * wide) {
        let matrix = if comptime!(parts > 1) { comptime!(index / wide).runtime() } else { corner.matrix };
        ring.broadcast(
            step,
            CONSUMERS + index,
            &inputs.rhs,
            inputs.rhs.matrix(matrix, k, corner.col + index % wide * SIDE),
        );
    }
}
