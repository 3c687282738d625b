//! A core's product of two blocks.
//!
//! A is packed whole, and stays in L2. B is taken a panel at a time, which stays in L1 while every tile of A streams past
//! it. If B is a load, each panel is packed just before that, and the next is prefetched meanwhile.

use super::Core;
use crate::{
    cpu::{Cache, LINE, prefetch_from},
    expr::Binary,
    lang::{
        emit::{Ix, block, each, scope, stepped, unrollable},
        extent::{ExtentExpand, Shape},
        lanes::{F32, Lanes},
        lowering::{Lowering, Storage},
        memory::Local,
        node::{Load, Node},
    },
};

/// The steps of K in one turn of the micro-kernel's loop.
const UNROLL: usize = 4;

impl Core {
    pub(super) fn multiply(&self, to: Storage, operands @ [a, b]: [&'static Node; 2], adds: bool) {
        let (depth, [rows, cols]) = (Node::depth(operands), to.shape.lens());
        let (lhs, width) = (a.force(), self.sweep_width(to.shape));
        let height = self.tile_rows(width);
        // A load from outside a loop is packed once, out there.
        let load = b.as_load().filter(|_| b.place.block == block());
        let panel_of = |col: Ix| {
            let all = b.shape.cols.expect("an operand is a matrix");
            let grain = 1 << (all.grain | width).trailing_zeros();
            Shape {
                rows: b.shape.rows,
                cols: Some(ExtentExpand::within(all.start + col, width, all.end(), grain)),
            }
        };
        let rhs = load.map_or_else(|| b.force(), |_| self.allocate(panel_of(Ix::ZERO), b.elem));
        let tiles = rows.div_ceil(height).max(1);
        stepped(0, cols, width, |col| {
            let (panel, prefetch) = match load {
                Some(load) => {
                    let shape = panel_of(col);
                    self.pack(Storage { shape, ..rhs }, load, shape);
                    // After the last panel comes the first of the next step.
                    let is_last = cols.le(col + width);
                    let mut next = panel_of(is_last.select(0, col + width));
                    next.rows =
                        next.rows.map(|k| ExtentExpand { start: k.start + is_last.select(k.len, 0), ..k });
                    (rhs.start, Some(prefetcher(load, next, tiles)))
                }
                None => (self.address(rhs, Ix::ZERO, col), None),
            };
            each(tiles, |tile| {
                prefetch.iter().for_each(|prefetch| prefetch(tile));
                let (row, sums) = (tile * height, self.address(to, tile * height, col));
                let acc: Vec<_> = (0..height).map(|_| Local::new(Lanes::zeros(to.elem, width))).collect();
                if adds {
                    self.prefetch(sums, height * width);
                }
                self.accumulate(&acc, lhs, row, panel, depth.len);
                for (own, acc) in acc.iter().enumerate() {
                    let (at, mut sum) = (sums + own * width, acc.get());
                    if adds {
                        sum = sum.binary(Binary::Add, self.memory.load(at, width).reinterpret(to.elem));
                    }
                    self.memory.store(at, sum.reinterpret(F32));
                }
            });
        });
    }

    fn prefetch(&self, start: Ix, len: usize) {
        let first = self.memory.pointer(start);
        for offset in (0..len * size_of::<f32>()).step_by(LINE) {
            prefetch_from(scope(), first, Ix::from(offset).value(), Cache::Near);
        }
    }

    /// The micro-kernel: adds the rows of `lhs` from `row` on, times `depth` rows of the panel at `rhs`, to `acc`.
    fn accumulate(&self, acc: &[Local], lhs: Storage, row: Ix, rhs: Ix, depth: Ix) {
        let (Lanes { elem, width, .. }, pitch) = (acc[0].get(), self.sweep_width(lhs.shape));
        stepped(0, depth, pitch, |first| {
            let (a, b) = (self.address(lhs, row, first), rhs + first * width);
            let (a, b) = (self.memory.offset(a), self.memory.offset(b));
            let steps = |k: Ix, count: usize| {
                let (a, b) = (a.offset(k), b.offset(k * width));
                let mut sums: Vec<_> = acc.iter().map(|acc| acc.get()).collect();
                for step in 0..count {
                    let vector = b.load(step * width, width).reinterpret(elem);
                    for (own, sum) in sums.iter_mut().enumerate() {
                        *sum = a.load(own * pitch + step, 1).reinterpret(elem).splat(width).fma(vector, *sum);
                    }
                }
                acc.iter().zip(sums).for_each(|(acc, sum)| acc.set(sum));
            };
            let len = (depth - first).min(pitch);
            let whole = len / UNROLL * UNROLL;
            unrollable(0, whole, UNROLL, |k| steps(k, UNROLL));
            stepped(whole, len, 1, |k| steps(k, 1));
        });
    }
}

/// What prefetches the panel of `load` that has `shape`, a part with each of `tiles` tiles.
fn prefetcher(load: &Load, shape: Shape, tiles: Ix) -> impl Fn(Ix) + '_ {
    let ([lines, along], source) = (load.extents(shape), &load.source);
    let (find, share) = (source.lines(), lines.len.div_ceil(tiles));
    move |tile| {
        stepped(tile * share, lines.len.min((tile + 1) * share), 1, |line| {
            source.prefetch(find(lines.start + line), along.start, along.size.unwrap_or(1), Cache::Far);
        });
    }
}
