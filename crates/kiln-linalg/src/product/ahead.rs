//! Asking the memory for the right operand, ahead of a CPU's kernel that reads it in place.

use cubecl::prelude::*;
use kiln_launch::{View, settled};
use kiln_tile::cpu::{Cache, prefetch};

use super::{Order, packing::size_of_elem};
use crate::{Quantization, quantized::GROUP};

/// A core gets more from memory in several streams than in one. So packed weights are asked for in windows of this
/// many pages, a piece of each in turn.
const PAGES: usize = 4;
const PAGE: usize = 4096;
const PIECE: usize = 128;
const WINDOW: usize = PAGES * PAGE;

/// How far ahead along its rows a plain matrix is asked for.
const LEAD_BYTES: usize = 512;

/// What a pass over a panel asks for: with line number `i` of the panel, the byte `start + i * step`.
#[derive(CubeType)]
pub(super) struct Ahead {
    start: usize,
    step: usize,
    /// Where the panels of this core end.
    end: usize,
    #[cube(comptime)]
    order: Order,
}

#[cube]
impl Ahead {
    /// For pass number `pass` over the panel at `top`, of `depth`, where the core's panels end at `end`.
    ///
    /// The passes share out the next panel, so that the memory is never idle; a single one runs a window ahead of
    /// itself. The rows of a plain matrix are streams already.
    pub fn new<W: Numeric>(
        right: &View<W>,
        top: usize,
        end: usize,
        pass: usize,
        passes: usize,
        depth: usize,
        #[comptime] order: Order,
    ) -> Ahead {
        let size = size_of_elem::<W>();
        let line = right.pitch * size;
        if comptime!(order.is_in_panels()) {
            let mut lines = depth;
            if comptime!(order.format().is_some()) {
                let format = comptime!(order.format().unwrap());
                lines =
                    depth.div_ceil(comptime!(format.span_groups() * GROUP)) * comptime!(format.span_words());
            }
            let lead = WINDOW + select(passes > 1, lines * line + lines * line / passes * pass, 0usize);
            Ahead {
                start: settled(top * size + lead),
                step: settled(line.div_ceil(passes)),
                end: end * size,
                order,
            }
        } else {
            Ahead { start: top * size + LEAD_BYTES, step: line, end, order }
        }
    }

    /// Asks for as much as `lines` lines of `N` elements have, from number `first` on.
    pub fn ask<W: Numeric, N: Size>(&self, right: &View<W>, first: usize, #[comptime] lines: usize) {
        let (size, lanes) = (size_of_elem::<W>(), N::value());
        #[unroll]
        for line in 0..lines {
            let mut at = self.start + (first + line) * self.step;
            if comptime!(self.order.is_in_panels()) {
                let piece = at % WINDOW / PIECE;
                at = min(at - piece * PIECE + piece % PAGES * PAGE + piece / PAGES * PIECE, self.end);
            }
            prefetch::<W>(right.buffer(), at, comptime!(lanes * size), Cache::Far);
        }
    }

    /// Asks for as much as group number `index` has.
    pub fn ask_group<W: Numeric, N: Size>(
        &self,
        right: &View<W>,
        index: usize,
        #[comptime] format: Quantization,
    ) {
        let first = index * comptime!(format.span_words()) / comptime!(format.span_groups());
        self.ask::<W, N>(right, first, comptime!(format.bits() + 1));
    }
}
