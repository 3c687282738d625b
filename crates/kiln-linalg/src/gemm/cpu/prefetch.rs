//! Prefetching B, for the CPU's kernels that read it in place.

use cubecl::prelude::*;
use kiln_launch::{DeviceKind, Launch, View, settled};
use kiln_tile::cpu::{Cache, prefetch};

use super::packing::size_of_elem;
use crate::gemm::Order;
use crate::{Quantization, quantized::GROUP};

/// Packed weights are prefetched in windows of [some pages](kiln_launch::Cpu::page_streams), a piece of each in turn.
const PAGE: usize = 4096;
const PIECE: usize = 128;

/// What a pass over a panel prefetches: with line number `i` of the panel, the byte `start + i * step`.
#[derive(CubeType)]
pub(crate) struct Prefetcher {
    start: usize,
    step: usize,
    /// Where the panels of this core end.
    end: usize,
    #[cube(comptime)]
    order: Order,
    #[cube(comptime)]
    pages: usize,
}

/// The pages in a window.
pub(crate) fn pages(launch: &Launch) -> usize {
    if let DeviceKind::Cpu(cpu) = launch.device().kind { cpu.page_streams } else { 1 }
}

#[cube]
impl Prefetcher {
    /// For pass number `pass` over the panel at `top`, of `k_len`, where the core's panels end at `end`. `walk` has the order
    /// of B, and the [`pages()`].
    ///
    /// The passes share out the next panel, so that the memory is never idle; a single one runs a window ahead of
    /// itself. For a plain matrix, `top` is that of the panel to prefetch.
    pub fn new<W: Numeric>(
        rhs: &View<W>,
        top: usize,
        end: usize,
        pass: usize,
        passes: usize,
        k_len: usize,
        #[comptime] walk: (Order, usize),
    ) -> Prefetcher {
        let (order, pages) = comptime!(walk);
        let size = size_of_elem::<W>();
        let line = rhs.pitch * size;
        if comptime!(order.is_in_panels()) {
            let mut lines = k_len;
            if comptime!(order.format().is_some()) {
                let format = comptime!(order.format().unwrap());
                lines =
                    k_len.div_ceil(comptime!(format.span_groups() * GROUP)) * comptime!(format.span_words());
            }
            let lead = comptime!(pages * PAGE)
                + select(passes > 1, lines * line + lines * line / passes * pass, 0usize);
            Prefetcher {
                start: settled(top * size + lead),
                step: settled(line.div_ceil(passes)),
                end: end * size,
                order,
                pages,
            }
        } else {
            Prefetcher { start: top * size, step: line, end, order, pages }
        }
    }

    /// Prefetches as much as `lines` lines of `N` elements have, from number `first` on.
    pub fn prefetch<W: Numeric, N: Size>(&self, rhs: &View<W>, first: usize, #[comptime] lines: usize) {
        let (size, lanes) = (size_of_elem::<W>(), N::value());
        #[unroll]
        for line in 0..lines {
            let mut at = self.start + (first + line) * self.step;
            if comptime!(self.order.is_in_panels()) {
                let pages = comptime!(self.pages);
                let piece = at % comptime!(pages * PAGE) / PIECE;
                at = min(at - piece * PIECE + piece % pages * PAGE + piece / pages * PIECE, self.end);
            }
            prefetch::<W>(rhs.buffer(), at, comptime!(lanes * size), Cache::Far);
        }
    }

    /// Prefetches as much as group number `index` has.
    pub fn prefetch_group<W: Numeric, N: Size>(
        &self,
        rhs: &View<W>,
        index: usize,
        #[comptime] format: Quantization,
    ) {
        let first = index * comptime!(format.span_words()) / comptime!(format.span_groups());
        self.prefetch::<W, N>(rhs, first, comptime!(format.bits() + 1));
    }
}
