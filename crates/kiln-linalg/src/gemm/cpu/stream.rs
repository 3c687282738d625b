//! The CPU's GEMM for a few rows, whose time is that of reading B.
//!
//! Only A is packed. A core takes a run of panels, each one vector of columns wide, and keeps a
//! panel's accumulators in registers while it widens it on its way from memory. With packed weights its whole share is
//! one unbroken stream. A plain matrix is walked in slices of a few rows, so that each of those is read in long runs.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, ViewMut, launch, settled};
use kiln_tile::{
    registers::{fitting_tile_rows, tile_rows, zeros},
    spread::{Spread, balanced_grid, core_grid, share},
    sum::{Carries, PLAIN_SLICES, PLAIN_TERMS, carry_slices},
    team::Team,
};

use super::{
    packing::{Panels, Rows, Slice, pack_lhs, size_of_elem},
    prefetch::{self, Prefetcher},
};
use crate::gemm::{
    Kernel, Operands, Order, Problem, epilogue::Epilogue, plan::MAX_STREAMED_ROWS, prologue::Prologue,
};
use crate::{
    Quantization,
    quantized::{GROUP, QUADS, decode::Group},
};

/// The most values of A that a core packs.
const MAX_LHS: usize = 1 << 20;

/// The columns of a plain matrix that are walked together: some pages of each row.
const RUN: usize = 4096;

/// The same for packed weights, where it only spaces out the stores.
const PANEL_RUN: usize = 256;

/// The rows of a plain matrix that a small tile reads together. Wide rows fall in the same sets of the caches, which
/// have as few ways as this. A larger tile takes a vector's worth, since it has more accumulators to put away after
/// each slice.
const SLICE: usize = 8;
const SMALL_TILE: usize = 4;

/// How far ahead along its rows a plain matrix is prefetched. Past the end of a core's run, that goes on in the next slice.
const LEAD_BYTES: usize = 1024;

fn run(order: Order) -> usize {
    if order.is_in_panels() { PANEL_RUN } else { RUN }
}

/// The rows of A that a core packs at once.
pub(crate) fn block_rows(problem: &Problem) -> usize {
    problem.tallest().min(MAX_STREAMED_ROWS.min(MAX_LHS / 2 / problem.k.max(1)).max(problem.m))
}

pub(crate) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Option<Plan<Kernel>> {
    // Widening quantized weights takes registers, and as long as four rows.
    let (spare, overhead) = if problem.order.format().is_some() { (12, 4) } else { (0, 2) };
    let tile_rows =
        fitting_tile_rows(problem.m, tile_rows(cpu.registers - spare.min(cpu.registers / 4)), overhead);
    // More units would cut a plain matrix's rows into shorter runs, which stream from memory more slowly.
    let grid = if problem.order.is_in_panels() { balanced_grid } else { core_grid };
    let (rows, grid) = (block_rows(problem).next_multiple_of(tile_rows), grid(cpu.cores, problem.work()));
    let lhs = rows.saturating_mul(problem.k.next_multiple_of(lanes));
    let has_highs = !problem.order.is_in_panels() && problem.k > PLAIN_SLICES * SLICE.min(lanes);
    let acc = || rows * problem.parts * run(problem.order) * if has_highs { 2 } else { 1 };
    let scratch = || grid.units * (rows.next_multiple_of(lanes) + lhs + acc());
    (lhs <= MAX_LHS).then(|| Plan { variant: Kernel::Stream(tile_rows), grid, lanes, scratch: scratch() })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    tile_rows: usize,
    out: &Tensor,
) -> Result<()> {
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out.
    unsafe {
        launch!(
            launch,
            stream_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&operands.lhs),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(operands.rhs.tensor()),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows_mut(out)?,
            launch.scratch()?,
            problem.batch,
            problem.m,
            tile_rows,
            problem.order,
            prefetch::pages(launch),
            operands.elems(launch)?,
        );
    }
    Ok(())
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn stream_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    rhs: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    scratch: &mut Scratch,
    batch: usize,
    m: usize,
    #[comptime] tile_rows: usize,
    #[comptime] order: Order,
    #[comptime] pages: usize,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let (routing, across) = (&epilogue.routing, out.len.div_ceil(lanes));
    let all = Slice { start: 0usize, len: lhs.len, chunks: lhs.len.div_ceil(lanes) };
    let (rows, scales_at) = (m.div_ceil(tile_rows) * tile_rows, scratch.own_start::<N>());
    let lhs_at = scales_at + rows.div_ceil(lanes);
    let acc_at = lhs_at + rows * all.chunks;
    let highs_at = acc_at + rows * comptime!(parts * run(order) / lanes);
    let k_len = if comptime!(order.is_in_panels()) {
        max(lhs.len, 1usize)
    } else {
        comptime!(if tile_rows <= SMALL_TILE { SLICE.min(lanes) } else { lanes }).runtime()
    };

    let tasks = share(routing.batch(batch) * across, Spread::Cores);
    let mut task = tasks.start;
    while task < tasks.end {
        let (matrix, first) = (task / across, task % across);
        let count = min(min(comptime!(run(order) / lanes), across - first), tasks.end - task);
        let (height, expert) = (routing.height(matrix, m), routing.matrix(matrix));
        let end = rhs.start((expert * across + min(first + tasks.end - task, across)) * parts);
        let tiles = height.div_ceil(tile_rows);
        if task == tasks.start || first == 0 {
            for row in 0..height {
                let scale = prologue.scale::<E, N>(lhs, lhs.start(routing.row(matrix * m + row)), Team::Core);
                scratch.set(scales_at * lanes + row, scale);
            }
            let block = Rows { first: matrix * m, count: height, at: lhs_at, tile: tile_rows };
            pack_lhs::<E, G, N>(lhs, prologue, routing, &block, &all, scratch);
        }
        let panels = Panels { matrix: expert, count: across * parts, first: first * parts, parts, order };
        let slices = max(lhs.len, 1usize).div_ceil(k_len);
        let size = size_of_elem::<W>();
        let lead = min(comptime!(LEAD_BYTES / (lanes * size)), count) * parts;
        for slice in 0..slices {
            carry_slices::<N>(scratch, highs_at, acc_at, count * parts * rows, slice, slices);
            let start = slice * k_len;
            for panel in 0..count * parts {
                let (top, col) = panels.start::<W, N>(rhs, panel);
                let mut ahead = top;
                if comptime!(!order.is_in_panels()) {
                    let wraps = panel + lead >= count * parts;
                    let (top, col) =
                        panels.start::<W, N>(rhs, panel + lead - select(wraps, count * parts, 0usize));
                    ahead = top + col + select(wraps, k_len * rhs.pitch, 0usize);
                }
                for tile in 0..tiles {
                    let own = settled(lhs_at + tile * all.chunks * tile_rows);
                    let (len, prefetcher) = (
                        lhs.len,
                        Prefetcher::new::<W>(
                            rhs,
                            ahead,
                            end,
                            tile,
                            tiles,
                            lhs.len,
                            comptime!((order, pages)),
                        ),
                    );
                    let mut acc = if comptime!(order.is_in_panels()) {
                        multiply_panel::<W, N>(
                            &*scratch,
                            own,
                            rhs,
                            top,
                            col,
                            len,
                            &prefetcher,
                            tile_rows,
                            order,
                        )
                    } else {
                        let stop = min(start + k_len, len);
                        multiply::<W, N>(&*scratch, own, rhs, top, col, start, stop, &prefetcher, tile_rows)
                    };
                    let at = acc_at + panel * rows + tile * tile_rows;
                    #[unroll]
                    for row in 0..tile_rows {
                        if start > 0 {
                            acc[row] += scratch.read::<N>(at + row);
                        }
                        scratch.write::<N>(at + row, acc[row]);
                    }
                }
            }
        }
        for row in 0..height {
            let scale = Vector::new(scratch.get(scales_at * lanes + row));
            for panel in 0..count {
                let at = acc_at + panel * parts * rows + row;
                let (acc, last) =
                    (scratch.read::<N>(at) * scale, scratch.read::<N>(at + (parts - 1) * rows) * scale);
                epilogue.store::<N>(out, matrix * m + row, (first + panel) * lanes, acc, last);
            }
        }
        task += count;
    }
}

/// The product of the tile at `lhs_at` with all of a packed panel, in runs that each start their accumulators anew.
#[cube]
fn multiply_panel<W: Numeric, N: Size>(
    scratch: &Scratch,
    lhs_at: usize,
    rhs: &View<W>,
    top: usize,
    col: usize,
    k_len: usize,
    prefetcher: &Prefetcher,
    #[comptime] tile_rows: usize,
    #[comptime] order: Order,
) -> Array<Vector<f32, N>> {
    let mut acc = zeros::<N>(tile_rows);
    let mut carries = Carries::<N>::new(tile_rows, true);
    for start in range_stepped(0, k_len, PLAIN_TERMS) {
        let end = min(start + PLAIN_TERMS, k_len);
        let part = if comptime!(order.format().is_some()) {
            let format = comptime!(order.format().unwrap());
            multiply_groups::<W, N>(scratch, lhs_at, rhs, top, start, end, prefetcher, tile_rows, format)
        } else {
            multiply::<W, N>(scratch, lhs_at, rhs, top, col, start, end, prefetcher, tile_rows)
        };
        #[unroll]
        for row in 0..tile_rows {
            acc[row] += part[row];
        }
        carries.count::<Vector<f32, N>>(&mut acc, PLAIN_TERMS);
    }
    carries.finish::<Vector<f32, N>>(&mut acc);
    acc
}

/// The product of the tile at `lhs_at` with the lines `start..end` of the panel whose top is at (`top`, `col`). They
/// begin a vector of A, or lie within one.
#[cube]
fn multiply<W: Numeric, N: Size>(
    scratch: &Scratch,
    lhs_at: usize,
    rhs: &View<W>,
    top: usize,
    col: usize,
    start: usize,
    end: usize,
    prefetcher: &Prefetcher,
    #[comptime] tile_rows: usize,
) -> Array<Vector<f32, N>> {
    let lanes = N::value();
    let skipped = start % lanes;
    let mut acc = zeros::<N>(tile_rows);
    for first in range_stepped(start, end, lanes) {
        let factors = lhs_at * lanes + (first - skipped) * tile_rows + skipped;
        for k in 0..min(lanes, end - first) {
            prefetcher.prefetch::<W, N>(rhs, first + k, 1usize);
            let values = rhs.load::<N>(top + (first + k) * rhs.pitch, col);
            #[unroll]
            for row in 0..tile_rows {
                acc[row] = fma(Vector::new(scratch.get(factors + row * lanes + k)), values, acc[row]);
            }
        }
    }
    acc
}

/// The same for whole groups of a quantized panel.
#[cube]
fn multiply_groups<W: Numeric, N: Size>(
    scratch: &Scratch,
    lhs_at: usize,
    rhs: &View<W>,
    top: usize,
    start: usize,
    end: usize,
    prefetcher: &Prefetcher,
    #[comptime] tile_rows: usize,
    #[comptime] format: Quantization,
) -> Array<Vector<f32, N>> {
    let lanes = N::value();
    // A single row keeps two accumulators, or it would wait for its own results.
    let is_single = comptime!(tile_rows == 1);
    let ways = comptime!(if is_single { 2usize } else { 1usize });
    let mut acc = zeros::<N>(comptime!(ways * tile_rows));
    for index in start / GROUP..end / GROUP {
        prefetcher.prefetch_group::<W, N>(rhs, index, format);
        let group = Group::<N>::read::<W>(rhs, top, 0usize, index, format);
        #[unroll(is_single)]
        for quad in 0..QUADS {
            let numbers = group.quad::<W>(rhs, quad);
            let factors =
                lhs_at * lanes + (index * GROUP + 4 * quad / lanes * lanes) * tile_rows + 4 * quad % lanes;
            #[unroll]
            for byte in 0..4usize {
                let weights = group.weight(numbers, quad, byte);
                #[unroll]
                for row in 0..tile_rows {
                    let at = comptime!(byte % ways + row);
                    acc[at] = fma(Vector::new(scratch.get(factors + row * lanes + byte)), weights, acc[at]);
                }
            }
        }
    }
    if comptime!(is_single) {
        acc[0usize] = acc[0usize] + acc[1usize];
    }
    acc
}
