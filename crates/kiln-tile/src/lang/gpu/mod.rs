//! Blocks on a GPU.
//!
//! A cube holds each block in its units' registers, all in one [`Layout`]. Operands of `dot` pass through
//! [shared memory](shared), and so does what changes its layout. A kernel gets what fits the device: a load that has no
//! room for stages gets one buffer, and one that has no room for that goes through in slices.

mod copy;
mod dot;
mod fragments;
mod layout;
mod mma;
mod pipeline;
mod shared;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use cubecl::{ir::ElemType, prelude::*};

use self::{
    layout::Layout,
    shared::{Axis, Common, Role},
};
use super::{
    cut::{Hardware, Multiprocessor, TileSizes},
    emit::{Cond, Ix, Place, scope, stepped, sync},
    extent::Shape,
    lanes::{F32, Lanes, Local, Memory, Total},
    lowering::{Lowering, Point, Storage},
    node::{Load, Node},
    variable::Variable,
};
use crate::{
    math::Fold,
    sum::{PLAIN_TERMS, RUN},
};

/// Clones share their shared memory.
#[derive(Clone)]
pub(super) struct Cube {
    gpu: Multiprocessor,
    layout: Layout,
    stages: usize,
    has_wgmma: bool,
    /// Where shared memory is declared.
    entry: Place,
    /// The bytes of it that are taken.
    used: Rc<Cell<usize>>,
    /// The buffers that any step may use between two barriers of its own.
    common: Rc<RefCell<Vec<Common>>>,
}

impl Cube {
    pub fn new(gpu: Multiprocessor, sizes: TileSizes, entry: Place) -> Self {
        let (layout, (used, common)) = (Layout::new(sizes, gpu.lanes), Default::default());
        Self {
            gpu,
            layout,
            stages: sizes.stages,
            has_wgmma: sizes.hardware == Hardware::Hopper,
            entry,
            used,
            common,
        }
    }

    /// Combines `own` among each run of `count` neighbouring units. All of them get the result.
    fn across(&self, fold: Fold, own: &mut [Lanes], count: usize) {
        let by_shuffles = self.gpu.plane.map_or(1, |plane| plane.min(count));
        for value in own.iter_mut() {
            *value = (0..by_shuffles.ilog2())
                .fold(*value, |value, level| value.combine(fold, value.shuffle_xor(1 << level)));
        }
        if by_shuffles == count {
            return;
        }
        let (slots, unit) = (self.common(Role::Exchange, own[0].elem, self.layout.units), Ix::unit());
        for value in own {
            sync();
            slots.store(unit, *value);
            sync();
            let total = Local::new(Lanes::identity(fold, value.elem, 1));
            stepped(0, opaque(count), by_shuffles, |at| {
                total.set(total.get().combine(fold, slots.load(unit / count * count + at, 1)));
            });
            *value = total.get();
        }
    }

    /// [`Lowering::cells`], in another layout than the blocks have.
    fn cells_by_slices(&self, nodes: &[&'static Node], width: usize, visit: &mut dyn FnMut(Point, &[Lanes])) {
        let (shape, [rows, cols]) = (nodes[0].shape, nodes[0].shape.lens());
        let storages: Vec<_> = nodes.iter().map(|node| node.force()).collect();
        let (axis, sides) = self.slicing(shape, width, nodes.len());
        let slabs =
            (0..nodes.len()).map(|at| self.common_slab(Role::Values(at), nodes[at].elem, sides, false));
        let (slabs, in_row): (Vec<_>, _) = (slabs.collect(), sides[1] / width);
        stepped(0, axis.of([rows, cols]), axis.of(sides), |first| {
            sync();
            storages
                .iter()
                .zip(&slabs)
                .for_each(|(&from, slab)| self.write_slice(slab, from, axis, first, None));
            sync();
            stepped(Ix::unit(), opaque(sides[0] * in_row), self.layout.units, |at| {
                let own = [at / in_row, at % in_row * width];
                let [row, col] = axis.shift(own, first);
                (row.lt(rows) & col.lt(cols)).then(|| {
                    let values: Vec<_> = slabs.iter().map(|slab| slab.read(own, width)).collect();
                    visit(Point::new(row, col, width), &values);
                });
            });
        });
    }

    /// How to pass `count` blocks of `shape` through common buffers: the axis that is sliced, and a slice's sides.
    fn slicing(&self, shape: Shape, width: usize, count: usize) -> (Axis, [usize; 2]) {
        let [rows, cols] = shape.sizes("a block that changes its layout");
        let (cols, values) =
            (cols.next_multiple_of(width.max(self.layout.lanes)), shared::SLICE_VALUES / count);
        match values / cols {
            0 => (Axis::Cols, [rows, (values / rows / width).max(1) * width]),
            most => (Axis::Rows, [rows.min(1 << most.ilog2()), cols]),
        }
    }
}

/// `count`, hidden from the compiler. Lavapipe would take minutes over an unrolled loop that uses shared memory.
fn opaque(count: usize) -> Ix {
    crate::math::opaque::expand(scope(), count.into()).into()
}

impl Lowering for Cube {
    fn tasks(&self, count: Ix, emit: &mut dyn FnMut(Ix)) {
        crate::mma::take_all_registers::expand(scope());
        stepped(CUBE_POS::expand(scope()), count, CUBE_COUNT::expand(scope()), emit);
    }

    fn place(&self, number: Ix, down: Ix, across: Ix) -> [Ix; 2] {
        let (row, col) =
            crate::spread::banded::expand(scope(), number.expand(), down.expand(), across.expand());
        [row.into(), col.into()]
    }

    fn carry_period(&self, depth: usize) -> usize {
        if depth == 1 { 1 } else { (PLAIN_TERMS / 2 / depth).max(1) }
    }

    fn allocate(&self, shape: Shape, elem: ElemType) -> Storage {
        let ([rows, cols], width) = (self.layout.slots(shape), self.layout.width(shape));
        assert!(
            rows * cols * width <= layout::MAX_REGISTERS,
            "a block of {:?} would take {} registers in each unit; list smaller sizes for the `gpu`, or more `warps`",
            shape.sizes("a stored block"),
            rows * cols * width
        );
        Storage { memory: Memory::local(elem, width, rows * cols), start: Ix::ZERO, shape, elem }
    }

    fn sweep(&self, shape: Shape, visit: &mut dyn FnMut(Point)) {
        self.layout.sweep(shape, visit);
    }

    fn read(&self, storage: Storage, point: Point) -> Lanes {
        storage.memory.load(self.layout.register(storage.shape, point.slot), point.width)
    }

    fn write(&self, storage: Storage, point: Point, values: Lanes) {
        storage.memory.store(self.layout.register(storage.shape, point.slot), values);
    }

    /// The error of Vulkan's own grows with `x`.
    fn exp(&self, x: Lanes) -> Lanes {
        if self.gpu.capability.is_some() { x.native_exp() } else { x.unary(crate::expr::Unary::Exp) }
    }

    fn prepare_load(&self, node: &'static Node, _: &Load) {
        if self.layout.is_for_products
            && node.shape.rows.is_some()
            && node.shape.cols.is_some()
            && node.shape.is_bounded()
        {
            self.stage(node, self.layout.covered(node.shape));
        }
    }

    fn read_load(&self, node: &Node, load: &Load, point: Point) -> Lanes {
        match node.shape.is_bounded().then(|| Self::staged(node, self.layout.covered(node.shape))).flatten() {
            Some(slab) => slab.read([point.row, point.col], point.width),
            None => load.direct(node.shape, point),
        }
    }

    fn reduce(&self, nodes: &[(&'static Node, Storage)], fold: Fold, visit: &dyn Fn(Point, Lanes)) {
        let (&Node { shape, elem, .. }, layout) = (nodes[0].0, self.layout);
        let (identity, cols) = (Lanes::identity(fold, elem, 1), shape.lens()[1]);
        let is_compensated = fold == Fold::Sum && elem == F32 && !shape.is_bounded();
        let own_row = |slot: usize| {
            let totals: Vec<_> =
                nodes.iter().map(|_| Total::new(fold, identity.splat(layout.lanes))).collect();
            layout.sweep_row(shape, slot, &mut |point| {
                let (values, count) = (
                    Node::all_at(nodes.iter().map(|&(node, _)| node), point),
                    cols.saturating_sub(point.col),
                );
                visit(point, values[0]);
                totals
                    .iter()
                    .zip(values)
                    .for_each(|(total, values)| total.add(values.first(count, identity)));
                if is_compensated {
                    let turn = point.col / (layout.across * layout.lanes);
                    ((turn + 1) % RUN).is_zero().then(|| totals.iter().for_each(Total::carry));
                }
            });
            totals.into_iter().map(|total| total.finish(is_compensated))
        };
        let mut own: Vec<_> = (0..layout.slots(nodes[0].1.shape)[0]).flat_map(own_row).collect();
        self.across(fold, &mut own, layout.across);
        for (slot, values) in own.chunks(nodes.len()).enumerate() {
            nodes.iter().zip(values).for_each(|((_, to), &value)| to.memory.store(slot, value));
        }
    }

    fn transpose(&self, to: Storage, from: Storage) {
        let (axis, sides) = self.slicing(from.shape, 1, 1);
        let slab = self.common_slab(Role::Values(0), from.elem, sides, false);
        stepped(0, axis.of(from.shape.lens()), axis.of(sides), |first| {
            sync();
            self.write_slice(&slab, from, axis, first, None);
            sync();
            self.sweep(to.shape, &mut |point| {
                let old = self.read(to, point);
                let lane = |lane: usize| {
                    let at = axis.shift([point.col + lane, point.row], Ix::ZERO - first);
                    let inside = at[0].lt(sides[0]) & at[1].lt(sides[1]);
                    slab.read(at.map(|at| inside.select(at, 0)), 1).or(inside, old.lane(lane))
                };
                self.write(to, point, Lanes::join(&(0..point.width).map(lane).collect::<Vec<_>>()));
            });
        });
    }

    fn dot(
        &self,
        to: Storage,
        operands: [&'static Node; 2],
        adds: bool,
        variable: Option<&'static Variable>,
    ) {
        if !adds {
            self.sweep(to.shape, &mut |point| self.write(to, point, Lanes::zeros(to.elem, point.width)));
        }
        self.multiply(to, operands, variable);
    }

    fn cells(&self, nodes: &[&'static Node], width: usize, visit: &mut dyn FnMut(Point, &[Lanes])) {
        let (shape, layout) = (nodes[0].shape, self.layout);
        if shape.is_bounded() && (layout.is_for_products || width != layout.width(shape)) {
            return self.cells_by_slices(nodes, width, visit);
        }
        assert!(width <= layout.lanes, "cells of whole rows have at most {} lanes here", layout.lanes);
        let [rows, cols] = shape.lens();
        nodes.iter().for_each(|node| node.prepare(shape));
        self.sweep(shape, &mut |point| {
            let values = Node::all_at(nodes.iter().copied(), point);
            for first in (0..point.width).step_by(width) {
                let (col, parts) = (point.col + first, values.iter().map(|values| values.part(first, width)));
                (layout.is_first_holder(shape) & point.row.lt(rows) & col.lt(cols))
                    .then(|| visit(Point { col, width, ..point }, &parts.collect::<Vec<_>>()));
            }
        });
    }

    fn store_width(&self, shape: Shape) -> usize {
        shape.cols.map_or(1, |cols| if cols.size.is_some() { self.gpu.lanes } else { self.layout.lanes })
    }

    fn any(&self, holds: Cond) -> Cond {
        let mut own = [Lanes::counting(holds.select(1, 0), 1)];
        self.across(Fold::Max, &mut own, self.layout.units);
        !Ix::from(usize::__expand_cast_from::<i32>(scope(), own[0].value.into())).is_zero()
    }
}
