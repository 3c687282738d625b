//! Widening a block of a map into panels.

use super::Core;
use crate::{
    cpu::Cache,
    lang::{
        emit::{Ix, each, stepped},
        extent::Shape,
        lanes::{F32, Lanes},
        lowering::Storage,
        node::Load,
    },
};

/// How many lines ahead a block is prefetched.
const LEAD_LINES: usize = 8;

impl Core {
    /// Copies the block of `load` that has `shape` to `to`, as far as that reaches.
    pub(super) fn pack(&self, to: Storage, load: &Load, shape: Shape) {
        let (source, [lines, along], [rows, cols]) = (&load.source, load.extents(shape), to.shape.lens());
        let find = source.lines();
        let read = |line, col: Ix, width: usize| {
            let grain = 1 << (along.grain | width).trailing_zeros();
            source.load(line, along.start + col, source.width, width, grain).convert(to.elem).reinterpret(F32)
        };
        if load.transposed {
            let read = |line: Ix, col: Ix| read(find(lines.start + line), col, self.width);
            return self.transpose_squares([cols, rows], read, |row, col| self.address(to, row, col));
        }
        let width = self.sweep_width(to.shape);
        each(rows, |row| {
            let (line, later) = (find(lines.start + row), find(lines.start + row + LEAD_LINES));
            stepped(0, cols, width, |col| {
                source.prefetch(later, along.start + col, width, Cache::Far);
                self.memory.store(self.address(to, row, col), read(line, col, width));
            });
        });
    }

    /// Writes the transpose of `count` lines of `len` values, in squares of a register's width. `read` gives the vector at a
    /// line and a column, and `address` the place of one of the result.
    ///
    /// Each pass interleaves the first half of a square's vectors with the second, which turns the bits of an element's
    /// position by one place.
    pub(super) fn transpose_squares(
        &self,
        [count, len]: [Ix; 2],
        read: impl Fn(Ix, Ix) -> Lanes,
        address: impl Fn(Ix, Ix) -> Ix,
    ) {
        let (side, passes) = (self.width, self.width.ilog2() as usize);
        let squares = [(); 2].map(|()| self.take(side * side));
        stepped(0, count, side, |first| {
            stepped(0, len, side, |col| {
                each((count - first).min(side), |line| {
                    self.memory.store(squares[0] + line * side, read(first + line, col))
                });
                for pass in 0..passes {
                    each(side / 2, |pair| {
                        let [a, b] = [0, side / 2]
                            .map(|half| self.memory.load(squares[pass % 2] + (pair + half) * side, side));
                        for half in 0..2 {
                            let lanes = (half * side / 2..(half + 1) * side / 2)
                                .flat_map(|at| [a.lane(at), b.lane(at)]);
                            let (mixed, vector) = (Lanes::join(&lanes.collect::<Vec<_>>()), pair * 2 + half);
                            let is_last = pass + 1 == passes;
                            let to = if is_last {
                                address(col + vector, first)
                            } else {
                                squares[1 - pass % 2] + vector * side
                            };
                            self.memory.store(to, mixed);
                        }
                    });
                }
            });
        });
    }
}
