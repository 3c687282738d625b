//! Attention on a CPU, for many queries.
//!
//! A core takes a block of rows of one key head, and *each lane is a row*. Scores and accumulators are thus
//! kept transposed, both matmuls use GEMM's micro-kernel with keys or values as the broadcast
//! operand, and the online softmax never adds across lanes.
//!
//! A block of keys and values is widened into the core's scratch memory once, and serves every panel
//! of rows. Blocks of rows go round the cores in turn, since causal ones grow in cost.

use cubecl::prelude::*;
use kiln_launch::{Cpu, Launch, Plan, Result, Scratch, Tensor, View, ViewMut, launch, settled};
use kiln_tile::{
    math::{decay, minus_infinity},
    registers::{Lhs, multiply_add, tile_rows, zeros},
    spread::balanced_grid,
    sum::{PLAIN_SLICES, rescale_add},
    team::Team,
};

use crate::attention::{Attention, Kernel, Problem, mask::Sizes, modifier::ALONG_ROWS};

/// The vectors of rows in a block.
const PANELS: usize = 6;

/// The keys in a block, before rounding down to whole tiles.
const KEY_BLOCK: usize = 64;

/// The most rows in the micro-kernel's tile. Tiles of this many cover 64, 128 or 256 features with little to spare.
const TILE_ROWS: usize = 13;

/// The vectors that a panel keeps beside its queries and accumulators: running maxes, denominators, and three of each
/// row's visible key range.
const STATE: usize = 5;

fn key_block(tile_rows: usize) -> usize {
    KEY_BLOCK / tile_rows * tile_rows
}

/// Whether denominators and accumulators take so many blocks that they need low parts. Those follow the accumulators.
fn is_long(problem: &Problem) -> bool {
    problem.keys > PLAIN_SLICES * KEY_BLOCK
}

pub(crate) fn plan(problem: &Problem, cpu: Cpu, lanes: usize) -> Plan<Kernel> {
    let tile_rows = tile_rows(cpu.registers).min(TILE_ROWS);
    let (dim, padded) = (problem.dim, problem.value_dim.next_multiple_of(tile_rows));
    let staged = dim.div_ceil(lanes) + problem.value_dim.div_ceil(lanes);
    // The last tile of values may read up to a tile past the last row.
    let vectors = PANELS * (STATE + dim + padded + if is_long(problem) { padded + 1 } else { 0 })
        + key_block(tile_rows) * (1 + staged)
        + KEY_BLOCK.next_multiple_of(lanes)
        + tile_rows;
    let grid = balanced_grid(cpu.cores, problem.work() / lanes);
    Plan { variant: Kernel::Cores { tile_rows }, grid, lanes, scratch: grid.units * vectors * lanes }
}

pub(crate) fn launch(
    launch: &mut Launch,
    op: &Attention,
    problem: &Problem,
    tile_rows: usize,
    out: &Tensor,
) -> Result<()> {
    let sizes = op.sizes(launch, problem)?;
    // SAFETY: the views have the sizes in `problem`, and `plan` gives each unit the scratch memory
    // that the kernel lays out.
    unsafe {
        launch!(
            launch,
            cores_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(&op.q).scalar().listed_over(3),
            launch.matrices(&op.k).listed_over(2),
            launch.matrices(&op.v).listed_over(2),
            launch.rows_mut(out)?.scalar().listed_over(3),
            launch.scratch()?,
            sizes,
            tile_rows,
            is_long(problem),
            launch.elem(out)?,
        );
    }
    Ok(())
}

/// Where a panel's data lie, in vectors of scratch memory.
#[derive(CubeType)]
struct Panel {
    row_maxes: usize,
    denominators: usize,
    numbers: usize,
    firsts: usize,
    seen: usize,
    queries: usize,
    acc: usize,
}

/// Where a core's data lie, in vectors of scratch memory.
#[derive(CubeType)]
struct Places {
    panels: usize,
    panel_len: usize,
    scores: usize,
    biases: usize,
    keys: usize,
    values: usize,
    dim: usize,
    value_dim: usize,
    /// The vectors of accumulators in a panel.
    padded: usize,
    #[cube(comptime)]
    long: bool,
}

#[cube]
impl Places {
    fn panel(&self, index: usize) -> Panel {
        let at = self.panels + index * self.panel_len;
        Panel {
            row_maxes: at,
            denominators: at + 1,
            numbers: at + 2,
            firsts: at + 3,
            seen: at + 4,
            queries: at + STATE,
            acc: at + STATE + self.dim,
        }
    }

    /// Makes the vector at `at` itself times `rescale_by`, plus `term`. Its low part is at `low`, if it has one.
    fn rescale_add<N: Size>(
        &self,
        scratch: &mut Scratch,
        at: usize,
        low: usize,
        rescale_by: Vector<f32, N>,
        term: Vector<f32, N>,
    ) {
        if comptime!(self.long) {
            rescale_add::<N>(scratch, at, low, rescale_by, term);
        } else {
            let sum = fma(scratch.read::<N>(at), rescale_by, term);
            scratch.write::<N>(at, sum);
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn cores_kernel<E: Numeric, N: Size>(
    q: &View<E>,
    k: &View<E>,
    v: &View<E>,
    out: &mut ViewMut<E>,
    scratch: &mut Scratch,
    sizes: &mut Sizes,
    #[comptime] tile_rows: usize,
    #[comptime] long: bool,
    #[define(E)] _elem: ElemType,
) {
    sizes.verify();
    let lanes = N::value();
    let key_block = comptime!(key_block(tile_rows));
    let panels = scratch.own_start::<N>();
    let padded = v.len.div_ceil(tile_rows) * tile_rows;
    let panel_len = STATE + k.len + padded + comptime!(usize::from(long)) * (padded + 1);
    let scores = panels + PANELS * panel_len;
    let (biases, keys) =
        (scores + key_block, scores + key_block + comptime!(KEY_BLOCK.next_multiple_of(lanes)));
    let values = keys + key_block * k.len.div_ceil(lanes);
    let places = Places {
        panels,
        panel_len,
        scores,
        biases,
        keys,
        values,
        dim: k.len,
        value_dim: v.len,
        padded,
        long,
    };

    let row_blocks = sizes.tiles(sizes.rows, PANELS * lanes);
    for task in range_stepped(UNIT_POS as usize, sizes.key_heads * row_blocks, CUBE_DIM as usize) {
        let (matrix, number) = (task % sizes.key_heads, row_blocks - 1 - task / sizes.key_heads);
        let (head, top, rows) = sizes.query_tile(matrix, number, PANELS * lanes, sizes.group);
        let count = rows.div_ceil(lanes);
        for index in 0..count {
            start_panel::<E, N>(q, &*sizes, head, top + index * lanes, scratch, &places, index);
        }
        let seen = select(rows > 0, sizes.seen(head, max(top + rows, 1usize) - 1), 0usize);
        for first in range_stepped(sizes.first_by(head, top / sizes.group, 1usize), seen, key_block) {
            let staged = settled(min(key_block, seen - first));
            let is_live =
                sizes.is_live(head, top / sizes.group, (top + rows - 1) / sizes.group, first, first + staged);
            if is_live {
                stage::<E, N>(k, matrix, first, staged, scratch, places.keys, tile_rows);
                stage::<E, N>(v, matrix, first, staged, scratch, places.values, 1usize);
            }
            for index in 0..select(is_live, count, 0usize) {
                let (position, last) =
                    ((top + index * lanes) / sizes.group, top + min((index + 1) * lanes, rows) - 1);
                let seen = sizes.seen(head, last);
                if first < seen
                    && first + staged > sizes.first_by(head, position, 1usize)
                    && sizes.is_live(head, position, last / sizes.group, first, first + staged)
                {
                    let count = settled(min(staged, seen - first));
                    if comptime!(sizes.masked) {
                        stage_biases::<N>(
                            &*sizes,
                            head,
                            top + index * lanes,
                            first,
                            count,
                            scratch,
                            places.biases,
                        );
                    }
                    attend::<N>(sizes, scratch, &places, head, index, first, count, tile_rows);
                }
            }
        }
        for row in 0..rows {
            let (panel, lane) = (places.panel(row / lanes), row % lanes);
            let (visible, row_max) =
                (sizes.row_visible(head, top + row), scratch.get(panel.row_maxes * lanes + lane));
            let denominator =
                sizes.denominator(&visible, row_max, scratch.get(panel.denominators * lanes + lane));
            let (scale, to) = (sizes.normalizer(&visible, denominator), out.start(visible.query));
            sizes.record(&visible, row_max, denominator);
            for col in 0..out.len {
                out.set::<f32>(to, col, scratch.get((panel.acc + col) * lanes + lane) * scale);
            }
        }
    }
}

/// Transposes the scaled queries from row `top` on into a panel, and clears its state. The last row
/// repeats to fill it.
#[cube]
fn start_panel<E: Numeric, N: Size>(
    q: &View<E>,
    sizes: &Sizes,
    head: usize,
    top: usize,
    scratch: &mut Scratch,
    places: &Places,
    index: usize,
) {
    let lanes = N::value();
    let panel = places.panel(index);
    for at in panel.row_maxes..panel.row_maxes + places.panel_len {
        scratch.write::<N>(at, Vector::new(0.0f32));
    }
    scratch.write::<N>(panel.row_maxes, Vector::min_value());
    let last = sizes.query_end(head) * sizes.group - 1;
    for lane in 0..lanes {
        let visible = sizes.row_visible(head, min(top + lane, last));
        scratch.set(panel.numbers * lanes + lane, f32::reinterpret(visible.query as u32));
        scratch.set(panel.firsts * lanes + lane, f32::reinterpret(visible.first as u32));
        scratch.set(panel.seen * lanes + lane, f32::reinterpret(visible.seen as u32));
        let from = q.start(visible.query);
        for col in 0..q.len {
            scratch.set((panel.queries + col) * lanes + lane, q.get::<f32>(from, col) * sizes.scale);
        }
    }
}

/// Widens `count` keys or values from number `first` on into scratch memory, as [tile, vector, row]. A
/// micro-kernel then finds its rows at fixed distances, and needs no pointer for each.
#[cube]
fn stage<E: Numeric, N: Size>(
    source: &View<E>,
    matrix: usize,
    first: usize,
    count: usize,
    scratch: &mut Scratch,
    at: usize,
    #[comptime] tile_rows: usize,
) {
    let vectors = source.len.div_ceil(N::value());
    let top = source.start(matrix) + first * source.pitch;
    for row in 0..count {
        for vector in 0..vectors {
            let values = source.load::<N>(top + row * source.pitch, vector * N::value());
            scratch
                .write::<N>(at + (row / tile_rows * vectors + vector) * tile_rows + row % tile_rows, values);
        }
    }
}

/// Transposes the mask of the panel from row `top` on, for `count` keys from number `first` on.
#[cube]
fn stage_biases<N: Size>(
    sizes: &Sizes,
    head: usize,
    top: usize,
    first: usize,
    count: usize,
    scratch: &mut Scratch,
    at: usize,
) {
    let lanes = N::value();
    for lane in 0..lanes {
        let visible = sizes.row_visible(head, min(top + lane, sizes.rows - 1));
        for key in range_stepped(0, count, lanes) {
            let biases = sizes.bias::<N>(&visible, first + key);
            #[unroll]
            for own in 0..lanes {
                scratch.set((at + key + own) * lanes + lane, biases.extract(own));
            }
        }
    }
}

/// Takes `count` staged keys, the first of which is number `first`, into one panel's accumulators.
///
/// The last tile of each matmul may run into stale scratch memory. Those scores are masked, and
/// those accumulators are never stored.
#[cube]
fn attend<N: Size>(
    sizes: &mut Sizes,
    scratch: &mut Scratch,
    places: &Places,
    head: usize,
    index: usize,
    first: usize,
    count: usize,
    #[comptime] tile_rows: usize,
) {
    let lanes = N::value();
    let panel = places.panel(index);
    let vectors = places.dim.div_ceil(lanes);
    for key in range_stepped(0, count, tile_rows) {
        let mut tile = zeros::<N>(tile_rows);
        for vector in 0..vectors {
            let (start, col) = ((places.keys + key * vectors + vector * tile_rows) * lanes, vector * lanes);
            let lhs = Lhs { start, row_stride: lanes.runtime(), k_stride: 1usize };
            multiply_add::<N>(&mut tile, &*scratch, lhs, panel.queries + col, min(lanes, places.dim - col));
        }
        #[unroll]
        for row in 0..tile_rows {
            scratch.write::<N>(places.scores + key + row, tile[row]);
        }
    }

    let seen = Vector::<u32, N>::reinterpret(scratch.read::<N>(panel.seen));
    let old_maxes = scratch.read::<N>(panel.row_maxes);
    let mut row_maxes = old_maxes;
    let numbers = Vector::<u32, N>::reinterpret(scratch.read::<N>(panel.numbers));
    let coordinates = sizes.coordinates::<N>(numbers, sizes.shift(head));
    let prepared = sizes.prepare::<N>(&coordinates, ALONG_ROWS);
    for key in 0..count {
        let (number, hidden) = (Vector::new((first + key) as u32), Vector::new(minus_infinity()));
        let mut scores = sizes.capped::<N>(scratch.read::<N>(places.scores + key));
        if comptime!(sizes.hides) {
            let bias = if comptime!(sizes.masked) {
                scratch.read::<N>(places.biases + key)
            } else {
                let firsts = Vector::<u32, N>::reinterpret(scratch.read::<N>(panel.firsts));
                select_many(number.less_than(&firsts), hidden, Vector::new(0.0f32))
            };
            let values = sizes.evaluate::<N>(&prepared, &coordinates, number, scores, ALONG_ROWS);
            scores = sizes.modified::<N>(&values, scores, bias, number.less_than(&seen));
        }
        let scores = select_many(number.less_than(&seen), scores, hidden);
        row_maxes = select_many(scores.greater_than(&row_maxes), scores, row_maxes);
        scratch.write::<N>(places.scores + key, scores);
    }
    let rescale_by = decay::<N>(old_maxes - row_maxes, Team::Core);
    let mut denominators = Vector::<f32, N>::new(0.0f32);
    for key in 0..count {
        let weights = decay::<N>(scratch.read::<N>(places.scores + key) - row_maxes, Team::Core);
        denominators += weights;
        scratch.write::<N>(
            places.scores + key,
            sizes.kept::<N>(weights, numbers, Vector::new((first + key) as u32)),
        );
    }
    scratch.write::<N>(panel.row_maxes, row_maxes);
    places.rescale_add::<N>(
        scratch,
        panel.denominators,
        panel.acc + 2 * places.padded,
        rescale_by,
        denominators,
    );

    let value_pitch = places.value_dim.div_ceil(lanes) * lanes;
    for col in range_stepped(0, places.value_dim, tile_rows) {
        let mut tile = zeros::<N>(tile_rows);
        let lhs = Lhs { start: places.values * lanes + col, row_stride: 1usize, k_stride: value_pitch };
        multiply_add::<N>(&mut tile, &*scratch, lhs, places.scores, count);
        #[unroll]
        for row in 0..tile_rows {
            let at = panel.acc + col + row;
            places.rescale_add::<N>(scratch, at, at + places.padded, rescale_by, tile[row]);
        }
    }
}
