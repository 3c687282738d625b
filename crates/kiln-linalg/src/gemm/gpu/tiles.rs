//! The GEMM for many rows on any GPU, with or without tensor cores.

use cubecl::prelude::*;
use kiln_launch::{
    DType, Device, Gpu, Launch, MmaInput, Plan, Result, Tensor, TensorMapInputs, TileMap, View, ViewMut,
    launch,
};
use kiln_tile::lang::*;
use serde::{Deserialize, Serialize};

use super::{
    sizes::{Extents, Tile},
    split_k::SplitK,
    tasks::Work,
};
use crate::{
    Quantization,
    gemm::{Kernel, Operands, Problem, epilogue::Epilogue},
    quantized::{GROUP, decode::HeldGroup},
    weight::GPU_PANEL,
};

/// A cube's GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blocks {
    pub(crate) sizes: TileSizes,
    /// What tensor cores multiply and in what class of tile, if it uses them.
    pub(crate) mma: Option<(MmaInput, Tile)>,
}

impl Problem {
    fn extents(&self) -> Extents {
        let Self { batch, m, k, n, parts, .. } = *self;
        Extents { batch, m, k, n, parts, is_quantized: self.order.format().is_some() }
    }
}

impl Blocks {
    fn plan(self, problem: &Problem, device: &Device, split: SplitK) -> Option<Plan<Kernel>> {
        let grid = self.sizes.plan(split.0 * problem.extents().tiles(self.sizes), device)?.grid;
        let lanes = device.lanes_of(problem.output.dtype);
        Some(Plan { variant: Kernel::Tiles(self, split), grid, lanes, scratch: split.scratch(problem) })
    }
}

/// The plans on FMA units. A split is the first guess wherever there is one.
pub(crate) fn fma_plans(problem: &Problem, device: &Device, gpu: Gpu) -> impl Iterator<Item = Plan<Kernel>> {
    // Each part of a gated GEMM has half the columns, so a unit has as many accumulators.
    let (cols, depth) = (64 / problem.parts, if problem.order.format().is_some() { GROUP } else { 16 });
    let sizes = TileSizes { rows: 64, cols, depth, warps_across: 2, ..TileSizes::DEFAULT };
    let split = Some(SplitK::of(problem, problem.extents().tiles(sizes), gpu))
        .filter(|&split| split != SplitK::WHOLE);
    split
        .into_iter()
        .chain([SplitK::WHOLE])
        .filter_map(move |split| Blocks { sizes, mma: None }.plan(problem, device, split))
}

/// The plans on tensor cores, best guess first: one for each tile, and the best of those with split-K.
pub(crate) fn mma_plans(problem: &Problem, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
    let Some(input) = problem.mma_input else { return Vec::new() };
    let (extents, is_half) = (problem.extents(), problem.half_input().is_some());
    let tiles =
        Tile::ALL.into_iter().filter_map(|tile| Some((tile, tile.sizes(input, extents, device, gpu)?)));
    let time = |&(tile, sizes, split): &(Tile, TileSizes, SplitK)| tile.time(sizes, extents, split.0, gpu);
    let split = |(tile, sizes)| {
        (tile, sizes, SplitK::of(problem, extents.tiles(sizes), gpu).for_tensor_cores(problem))
    };
    let split =
        tiles.clone().map(split).filter(|&(.., split)| is_half && split != SplitK::WHOLE).min_by_key(time);
    let mut ways: Vec<_> = tiles.map(|(tile, sizes)| (tile, sizes, SplitK::WHOLE)).chain(split).collect();
    ways.retain(|(.., split)| !is_half || split.suits_tensor_cores(problem));
    ways.sort_by_key(time);
    let plan = |(tile, sizes, split)| Blocks { sizes, mma: Some((input, tile)) }.plan(problem, device, split);
    ways.into_iter().filter_map(plan).collect()
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    Blocks { sizes, mma }: Blocks,
    split: SplitK,
    out: &Tensor,
) -> Result<()> {
    let input = mma.map(|(input, _)| input);
    let rounded = if input.is_some() { operands.lhs.dtype() } else { DType::F32 };
    operands.normalized(launch, rounded)?.run_split(launch, split, out, |launch, operands, out| {
        let rhs = operands.rhs.tensor();
        let matrices = if operands.choice.is_some() {
            operands.lhs.clone()
        } else {
            operands.matrices(&operands.lhs, None)?
        };
        let ([elem, _, weight, bias], result) = (operands.elems(launch)?, launch.elem(out)?);
        let (cut, work) =
            (sizes.cut_for(launch, split.k_len(problem))?.tensor_cores(input.is_some()), split.work(problem));
        let (lanes, epilogue) = (launch.lanes(), operands.epilogue(launch, launch.lanes()));
        // SAFETY: blocks stay inside their maps, and the views have the rows and columns of the tiles. Floats are packed into
        // panels on a CPU only.
        unsafe {
            match (input, operands.rhs.format()) {
                (Some(MmaInput::I8), _) => {
                    let inputs = launch.maps(&matrices, rhs)?;
                    launch!(
                        launch,
                        bytes_kernel::launch_unchecked,
                        lanes,
                        inputs,
                        launch.rows_mut(out)?,
                        work,
                        cut,
                        elem
                    );
                }
                (_, None) => launch!(
                    launch,
                    tiles_kernel::launch_unchecked,
                    lanes,
                    launch.maps(&matrices, rhs)?,
                    epilogue?,
                    launch.rows_mut(out)?,
                    work,
                    cut,
                    input == Some(MmaInput::TF32),
                    [elem, weight, result, bias],
                ),
                (_, Some(format)) => launch!(
                    launch,
                    quantized_kernel::launch_unchecked,
                    lanes,
                    launch.map(&matrices)?,
                    launch.matrices(rhs).scalar(),
                    operands.epilogue(launch, lanes)?,
                    launch.rows_mut(out)?,
                    work,
                    cut,
                    format,
                    [elem, launch.device().storage_type(rounded)?, result, bias],
                ),
            }
        }
        Ok(())
    })
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn tiles_kernel<E: Numeric, W: Numeric, O: Numeric, B: Numeric, N: Size>(
    inputs: &TensorMapInputs<E, W>,
    epilogue: &Epilogue<O, B>,
    out: &mut ViewMut<O>,
    work: &Work,
    cut: &Cut,
    #[comptime] tf32: bool,
    #[define(E, W, O, B)] _elems: [ElemType; 4],
) {
    let (gated, rows) = (comptime!(epilogue.parts > 1), inputs.lhs.rows());
    let (routing, parts) = (&epilogue.routing, comptime!(epilogue.parts));
    let matrices = routing.batch(work.rows / rows);
    for at in cut.tiles(work.splits * matrices, rows, out.len) {
        let (matrix, first_k) = (at.matrix % matrices, at.matrix / matrices * work.k_len);
        let part = if gated { routing.expert(matrix) * parts } else { routing.matrix(matrix) };
        let (mut first, mut last) = (Block::zeros(at.rows, at.cols), Block::zeros(at.rows, at.cols));
        for k in cut.steps(min(first_k + work.k_len, inputs.lhs.cols())).from_index(first_k) {
            let lhs = reduced(inputs.lhs.load_from(matrix, at.rows, k), tf32);
            first += lhs.dot(reduced(inputs.rhs.load_from(part, k, at.cols), tf32));
            if gated {
                last += lhs.dot(reduced(inputs.rhs.load_from(part + 1, k, at.cols), tf32));
            }
        }
        for cell in if comptime!(gated) { first.cells_with::<N>(last) } else { first.cells::<N>() } {
            if routing.has(matrix, cell.row) {
                epilogue.store::<N>(out, at.matrix * rows + cell.row, cell.col, cell.values, cell.others);
            }
        }
    }
}

/// The same with quantized weights, which each step unpacks and rounds to `R`.
#[cube(launch_unchecked, address_type = "dynamic")]
fn quantized_kernel<E: Numeric, R: Numeric, O: Numeric, B: Numeric, N: Size>(
    lhs: &TileMap<E>,
    panels: &View<i32>,
    epilogue: &Epilogue<O, B>,
    out: &mut ViewMut<O>,
    work: &Work,
    cut: &Cut,
    #[comptime] format: Quantization,
    #[define(E, R, O, B)] _elems: [ElemType; 4],
) {
    let (parts, rows) = (comptime!(epilogue.parts), lhs.rows());
    let routing = &epilogue.routing;
    let matrices = routing.batch(work.rows / rows);
    for at in cut.tiles(work.splits * matrices, rows, out.len) {
        let (matrix, first_k) = (at.matrix % matrices, at.matrix / matrices * work.k_len);
        let (mut first, mut last) = (Block::zeros(at.rows, at.cols), Block::zeros(at.rows, at.cols));
        let top = routing.expert(matrix) * out.len.div_ceil(GPU_PANEL) * parts;
        for k in cut.steps(min(first_k + work.k_len, lhs.cols())).from_index(first_k) {
            let x = lhs.load_from(matrix, at.rows, k);
            first += x.dot(weights::<R>(panels, k, at.cols, top, parts, format));
            if comptime!(parts > 1) {
                last += x.dot(weights::<R>(panels, k, at.cols, top + 1, parts, format));
            }
        }
        for cell in if comptime!(parts > 1) { first.cells_with::<N>(last) } else { first.cells::<N>() } {
            if routing.has(matrix, cell.row) {
                epilogue.store::<N>(out, at.matrix * rows + cell.row, cell.col, cell.values, cell.others);
            }
        }
    }
}

#[cube]
fn weights<R: Numeric>(
    panels: &View<i32>,
    k: Extent,
    cols: Extent,
    first: usize,
    #[comptime] parts: usize,
    #[comptime] format: Quantization,
) -> Block {
    Block::decode::<R>(
        k,
        cols,
        GROUP,
        |row, col| {
            let top = panels.start(first + col / GPU_PANEL * parts);
            HeldGroup::<Const<1>>::fetch_words(panels, top, col % GPU_PANEL, row / GROUP, format)
        },
        |words, row, _| HeldGroup::<Const<1>>::weights_of(&words, row / GROUP, format),
    )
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
