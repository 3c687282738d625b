//! The cooperative copy of a block from a map to shared memory. Neighbouring units take neighbouring vectors. All that lies
//! past the extents or the map is zero.

use super::{
    Cube,
    shared::{CHUNK, Slab},
};
use crate::{
    cuda::{asm, statement},
    lang::{
        emit::{Cond, Ix, scope},
        extent::{ExtentExpand, Shape},
        lanes::{Lanes, Memory},
        node::Load,
        source::Line,
    },
};
use cubecl::prelude::ReadValue;

/// The compute capability that brought `cp.async`.
const AMPERE: u32 = 80;

/// One block's way into a slab.
pub(super) struct Transfer<'a> {
    load: &'a Load,
    extents: [ExtentExpand; 2],
    slab: Slab,
    units: usize,
    /// The elements that a unit moves at once.
    width: usize,
    pub is_asynchronous: bool,
}

/// A vector of a block: where it is in the slab and in the map, and whether the slab has such a vector.
struct Piece {
    to: Ix,
    line: Line,
    col: Ix,
    exists: Cond,
}

impl Cube {
    pub(super) fn transfer<'a>(&self, load: &'a Load, shape: Shape, slab: Slab) -> Transfer<'a> {
        let (extents, Memory { elem, bound, .. }) = (load.extents(shape), load.source.memory);
        let width = if extents[1].grain.is_multiple_of(bound) { bound } else { 1 };
        let is_asynchronous = width * elem.size() == CHUNK && self.gpu.capability >= Some(AMPERE);
        Transfer { load, extents, slab, units: self.layout.units, width, is_asynchronous }
    }
}

impl Transfer<'_> {
    /// The vectors that each unit moves.
    fn rounds(&self) -> usize {
        let [lines, len] = self.slab.form.lines();
        (lines * len / self.width).div_ceil(self.units)
    }

    fn pieces(&self, mut visit: impl FnMut(usize, Piece)) {
        let ([count, len], [lines, along]) = (self.slab.form.lines(), self.extents);
        let (in_line, find) = (len / self.width, self.load.source.lines());
        for round in 0..self.rounds() {
            // Where a round is whole lines, all rounds share their column.
            let (line, vector) = match self.units.is_multiple_of(in_line) {
                true => (Ix::unit() / in_line + round * self.units / in_line, Ix::unit() % in_line),
                false => {
                    ((Ix::unit() + round * self.units) / in_line, (Ix::unit() + round * self.units) % in_line)
                }
            };
            let exists =
                if (round + 1) * self.units <= count * in_line { Cond::Known(true) } else { line.lt(count) };
            let (found, col) = (find(lines.start + line), vector * self.width);
            let len = line.lt(lines.len).select(found.len.min(along.end()), 0);
            let to = self.slab.in_line(line, col);
            visit(round, Piece { to, line: Line { len, ..found }, col: along.start + col, exists });
        }
    }

    fn read(&self, Piece { line, col, .. }: &Piece) -> Lanes {
        self.load.source.load(*line, *col, line.len, self.width, self.width)
    }

    /// Copies the block. The cube must sync before it reads that.
    pub fn run(&self) {
        let mut read = Vec::new();
        self.pieces(|_, piece| read.push((self.read(&piece), piece)));
        read.into_iter().for_each(|(values, Piece { to, exists, .. })| {
            exists.then(|| self.slab.memory.store(to, values))
        });
    }

    /// Registers for this unit's part of the block.
    pub fn registers(&self) -> Memory {
        Memory::local(self.slab.form.elem, self.width, self.rounds())
    }

    /// Reads this unit's part. Nothing waits for the reads until it [lands](Self::land).
    pub fn fetch(&self, registers: Memory) {
        self.pieces(|round, piece| registers.store(round * self.width, self.read(&piece)));
    }

    pub fn land(&self, registers: Memory) {
        self.pieces(|round, Piece { to, exists, .. }| {
            exists.then(|| self.slab.memory.store(to, registers.load(round * self.width, self.width)));
        });
    }

    /// Starts the copy by `cp.async`, in this unit's open group.
    pub fn start(&self) {
        let memory = self.load.source.memory;
        self.pieces(|_, Piece { to, line, col, exists }| {
            let count = line.len.saturating_sub(col).min(self.width);
            let from = memory.pointer(line.start + count.is_zero().select(0, col));
            let [to, bytes] = [self.slab.address(to), count * memory.elem.size()]
                .map(|word| word.word().read_value(scope()));
            let operands =
                [r#""r"($0)"#, r#""l"(__cvta_generic_to_global($1))"#, r#""r"($2)"#].map(String::from);
            let text = asm("cp.async.cg.shared.global [%0], [%1], 16, %2;", &[], &operands);
            exists.then(|| statement(scope(), text, vec![to, from, bytes]));
        });
    }
}
