//! The cooperative copy of a block from a map to shared memory. Neighbouring units take neighbouring vectors. All that lies
//! past the extents or the map is zero.
//!
//! A line of a map is whole vectors, so each is copied whole or not at all. An extent seldom ends within one; where it does,
//! the slab is trimmed afterwards.

use std::rc::Rc;

use cubecl::prelude::ReadValue;

use super::{
    Cube, opaque, pinned,
    shared::{CHUNK, Slab},
};
use crate::{
    cuda::{AMPERE, asm, statement},
    lang::{
        emit::{Cond, Ix, scope, stepped, sync},
        extent::{ExtentExpand, Shape},
        lanes::Lanes,
        memory::{Local, Memory},
        node::Load,
        source::{EvenLines, Source},
    },
};

/// The most vectors or elements that a unit reads before it stores any.
const BATCH: usize = 8;

/// One block's way into a slab.
pub(super) struct Transfer {
    source: Source,
    extents: [ExtentExpand; 2],
    slab: Slab,
    units: usize,
    /// The elements that a unit moves at once.
    width: usize,
    /// Where the window of each round's pixel starts, if that was found before the loop.
    pub corners: Option<Corners>,
}

pub(super) type Corners = Rc<[Vec<Ix>]>;

/// A vector of a slab, by its line and its column there, and its place. The last round may have some that do not exist.
#[derive(Clone, Copy)]
struct Piece {
    line: Ix,
    col: Ix,
    to: Ix,
    exists: Cond,
}

impl Cube {
    pub(super) fn transfer(&self, load: &Load, shape: Shape, slab: Slab) -> Transfer {
        let (source, width) = (load.source.clone(), copy_width(load, shape));
        Transfer {
            source,
            extents: load.extents(shape),
            slab,
            units: self.layout.units,
            width,
            corners: None,
        }
    }

    pub(super) fn is_asynchronous(&self, load: &Load, shape: Shape) -> bool {
        copy_width(load, shape) * load.source.memory.elem.size() == CHUNK
            && self.gpu.capability >= Some(AMPERE)
    }

    /// Whether a unit's part of a block of `sides` can wait in its registers.
    pub(super) fn fits_registers(&self, load: &Load, shape: Shape, sides: [usize; 2]) -> bool {
        sides[0] * sides[1] <= BATCH * self.layout.units * copy_width(load, shape)
    }
}

/// The elements that a unit moves at once.
pub(super) fn copy_width(load: &Load, shape: Shape) -> usize {
    let bound = load.source.memory.bound;
    if load.extents(shape)[1].grain.is_multiple_of(bound) { bound } else { 1 }
}

impl Transfer {
    /// The vectors that each unit moves.
    fn rounds(&self) -> usize {
        let [lines, len] = self.slab.form.lines();
        (lines * len / self.width).div_ceil(self.units)
    }

    /// The lines in a round, if that is whole lines. All of a unit's pieces then have one column.
    fn round_lines(&self) -> Option<usize> {
        let in_line = self.slab.form.lines()[1] / self.width;
        self.units.is_multiple_of(in_line).then(|| self.units / in_line)
    }

    fn piece(&self, round: Ix) -> Piece {
        let [count, len] = self.slab.form.lines();
        let in_line = len / self.width;
        let (number, later) = match self.round_lines() {
            Some(lines) => (Ix::unit(), round * lines),
            None => (Ix::unit() + round * self.units, Ix::ZERO),
        };
        let (first, col) = (number / in_line, number % in_line * self.width);
        let to = match later {
            Ix::Known(later) => self.slab.in_line_from([first, col], [later, 0]),
            _ => self.slab.in_line(first + later, col),
        };
        let exists = match round {
            Ix::Known(round) if (round + 1) * self.units <= count * in_line => Cond::Known(true),
            _ => (first + later).lt(count),
        };
        Piece { line: first + later, col, to, exists }
    }

    /// What gives the number of a round's vector in the map's memory, and whether that is inside the edges.
    fn vectors(&self) -> Box<dyn Fn(Ix) -> (Ix, Cond) + '_> {
        let [lines, along] = self.extents;
        let end = along.end().min(self.source.width);
        if let Some((EvenLines { top, pitch, count }, each)) =
            self.source.even_lines().zip(self.round_lines())
        {
            let Piece { line, col, .. } = self.piece(Ix::ZERO);
            let (line, col) = (lines.start + line, along.start + col);
            let left = col.lt(end).select(count.min(lines.end()).saturating_sub(line), 0);
            let (first, step) = ((top + line * pitch + col) / self.width, pitch / self.width * each);
            return Box::new(move |round| (first + step * round, (round * each).lt(left)));
        }
        let (find, by_corner) = (
            self.source.lines(),
            self.corners.as_ref().map(|corners| (corners, self.source.lines_by_corner())),
        );
        Box::new(move |round| {
            let Piece { line, col, .. } = self.piece(round);
            let found = match (&by_corner, round) {
                (Some((corners, find)), Ix::Known(round)) => find(&corners[round]),
                _ => find(lines.start + line),
            };
            let col = along.start + col;
            ((found.start + col) / self.width, line.lt(lines.len) & !found.len.is_zero() & col.lt(end))
        })
    }

    /// Its [`corners`](Self::corners), if it has pixels and they are worth their registers.
    pub fn find_corners(&self, is_cuda: bool) -> Option<Corners> {
        let corner = |round: usize| {
            let corner = self.source.pixel(self.extents[0].start + self.piece(round.into()).line, Ix::ZERO);
            corner.into_iter().map(|at| if is_cuda { pinned(at) } else { at }).collect()
        };
        (self.source.is_im2col() && self.width > 1 && self.rounds() <= BATCH / 2)
            .then(|| (0..self.rounds()).map(corner).collect())
    }

    /// What reads a round's piece.
    fn reader(&self) -> Box<dyn Fn(Ix) -> Lanes + '_> {
        let (source, [lines, along]) = (&self.source, self.extents);
        if self.width == 1 {
            let find = source.lines();
            return Box::new(move |round| {
                let Piece { line, col, .. } = self.piece(round);
                source.load(
                    find(lines.start + line),
                    along.start + col,
                    line.lt(lines.len).select(along.end(), 0),
                    1,
                    1,
                )
            });
        }
        let vectors = self.vectors();
        Box::new(move |round| {
            let ((index, inside), values) =
                (vectors(round), Local::new(Lanes::zeros(source.memory.elem, self.width)));
            // The address is valid even where it is not used, since lavapipe may load from it with no unit active.
            inside.then(|| values.set(source.memory.item(inside.select(index, 0))));
            values.get()
        })
    }

    fn store(&self, round: Ix, values: Lanes) {
        let (Piece { to, exists, .. }, Slab { memory, form, .. }) = (self.piece(round), self.slab);
        exists.then(|| {
            if form.is_swizzled && self.width * form.elem.size() == CHUNK {
                // The swizzle hides from CUDA's compiler that the place is aligned, and it would store each element alone.
                let text = "*reinterpret_cast<uint4*>($0) = reinterpret_cast<const uint4&>($1)";
                statement(scope(), text.into(), vec![memory.pointer(to), values.value]);
            } else {
                memory.store(to, values);
            }
        });
    }

    /// Copies the block. The cube must sync before it reads that.
    pub fn run(&self) {
        let (read, rounds) = (self.reader(), self.rounds());
        stepped(0, if rounds > BATCH { opaque(rounds) } else { rounds.into() }, BATCH, |first| {
            let batch: Vec<_> = (0..rounds.min(BATCH)).map(|round| read(first + round)).collect();
            batch.into_iter().enumerate().for_each(|(round, values)| self.store(first + round, values));
        });
        trim(std::slice::from_ref(self));
    }

    /// Registers for this unit's part of the block.
    pub fn registers(&self) -> Memory {
        Memory::local(self.slab.form.elem, self.width, self.rounds())
    }

    /// Reads this unit's part. Nothing waits for the reads until it [lands](Self::land).
    pub fn fetch(&self, registers: Memory) {
        let read = self.reader();
        (0..self.rounds()).for_each(|round| registers.store(round * self.width, read(round.into())));
    }

    pub fn land(&self, registers: Memory) {
        (0..self.rounds())
            .for_each(|round| self.store(round.into(), registers.load(round * self.width, self.width)));
    }

    /// Starts the copy by `cp.async`, in this unit's open group. A copy of no bytes reads nothing, and writes zeros.
    pub fn start(&self) {
        let vectors = self.vectors();
        for round in (0..self.rounds()).map(Ix::from) {
            let (Piece { to, exists, .. }, (index, inside)) = (self.piece(round), vectors(round));
            let from = self.source.memory.item_pointer(index);
            let [to, bytes] =
                [self.slab.address(to), inside.select(CHUNK, 0)].map(|word| word.word().read_value(scope()));
            let operands =
                [r#""r"($0)"#, r#""l"(__cvta_generic_to_global($1))"#, r#""r"($2)"#].map(String::from);
            let text = asm("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;", &[], &operands);
            exists.then(|| statement(scope(), text, vec![to, from, bytes]));
        }
    }

    /// Whether the extent ends within a vector.
    fn is_ragged(&self) -> Cond {
        if self.width > 1 { !(self.extents[1].len % self.width).is_zero() } else { Cond::Known(false) }
    }

    /// Zeros the rest of that vector, in each line.
    fn trim(&self) {
        let (len, memory) = (self.extents[1].len, self.slab.memory);
        let items = self.width / memory.bound;
        stepped(Ix::unit(), opaque(self.slab.form.lines()[0] * items), self.units, |at| {
            let col = len / self.width * self.width + at % items * memory.bound;
            let (to, zero) = (self.slab.in_line(at / items, col), Lanes::zeros(memory.elem, 1));
            memory.store(to, memory.load(to, memory.bound).first(len.saturating_sub(col), zero));
        });
    }
}

/// Zeros what the slabs of `transfers` hold past their extents, once this unit's parts have arrived.
pub(super) fn trim(transfers: &[Transfer]) {
    let is_even = transfers.iter().fold(Cond::Known(true), |all, transfer| all & !transfer.is_ragged());
    (!is_even).then(|| {
        sync();
        transfers.iter().for_each(|transfer| transfer.is_ragged().then(|| transfer.trim()));
    });
}
