//! The CPU's GEMM with quantized weights, with A rounded to int8.
//!
//! A core rounds a block of rows into its scratch memory, as a *record* for each group of each row. It then takes a
//! run of panels, straight from the weight. A tile multiplies a group in integers, and only then scales its
//! accumulators.

use cubecl::prelude::*;
use kiln_launch::{ByteDot, Cpu, Launch, Plan, Result, Scratch, Tensor, View, ViewMut, launch, settled};
use kiln_tile::{
    cpu::{byte_bias, dot_bytes, dot_many_bytes},
    math::{Fold, counting, fold_lanes},
    registers::{fitting_tile_rows, zeros},
    spread::{Spread, balanced_grid, core_grid, share},
    team::Team,
};
use serde::{Deserialize, Serialize};

use super::prefetch::{self, Prefetcher};
use crate::gemm::{Kernel, Operands, Order, Problem, epilogue::Epilogue, prologue::Prologue};
use crate::{
    Quantization,
    quantized::{
        GROUP, QUADS,
        decode::{Group, to_float},
        int8::{Rounding, rounding},
    },
};

/// The words in a record: its quads, its scale, and for each run what the weights' offset adds. It is a cache line.
const RECORD: usize = 16;
const SCALE: usize = QUADS;
const OFFSETS: usize = SCALE + 1;

/// The most rows in a tile of [`multiply_by_rows`].
const MOST_ROWS_IN_TURN: usize = 16;

/// A vector of one group.
type Whole = Const<GROUP>;

/// The block sizes, and the instructions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    tile_rows: usize,
    /// The rows of a block: a multiple of `tile_rows`.
    pub(crate) rows: usize,
    how: ByteDot,
}

/// The plan, if the problem may be rounded and that is of use.
pub(crate) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Option<Plan<Kernel>> {
    if !problem.may_round || cpu.byte_dot == ByteDot::Widened {
        return None;
    }
    let (m, records) = (problem.m.max(1), problem.k / GROUP * RECORD);
    // Experts differ in their work, which more units even out.
    let grid =
        if problem.experts.is_some() && m > 1 { balanced_grid } else { core_grid }(cpu.cores, problem.work());
    // A row has two registers of integers and two of floats.
    let held = (cpu.registers.saturating_sub(8) / 4).max(1);
    let tile_rows = match cpu.byte_dot {
        ByteDot::Avx2 => fitting_tile_rows(m, MOST_ROWS_IN_TURN, 2),
        _ => fitting_tile_rows(m, held, 1),
    };
    let most = (cpu.l2_bytes / 2 / (records * size_of::<f32>())).max(tile_rows);
    // Cores that have rows of their own do not round the same ones. That pays once a block has many tiles.
    let owners = grid.units.min(m / (16 * tile_rows.min(held))).max(1);
    let rows = m.div_ceil(m.div_ceil(most).next_multiple_of(owners)).next_multiple_of(tile_rows);
    let rows = if problem.experts.is_some() {
        problem.tallest().clamp(1, most).next_multiple_of(tile_rows)
    } else {
        rows
    };
    let own = rows.next_multiple_of(GROUP)
        + (rows * records).next_multiple_of(GROUP)
        + problem.parts * rows * lanes;
    let variant = Kernel::Bytes(Blocks { tile_rows, rows, how: cpu.byte_dot });
    Some(Plan { variant, grid, lanes, scratch: grid.units * own.next_multiple_of(GROUP) })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    blocks: Blocks,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out from the same `blocks`.
    unsafe {
        launch!(
            launch,
            bytes_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows_of(&operands.lhs, GROUP),
            operands.prologue(|tensor| launch.rows_of(tensor, GROUP)),
            launch.matrices(operands.rhs.tensor()),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows_mut(out)?,
            launch.scratch()?,
            problem.batch,
            problem.m,
            blocks.rows,
            blocks.tile_rows,
            problem.order,
            prefetch::pages(launch),
            blocks.how,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn bytes_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    rhs: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    scratch: &mut Scratch,
    batch: usize,
    m: usize,
    block_rows: usize,
    #[comptime] tile_rows: usize,
    #[comptime] order: Order,
    #[comptime] pages: usize,
    #[comptime] how: ByteDot,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let format = comptime!(order.format().unwrap());
    let (groups, across) = (lhs.len / GROUP, out.len.div_ceil(lanes));
    // The first two count values, and the last vectors.
    let scales_at = scratch.own_start::<Whole>() * GROUP;
    let records_at = scales_at + block_rows.div_ceil(GROUP) * GROUP;
    let acc_at = (records_at + (block_rows * groups * RECORD).div_ceil(GROUP) * GROUP) / lanes;

    let (routing, down) = (&epilogue.routing, m.div_ceil(block_rows));
    let tasks = share(routing.batch(batch) * down * across, Spread::Cores);
    for task in tasks.start..tasks.end {
        let (matrix, skipped, panel) =
            (task / across / down, task / across % down * block_rows, task % across);
        let (first_row, rows) = (matrix * m + skipped, min(block_rows, routing.height(matrix, m) - skipped));
        let (tiles, first_panel) = (rows.div_ceil(tile_rows), routing.matrix(matrix) * across);
        let end = rhs.start((first_panel + min(panel + tasks.end - task, across)) * parts);
        if task == tasks.start || panel == 0 {
            // The last row repeats to fill its tile.
            for row in 0..tiles * tile_rows {
                let from = lhs.start(routing.row(first_row + min(row, rows - 1)));
                scratch.set(scales_at + row, prologue.scale::<E, Whole>(lhs, from, Team::Core));
                let to = records_at + (row / tile_rows * groups * tile_rows + row % tile_rows) * RECORD;
                for col in range_stepped(0, lhs.len, GROUP) {
                    let values = prologue.weigh::<Whole>(lhs.load::<Whole>(from, col), col);
                    record(values, scratch, to + col / GROUP * tile_rows * RECORD, format, how);
                }
            }
        }
        for part in 0..parts {
            let top = rhs.start((first_panel + panel) * parts + part);
            for tile in 0..tiles {
                let prefetcher =
                    Prefetcher::new::<W>(rhs, top, end, tile, tiles, lhs.len, comptime!((order, pages)));
                let own = settled(records_at + tile * groups * tile_rows * RECORD);
                let acc = if comptime!(how == ByteDot::Avx2) {
                    multiply_by_rows::<W, N>(
                        &*scratch,
                        own,
                        rhs,
                        top,
                        groups,
                        &prefetcher,
                        tile_rows,
                        format,
                        how,
                    )
                } else {
                    multiply::<W, N>(&*scratch, own, rhs, top, groups, &prefetcher, tile_rows, format, how)
                };
                #[unroll]
                for row in 0..tile_rows {
                    scratch.write::<N>(acc_at + part * block_rows + tile * tile_rows + row, acc[row]);
                }
            }
        }
        for row in 0..rows {
            let scale = Vector::new(scratch.get(scales_at + row));
            let first = scratch.read::<N>(acc_at + row) * scale;
            let last = scratch.read::<N>(acc_at + (parts - 1) * block_rows + row) * scale;
            epilogue.store::<N>(out, first_row + row, panel * lanes, first, last);
        }
    }
}

/// Rounds a group, and writes its record from value number `at` on.
#[cube]
fn record(
    values: Vector<f32, Whole>,
    scratch: &mut Scratch,
    at: usize,
    #[comptime] format: Quantization,
    #[comptime] how: ByteDot,
) {
    let step = rounding::<Whole>(Rounding::sizes::<Whole>(values));
    let (scale, numbers) = (step.scale, step.numbers::<Whole>(values));
    let quads = Vector::<f32, Const<QUADS>>::reinterpret(Vector::<u8, Whole>::cast_from(numbers));
    scratch.write::<Const<QUADS>>(at / QUADS, quads);
    scratch.set(at + SCALE, scale);
    #[unroll]
    for run in 0..comptime!(format.runs()) {
        let runs = counting::<Whole>(0usize) / Vector::new(comptime!((GROUP / format.runs()) as u32));
        let own = select_many(runs.equal(&Vector::new(comptime!(run as u32))), numbers, Vector::new(0u32));
        let sum = i32::reinterpret(fold_lanes::<u32, Whole>(own, Fold::Sum));
        if comptime!(format.zero().is_some()) {
            let factor = comptime!(byte_bias(how, format.number_bits()) - format.zero().unwrap_or(0));
            scratch.set(at + OFFSETS + run, f32::reinterpret(sum * factor));
        } else {
            scratch.set(at + OFFSETS + run, f32::cast_from(sum) * scale);
        }
    }
}

/// The product of the tile whose records start at `records_at` with the panel at `top`.
#[cube]
fn multiply<W: Numeric, N: Size>(
    scratch: &Scratch,
    records_at: usize,
    rhs: &View<W>,
    top: usize,
    groups: usize,
    prefetcher: &Prefetcher,
    #[comptime] tile_rows: usize,
    #[comptime] format: Quantization,
    #[comptime] how: ByteDot,
) -> Array<Vector<f32, N>> {
    let run_quads = comptime!(QUADS / format.runs());
    let mut acc = zeros::<N>(tile_rows);
    let mut counts = Array::<Vector<u32, N>>::new(tile_rows);
    for index in 0..groups {
        prefetcher.prefetch_group::<W, N>(rhs, index, format);
        let group = Group::<N>::read::<W>(rhs, top, 0usize, index, format);
        let at = records_at + index * tile_rows * RECORD;
        #[unroll]
        for run in 0..comptime!(format.runs()) {
            #[unroll]
            for row in 0..tile_rows {
                counts[row] = first_count::<N>(scratch, at + row * RECORD, run, format);
            }
            #[unroll]
            for quad in comptime!(run * run_quads)..comptime!((run + 1) * run_quads) {
                let numbers = group.quad::<W>(rhs, quad);
                #[unroll]
                for row in 0..tile_rows {
                    let bytes = word::<N>(scratch, at + comptime!(row * RECORD + quad));
                    // SAFETY: `how` is the device's, and `N` its plan's.
                    counts[row] = unsafe {
                        dot_bytes::<N>(counts[row], numbers, bytes, comptime!(format.number_bits()), how)
                    };
                }
            }
            #[unroll]
            for row in 0..tile_rows {
                acc[row] =
                    add_run::<N>(acc[row], counts[row], scratch, at + row * RECORD, &group, run, format);
            }
        }
    }
    acc
}

/// The same, but the rows take each group in turn, and their accumulators lie in memory. AVX2's int8 multiply leaves
/// registers for a tile of two rows, which would spend longer on unpacking a group than on its products.
#[cube]
fn multiply_by_rows<W: Numeric, N: Size>(
    scratch: &Scratch,
    records_at: usize,
    rhs: &View<W>,
    top: usize,
    groups: usize,
    prefetcher: &Prefetcher,
    #[comptime] tile_rows: usize,
    #[comptime] format: Quantization,
    #[comptime] how: ByteDot,
) -> Array<Vector<f32, N>> {
    let run_quads = comptime!(QUADS / format.runs());
    let mut acc = zeros::<N>(tile_rows);
    for index in 0..groups {
        prefetcher.prefetch_group::<W, N>(rhs, index, format);
        let group = Group::<N>::read::<W>(rhs, top, 0usize, index, format);
        #[unroll]
        for run in 0..comptime!(format.runs()) {
            let mut numbers = Sequence::<Vector<u32, N>>::new();
            #[unroll]
            for quad in 0..run_quads {
                numbers.push(group.quad::<W>(rhs, run * run_quads + quad));
            }
            for row in 0..tile_rows {
                let at = records_at + (index * tile_rows + row) * RECORD;
                let mut bytes = Sequence::<Vector<u32, N>>::new();
                #[unroll]
                for quad in 0..run_quads {
                    bytes.push(word::<N>(scratch, at + run * run_quads + quad));
                }
                let first = first_count::<N>(scratch, at, run, format);
                // SAFETY: `how` is the device's, and `N` its plan's.
                let count = unsafe {
                    dot_many_bytes::<N>(first, &numbers, &bytes, comptime!(format.number_bits()), how)
                };
                acc[row] = add_run::<N>(acc[row], count, scratch, at, &group, run, format);
            }
        }
    }
    acc
}

/// What the products of a run of the record at `at` are added to.
#[cube]
fn first_count<N: Size>(
    scratch: &Scratch,
    at: usize,
    run: usize,
    #[comptime] format: Quantization,
) -> Vector<u32, N> {
    if comptime!(format.zero().is_some()) {
        word::<N>(scratch, at + OFFSETS + run)
    } else {
        Vector::new(0u32)
    }
}

/// Adds to `sum` the worth of a run's `count`.
#[cube]
fn add_run<N: Size>(
    sum: Vector<f32, N>,
    count: Vector<u32, N>,
    scratch: &Scratch,
    at: usize,
    group: &Group<N>,
    run: usize,
    #[comptime] format: Quantization,
) -> Vector<f32, N> {
    let quad = run * comptime!(QUADS / format.runs());
    let scale = group.scale(quad) * Vector::new(scratch.get(at + SCALE));
    let scaled = fma(to_float::<N>(count), scale, sum);
    if comptime!(format.zero().is_some()) {
        scaled
    } else {
        fma(group.offset(quad), Vector::new(scratch.get(at + OFFSETS + run)), scaled)
    }
}

/// Word number `at`, in every lane.
#[cube]
fn word<N: Size>(scratch: &Scratch, at: usize) -> Vector<u32, N> {
    Vector::new(u32::reinterpret(scratch.get(at)))
}
