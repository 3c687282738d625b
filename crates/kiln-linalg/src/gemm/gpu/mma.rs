//! The GEMM on any tensor cores.
//!
//! Eight planes, two down and four across, each keep four by two fragments of accumulators: on NVIDIA's, a tile of
//! 128 by 128. The cube holds two slices of K in padded shared memory, and multiplies one while the
//! next is on its way. Accumulators leave through a staging tile, a row of fragments at a time, and meet the epilogue
//! there.

use cubecl::{cmma::Matrix, prelude::*};
use kiln_launch::{
    Device, Fragment, Gpu, Grid, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs,
    TensorMapInputsLaunch, View, launch, tensor_map::Transfer,
};
use kiln_tile::{
    mma::{self, StagingTile, staging_bytes},
    spread::cube_grid,
};
use serde::{Deserialize, Serialize};

use super::{
    pipeline::{Pipeline, Work},
    split_k::SplitK,
};
use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue};

const PLANES_DOWN: usize = 2;
const PLANES_ACROSS: usize = 4;
const PLANES: usize = PLANES_DOWN * PLANES_ACROSS;
const OWN_DOWN: usize = 4;
/// Those of a gated GEMM are one of each part.
const OWN_ACROSS: usize = 2;
/// The fragments along a slice of K.
const STEPS: usize = 2;

/// The sizes that come from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    pub(crate) fragment: Fragment,
    plane: usize,
}

impl Blocks {
    pub(crate) fn of(problem: &Problem, device: &Device, gpu: Gpu) -> Option<Self> {
        let blocks = Self { fragment: gpu.fragment(problem.mma_input?)?, plane: gpu.plane? };
        let (size, [side, k_len, _]) = (problem.rhs.size(), blocks.sides(1));
        // Each of the four boxes is padded, and may be two halves.
        let shared =
            4 * (side * k_len * size + 32 * side) + staging_bytes(PLANES, OWN_ACROSS, blocks.fragment.side);
        let aligned = (k_len * size).is_multiple_of(16) && blocks.fragment.side.is_multiple_of(8);
        (aligned && shared <= device.shared_bytes && PLANES * blocks.plane <= gpu.max_units).then_some(blocks)
    }

    /// The rows, K and columns of a cube's GEMM.
    fn sides(&self, parts: usize) -> [usize; 3] {
        let Fragment { side, k_len, .. } = self.fragment;
        [PLANES_DOWN * OWN_DOWN * side, STEPS * k_len, PLANES_ACROSS * OWN_ACROSS * side / parts]
    }

    pub(crate) fn tiles(&self, problem: &Problem) -> usize {
        let [rows, _, cols] = self.sides(problem.parts);
        problem.batch * problem.m.div_ceil(rows) * problem.n.div_ceil(cols)
    }
}

pub(crate) fn plan(
    problem: &Problem,
    device: &Device,
    blocks: Blocks,
    transfer: Transfer,
    split: SplitK,
) -> Plan<Kernel> {
    let grid = Grid { units: PLANES * blocks.plane, ..cube_grid(split.0 * blocks.tiles(problem)) };
    let lanes = device.lanes_of(problem.output.dtype);
    Plan { variant: Kernel::Mma(blocks, transfer, split), grid, lanes, scratch: split.scratch(problem) }
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    (blocks, transfer, split): (Blocks, Transfer, SplitK),
    out: &Tensor,
) -> Result<()> {
    operands.run_split(launch, split, out, |launch, operands, out| {
        let maps = operands.maps(blocks.sides(problem.parts), None)?;
        let [lhs, rhs] = maps.map(|map| map.padded().transfer(transfer).build(launch));
        let ([stored, _, _, bias], [input, sum]) = (operands.elems(launch)?, blocks.fragment.input.elems());
        // SAFETY: the views have the sizes in `problem`, and the kernel tests every store against them.
        unsafe {
            launch!(
                launch,
                mma_kernel::launch_unchecked,
                launch.lanes(),
                TensorMapInputsLaunch::new(lhs?, rhs?),
                operands.epilogue(launch, launch.lanes())?,
                launch.rows(out),
                split.work(problem),
                blocks.fragment,
                [stored, input, sum, launch.elem(out)?, bias],
            );
        }
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn mma_kernel<E: Numeric, M: Numeric, S: Numeric, O: Numeric, B: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, E>,
    epilogue: &Epilogue<O, B>,
    out: &mut View<O>,
    work: &Work,
    #[comptime] fragment: Fragment,
    #[define(E, M, S, O, B)] _elems: [ElemType; 5],
) {
    mma::take_all_registers();
    let (side, parts) = comptime!((fragment.side, epilogue.parts));
    let (k_len, width) = comptime!((STEPS * fragment.k_len, OWN_ACROSS * side / parts));
    let mut tiles = Pipeline::<E, E>::new(inputs, parts);
    let mut staging_tile = StagingTile::<S>::new(PLANES, OWN_ACROSS, side);
    let own_top = PLANE_POS as usize / PLANES_ACROSS * comptime!(OWN_DOWN * side);
    let own_col = PLANE_POS as usize % PLANES_ACROSS * width;
    for number in range_stepped(CUBE_POS, work.tasks::<E, E>(inputs), CUBE_COUNT) {
        let task = work.task::<E, E>(inputs, number);
        let acc = mma::zeros::<S>(OWN_DOWN * OWN_ACROSS, fragment);
        tiles.fetch(inputs, &task, task.first_k);
        for k in range_stepped(task.first_k, task.end_k, k_len) {
            tiles.land();
            tiles.fetch(inputs, &task, k + k_len);
            #[unroll]
            for step in 0..STEPS {
                let at = comptime!(step * fragment.k_len).runtime();
                let mut rhs_values = Sequence::<Matrix<M>>::new();
                #[unroll]
                for across in 0..OWN_ACROSS {
                    let (part, col) = comptime!((across % parts, across / parts * side));
                    rhs_values.push(mma::rhs::<E, M>(&tiles.rhs[part], at, own_col + col, fragment));
                }
                #[unroll]
                for down in 0..OWN_DOWN {
                    let lhs = mma::lhs::<E, M>(&tiles.lhs, own_top + down * side, at, fragment);
                    #[unroll]
                    for across in 0..OWN_ACROSS {
                        mma::multiply_add::<M, S>(
                            &acc[comptime!(down * OWN_ACROSS + across)],
                            &lhs,
                            &rhs_values[across],
                        );
                    }
                }
            }
        }
        // This loop is not unrolled, so that the epilogue is compiled once.
        let top = task.top + own_top;
        for down in 0..min(OWN_DOWN, (max(inputs.lhs.rows(), top) - top).div_ceil(side)) {
            #[unroll]
            for at in 0..OWN_DOWN * OWN_ACROSS {
                if down == at / OWN_ACROSS {
                    staging_tile.put(at % OWN_ACROSS, &acc[at]);
                }
            }
            mma::sync();
            let step = PLANE_DIM as usize * N::value();
            for at in range_stepped(UNIT_POS_PLANE as usize * N::value(), comptime!(side * width), step) {
                let (row, col) = (top + down * side + at / width, task.col + own_col + at % width);
                if row < inputs.lhs.rows() && col < out.len {
                    let first = staging_tile.get::<N>(at / width, at % width);
                    if comptime!(fragment.input == MmaInput::I8) {
                        out.store::<S, N>(out.start(task.first_row + row), col, first);
                    } else {
                        let last = Vector::cast_from(
                            staging_tile.get::<N>(at / width, at % width + comptime!((parts - 1) * side)),
                        );
                        epilogue.store::<N>(out, task.first_row + row, col, Vector::cast_from(first), last);
                    }
                }
            }
            mma::sync();
        }
        sync_cube();
    }
}
