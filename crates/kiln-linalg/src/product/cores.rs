//! The CPU's product for many rows.
//!
//! The result is cut into blocks, and each core takes whole blocks, so cores share nothing and never
//! wait. A core walks the depth in slices. For each slice it widens both operands to `f32` in its own
//! scratch memory, in the order that the register tile reads them:
//!
//! - The left block is [tile, chunk, row, lane]. Packing is then plain vector copies, and a tile
//!   still reads one unbroken stream.
//! - The right block is packed a few panels at a time, as [panel, k, lane]. One panel stays in L1
//!   while every tile of the left block streams past it.
//!
//! Sums stay in scratch memory as `f32`, tile after tile, until the last slice.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, launch};
use kiln_tile::{
    registers::{Left, multiply_add, tile_rows, zeros},
    spread::{Spread, core_grid, share},
    team::Team,
};
use serde::{Deserialize, Serialize};

use super::{Kernel, Operands, Order, Problem, epilogue::Epilogue, prologue::Prologue};

/// The panels packed together, so that a row of the right operand is read several cache lines at
/// a time. It is even, so that it holds whole pairs of a gated product.
const GROUP: usize = 8;

/// The longest sides of a block. Longer ones pack less often; these keep its sums to 2 MiB.
const MAX_ROWS: usize = 512;
const MAX_COLS: usize = 1024;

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
    blocks(problem, cpu, lanes).1
}

pub(super) fn blocks(problem: &Problem, cpu: Cpu, lanes: usize) -> (Blocks, Plan<Kernel>) {
    let [batch, m, k, n] = [problem.batch, problem.m, problem.k, problem.n].map(|len| len.max(1));
    // The panels of a gated product's parts alternate, and a block takes whole pairs.
    let pair = problem.parts * lanes;
    let n = n.div_ceil(lanes) * pair;
    let grid = core_grid(cpu.cores, problem.work() / lanes);
    let tile_rows = tile_rows(cpu.registers);
    // A panel takes a little over half of L1, which leaves room for the left operand's stream.
    let max_depth = (cpu.l1_bytes * 5 / 8 / (lanes * size_of::<f32>())).max(lanes);
    let depth = k.div_ceil(k.div_ceil(max_depth)).next_multiple_of(lanes);

    // Of the even cuts that keep blocks in bounds, take the one whose busiest core is done first.
    let cuts = |len: usize, max: usize, multiple: usize| {
        let fewest = len.div_ceil(max);
        (fewest..fewest + grid.units).map(move |parts| len.div_ceil(parts).next_multiple_of(multiple))
    };
    let time = |&(rows, cols): &(usize, usize)| {
        let rounds = (batch * m.div_ceil(rows) * n.div_ceil(cols)).div_ceil(grid.units);
        rounds * (rows * cols + PACK_COST * (rows + cols))
    };
    let (rows, cols) = cuts(m, MAX_ROWS, tile_rows)
        .flat_map(|rows| cuts(n, MAX_COLS, pair).map(move |cols| (rows, cols)))
        .min_by_key(time)
        .unwrap_or((tile_rows, pair));

    let scratch =
        grid.units * (rows * depth + GROUP * lanes * depth + rows * cols + rows.next_multiple_of(lanes));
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
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out from the same `blocks`.
    unsafe {
        launch!(
            launch,
            cores_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(unfolded.map_or(&operands.left, |(windows, _)| windows)),
            unfolded.map(|(_, runs)| runs).into(),
            operands.prologue(|tensor| launch.rows(tensor)),
            launch.matrices(operands.right.tensor()),
            operands.epilogue(launch, launch.lanes())?,
            launch.rows(out),
            launch.scratch()?,
            problem.batch,
            problem.m,
            blocks.rows,
            blocks.cols,
            blocks.depth,
            blocks.tile_rows,
            problem.order == Order::Panels,
            operands.elems(launch)?,
        );
    }
    Ok(())
}

/// A slice of the depth.
#[derive(CubeType)]
struct Slice {
    start: usize,
    len: usize,
    /// `len` in vectors, rounded up. Both operands are padded to that with zeros.
    chunks: usize,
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
    block_rows: usize,
    block_cols: usize,
    block_depth: usize,
    #[comptime] tile_rows: usize,
    #[comptime] in_panels: bool,
    #[define(E, G, W, B)] _elems: [ElemType; 4],
) {
    let lanes = N::value();
    let parts = comptime!(epilogue.parts);
    let n = out.len.div_ceil(lanes) * lanes * parts;
    let mut k = left.len;
    #[comptime]
    if let ComptimeOption::Some(runs) = &runs {
        k = *runs * left.len.div_ceil(lanes) * lanes;
    }
    let scales_at = scratch.own_start::<N>();
    let left_at = scales_at + block_rows.div_ceil(lanes);
    let right_at = left_at + block_rows * block_depth / lanes;
    let sums_at = right_at + GROUP * block_depth;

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
            let start = index * block_depth;
            let len = min(block_depth, k - start);
            let slice = Slice { start, len, chunks: len.div_ceil(lanes) };
            #[comptime]
            match &runs {
                ComptimeOption::Some(runs) => {
                    pack_windows::<E, N>(left, *runs, first_row, rows, &slice, scratch, left_at, tile_rows)
                }
                ComptimeOption::None => {
                    pack_left::<E, G, N>(left, prologue, first_row, rows, &slice, scratch, left_at, tile_rows)
                }
            }
            for group in range_stepped(0, panels, GROUP) {
                let (first, count) = (first_col / lanes + group, min(GROUP, panels - group));
                pack_right::<W, N>(right, matrix, first, count, &slice, scratch, right_at, parts, in_panels);
                let group_at = sums_at + group * tiles * tile_rows;
                for panel in 0..count {
                    for tile in 0..tiles {
                        multiply_tile::<N>(
                            scratch,
                            left_at + tile * slice.chunks * tile_rows,
                            right_at + panel * slice.chunks * lanes,
                            group_at + (panel * tiles + tile) * tile_rows,
                            &slice,
                            tile_rows,
                        );
                    }
                }
                if index + 1 == slices {
                    for row in 0..rows {
                        let scale = Vector::new(scratch.get(scales_at * lanes + row));
                        for panel in range_stepped(0, count, parts) {
                            let at = group_at + panel * tiles * tile_rows + row;
                            let sums = scratch.read::<N>(at) * scale;
                            let last = scratch.read::<N>(at + (parts - 1) * tiles * tile_rows) * scale;
                            epilogue.store::<N>(
                                out,
                                first_row + row,
                                (first + panel) / parts * lanes,
                                sums,
                                last,
                            );
                        }
                    }
                }
            }
        }
    }
}

/// Adds one tile's product over one slice to its sums. Positions count vectors of scratch memory.
#[cube]
fn multiply_tile<N: Size>(
    scratch: &mut Scratch,
    left_at: usize,
    right_at: usize,
    sums_at: usize,
    slice: &Slice,
    #[comptime] tile_rows: usize,
) {
    let lanes = N::value();
    let mut tile = zeros::<N>(tile_rows);
    for chunk in 0..slice.chunks {
        let start = (left_at + chunk * tile_rows) * lanes;
        let left = Left { start, row_stride: lanes.runtime(), depth_stride: 1usize };
        multiply_add::<N>(&mut tile, &*scratch, left, right_at + chunk * lanes, lanes);
    }
    if slice.start > 0 {
        #[unroll]
        for row in 0..tile_rows {
            tile[row] += scratch.read::<N>(sums_at + row);
        }
    }
    #[unroll]
    for row in 0..tile_rows {
        scratch.write::<N>(sums_at + row, tile[row]);
    }
}

/// Packs `rows` rows. The last one repeats to fill its tile.
#[cube]
fn pack_left<E: Numeric, G: Numeric, N: Size>(
    left: &View<E>,
    prologue: &Prologue<G>,
    first_row: usize,
    rows: usize,
    slice: &Slice,
    scratch: &mut Scratch,
    at: usize,
    #[comptime] tile_rows: usize,
) {
    for row in 0..rows.div_ceil(tile_rows) * tile_rows {
        let from = left.start(first_row + min(row, rows - 1));
        let to = at + row / tile_rows * slice.chunks * tile_rows + row % tile_rows;
        for chunk in 0..slice.chunks {
            let col = slice.start + chunk * N::value();
            let values = prologue.weigh::<N>(left.load::<N>(from, col), col);
            scratch.write::<N>(to + chunk * tile_rows, values);
        }
    }
}

/// [`pack_left`], where a row is `runs` rows of `windows`, each padded to whole vectors. Every row has its runs
/// at the same distances from its first.
#[cube]
fn pack_windows<E: Numeric, N: Size>(
    windows: &View<E>,
    runs: usize,
    first_row: usize,
    rows: usize,
    slice: &Slice,
    scratch: &mut Scratch,
    at: usize,
    #[comptime] tile_rows: usize,
) {
    let (lanes, origin) = (N::value(), windows.start(0usize));
    let in_run = windows.len.div_ceil(lanes);
    let mut tops = Array::<usize>::new(tile_rows);
    for tile in 0..rows.div_ceil(tile_rows) {
        for row in 0..tile_rows {
            tops[row] = windows.start((first_row + min(tile * tile_rows + row, rows - 1)) * runs);
        }
        for chunk in 0..slice.chunks {
            let vector = slice.start / lanes + chunk;
            let (distance, col) = (windows.start(vector / in_run) - origin, vector % in_run * lanes);
            for row in 0..tile_rows {
                let values = windows.load::<N>(tops[row] + distance, col);
                scratch.write::<N>(at + (tile * slice.chunks + chunk) * tile_rows + row, values);
            }
        }
    }
}

/// Packs `count` panels from number `first` on, reading along whichever way the memory runs.
#[cube]
fn pack_right<W: Numeric, N: Size>(
    right: &View<W>,
    matrix: usize,
    first: usize,
    count: usize,
    slice: &Slice,
    scratch: &mut Scratch,
    at: usize,
    #[comptime] parts: usize,
    #[comptime] in_panels: bool,
) {
    let lanes = N::value();
    let padded = slice.chunks * lanes;
    let strided = right.is_strided();
    if comptime!(in_panels || strided || parts > 1) {
        for panel in 0..count {
            let (top, col) = panel_start::<W, N>(right, matrix, first + panel, parts, in_panels);
            for k in 0..slice.len {
                let values = right.load::<N>(top + (slice.start + k) * right.pitch, col);
                scratch.write::<N>(at + panel * padded + k, values);
            }
        }
    } else {
        let top = right.start(matrix);
        for k in 0..slice.len {
            for panel in 0..count {
                let values = right.load::<N>(top + (slice.start + k) * right.pitch, (first + panel) * lanes);
                scratch.write::<N>(at + panel * padded + k, values);
            }
        }
    }
    for panel in 0..count {
        for k in slice.len..padded {
            scratch.write::<N>(at + panel * padded + k, Vector::new(0.0f32));
        }
    }
}

/// The (row, col) address of the top of panel number `panel` of `matrix`. Parts alternate.
#[cube]
pub(super) fn panel_start<W: Numeric, N: Size>(
    right: &View<W>,
    matrix: usize,
    panel: usize,
    #[comptime] parts: usize,
    #[comptime] in_panels: bool,
) -> (usize, usize) {
    if comptime!(in_panels) {
        (right.start(panel), 0usize.runtime())
    } else {
        (right.start(matrix * parts + panel % parts), panel / parts * N::value())
    }
}
