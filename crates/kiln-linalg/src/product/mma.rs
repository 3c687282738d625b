//! The product on any tensor cores.
//!
//! Eight planes, two down and four across, each keep four by two fragments of sums: on NVIDIA's, a tile of
//! 128 by 128. The cube holds two slices of the depth in padded shared memory, and multiplies one while the
//! next is on its way. Sums leave through a tray, a row of fragments at a time, and meet the epilogue there.

use cubecl::{cmma::Matrix, prelude::*};
use kiln_launch::{
    Device, Fragment, Gpu, Grid, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs,
    TensorMapInputsLaunch, View, launch, tensor_map::Transfer,
};
use kiln_tile::{
    mma::{self, Tray, tray_bytes},
    spread::cube_grid,
};
use serde::{Deserialize, Serialize};

use super::{
    Kernel, Operands, Problem,
    epilogue::Epilogue,
    pipeline::{Pipeline, Work},
    split::Split,
};

const PLANES_DOWN: usize = 2;
const PLANES_ACROSS: usize = 4;
const PLANES: usize = PLANES_DOWN * PLANES_ACROSS;
const OWN_DOWN: usize = 4;
/// Those of a gated product are one of each part.
const OWN_ACROSS: usize = 2;
/// The fragments along a slice of the depth.
const STEPS: usize = 2;

/// The sizes that come from the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    pub(super) fragment: Fragment,
    plane: usize,
}

impl Blocks {
    pub(super) fn of(problem: &Problem, device: &Device, gpu: Gpu) -> Option<Self> {
        let blocks = Self { fragment: gpu.fragment(problem.mma_input?)?, plane: gpu.plane? };
        let (size, [side, depth, _]) = (problem.right.size(), blocks.sides(1));
        // Each of the four boxes is padded, and may be two halves.
        let shared =
            4 * (side * depth * size + 32 * side) + tray_bytes(PLANES, OWN_ACROSS, blocks.fragment.side);
        let aligned = (depth * size).is_multiple_of(16) && blocks.fragment.side.is_multiple_of(8);
        (aligned && shared <= device.shared_bytes && PLANES * blocks.plane <= gpu.max_units).then_some(blocks)
    }

    /// The rows, depth and columns of a cube's product.
    fn sides(&self, parts: usize) -> [usize; 3] {
        let Fragment { side, depth, .. } = self.fragment;
        [PLANES_DOWN * OWN_DOWN * side, STEPS * depth, PLANES_ACROSS * OWN_ACROSS * side / parts]
    }

    pub(super) fn tiles(&self, problem: &Problem) -> usize {
        let [rows, _, cols] = self.sides(problem.parts);
        problem.batch * problem.m.div_ceil(rows) * problem.n.div_ceil(cols)
    }
}

pub(super) fn plan(
    problem: &Problem,
    device: &Device,
    blocks: Blocks,
    transfer: Transfer,
    split: Split,
) -> Plan<Kernel> {
    let grid = Grid { units: PLANES * blocks.plane, ..cube_grid(split.0 * blocks.tiles(problem)) };
    let lanes = device.lanes_of(problem.output.dtype);
    Plan { variant: Kernel::Mma(blocks, transfer, split), grid, lanes, scratch: split.scratch(problem) }
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    (blocks, transfer, split): (Blocks, Transfer, Split),
    out: &Tensor,
) -> Result<()> {
    operands.in_shares(launch, split, out, |launch, operands, out| {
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
    let (depth, width) = comptime!((STEPS * fragment.depth, OWN_ACROSS * side / parts));
    let mut tiles = Pipeline::<E, E>::new(inputs, parts);
    let mut tray = Tray::<S>::new(PLANES, OWN_ACROSS, side);
    let own_top = PLANE_POS as usize / PLANES_ACROSS * comptime!(OWN_DOWN * side);
    let own_col = PLANE_POS as usize % PLANES_ACROSS * width;
    for number in range_stepped(CUBE_POS, work.tasks::<E, E>(inputs), CUBE_COUNT) {
        let task = work.task::<E, E>(inputs, number);
        let sums = mma::zeros::<S>(OWN_DOWN * OWN_ACROSS, fragment);
        tiles.fetch(inputs, &task, task.first_k);
        for k in range_stepped(task.first_k, task.end_k, depth) {
            tiles.land();
            tiles.fetch(inputs, &task, k + depth);
            #[unroll]
            for step in 0..STEPS {
                let at = comptime!(step * fragment.depth).runtime();
                let mut rights = Sequence::<Matrix<M>>::new();
                #[unroll]
                for across in 0..OWN_ACROSS {
                    let (part, col) = comptime!((across % parts, across / parts * side));
                    rights.push(mma::right::<E, M>(&tiles.right[part], at, own_col + col, fragment));
                }
                #[unroll]
                for down in 0..OWN_DOWN {
                    let left = mma::left::<E, M>(&tiles.left, own_top + down * side, at, fragment);
                    #[unroll]
                    for across in 0..OWN_ACROSS {
                        mma::multiply_add::<M, S>(
                            &sums[comptime!(down * OWN_ACROSS + across)],
                            &left,
                            &rights[across],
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
                    tray.put(at % OWN_ACROSS, &sums[at]);
                }
            }
            mma::sync();
            let step = PLANE_DIM as usize * N::value();
            for at in range_stepped(UNIT_POS_PLANE as usize * N::value(), comptime!(side * width), step) {
                let (row, col) = (top + down * side + at / width, task.col + own_col + at % width);
                if row < inputs.lhs.rows() && col < out.len {
                    let first = tray.get::<N>(at / width, at % width);
                    if comptime!(fragment.input == MmaInput::I8) {
                        out.store::<S, N>(out.start(task.first_row + row), col, first);
                    } else {
                        let last = Vector::cast_from(
                            tray.get::<N>(at / width, at % width + comptime!((parts - 1) * side)),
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
