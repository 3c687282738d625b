//! Products by [tiles](crate::places) of the merge path, which are equal work for any rows.
//!
//! A tile's first and last rows may be shared with its neighbours. Their parts go to two rows of `edges`, unrounded,
//! and a second kernel adds those up.

use cubecl::prelude::*;
use kiln_launch::{View, ViewMut, settled};
use kiln_tile::{
    spread::{CUBE_UNITS, Spread, share},
    sum::Sum,
};

use super::operands::Factors;
use crate::places::{Places, TILE, Tile};

/// The terms that each unit of a cube adds up ahead, so that a long row takes few steps.
const CHUNK: usize = TILE / CUBE_UNITS;

/// The banks of shared memory.
const BANKS: usize = 32;

/// Where the sums of tiles go.
#[derive(CubeType, CubeLaunch)]
pub struct Sums<T: Numeric, O: Numeric> {
    out: ViewMut<O>,
    edges: ViewMut<T>,
}

/// Where those of one tile do.
#[derive(CubeType)]
struct Target {
    out: usize,
    head: usize,
    tail: usize,
}

#[cube]
impl<T: Numeric, O: Numeric> Sums<T, O> {
    /// `task` counts the tiles of all matrices.
    fn target(&self, matrix: usize, task: usize) -> Target {
        Target {
            out: self.out.start(matrix),
            head: self.edges.start(2 * task),
            tail: self.edges.start(2 * task + 1),
        }
    }

    fn put<N: Size>(&mut self, target: &Target, tile: &Tile, row: usize, col: usize, sum: Vector<T, N>) {
        if row == tile.bottom || row == tile.top {
            self.edges.store::<T, N>(select(row == tile.bottom, target.tail, target.head), col, sum);
        } else {
            let start = target.out + row * self.out.pitch;
            self.out.store::<T, N>(start, col, sum);
        }
    }
}

/// A unit walks a tile for a vector of columns, and a core for each such vector in turn.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn walk_kernel<E: Numeric, T: Numeric, O: Numeric, N: Size>(
    factors: &Factors<E>,
    sums: &mut Sums<T, O>,
    #[comptime] spread: Spread,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let (lanes, width, tiles) = (N::value(), sums.out.len, factors.places.tiles());
    let parts = if comptime!(spread == Spread::Cores) { 1usize.runtime() } else { width.div_ceil(lanes) };
    let tasks = share(factors.matrices * tiles * parts, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, tile) =
            (settled(task / parts / tiles), factors.places.tile(settled(task / parts % tiles)));
        let (origin, target) = (factors.origin(matrix), sums.target(matrix, task / parts));
        for block in range_stepped(task % parts * lanes, width, parts * lanes) {
            // A core's last vector overlaps the one before, as a ragged one would be slow.
            let col = if comptime!(spread == Spread::Cores) { min(block, width - lanes) } else { block };
            let mut first = tile.first;
            for row in tile.top..tile.bottom + 1 {
                let last = factors.places.end_within(row, &tile);
                sums.put::<N>(&target, &tile, row, col, factors.sum::<T, N>(&origin, first, last, col));
                first = last;
            }
        }
    }
}

/// A core walks tiles for a vector. Rows are short, so the loop over them leaves out the two shared ones.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn vector_kernel<E: Numeric, T: Numeric, O: Numeric>(
    factors: &Factors<E>,
    sums: &mut Sums<T, O>,
    #[comptime] is_streamed: bool,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    // LLVM cannot unroll a loop whose step it does not know. Unrolled, a short row has several branches to mispredict.
    let (tiles, step) = (factors.places.tiles(), settled(1usize));
    let tasks = share(factors.matrices * tiles, Spread::Cores);
    for task in tasks.start..tasks.end {
        let (matrix, tile) = (settled(task / tiles), factors.places.tile(settled(task % tiles)));
        let (origin, target) = (factors.origin(matrix), sums.target(matrix, task));
        let mut first = factors.places.end_within(tile.top, &tile);
        let head = factors.dot::<T>(&origin, tile.first, first, step);
        sums.edges.set::<T>(select(tile.top == tile.bottom, target.tail, target.head), 0usize, head);
        for row in tile.top + 1..tile.bottom {
            let last = factors.places.start(row + 1);
            if comptime!(is_streamed) {
                factors.stream(&origin, first);
            }
            let start = target.out + row * sums.out.pitch;
            sums.out.set::<T>(start, 0usize, factors.dot::<T>(&origin, first, last, step));
            first = last;
        }
        if tile.top < tile.bottom {
            sums.edges.set::<T>(target.tail, 0usize, factors.dot::<T>(&origin, first, tile.last, step));
        }
    }
}

/// Where term `at` of a tile lies in shared memory, so that the starts of chunks fall in different banks.
#[cube]
fn padded(at: usize) -> usize {
    at + at / BANKS
}

/// A cube reads the entries of a tile side by side, and leaves their terms in shared memory. A unit then adds up a row.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn cubes_kernel<E: Numeric, T: Numeric, O: Numeric>(
    factors: &Factors<E>,
    sums: &mut Sums<T, O>,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let mut terms = Shared::<[Vector<T, Const<1>>]>::new_slice(comptime!(TILE + TILE / BANKS));
    let mut chunks = Shared::<[Vector<T, Const<1>>]>::new_slice(CUBE_UNITS);
    let (unit, zero, tiles) = (UNIT_POS as usize, T::from_int(0), factors.places.tiles());
    for task in range_stepped(CUBE_POS, factors.matrices * tiles, CUBE_COUNT) {
        let (matrix, tile) = (task / tiles, factors.places.tile(task % tiles));
        let (origin, target, count) =
            (factors.origin(matrix), sums.target(matrix, task), tile.last - tile.first);
        for at in range_stepped(unit, count, CUBE_UNITS) {
            terms[padded(at)] = factors.term::<T, Const<1>>(&origin, tile.first + at, 0usize);
        }
        sync_cube();
        let mut chunk = Vector::<T, Const<1>>::new(zero);
        for at in unit * CHUNK..min((unit + 1) * CHUNK, count) {
            chunk += terms[padded(at)];
        }
        chunks[unit] = chunk;
        sync_cube();
        for row in range_stepped(tile.top + unit, tile.bottom + 1, CUBE_UNITS) {
            let mut at = max(factors.places.start(row), tile.first) - tile.first;
            let end = factors.places.end_within(row, &tile) - tile.first;
            let mut sum = Vector::<T, Const<1>>::new(zero);
            while at < end {
                if at % CHUNK == 0 && at + CHUNK <= end {
                    sum += chunks[at / CHUNK];
                    at += CHUNK;
                } else {
                    sum += terms[padded(at)];
                    at += 1;
                }
            }
            sums.put::<Const<1>>(&target, &tile, row, 0usize, sum);
        }
        sync_cube();
    }
}

/// Finishes the first row that ends in each tile, from its head there and the tails of the tiles before.
#[cube(launch_unchecked, address_type = "dynamic")]
pub(super) fn mend_kernel<T: Numeric, O: Numeric, N: Size>(
    places: &Places,
    edges: &View<T>,
    out: &mut ViewMut<O>,
    matrices: usize,
    #[comptime] spread: Spread,
    #[define(T, O)] _elems: [ElemType; 2],
) {
    let (zero, tiles, blocks) = (T::from_int(0), places.tiles(), out.len.div_ceil(N::value()));
    let tasks = share(matrices * tiles * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, col) = (task / blocks / tiles, task % blocks * N::value());
        let mut tile = task / blocks % tiles;
        let row = places.top(tile);
        if row < places.top(tile + 1) {
            let head = edges.load_or::<T, N>(edges.start(2 * (matrix * tiles + tile)), col, zero);
            let mut sum = Sum::<T, N>::new(true);
            sum.add(head);
            while tile > 0 && places.top(tile) == row {
                tile -= 1;
                sum.add(edges.load_or::<T, N>(edges.start(2 * (matrix * tiles + tile) + 1), col, zero));
            }
            out.store::<T, N>(out.start(matrix) + row * out.pitch, col, sum.value());
        }
    }
}
