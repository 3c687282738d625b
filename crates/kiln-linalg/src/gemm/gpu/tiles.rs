//! The GEMM for many rows on any GPU, with or without tensor cores.

use cubecl::prelude::*;
use kiln_launch::{Device, Gpu, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs, ViewMut, launch};
use kiln_tile::{
    lang::*,
    sum::{RESCALE, rescaling},
};
use serde::{Deserialize, Serialize};

use super::{split_k::SplitK, tasks::Work};
use crate::gemm::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue};

/// A cube's GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    sizes: TileSizes,
    /// What tensor cores multiply, if it uses them.
    pub(crate) input: Option<MmaInput>,
}

impl Blocks {
    /// Each part of a gated GEMM has half the columns, so a unit has as many accumulators.
    pub(crate) fn fma(problem: &Problem) -> Self {
        Self {
            sizes: TileSizes { rows: 64, cols: 64 / problem.parts, depth: 16, ..TileSizes::DEFAULT },
            input: None,
        }
    }

    pub(crate) fn mma(problem: &Problem, gpu: Gpu) -> Option<Self> {
        let input = problem.mma_input.filter(|&input| gpu.fragment(input).and(gpu.plane).is_some())?;
        Some(Self { sizes: TileSizes::for_tensor_cores(input, gpu, problem.parts), input: Some(input) })
    }

    /// The number of tiles in the result.
    pub(crate) fn tiles(self, problem: &Problem) -> usize {
        problem.batch * problem.m.div_ceil(self.sizes.rows) * problem.n.div_ceil(self.sizes.cols)
    }

    pub(crate) fn plan(self, problem: &Problem, device: &Device, split: SplitK) -> Option<Plan<Kernel>> {
        let grid = self.sizes.plan(split.0 * self.tiles(problem), device)?.grid;
        let lanes = device.lanes_of(problem.output.dtype);
        Some(Plan { variant: Kernel::Tiles(self, split), grid, lanes, scratch: split.scratch(problem) })
    }
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    Blocks { sizes, input }: Blocks,
    split: SplitK,
    out: &Tensor,
) -> Result<()> {
    operands.run_split(launch, split, out, |launch, operands, out| {
        let (matrices, [lhs, norm, rhs, bias]) =
            (operands.matrices(&operands.lhs, None)?, operands.elems(launch)?);
        let (cut, work) =
            (sizes.cut_for(launch, split.k_len(problem))?.tensor_cores(input.is_some()), split.work(problem));
        // SAFETY: blocks stay inside their maps, and the views have the rows and columns of the tiles. Weights are packed into
        // panels on a CPU only.
        unsafe {
            if input == Some(MmaInput::I8) {
                let inputs = launch.maps(&matrices, operands.rhs.tensor())?;
                launch!(
                    launch,
                    bytes_kernel::launch_unchecked,
                    launch.lanes(),
                    inputs,
                    launch.rows_mut(out)?,
                    work,
                    cut,
                    lhs
                );
            } else {
                launch!(
                    launch,
                    tiles_kernel::launch_unchecked,
                    launch.lanes(),
                    launch.maps(&matrices, operands.rhs.tensor())?,
                    operands.prologue(|tensor| launch.rows_of(tensor, 1)),
                    operands.epilogue(launch, launch.lanes())?,
                    launch.rows_mut(out)?,
                    work,
                    cut,
                    operands.norm.is_some(),
                    input == Some(MmaInput::TF32),
                    [lhs, norm, rhs, launch.elem(out)?, bias],
                );
            }
        }
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric, G: Numeric, W: Numeric, O: Numeric, B: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, W>,
    prologue: &Prologue<G>,
    epilogue: &Epilogue<O, B>,
    out: &mut ViewMut<O>,
    work: &Work,
    cut: &Cut,
    #[comptime] normed: bool,
    #[comptime] tf32: bool,
    #[define(E, G, W, O, B)] _elems: [ElemType; 5],
) {
    let (gated, rows, k_len) = (comptime!(epilogue.parts > 1), inputs.lhs.rows(), inputs.lhs.cols());
    let matrices = work.rows / rows;
    for at in cut.tiles(work.splits * matrices, rows, out.len) {
        let (matrix, first_k) = (at.matrix % matrices, at.matrix / matrices * work.k_len);
        let part = if gated { 0usize.runtime() } else { matrix };
        let (mut first, mut last) = (Block::zeros(at.rows, at.cols), Block::zeros(at.rows, at.cols));
        // The norm's sums of squares, in each unit that `rescaling` may ask for.
        let mut squares = Block::column(at.rows, 0.0f32);
        let (mut raised, mut lowered) = (Block::column(at.rows, 0.0f32), Block::column(at.rows, 0.0f32));
        for k in cut.steps(min(first_k + work.k_len, k_len)).from_index(first_k) {
            let x = inputs.lhs.load_from(matrix, at.rows, k);
            let lhs = if normed {
                let (up, down) = (x * RESCALE, x * comptime!(RESCALE.recip()));
                squares += (x * x).row_sum();
                raised += (up * up).row_sum();
                lowered += (down * down).row_sum();
                x * Block::row(k, 1.0f32).map::<f32>(|one, _, col| {
                    prologue.weigh::<Const<1>>(Vector::new(one), col).extract(0usize)
                })
            } else {
                reduced(x, tf32)
            };
            first += lhs.dot(reduced(inputs.rhs.load_from(part, k, at.cols), tf32));
            if gated {
                last += lhs.dot(reduced(inputs.rhs.load_from(1usize, k, at.cols), tf32));
            }
        }
        if normed {
            let (len, eps) = (f32::cast_from(max(k_len, 1usize)), prologue.eps);
            let unit = squares.map::<f32>(|sum, _, _| rescaling(0.0f32, sum / len, eps));
            let sum = unit.eq(1.0f32).select::<f32>(squares, unit.gt(1.0f32).select::<f32>(raised, lowered));
            let scale = unit * (sum / len + unit * eps * unit).rsqrt();
            first *= scale;
            last *= scale;
        }
        for cell in if comptime!(gated) { first.cells_with::<N>(last) } else { first.cells::<N>() } {
            epilogue.store::<N>(out, at.matrix * rows + cell.row, cell.col, cell.values, cell.others);
        }
    }
}

#[cube]
fn reduced(block: Block, #[comptime] tf32: bool) -> Block {
    if tf32 { block.allow_tf32() } else { block }
}

/// The exact product of `i8`.
#[cube(launch_unchecked, address_type = "dynamic")]
fn bytes_kernel<E: Numeric, N: Size>(
    inputs: &TensorMapInputs<E>,
    out: &mut ViewMut<i32>,
    work: &Work,
    cut: &Cut,
    #[define(E)] _elem: ElemType,
) {
    let rows = inputs.lhs.rows();
    for at in cut.tiles(work.rows / rows, rows, out.len) {
        let mut sum = Block::full(at.rows, at.cols, 0i32);
        for k in cut.steps(inputs.lhs.cols()) {
            sum += inputs
                .lhs
                .load_as::<i32>(at.matrix, at.rows, k)
                .dot(inputs.rhs.load_as::<i32>(at.matrix, k, at.cols));
        }
        for cell in sum.cells::<N>() {
            out.store::<i32, N>(out.start(at.matrix * rows + cell.row), cell.col, cell.values);
        }
    }
}
