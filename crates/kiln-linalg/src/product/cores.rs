//! The CPU's product for many rows.
//!
//! The result is cut into blocks, and each core takes whole blocks, so cores share nothing and never
//! wait. A core walks the depth in slices, and [packs](super::packing) both operands of each in its own
//! scratch memory. The left block stays in L2. The right is packed a panel at a time, which stays in L1 while every
//! tile of the left block streams past it. Meanwhile the next panel is on its way from memory.
//!
//! Sums stay in scratch memory as `f32`, tile after tile. After its last slice a tile goes straight to the result. With
//! very many slices, they have high parts there too.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, launch, settled};
use kiln_tile::{
    cpu::{Cache, prefetch},
    registers::{Left, TRANSPOSE_ROOM, fitting_tile_rows, multiply_add, tile_rows, zeros},
    spread::{Spread, core_grid, share},
    sum::{PLAIN_SLICES, carry_slices},
    team::Team,
};
use serde::{Deserialize, Serialize};

use super::{
    Kernel, Operands, Order, Problem,
    epilogue::Epilogue,
    packing::{Panels, Rows, Slice, Source, ask_for, pack_columns, pack_left, pack_right, pack_windows},
    prologue::Prologue,
};
use crate::quantized;

/// The columns of the widest block, and the fewest rows that a small cache brings the tallest down to. Longer sides
/// pack less often.
const MAX_COLS: usize = 1024;
const LEAST_MAX_ROWS: usize = 256;

/// The vectors for each lane that transposing takes: its room, and a square for its result.
const ROOM: usize = TRANSPOSE_ROOM + 1;

/// The time to pack one value, in multiply-adds.
const PACK_COST: usize = 16;

/// The block sizes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocks {
    /// The rows of a register tile.
    tile_rows: usize,
    /// The rows of a block: a multiple of `tile_rows`.
    rows: usize,
    /// The columns of a block: a multiple of the lanes.
    cols: usize,
    /// The length of a slice of the depth: a multiple of the lanes.
    depth: usize,
}

pub(super) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    // A tile that is four registers wide takes fewer instructions for each multiply-add, where there are enough of
    // them. Packed weights have their own width.
    let fits = problem.n.next_multiple_of(2 * lanes) * 15 <= problem.n.next_multiple_of(lanes) * 16;
    let is_wide = cpu.registers >= 32 && fits && !problem.order.is_in_panels();
    let (mut pairs, factor) = (cpu, if is_wide { 2 } else { 1 });
    pairs.registers /= factor;
    blocks(problem, pairs, factor * lanes, fitting_tile_rows(problem.m.max(5), tile_rows(pairs.registers), 1))
        .1
}

pub(super) fn blocks(problem: &Problem, cpu: Cpu, lanes: usize, tile_rows: usize) -> (Blocks, Plan<Kernel>) {
    let [batch, m, k, n] = [problem.batch, problem.m, problem.k, problem.n].map(|len| len.max(1));
    // The panels of a gated product's parts alternate, and a block takes whole pairs.
    let pair = problem.parts * lanes;
    let n = n.div_ceil(lanes) * pair;
    let grid = core_grid(cpu.cores, problem.work() / lanes);
    // A panel takes up to two thirds of L1, which leaves room for the left operand's stream.
    let max_depth = (cpu.l1_bytes * 2 / 3 / (lanes * size_of::<f32>()) / lanes).max(1) * lanes;
    let grain = problem.order.format().map_or(lanes, |_| lanes.max(quantized::GROUP));
    let depth = k.div_ceil(k.div_ceil(max_depth)).next_multiple_of(grain);
    let max_rows =
        (cpu.l2_bytes * 2 / 5 / (max_depth * size_of::<f32>())).clamp(LEAST_MAX_ROWS, 2 * LEAST_MAX_ROWS);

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

    let operands = rows * depth + lanes * depth + ROOM * lanes * lanes;
    let sums = rows * cols * if k.div_ceil(depth) > PLAIN_SLICES { 2 } else { 1 };
    let scratch = grid.units * (operands + tile_rows * lanes + sums + rows.next_multiple_of(lanes));
    let blocks = Blocks { tile_rows, rows, cols, depth };
    (blocks, Plan { variant: Kernel::Cores(blocks), grid, lanes, scratch })
}

pub(super) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    blocks: Blocks,
    unfolded: Option<(&Tensor, usize)>,
    out: &Tensor,
) -> Result<()> {
    let right = operands.right.tensor();
    let right = if problem.order == Order::AlongDepth { right.transpose(-1, -2)? } else { right.clone() };
    let columns = unfolded.is_none().then(|| columns(operands, problem)).flatten();
    let left = match (unfolded, &columns) {
        (Some((windows, _)), _) => launch.rows(windows).listed_over(4),
        (None, Some(columns)) => launch.matrices(columns),
        (None, None) => launch.rows(&operands.left),
    };
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out from the same `blocks`.
    unsafe {
        launch!(
            launch,
            cores_kernel::launch_unchecked,
            launch.lanes(),
            left,
            unfolded.map(|(_, runs)| runs).into(),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(&right),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows(out).listed_over(if unfolded.is_some() { 2 } else { 1 }),
            launch.scratch()?,
            problem.batch,
            problem.m,
            problem.k,
            blocks.rows,
            blocks.cols,
            blocks.depth,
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
    let columns = operands.left.transpose(-1, -2).ok().filter(|_| operands.norm.is_none())?;
    let (&height, &step) = columns.shape().last().zip(columns.layout().strides().last())?;
    (height == problem.m && height > 1 && step == 1 && problem.k > 1).then_some(columns)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cores_kernel<E: Numeric, G: Numeric, W: Numeric, B: Numeric, N: Size>(
    left: &View<E>,
    runs: ComptimeOption<usize>,
    prologue: &Prologue<G>,
    right: &View<W>,
    epilogue: &Epilogue<E, B>,
    out: &mut View<E>,
    scratch: &mut Scratch,
    batch: usize,
    m: usize,
    k: usize,
    block_rows: usize,
    block_cols: usize,
    block_depth: usize,
    #[comptime] tile_rows: usize,
    #[comptime] by_columns: bool,
    #[comptime] order: Order,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let n = out.len.div_ceil(lanes) * lanes * parts;
    let scales_at = scratch.own_start::<N>();
    let room = scales_at + block_rows.div_ceil(lanes);
    let left_at = room + ROOM * lanes;
    let right_at = left_at + block_rows * block_depth / lanes;
    let finished_at = right_at + block_depth;
    let sums_at = finished_at + tile_rows;
    let highs_at = sums_at + block_rows * block_cols / lanes;

    let (down, across) = (m.div_ceil(block_rows), n.div_ceil(block_cols));
    let slices = max(k.div_ceil(block_depth), 1usize);
    let tasks = share(batch * down * across, Spread::Cores);
    for task in tasks.start..tasks.end {
        let matrix = task / (down * across);
        let top = task % down * block_rows;
        let (first_row, rows) = (matrix * m + top, min(block_rows, m - top));
        let first_col = task / down % across * block_cols;
        let (tiles, panels) = (rows.div_ceil(tile_rows), min(block_cols, n - first_col).div_ceil(lanes));
        for row in 0..rows {
            let scale = prologue.scale::<E, N>(left, left.start(first_row + row), Team::Core);
            scratch.set(scales_at * lanes + row, scale);
        }
        for index in 0..slices {
            carry_slices::<N>(scratch, highs_at, sums_at, panels * tiles * tile_rows, index, slices);
            let start = index * block_depth;
            let len = min(block_depth, k - start);
            let slice = Slice { start, len, chunks: len.div_ceil(lanes) };
            let block = Rows { first: first_row, count: rows, at: left_at, tile: tile_rows };
            #[comptime]
            match &runs {
                ComptimeOption::Some(runs) => pack_windows::<E, N>(left, *runs, &block, &slice, scratch),
                ComptimeOption::None => {
                    if comptime!(by_columns) {
                        pack_columns::<E, N>(left, &block, &slice, scratch, room);
                    } else {
                        pack_left::<E, G, N>(left, prologue, &block, &slice, scratch);
                    }
                }
            }
            let all = Panels { matrix, first: first_col / lanes, parts, order };
            let is_last = index + 1 == slices;
            for panel in 0..panels {
                let source = all.source::<W, N>(right, panel, start, len);
                pack_right::<W, N>(right, out.len, &source, scratch, right_at, room);
                // After the last panel comes the first of the next slice.
                let (wraps, later) = (panel + 1 == panels, start + len);
                let (next_start, next_len) =
                    (select(wraps, later, start), select(wraps, min(block_depth, k - later), len));
                let next = all.source::<W, N>(right, select(wraps, 0usize, panel + 1), next_start, next_len);
                let each = settled(next.vectors.div_ceil(max(tiles * slice.chunks, 1usize)));
                let (col, finishes) =
                    ((all.first + panel) / parts * lanes, is_last && panel % parts == parts - 1);
                for tile in 0..tiles {
                    let (at, row) = (sums_at + (panel * tiles + tile) * tile_rows, tile * tile_rows);
                    let height = min(tile_rows, rows - row);
                    if finishes {
                        for own in 0..height {
                            ask_for::<E, N>(&*out, out.start(first_row + row + own) + col, 0usize);
                        }
                    }
                    let places = Places {
                        left: settled(left_at + row * slice.chunks),
                        right: right_at,
                        sums: at,
                        result: select(finishes, finished_at, at),
                    };
                    multiply_tile::<W, N>(
                        scratch,
                        &places,
                        &slice,
                        right,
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

/// Where the operands of a tile start, in vectors of scratch memory; where its sums are, and where they go.
#[derive(CubeType)]
struct Places {
    left: usize,
    right: usize,
    sums: usize,
    result: usize,
}

/// Adds one tile's product over one slice to its sums. With each chunk it asks for `each` vectors of `next`, from
/// number `first` on.
#[cube]
fn multiply_tile<W: Numeric, N: Size>(
    scratch: &mut Scratch,
    places: &Places,
    slice: &Slice,
    right: &View<W>,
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
            next.ask::<W, N>(right, vector);
        }
        // The sums are on their way in time, if the slice is of any length.
        let asked = places.sums + min(3 * chunk, comptime!(tile_rows.saturating_sub(3)));
        prefetch::<f32>(scratch.buffer(), asked * bytes, comptime!(3 * bytes), Cache::Far);
        // LLVM unrolls the steps between, which would otherwise spend a twentieth of their instructions on the loop.
        for k in range_stepped(0, lanes, 4) {
            let start = (places.left + chunk * tile_rows) * lanes + k;
            let left = Left { start, row_stride: lanes.runtime(), depth_stride: 1usize };
            multiply_add::<N>(&mut tile, &*scratch, left, places.right + chunk * lanes + k, 4usize);
        }
    }
    if slice.start > 0 {
        #[unroll]
        for row in 0..tile_rows {
            tile[row] += scratch.read::<N>(places.sums + row);
        }
    }
    #[unroll]
    for row in 0..tile_rows {
        scratch.write::<N>(places.result + row, tile[row]);
    }
}
