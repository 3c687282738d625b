//! Staging loads in shared memory, ahead of their steps where that is possible.
//!
//! A pipelined load has a ring of buffers. With `cp.async`, each step waits for its own group of copies, syncs, and starts the
//! group that is `stages - 1` ahead. Otherwise the next step's block waits in registers, and the ring has two buffers. Either way
//! a step has one barrier for all of its loads.

use std::{cell::RefCell, rc::Rc};

use pliron::value::DefiningEntity;

use super::{
    Cube,
    shared::{Form, PANEL, Slab},
};
use crate::{
    cuda::instruction,
    lang::{
        emit::{Ix, scope, sync},
        extent::{ExtentExpand, Shape},
        kernel::Kernel,
        node::{Load, Node},
        steps::Loop,
    },
};

/// The loads of one loop that run ahead.
#[derive(Default)]
struct Pipeline(RefCell<Vec<Ring>>);

struct Ring {
    load: Load,
    shape: Shape,
    /// Its first buffer.
    slab: Slab,
    buffers: usize,
}

/// The least that a slab's sides are multiples of, so that it holds whole vectors and whole operands of `mma`.
const GRAIN: usize = 16;

impl Cube {
    /// Where `node` is in shared memory, if it is there with at least these `sides`.
    pub(super) fn staged(node: &Node, sides: [usize; 2]) -> Option<Slab> {
        let slab = *node.staged.borrow().as_ref()?.downcast_ref::<Slab>()?;
        (slab.form.sides[0] >= sides[0] && slab.form.sides[1] >= sides[1]).then_some(slab)
    }

    /// Puts `node`, which is a load, into shared memory at its place, if there is room.
    pub(super) fn stage(&self, node: &'static Node, sides: [usize; 2]) -> Option<Slab> {
        let load = node.as_load()?;
        if let Some(slab) = Self::staged(node, sides) {
            return Some(slab);
        }
        let (elem, sides) = (load.source.memory.elem, sides.map(|side| side.next_multiple_of(GRAIN)));
        let is_swizzled =
            self.has_wgmma && elem.size() == 2 && sides.iter().all(|side| side.is_multiple_of(PANEL));
        let form = Form { elem, sides, transposed: load.transposed, is_swizzled };
        let declare = |buffers: usize| {
            let memory = self.declare(elem, buffers * form.stride(), form.alignment());
            Slab { memory, start: Ix::ZERO, form }
        };
        let steps = Kernel::get()
            .innermost_loop()
            .filter(|steps| self.stages > 1 && can_run_ahead(node, load, steps));
        let slab = match steps.filter(|_| self.has_room(2 * form.bytes())) {
            Some(steps) => {
                let probe = Slab { memory: load.source.memory, start: Ix::ZERO, form };
                let buffers = match self.transfer(load, node.shape, probe).is_asynchronous {
                    // Room is left for one more load like it.
                    true => (3..=self.stages)
                        .rev()
                        .find(|buffers| self.has_room((buffers + 2) * form.bytes()))
                        .unwrap_or(2),
                    false => 2,
                };
                let slab = declare(buffers);
                self.pipeline(&steps).0.borrow_mut().push(Ring {
                    load: load.clone(),
                    shape: node.shape,
                    slab,
                    buffers,
                });
                steps.top.revisit(|| Slab { start: steps.number % buffers * form.stride(), ..slab })
            }
            None if self.has_room(form.bytes()) => node.place.revisit(|| {
                let slab = declare(1);
                sync();
                self.transfer(load, node.shape, slab).run();
                self.show_to_wgmma();
                sync();
                slab
            }),
            None => return None,
        };
        node.staged.replace(Some(Rc::new(slab)));
        Some(slab)
    }

    /// Orders this unit's writes to shared memory before the reads of `wgmma`.
    fn show_to_wgmma(&self) {
        if self.has_wgmma {
            crate::tile::show_to_tma::expand(scope());
        }
    }

    fn pipeline(&self, steps: &Loop) -> Rc<Pipeline> {
        let mut own = steps.pipeline.borrow_mut();
        let any = own.get_or_insert_with(|| {
            let (pipeline, cube) = (Rc::<Pipeline>::default(), self.clone());
            let rings = pipeline.clone();
            steps
                .epilogues
                .borrow_mut()
                .push(Box::new(move |steps| cube.run_ahead(steps, &rings.0.borrow())));
            pipeline
        });
        any.clone().downcast().unwrap_or_else(|_| unreachable!("a loop has one kind of pipeline"))
    }

    /// Adds the copies of `rings` to a loop that has been expanded.
    fn run_ahead(&self, steps: &Loop, rings: &[Ring]) {
        let with = |ring: &Ring, number: Ix, emit: &dyn Fn(&super::copy::Transfer)| {
            let step = steps.step(number);
            let moved = |extent: Option<ExtentExpand>| extent.map(|own| moved(own, steps.extent, step));
            let shape = Shape { rows: moved(ring.shape.rows), cols: moved(ring.shape.cols) };
            let slab = Slab { start: number % ring.buffers * ring.slab.form.stride(), ..ring.slab };
            emit(&self.transfer(&ring.load, shape, slab));
        };
        let is_asynchronous = |ring: &&Ring| self.transfer(&ring.load, ring.shape, ring.slab).is_asynchronous;
        let (asynchronous, plain): (Vec<_>, Vec<_>) = rings.iter().partition(is_asynchronous);
        let lead = asynchronous.iter().map(|ring| ring.buffers - 1).min();
        let start = |number: Ix| {
            number
                .lt(steps.count)
                .then(|| asynchronous.iter().for_each(|ring| with(ring, number, &|own| own.start())));
            instruction::expand(scope(), "cp.async.commit_group;");
        };
        let registers: Vec<_> = steps.before.revisit(|| {
            sync();
            (0..lead.unwrap_or(0)).for_each(|ahead| start(steps.range.first + ahead));
            let fetch = |ring: &&Ring| {
                let registers = self.transfer(&ring.load, ring.shape, ring.slab).registers();
                with(ring, steps.range.first, &|own| own.fetch(registers));
                registers
            };
            plain.iter().map(fetch).collect()
        });
        steps.top.revisit(|| {
            plain
                .iter()
                .zip(&registers)
                .for_each(|(ring, &held)| with(ring, steps.number, &|own| own.land(held)));
            lead.inspect(|lead| instruction::expand(scope(), &format!("cp.async.wait_group {};", lead - 1)));
            self.show_to_wgmma();
            sync();
            lead.inspect(|&lead| start(steps.number + lead));
            plain
                .iter()
                .zip(&registers)
                .for_each(|(ring, &held)| with(ring, steps.number + 1, &|own| own.fetch(held)));
        });
        lead.inspect(|_| instruction::expand(scope(), "cp.async.wait_group 0;"));
    }
}

/// `own`, for the step that has the extent `to` in place of `from`.
fn moved(own: ExtentExpand, from: ExtentExpand, to: ExtentExpand) -> ExtentExpand {
    if own.time == from.time { to } else { own }
}

/// Whether `node` is in the body of `steps` itself, and differs from step to step only by the loop's extent.
fn can_run_ahead(node: &Node, load: &Load, steps: &Loop) -> bool {
    let extents = [node.shape.rows, node.shape.cols].into_iter().flatten();
    let is_fixed = |index: Ix| match index {
        Ix::Known(_) => true,
        Ix::Value(value) => match value.defining_entity() {
            DefiningEntity::Op(op) => op.deref(scope().ctx()).get_parent_block() != Some(steps.top.block),
            DefiningEntity::Block(block) => block != steps.top.block,
        },
    };
    node.place.block == steps.top.block
        && extents.clone().any(|extent| extent.time == steps.extent.time)
        && extents.clone().all(|extent| extent.time == steps.extent.time || extent.time < steps.before.time)
        && is_fixed(load.source.index())
}
