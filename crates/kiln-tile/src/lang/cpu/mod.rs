//! Blocks on a CPU.
//!
//! A core holds its blocks as `f32` in a workspace of its own, each as [panel, row, lane]. That is the order in which the
//! [micro-kernel](dot) reads both operands and its accumulators. Every operation is a loop, which runs only as far as the
//! edges. So the code does not grow with the tile, and tiles can be cut to fit the cores at run time.

mod dot;
mod packing;

use std::cell::Cell;

use cubecl::{ir::ElemType, prelude::*};

use super::{
    decode::Decoder,
    emit::{Cond, Ix, each, scope, stepped, unrollable},
    extent::Shape,
    kernel::Kernel,
    lanes::{F32, Lanes},
    lowering::{Lowering, Point, Storage},
    memory::{Local, Memory, Total},
    node::{Load, Node},
    variable::Variable,
};
use crate::{
    math::Fold,
    sum::{PLAIN_SLICES, RUN},
};

/// The values in a core's workspace: 4 MiB. Only what a kernel uses is ever touched.
pub(super) const WORKSPACE: usize = 1 << 20;

/// What every block starts at a multiple of: the widest panel.
const ALIGNMENT: usize = 64;

/// The tasks for each core from which it no longer matters that some get one more.
const MANY_TASKS: usize = 8;

pub(super) struct Core {
    registers: usize,
    /// The values in a register.
    width: usize,
    memory: Memory,
    /// Where this core's workspace starts, and how much of it is taken.
    base: Ix,
    used: Cell<usize>,
}

impl Core {
    pub fn new(registers: usize, width: usize, memory: Memory) -> Self {
        Self { registers, width, memory, base: Ix::unit() * WORKSPACE, used: Cell::new(0) }
    }

    /// The columns of a panel of a block of `cols`. Four registers take fewer instructions for each multiply-add than two,
    /// where there are enough of them.
    fn panel_width(&self, cols: usize) -> usize {
        let widest = if self.registers >= 32 { 4 } else { 2 } * self.width;
        cols.next_power_of_two().clamp(self.width, widest)
    }

    /// The rows of the micro-kernel's tile, for panels of `width`. A register is kept for each operand.
    fn tile_rows(&self, width: usize) -> usize {
        let across = width / self.width;
        if (self.registers - across - 1) / across >= 12 { 12 } else { 6 }
    }

    /// The values from one panel of a block to the next. Its rows fill whole tiles and whole squares, and one more keeps the
    /// panels out of each other's cache sets.
    fn panel_stride(&self, [rows, cols]: [usize; 2]) -> usize {
        let padded =
            if rows == 1 { 1 } else { rows.next_multiple_of(12).max(rows.next_multiple_of(self.width)) | 1 };
        padded * self.panel_width(cols)
    }

    fn take(&self, len: usize) -> Ix {
        let start = self.used.replace(self.used.get() + len.next_multiple_of(ALIGNMENT));
        assert!(
            self.used.get() <= WORKSPACE,
            "the blocks of this kernel take more than a core's {} KiB; list smaller sizes for the `cpu`",
            WORKSPACE * size_of::<f32>() / 1024
        );
        self.base + start
    }

    fn address(&self, storage: Storage, row: Ix, col: Ix) -> Ix {
        if storage.shape.cols.is_none() {
            return storage.start + row;
        }
        let sizes = storage.shape.sizes("a stored block");
        let width = self.panel_width(sizes[1]);
        let in_row =
            if sizes[1] <= width { col } else { col / width * self.panel_stride(sizes) + col % width };
        storage.start + row * width + in_row
    }

    /// The width of the vectors along the rows of `shape`.
    fn sweep_width(&self, shape: Shape) -> usize {
        shape.cols.map_or(1, |cols| cols.size.map_or(2 * self.width, |size| self.panel_width(size)))
    }

    /// Visits the vectors of `row` from `start` to `end`. Of a whole row, those that no edge of `nodes` cuts come first, with no
    /// tests. That would double the code of a short one, for little.
    fn sweep_row(
        &self,
        nodes: &[&Node],
        row: Ix,
        [start, end]: [Ix; 2],
        width: usize,
        visit: &mut dyn FnMut(Point),
    ) {
        let mut first = start;
        if nodes.iter().any(|node| !node.shape.is_bounded()) {
            first = (nodes.iter().fold(end, |most, node| node.reach(row, most)) / width * width).max(start);
            unrollable(start, first, width, |col| {
                visit(Point { is_inside: true, ..Point::new(row, col, width) })
            });
        }
        stepped(first, end, width, |col| visit(Point::new(row, col, width)));
    }

    fn sweep_rows(&self, shape: Shape, nodes: &[&Node], width: usize, visit: &mut dyn FnMut(Point)) {
        let [rows, cols] = shape.lens();
        each(rows, |row| self.sweep_row(nodes, row, [Ix::ZERO, cols], width, visit));
    }

    fn cores() -> Ix {
        Ix::of_word(CUBE_DIM::expand(scope())) * Ix::from(CUBE_COUNT::expand(scope()))
    }
}

impl Lowering for Core {
    fn tasks(&self, count: Ix, emit: &mut dyn FnMut(Ix)) {
        let (cores, core) = (Self::cores().max(1), Ix::from(ABSOLUTE_POS::expand(scope())));
        let each_core = count.div_ceil(cores);
        if Kernel::get().sizes.depth == 0 {
            // Neighbouring rows are one stream of memory.
            return stepped(core * each_core, count.min((core + 1) * each_core), 1, emit);
        }
        // The order turns with each round, since tasks may grow in cost.
        each(each_core, |round| {
            let task = round * cores + (round % 2).is_zero().select(core, cores - 1 - core);
            task.lt(count).then(|| emit(task));
        });
    }

    /// Tiles are equal, and one side is cut into more of them if that gives all cores as many.
    fn tile(&self, matrices: Ix, lens: [Ix; 2], most: [usize; 2]) -> [(Ix, usize); 2] {
        if most[1] == 0 {
            return most.map(|most| (most.into(), most));
        }
        let width = self.panel_width(most[1]);
        let (grains, cores) = ([self.tile_rows(width), width], Self::cores().max(1));
        let counts = [0, 1].map(|axis| lens[axis].div_ceil(most[axis]).max(1));
        let sides = [0, 1].map(|axis| lens[axis].div_ceil(counts[axis]));
        let (tasks, is_tall) = (matrices * counts[0] * counts[1], sides[1].lt(sides[0]));
        let (own, extra) = (is_tall.select(counts[0], counts[1]), Local::new(Lanes::counting(Ix::ZERO, 1)));
        each(tasks.lt(cores * MANY_TASKS).select(cores, 0), |turn| {
            let more = cores - 1 - turn;
            (tasks / own * (own + more) % cores).is_zero().then(|| extra.set(Lanes::counting(more, 1)));
        });
        let extra = Ix::from(usize::__expand_cast_from::<i32>(scope(), extra.get().value.into()));
        [(0, is_tall), (1, !is_tall)].map(|(axis, is_split)| {
            let side = lens[axis].div_ceil(counts[axis] + is_split.select(extra, 0)).max(1);
            ((side.div_ceil(grains[axis]) * grains[axis]).min(most[axis]), 1)
        })
    }

    fn carry_period(&self, _: usize) -> usize {
        PLAIN_SLICES
    }

    fn allocate(&self, shape: Shape, elem: ElemType) -> Storage {
        let sizes @ [rows, cols] = shape.sizes("a stored block");
        let len = match shape.cols {
            None => rows,
            Some(_) => cols.div_ceil(self.panel_width(cols)).saturating_mul(self.panel_stride(sizes)),
        };
        Storage { memory: self.memory, start: self.take(len.min(2 * WORKSPACE)), shape, elem }
    }

    fn sweep(&self, shape: Shape, visit: &mut dyn FnMut(Point)) {
        match (shape.rows, shape.cols) {
            (Some(rows), None) if rows.size > Some(1) => {
                let width = rows.size.map_or(1, usize::next_power_of_two).min(self.width);
                stepped(0, rows.len, width, |row| {
                    visit(Point { down: true, ..Point::new(row, Ix::ZERO, width) })
                });
            }
            _ => self.sweep_rows(shape, &[], self.sweep_width(shape), visit),
        }
    }

    fn read(&self, storage: Storage, point: Point) -> Lanes {
        self.memory.load(self.address(storage, point.row, point.col), point.width).reinterpret(storage.elem)
    }

    fn write(&self, storage: Storage, point: Point, values: Lanes) {
        self.memory.store(self.address(storage, point.row, point.col), values.reinterpret(F32));
    }

    fn exp(&self, x: Lanes) -> Lanes {
        x.flushing_exp()
    }

    fn decode(&self, decoder: &mut Decoder) -> &'static Node {
        let (to, [rows, cols]) = (self.allocate(decoder.shape(), F32), decoder.extents);
        each(cols.len, |col| {
            stepped(0, rows.len, decoder.run, |first| {
                let start = [rows.start + first, cols.start + col];
                let words = (decoder.fetch)(start);
                for (own, value) in (decoder.unpack)(&words, start).into_iter().enumerate() {
                    self.write(to, Point::new(first + own, col, 1), value.convert(decoder.elem).convert(F32));
                }
            });
        });
        Node::stored(to)
    }

    fn prepare_load(&self, node: &'static Node, load: &Load) {
        if load.transposed
            && node.shape.rows.is_some()
            && node.shape.cols.is_some()
            && node.shape.is_bounded()
        {
            node.force();
        }
    }

    fn fill(&self, to: Storage, node: &'static Node) -> bool {
        let load = node.as_load().filter(|_| node.shape.rows.is_some() && node.shape.cols.is_some());
        let to = Storage { shape: to.shape.broadcast(node.shape), ..to };
        load.inspect(|load| self.pack(to, load, node.shape)).is_some()
    }

    fn reduce(&self, nodes: &[(&'static Node, Storage)], fold: Fold, visit: &dyn Fn(Point, Lanes)) {
        let (operands, &Node { shape, elem, .. }) =
            (nodes.iter().map(|&(node, _)| node).collect::<Vec<_>>(), nodes[0].0);
        let ([rows, cols], width, identity) =
            (shape.lens(), self.sweep_width(shape), Lanes::identity(fold, elem, 1));
        let is_compensated = fold == Fold::Sum && elem == F32 && !shape.is_bounded();
        each(rows, |row| {
            let totals: Vec<_> = nodes.iter().map(|_| Total::new(fold, identity.splat(width))).collect();
            let run = |start: Ix, end: Ix| {
                self.sweep_row(&operands, row, [start, end], width, &mut |point| {
                    let values = Node::all_at(operands.iter().copied(), point);
                    visit(point, values[0]);
                    let count = if point.is_inside { width.into() } else { cols - point.col };
                    totals
                        .iter()
                        .zip(values)
                        .for_each(|(total, values)| total.add(values.first(count, identity)));
                });
            };
            if is_compensated {
                stepped(0, cols, RUN * width, |start| {
                    (!start.is_zero()).then(|| totals.iter().for_each(Total::carry));
                    run(start, cols.min(start + RUN * width));
                });
            } else {
                run(Ix::ZERO, cols);
            }
            for (total, (_, to)) in totals.iter().zip(nodes) {
                self.memory.store(to.start + row, total.finish(is_compensated).reinterpret(F32));
            }
        });
    }

    fn transpose(&self, to: Storage, from: Storage) {
        let [rows, cols] = from.shape.lens();
        if from.shape.rows.is_some() && from.shape.cols.is_some() {
            let read = |line: Ix, col: Ix| self.memory.load(self.address(from, line, col), self.width);
            return self.transpose_squares([rows, cols], read, |row, col| self.address(to, row, col));
        }
        // A row and a column lie alike.
        stepped(0, rows * cols, self.width, |at| {
            self.memory.store(to.start + at, self.memory.load(from.start + at, self.width));
        });
    }

    fn dot(&self, to: Storage, operands: [&'static Node; 2], adds: bool, _: Option<&'static Variable>) {
        self.multiply(to, operands, adds);
    }

    fn cells(&self, nodes: &[&'static Node], width: usize, visit: &mut dyn FnMut(Point, &[Lanes])) {
        let shape = nodes[0].shape;
        assert!(
            width.is_power_of_two() && (width <= self.sweep_width(shape) || !shape.is_bounded()),
            "cells of {width} lanes do not fit this block; take a power of two up to {}",
            self.sweep_width(shape)
        );
        nodes.iter().for_each(|node| node.prepare(shape));
        self.sweep_rows(shape, nodes, width, &mut |point| {
            visit(point, &Node::all_at(nodes.iter().copied(), point))
        });
    }

    fn store_width(&self, shape: Shape) -> usize {
        self.sweep_width(shape)
    }

    fn can_store_while_reducing(&self) -> bool {
        true
    }

    fn any(&self, holds: Cond) -> Cond {
        holds
    }
}
