//! A tensor map's memory, for the lowerings. Every access here is tested against the map's own shape, which is why
//! the language needs no further checks.

use cubecl::prelude::*;
use kiln_launch::{
    Access,
    tensor_map::{RouteExpand, TileMapExpand},
};

use super::{
    emit::{Cond, Ix, scope},
    kernel::Kernel,
    lanes::{Lanes, gather, scatter},
    memory::{Local, Memory},
};
use crate::{
    cpu::{Cache, LINE, prefetch_from},
    tile::pixel_of,
};

/// One matrix of a map, as it lies in memory: lines of neighbouring elements. Of an im2col map it is one tap, and its lines
/// are the pixels.
#[derive(Clone)]
pub(super) struct Source {
    pub memory: Memory,
    /// Whether the lines are the matrix's columns.
    pub transposed: bool,
    /// The number of elements in a line.
    pub width: Ix,
    /// The distance between two of them.
    step: Ix,
    /// The number of the matrix.
    pub index: Ix,
    origin: Ix,
    shape: Vec<Ix>,
    strides: Vec<Ix>,
    form: kiln_launch::tensor_map::Form,
}

/// Where a line starts, and how many elements it has. One that is not there has none, and starts at the first.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub start: Ix,
    pub len: Ix,
}

/// `count` lines, `pitch` apart from `top` on.
#[derive(Clone, Copy)]
pub(super) struct EvenLines {
    pub top: Ix,
    pub pitch: Ix,
    pub count: Ix,
}

impl Source {
    /// Matrix number `index` of `map`.
    pub fn new<E: Numeric>(map: &TileMapExpand<E>, index: Ix) -> Self {
        // What it knows of the map is computed first of all, so that a load can move out of a loop.
        Kernel::get().entry().revisit(|| Self::of(map, index))
    }

    fn of<E: Numeric>(map: &TileMapExpand<E>, index: Ix) -> Self {
        let (form, RouteExpand::Copy(memory)) = (map.form, &map.route) else {
            panic!("blocks are not loaded by TMA; make the map with `launch.map(tensor)`");
        };
        assert!(form.rank >= 2, "blocks come from matrices; make the map with `launch.map(tensor)`");
        let mut strides = vec![Ix::ZERO; form.rank - 1];
        for (&dim, stride) in form.order.iter().zip(memory.strides.iter_cloned()) {
            strides[dim] = if form.repeated[dim] { Ix::ZERO } else { stride.into() };
        }
        let (row, shape) = (&memory.row, map.shape.iter_cloned().map(Ix::from).collect::<Vec<_>>());
        let is_dense = matches!(row.access(), Access::Aligned(_) | Access::Dense);
        Self {
            memory: Memory::of(row.__expand_buffer_method(scope())),
            transposed: form.transposed,
            width: shape[form.rank - 1],
            step: if is_dense { Ix::Known(1) } else { row.step().into() },
            index,
            origin: row.__expand_start_method(scope(), 0.into()).into(),
            shape,
            strides,
            form,
        }
    }

    /// Whether the elements of a line are neighbours.
    pub fn is_dense(&self) -> bool {
        self.step == Ix::Known(1)
    }

    /// The dimensions that count matrices.
    fn batch(&self) -> usize {
        if self.is_im2col() { 0 } else { self.form.rank - 2 }
    }

    /// Where the matrix starts, and whether the map has it.
    fn top(&self) -> (Ix, Cond) {
        let (mut top, mut rest, mut exists) = (self.origin, self.index, Cond::Known(true));
        for dim in (0..self.batch()).rev() {
            let len = self.shape[dim];
            let along = if dim > 0 { rest % len.max(1) } else { rest };
            (top, exists) = (top + along * self.strides[dim], exists & along.lt(len));
            rest = if dim > 0 { rest / len.max(1) } else { rest };
        }
        (top, exists)
    }

    /// Its lines, unless they are pixels.
    pub fn even_lines(&self) -> Option<EvenLines> {
        self.form.window.is_none().then(|| {
            let ((top, exists), dim) = (self.top(), self.batch());
            EvenLines { top, pitch: self.strides[dim], count: exists.select(self.shape[dim], 0) }
        })
    }

    /// What finds the lines. It has done all that they have in common.
    pub fn lines(&self) -> impl Fn(Ix) -> Line + use<> {
        let (top, source) = (self.top(), self.clone());
        move |line| {
            source
                .line_at(top, if source.is_im2col() { source.pixel(line, source.index) } else { vec![line] })
        }
    }

    /// The same for an im2col map, given where a line's window starts, which takes divisions to find.
    pub fn lines_by_corner(&self) -> impl Fn(&[Ix]) -> Line + use<> {
        let (top, source) = (self.top(), self.clone());
        let [own, first] = [self.index, Ix::ZERO].map(|tap| self.pixel(Ix::ZERO, tap));
        // Coordinates in the padding wrap around as words.
        let offsets: Vec<_> = own
            .iter()
            .zip(first)
            .map(|(own, first)| own.word().__expand_sub_method(scope(), first.word()))
            .collect();
        move |corner| {
            let moved = |(at, &offset): (&Ix, _)| Ix::of_word(at.word().__expand_add_method(scope(), offset));
            source.line_at(top, corner.iter().zip(&offsets).map(moved).collect())
        }
    }

    fn line_at(&self, top: (Ix, Cond), coordinate: Vec<Ix>) -> Line {
        let (start, exists) = (self.batch()..).zip(coordinate).fold(top, |(start, exists), (dim, at)| {
            (start + at * self.strides[dim], exists & at.lt(self.shape[dim]))
        });
        Line { start: exists.select(start, self.origin), len: exists.select(self.width, 0) }
    }

    pub fn is_im2col(&self) -> bool {
        self.form.window.is_some()
    }

    /// The image and the place that `tap` of window number `pixel` meets.
    pub fn pixel(&self, pixel: Ix, tap: Ix) -> Vec<Ix> {
        let mut shape = Sequence::<usize>::__expand_new(scope());
        self.shape.iter().for_each(|len| shape.__expand_push_method(scope(), len.expand()));
        let met = pixel_of::expand(scope(), &shape, pixel.word(), tap.word(), self.form);
        met.iter_cloned().map(Ix::of_word).collect()
    }

    /// `width` elements of `line` from `col` on, as they are stored. Those from `end` on, or past the line, are zero.
    /// `col` is a multiple of `grain`.
    pub fn load(&self, line: Line, col: Ix, end: Ix, width: usize, grain: usize) -> Lanes {
        let (Memory { elem, bound, .. }, count) = (self.memory, end.min(line.len).saturating_sub(col));
        let one_by_one =
            || gather(elem, width, count, |lane| self.memory.load(line.start + (col + lane) * self.step, 1));
        if width == 1 || !self.is_dense() || !grain.is_multiple_of(bound.min(width)) {
            return one_by_one();
        }
        let values = Local::new(Lanes::zeros(elem, width));
        // The address is valid even where it is not used, since lavapipe may load from it with no unit active.
        let whole = |inside: Cond| self.memory.load(line.start + inside.select(col, 0), width);
        if bound >= width {
            // A line is whole vectors.
            let inside = !count.is_zero();
            inside.then(|| values.set(whole(inside).first(count, Lanes::zeros(elem, 1))));
        } else {
            let inside = Ix::from(width).le(count);
            inside.then_else(
                || values.set(whole(inside)),
                || (!count.is_zero()).then(|| values.set(one_by_one())),
            );
        }
        values.get()
    }

    /// Writes `values` to `line` from `col` on, but for those from `end` on or past the line. `col` and the width of
    /// `values` are multiples of what the memory is bound as.
    pub fn store(&self, line: Line, col: Ix, end: Ix, values: Lanes) {
        let (memory, count) = (self.memory, end.min(line.len).saturating_sub(col));
        let values = values.convert(memory.elem);
        let one_by_one = || {
            scatter(values, count, |lane, value| memory.store(line.start + (col + lane) * self.step, value))
        };
        if values.width == 1 || !self.is_dense() {
            one_by_one();
        } else if memory.bound == 1 {
            Ix::from(values.width).le(count).then_else(|| memory.store(line.start + col, values), one_by_one);
        } else {
            for first in (0..values.width).step_by(memory.bound) {
                let (at, part) = (line.start + col + first, values.part(first, memory.bound));
                let blend = || {
                    let old = memory.load(at, memory.bound);
                    let lane = |lane| part.lane(lane).or(Ix::from(first + lane).lt(count), old.lane(lane));
                    memory.store(at, Lanes::join(&(0..memory.bound).map(lane).collect::<Vec<_>>()));
                };
                Ix::from(first + memory.bound)
                    .le(count)
                    .then_else(|| memory.store(at, part), || Ix::from(first).lt(count).then(blend));
            }
        }
    }

    /// Asks a CPU for `width` elements of `line` from `col` on, into `cache`.
    pub fn prefetch(&self, line: Line, col: Ix, width: usize, cache: Cache) {
        let size = self.memory.elem.size();
        for offset in (0..width * size).step_by(LINE).filter(|_| self.is_dense()) {
            let at = (line.start + col) * size + offset;
            prefetch_from(scope(), self.memory.pointer(Ix::ZERO), at.value(), cache);
        }
    }
}
