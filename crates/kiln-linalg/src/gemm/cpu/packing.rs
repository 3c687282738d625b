//! Widening the operands of a CPU's GEMM to `f32` in scratch memory, in the order that a micro-kernel tile reads.
//!
//! The left is [tile, chunk, row, lane]: packing is plain vector copies, and a tile still reads one unbroken
//! stream. The right is [panel, k, lane]. An operand that runs the other way is transposed in squares.

use cubecl::prelude::*;
use kiln_launch::{Scratch, View};
use kiln_tile::{
    cpu::{Cache, prefetch},
    registers::transpose,
};

use crate::gemm::{Order, prologue::Prologue, routing::Routing};
use crate::quantized::{GROUP, QUADS, decode::Group};

/// How many rows ahead A is prefetched.
const LEAD_ROWS: usize = 8;

/// A slice of K.
#[derive(CubeType)]
pub(crate) struct Slice {
    pub start: usize,
    pub len: usize,
    /// `len` in vectors, rounded up. Both operands are padded to that with zeros.
    pub chunks: usize,
}

/// The rows of A that are packed, and the vector of scratch memory where they go.
#[derive(CubeType)]
pub(crate) struct Rows {
    pub first: usize,
    pub count: usize,
    pub at: usize,
    #[cube(comptime)]
    pub tile: usize,
}

#[cube]
impl Rows {
    /// Where the first chunk of a row goes. Its others follow, a tile's rows apart.
    fn place(&self, row: usize, slice: &Slice) -> usize {
        self.at + row / self.tile * slice.chunks * self.tile + row % self.tile
    }
}

/// Prefetches the vector of `view` that starts `distance` bytes after `address`.
#[cube]
pub(crate) fn prefetch_for<W: Numeric, N: Size>(view: &View<W>, address: usize, distance: usize) {
    let (size, lanes) = (size_of_elem::<W>(), N::value());
    prefetch::<W>(view.buffer(), address * size + distance, comptime!(lanes * size), Cache::Far);
}

#[cube]
pub(crate) fn size_of_elem<W: Numeric>() -> comptime_type!(usize) {
    let elem = elem_type_of::<W>();
    comptime!(elem.size())
}

/// Packs rows of `lhs`. The last one repeats to fill its tile.
#[cube]
pub(crate) fn pack_lhs<E: Numeric, G: Numeric, N: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    routing: &Routing,
    rows: &Rows,
    slice: &Slice,
    scratch: &mut Scratch,
) {
    for row in 0..rows.count.div_ceil(rows.tile) * rows.tile {
        let (from, to) =
            (lhs.start(routing.row(rows.first + min(row, rows.count - 1))), rows.place(row, slice));
        let later = lhs.start(routing.row(rows.first + min(row + LEAD_ROWS, rows.count - 1)));
        for chunk in 0..slice.chunks {
            let col = slice.start + chunk * N::value();
            prefetch_for::<E, N>(lhs, later + col, 0usize);
            scratch.write::<N>(to + chunk * rows.tile, prologue.weigh::<N>(lhs.load::<N>(from, col), col));
        }
    }
}

/// [`pack_lhs`] from the transposes of its matrices, which have `height` rows. The rest of the last tile is zeros.
#[cube]
pub(crate) fn pack_columns<E: Numeric, N: Size>(
    columns: &View<E>,
    rows: &Rows,
    slice: &Slice,
    scratch: &mut Scratch,
    workspace: usize,
) {
    let lanes = N::value();
    let (top, first) = (columns.start(rows.first / columns.len), rows.first % columns.len);
    for chunk in 0..slice.chunks {
        for col in range_stepped(first / lanes * lanes, first + rows.count, lanes) {
            let from = top + (slice.start + chunk * lanes) * columns.pitch;
            for line in 0..lanes {
                prefetch_for::<E, N>(columns, from + line * columns.pitch + col + 2 * lanes, 0usize);
            }
            load_square::<E, N>(columns, from, col, slice.len - chunk * lanes, scratch, workspace);
            transpose::<N>(scratch, workspace, workspace + 2 * lanes);
            for row in max(col, first)..min(col + lanes, first + rows.count) {
                let values = scratch.read::<N>(workspace + 2 * lanes + row - col);
                scratch.write::<N>(rows.place(row - first, slice) + chunk * rows.tile, values);
            }
        }
        for row in rows.count..rows.count.div_ceil(rows.tile) * rows.tile {
            scratch.write::<N>(rows.place(row, slice) + chunk * rows.tile, Vector::new(0.0f32));
        }
    }
}

/// Copies the vector at `col` of `N` lines of a matrix to `workspace`, with zeros for those past `count`.
#[cube]
fn load_square<E: Numeric, N: Size>(
    lines: &View<E>,
    top: usize,
    col: usize,
    count: usize,
    scratch: &mut Scratch,
    workspace: usize,
) {
    let lanes = N::value();
    for line in 0..min(lanes, count) {
        scratch.write::<N>(workspace + line, lines.load::<N>(top + line * lines.pitch, col));
    }
    for line in count..lanes {
        scratch.write::<N>(workspace + line, Vector::new(0.0f32));
    }
}

/// [`pack_lhs`], where a row is `runs` rows of `windows`, each padded to whole vectors. Every row has its runs
/// at the same distances from its first.
#[cube]
pub(crate) fn pack_windows<E: Numeric, N: Size>(
    windows: &View<E>,
    runs: usize,
    rows: &Rows,
    slice: &Slice,
    scratch: &mut Scratch,
) {
    let (lanes, origin) = (N::value(), windows.start(0usize));
    let tile_rows = comptime!(rows.tile);
    let in_run = windows.len.div_ceil(lanes);
    let mut tops = Array::<usize>::new(tile_rows);
    for tile in 0..rows.count.div_ceil(tile_rows) {
        for row in 0..tile_rows {
            tops[row] = windows.start((rows.first + min(tile * tile_rows + row, rows.count - 1)) * runs);
        }
        for chunk in 0..slice.chunks {
            let vector = slice.start / lanes + chunk;
            let (distance, col) = (windows.start(vector / in_run) - origin, vector % in_run * lanes);
            for row in 0..tile_rows {
                let values = windows.load::<N>(tops[row] + distance, col);
                scratch.write::<N>(rows.at + (tile * slice.chunks + chunk) * tile_rows + row, values);
            }
        }
    }
}

/// A run of B's panels. Those of a gated GEMM's parts alternate.
#[derive(CubeType)]
pub(crate) struct Panels {
    pub matrix: usize,
    /// The panels in a matrix.
    pub count: usize,
    pub first: usize,
    #[cube(comptime)]
    pub parts: usize,
    #[cube(comptime)]
    pub order: Order,
}

#[cube]
impl Panels {
    /// Where the matrix of one starts, and its first column there.
    pub fn start<W: Numeric, N: Size>(&self, rhs: &View<W>, index: usize) -> (usize, usize) {
        let panel = self.first + index;
        if comptime!(self.order.is_in_panels()) {
            (rhs.start(self.matrix * self.count + panel), 0usize.runtime())
        } else {
            (rhs.start(self.matrix * self.parts + panel % self.parts), panel / self.parts * N::value())
        }
    }

    /// The slice of one that has `len` from `start` on.
    pub fn source<W: Numeric, N: Size>(
        &self,
        rhs: &View<W>,
        index: usize,
        start: usize,
        len: usize,
    ) -> Source {
        let (top, col) = self.start::<W, N>(rhs, index);
        let order = comptime!(self.order);
        let mut first = top + start * rhs.pitch + col;
        let mut vectors = len;
        if comptime!(order == Order::AlongK) {
            first = top + col * rhs.pitch + start;
        } else if comptime!(order.format().is_some()) {
            let format = comptime!(order.format().unwrap());
            let (words, span) = (comptime!(format.span_words()), comptime!(format.span_groups() * GROUP));
            first = top + start * words / span * rhs.pitch;
            vectors = (len * words).div_ceil(span);
        }
        Source { top, col, start, len, first, vectors, order }
    }
}

/// A slice of a panel, where it lies. If its order is along K, the view is of the operand's transpose.
#[derive(CubeType)]
pub(crate) struct Source {
    top: usize,
    col: usize,
    start: usize,
    len: usize,
    /// The address of the first of the vectors that it takes up, and their number.
    first: usize,
    pub vectors: usize,
    #[cube(comptime)]
    order: Order,
}

#[cube]
impl Source {
    /// Asks for one of its vectors.
    pub fn prefetch<W: Numeric, N: Size>(&self, rhs: &View<W>, vector: usize) {
        let lanes = N::value();
        if comptime!(self.order == Order::AlongK) {
            prefetch_for::<W, N>(
                rhs,
                self.first + vector % lanes * rhs.pitch + vector / lanes * lanes,
                0usize,
            );
        } else {
            prefetch_for::<W, N>(rhs, self.first + vector * rhs.pitch, 0usize);
        }
    }
}

/// Packs `source`, of a matrix of `n` columns, from vector `to` on.
#[cube]
pub(crate) fn pack_rhs<W: Numeric, N: Size>(
    rhs: &View<W>,
    n: usize,
    source: &Source,
    scratch: &mut Scratch,
    to: usize,
    workspace: usize,
) {
    let lanes = N::value();
    let order = comptime!(source.order);
    let (top, col, start, len) = (source.top, source.col, source.start, source.len);
    if comptime!(order == Order::AlongK) {
        for k in range_stepped(0, len, lanes) {
            load_square::<W, N>(rhs, top + col * rhs.pitch, start + k, n - col, scratch, workspace);
            transpose::<N>(scratch, workspace, to + k);
        }
    } else if comptime!(order.format().is_some()) {
        for k in range_stepped(0, len, GROUP) {
            let group =
                Group::<N>::read::<W>(rhs, top, col, (start + k) / GROUP, comptime!(order.format().unwrap()));
            for quad in 0..QUADS {
                let numbers = group.quad::<W>(rhs, quad);
                #[unroll]
                for byte in 0..4usize {
                    scratch.write::<N>(to + k + 4 * quad + byte, group.weight(numbers, quad, byte));
                }
            }
        }
    } else {
        for k in 0..len {
            scratch.write::<N>(to + k, rhs.load::<N>(top + (start + k) * rhs.pitch, col));
        }
        for k in len..len.div_ceil(lanes) * lanes {
            scratch.write::<N>(to + k, Vector::new(0.0f32));
        }
    }
}
