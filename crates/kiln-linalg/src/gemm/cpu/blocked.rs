//! The CPU's GEMM for many rows.
//!
//! The result is cut into blocks, and each core takes whole blocks, so cores share nothing and never
//! wait. A core walks K in slices, and [packs](super::packing) both operands of each in its own
//! scratch memory. The left block stays in L2. The right is packed a panel at a time, which stays in L1 while every
//! tile of the left block streams past it. Meanwhile the next panel is on its way from memory.
//!
//! Accumulators stay in scratch memory as `f32`, tile after tile. After its last slice a tile goes straight to the
//! result. With very many slices, they have high parts there too.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, ViewMut, launch, settled};
use kiln_tile::{
    cpu::{Cache, prefetch},
    registers::{Lhs, TRANSPOSE_WORKSPACE, fitting_tile_rows, multiply_add, tile_rows, zeros},
    spread::{Spread, balanced_grid, core_grid, share},
    sum::{PLAIN_SLICES, carry_slices},
    team::Team,
};
use serde::{Deserialize, Serialize};

use super::packing::{
    Panels, Rows, Slice, Source, pack_columns, pack_lhs, pack_rhs, pack_windows, prefetch_for,
};
use crate::gemm::{Kernel, Operands, Order, Problem, epilogue::Epilogue, prologue::Prologue};
use crate::quantized;

/// The columns of the widest block, and the fewest rows that a small cache brings the tallest down to. Longer sides
/// pack less often.
const MAX_COLS: usize = 1024;
const LEAST_MAX_ROWS: usize = 256;

/// The vectors for each lane that transposing takes: its workspace, and a square for its result.
const WORKSPACE: usize = TRANSPOSE_WORKSPACE + 1;

/// The time to pack one value, in multiply-adds.
const PACK_COST: usize = 16;

/// A core's vector multiply-adds from which it gets several units, for a faster core to take. Each starts with its
/// scratch memory out of the cache.
const LONG_WORK: usize = 1 << 26;

/// The block sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    /// The rows of a micro-kernel tile.
    tile_rows: usize,
    /// The rows of a block: a multiple of `tile_rows`.
    pub(crate) rows: usize,
    /// The columns of a block: a multiple of the lanes.
    cols: usize,
    /// The length of a slice of K: a multiple of the lanes.
    k_len: usize,
}

pub(crate) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    // A tile that is four registers wide takes fewer instructions for each multiply-add, where there are enough of
    // them. Packed weights have their own width.
    let fits = problem.n.next_multiple_of(2 * lanes) * 15 <= problem.n.next_multiple_of(lanes) * 16;
    let is_wide = cpu.registers >= 32 && fits && !problem.order.is_in_panels();
    let (mut pairs, factor) = (cpu, if is_wide { 2 } else { 1 });
    pairs.registers /= factor;
    blocks(problem, pairs, factor * lanes, fitting_tile_rows(problem.m.max(5), tile_rows(pairs.registers), 1))
        .1
}

pub(crate) fn blocks(problem: &Problem, cpu: Cpu, lanes: usize, tile_rows: usize) -> (Blocks, Plan<Kernel>) {
    let [batch, m, k, n] = [problem.batch, problem.m, problem.k, problem.n].map(|len| len.max(1));
    // The panels of a gated GEMM's parts alternate, and a block takes whole pairs.
    let pair = problem.parts * lanes;
    let n = n.div_ceil(lanes) * pair;
    let mut grid = core_grid(cpu.cores, problem.work() / lanes);
    // A panel takes up to two thirds of L1, which leaves room for A's stream.
    let max_k = (cpu.l1_bytes * 2 / 3 / (lanes * size_of::<f32>()) / lanes).max(1) * lanes;
    let grain = problem.order.format().map_or(lanes, |_| lanes.max(quantized::GROUP));
    let k_len = k.div_ceil(k.div_ceil(max_k)).next_multiple_of(grain);
    let max_rows =
        (cpu.l2_bytes * 2 / 5 / (max_k * size_of::<f32>())).clamp(LEAST_MAX_ROWS, 2 * LEAST_MAX_ROWS);

    // Of the even cuts that keep blocks in bounds, take the one whose busiest core is done first.
    let cuts = |len: usize, max: usize, multiple: usize| {
        let fewest = len.div_ceil(max);
        (fewest..fewest + grid.units).map(move |parts| len.div_ceil(parts).next_multiple_of(multiple))
    };
    let time = |&(rows, cols): &(usize, usize)| {
        let rounds = (batch * m.div_ceil(rows) * n.div_ceil(cols)).div_ceil(grid.units);
        rounds * (rows * cols + PACK_COST * (rows + cols))
    };
    let (rows, cols) = cuts(m, max_rows, tile_rows)
        .flat_map(|rows| cuts(n, MAX_COLS, pair).map(move |cols| (rows, cols)))
        .min_by_key(time)
        .unwrap_or((tile_rows, pair));
    // Some experts get many more rows than others, and a block costs only what it holds.
    let rows = if problem.experts.is_some() {
        problem.tallest().clamp(1, max_rows).next_multiple_of(tile_rows)
    } else {
        rows
    };
    let tasks = batch * m.div_ceil(rows) * n.div_ceil(cols);
    if tasks > grid.units && problem.work() / lanes / cpu.cores >= LONG_WORK {
        grid.units = tasks.min(balanced_grid(cpu.cores, usize::MAX).units);
    }

    let operands = rows * k_len + lanes * k_len + WORKSPACE * lanes * lanes;
    let acc = rows * cols * if k.div_ceil(k_len) > PLAIN_SLICES { 2 } else { 1 };
    let scratch = grid.units * (operands + tile_rows * lanes + acc + rows.next_multiple_of(lanes));
    let blocks = Blocks { tile_rows, rows, cols, k_len };
    (blocks, Plan { variant: Kernel::Cores(blocks), grid, lanes, scratch })
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    blocks: Blocks,
    unfolded: Option<(&Tensor, usize)>,
    out: &Tensor,
) -> Result<()> {
    let rhs = operands.rhs.tensor();
    let rhs = if problem.order == Order::AlongK { rhs.transpose(-1, -2)? } else { rhs.clone() };
    let columns = unfolded.is_none().then(|| columns(operands, problem)).flatten();
    let lhs = match (unfolded, &columns) {
        (Some((windows, _)), _) => launch.rows(windows).listed_over(4),
        (None, Some(columns)) => launch.matrices(columns),
        (None, None) => launch.rows(&operands.lhs),
    };
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out from the same `blocks`.
    unsafe {
        launch!(
            launch,
            cores_kernel::launch_unchecked,
            launch.lanes(),
            lhs,
            unfolded.map(|(_, runs)| runs).into(),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(&rhs),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows_mut(out)?.listed_over(if unfolded.is_some() { 2 } else { 1 }),
            launch.scratch()?,
            problem.batch,
            problem.m,
            problem.k,
            blocks.rows,
            blocks.cols,
            blocks.k_len,
            blocks.tile_rows,
            columns.is_some(),
            problem.order,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

/// The transposes of the left matrices, if those have no norm and run down their columns.
fn columns(operands: &Operands, problem: &Problem) -> Option<Tensor> {
    let columns = operands
        .lhs
        .transpose(-1, -2)
        .ok()
        .filter(|_| operands.norm.is_none() && operands.choice.is_none())?;
    let (&height, &step) = columns.shape().last().zip(columns.layout().strides().last())?;
    (height == problem.m && height > 1 && step == 1 && problem.k > 1).then_some(columns)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cores_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    lhs: &View<E>,
    runs: ComptimeOption<usize>,
    prologue: &Prologue<G>,
    rhs: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    scratch: &mut Scratch,
    batch: usize,
    m: usize,
    k: usize,
    block_rows: usize,
    block_cols: usize,
    block_k: usize,
    #[comptime] tile_rows: usize,
    #[comptime] by_columns: bool,
    #[comptime] order: Order,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let n = out.len.div_ceil(lanes) * lanes * parts;
    let scales_at = scratch.own_start::<N>();
    let workspace = scales_at + block_rows.div_ceil(lanes);
    let lhs_at = workspace + WORKSPACE * lanes;
    let rhs_at = lhs_at + block_rows * block_k / lanes;
    let finished_at = rhs_at + block_k;
    let acc_at = finished_at + tile_rows;
    let highs_at = acc_at + block_rows * block_cols / lanes;

    let (down, across) = (m.div_ceil(block_rows), n.div_ceil(block_cols));
    let slices = max(k.div_ceil(block_k), 1usize);
    let routing = &epilogue.routing;
    let tasks = share(routing.batch(batch) * down * across, Spread::Cores);
    for task in tasks.start..tasks.end {
        let matrix = task / (down * across);
        let top = task % down * block_rows;
        let (first_row, rows) = (matrix * m + top, min(block_rows, routing.height(matrix, m) - top));
        let first_col = task / down % across * block_cols;
        let (tiles, panels) = (rows.div_ceil(tile_rows), min(block_cols, n - first_col).div_ceil(lanes));
        for row in 0..rows {
            let scale = prologue.scale::<E, N>(lhs, lhs.start(routing.row(first_row + row)), Team::Core);
            scratch.set(scales_at * lanes + row, scale);
        }
        for index in 0..slices {
            carry_slices::<N>(scratch, highs_at, acc_at, panels * tiles * tile_rows, index, slices);
            let start = index * block_k;
            let len = min(block_k, k - start);
            let slice = Slice { start, len, chunks: len.div_ceil(lanes) };
            let block = Rows { first: first_row, count: rows, at: lhs_at, tile: tile_rows };
            #[comptime]
            match &runs {
                ComptimeOption::Some(runs) => pack_windows::<E, N>(lhs, *runs, &block, &slice, scratch),
                ComptimeOption::None => {
                    if comptime!(by_columns) {
                        pack_columns::<E, N>(lhs, &block, &slice, scratch, workspace);
                    } else {
                        pack_lhs::<E, G, N>(lhs, prologue, routing, &block, &slice, scratch);
                    }
                }
            }
            let all = Panels {
                matrix: routing.matrix(matrix),
                count: n / lanes,
                first: first_col / lanes,
                parts,
                order,
            };
            let is_last = index + 1 == slices;
            for panel in 0..panels {
                let source = all.source::<W, N>(rhs, panel, start, len);
                pack_rhs::<W, N>(rhs, out.len, &source, scratch, rhs_at, workspace);
                // After the last panel comes the first of the next slice.
                let (wraps, later) = (panel + 1 == panels, start + len);
                let (next_start, next_len) =
                    (select(wraps, later, start), select(wraps, min(block_k, k - later), len));
                let next = all.source::<W, N>(rhs, select(wraps, 0usize, panel + 1), next_start, next_len);
                let each = settled(next.vectors.div_ceil(max(tiles * slice.chunks, 1usize)));
                let (col, finishes) =
                    ((all.first + panel) / parts * lanes, is_last && panel % parts == parts - 1);
                for tile in 0..tiles {
                    let (at, row) = (acc_at + (panel * tiles + tile) * tile_rows, tile * tile_rows);
                    let height = min(tile_rows, rows - row);
                    if finishes {
                        for own in 0..height {
                            prefetch_for::<E, N>(
                                &*out,
                                out.start(routing.row(first_row + row + own)) + col,
                                0usize,
                            );
                        }
                    }
                    let places = Places {
                        lhs: settled(lhs_at + row * slice.chunks),
                        rhs: rhs_at,
                        acc: at,
                        result: select(finishes, finished_at, at),
                    };
                    multiply_tile::<W, N>(
                        scratch,
                        &places,
                        &slice,
                        rhs,
                        &next,
                        tile * slice.chunks * each,
                        each,
                        tile_rows,
                    );
                    if finishes {
                        for own in 0..height {
                            let scale = Vector::new(scratch.get(scales_at * lanes + row + own));
                            let last = scratch.read::<N>(finished_at + own) * scale;
                            let mut first = last;
                            if comptime!(parts > 1) {
                                first = scratch.read::<N>(at - tiles * tile_rows + own) * scale;
                            }
                            epilogue.store::<N>(out, first_row + row + own, col, first, last);
                        }
                    }
                }
            }
        }
    }
}

/// Where the operands of a tile start, in vectors of scratch memory; where its accumulators are, and where they go.
#[derive(CubeType)]
struct Places {
    lhs: usize,
    rhs: usize,
    acc: usize,
    result: usize,
}

/// The micro-kernel's loop: adds one tile's product over one slice to its accumulators. With each chunk it prefetches
/// `each` vectors of `next`, from number `first` on.
#[cube]
fn multiply_tile<W: Numeric, N: Size>(
    scratch: &mut Scratch,
    places: &Places,
    slice: &Slice,
    rhs: &View<W>,
    next: &Source,
    first: usize,
    each: usize,
    #[comptime] tile_rows: usize,
) {
    let lanes = N::value();
    let bytes = comptime!(lanes * size_of::<f32>());
    let mut tile = zeros::<N>(tile_rows);
    for chunk in 0..slice.chunks {
        for vector in first + chunk * each..min(first + chunk * each + each, next.vectors) {
            next.prefetch::<W, N>(rhs, vector);
        }
        // The accumulators are on their way in time, if the slice is of any length.
        let prefetched = places.acc + min(3 * chunk, comptime!(tile_rows.saturating_sub(3)));
        prefetch::<f32>(scratch.buffer(), prefetched * bytes, comptime!(3 * bytes), Cache::Far);
        // LLVM unrolls the steps between, which would otherwise spend a twentieth of their instructions on the loop.
        for k in range_stepped(0, lanes, 4) {
            let start = (places.lhs + chunk * tile_rows) * lanes + k;
            let lhs = Lhs { start, row_stride: lanes.runtime(), k_stride: 1usize };
            multiply_add::<N>(&mut tile, &*scratch, lhs, places.rhs + chunk * lanes + k, 4usize);
        }
    }
    if slice.start > 0 {
        #[unroll]
        for row in 0..tile_rows {
            tile[row] += scratch.read::<N>(places.acc + row);
        }
    }
    #[unroll]
    for row in 0..tile_rows {
        scratch.write::<N>(places.result + row, tile[row]);
    }
}
