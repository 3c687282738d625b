//! Blocks on a GPU.
//!
//! A cube holds each block in its units' registers, all in one [`Layout`]. Operands of `dot` pass through
//! [shared memory](shared), and so does what changes its layout. A kernel gets what fits the device: a load that has no
//! room for stages gets one buffer, and one that has no room for that goes through in slices.

mod copy;
mod decode;
mod dot;
mod fragments;
mod layout;
mod mma;
mod pipeline;
mod reduce;
mod shared;
mod slices;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use cubecl::{ir::ElemType, prelude::*};

use self::{
    layout::Layout,
    shared::{Buffer, Purpose},
};
use super::{
    cut::{Hardware, Multiprocessor, TileSizes},
    decode::Decoder,
    emit::{Cond, Ix, Place, scope, stepped},
    extent::Shape,
    lanes::Lanes,
    lowering::{Lowering, Point, Storage},
    memory::Memory,
    node::{Load, Node},
    variable::Variable,
};
use crate::{math::Fold, sum::PLAIN_TERMS};

/// Clones share their shared memory.
#[derive(Clone)]
pub(super) struct Cube {
    gpu: Multiprocessor,
    layout: Layout,
    stages: usize,
    has_wgmma: bool,
    /// Where shared memory is declared.
    entry: Place,
    /// What has been declared there, in order.
    buffers: Rc<RefCell<Vec<Buffer>>>,
    /// On CUDA, the largest ring of a loop that has ended, and its bytes.
    spent: Rc<Cell<Option<(Memory, usize)>>>,
}

impl Cube {
    pub fn new(gpu: Multiprocessor, sizes: TileSizes, entry: Place) -> Self {
        let (layout, (buffers, spent)) = (Layout::new(sizes, gpu.lanes), Default::default());
        Self {
            gpu,
            layout,
            stages: sizes.stages,
            has_wgmma: sizes.hardware == Hardware::Hopper,
            entry,
            buffers,
            spent,
        }
    }
}

/// `count`, hidden from the compiler. Lavapipe would take minutes over an unrolled loop that uses shared memory.
fn opaque(count: usize) -> Ix {
    crate::math::opaque::expand(scope(), count.into()).into()
}

/// On CUDA, a `word` that stays in a register. To save that, the compiler would compute it anew in each step of a loop, while the
/// tensor cores wait.
fn pinned(word: Ix) -> Ix {
    let text = r#"[&] { unsigned y; asm volatile("mov.u32 %0, %1;" : "=r"(y) : "r"($0)); return y; }()"#;
    Ix::of_word(crate::cuda::expression(scope(), text, vec![word.word().read_value(scope())]))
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

    fn fast_exp(&self, x: Lanes) -> Lanes {
        if self.gpu.capability.is_some() { x.approximate_exp() } else { x.native_exp() }
    }

    fn decode(&self, decoder: &mut Decoder) -> &'static Node {
        self.decode_to_shared(decoder)
    }

    fn read_staged(&self, node: &Node, point: Point) -> Lanes {
        let slab = Self::staged(node, [0, 0]).expect("it has been staged");
        slab.read([point.row.min(slab.form.sides[0] - 1), point.col], point.width)
    }

    fn prepare_load(&self, node: &'static Node, _: &Load) {
        if self.layout.is_for_products
            && node.shape.rows.is_some()
            && node.shape.cols.is_some()
            && node.shape.is_bounded()
        {
            self.stage(node, self.layout.covered(node.shape), Purpose::Elements);
        }
    }

    fn read_load(&self, node: &Node, load: &Load, point: Point) -> Lanes {
        match node.shape.is_bounded().then(|| Self::staged(node, self.layout.covered(node.shape))).flatten() {
            Some(slab) => slab.read([point.row, point.col], point.width),
            None => load.direct(node.shape, point),
        }
    }

    fn reduce(&self, nodes: &[(&'static Node, Storage)], fold: Fold, visit: &dyn Fn(Point, Lanes)) {
        self.reduce_rows(nodes, fold, visit);
    }

    fn transpose(&self, to: Storage, from: Storage) {
        self.transpose_by_slices(to, from);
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
