//! Staging loads in shared memory, ahead of their steps where that is possible.
//!
//! A pipelined load has a ring of buffers. With `cp.async`, each step waits for its own group of copies, syncs, and starts the
//! group that is `stages - 1` ahead. Otherwise the next step's block waits in registers, and the ring has two buffers. Either way
//! a step has one barrier for all of its loads.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
};

use pliron::value::DefiningEntity;

use super::{
    Cube,
    copy::{Corners, Transfer, copy_width, trim},
    shared::{Form, Purpose, Slab},
};
use crate::{
    cuda::instruction,
    lang::{
        emit::{Ix, Place, block, each, scope, sync},
        extent::{ExtentExpand, Shape},
        kernel::Kernel,
        node::{Load, Node, Op},
        steps::Loop,
    },
};

/// The loads of one loop that run ahead. A loop that has one starts each step with a barrier.
#[derive(Default)]
pub(super) struct Pipeline {
    rings: RefCell<Vec<Ring>>,
    /// Where the tensor cores have work, so that starting copies does not leave them idle.
    busy: OnceCell<Place>,
    /// The registers that hold operands from before the loop.
    pub held: Cell<usize>,
}

struct Ring {
    load: Load,
    shape: Shape,
    /// Its first buffer.
    slab: Slab,
    buffers: usize,
    corners: Option<Corners>,
}

/// The least that a slab's sides are multiples of, so that it holds whole vectors and whole operands of `mma`.
pub(super) const GRAIN: usize = 16;

impl Cube {
    /// Where `node` is in shared memory, if it is there with at least these `sides`.
    pub(super) fn staged(node: &Node, sides: [usize; 2]) -> Option<Slab> {
        let mut slab = *node.staged.borrow().as_ref()?.downcast_ref::<Slab>()?;
        if matches!(&node.op, Op::Load(load) if load.transposed != slab.form.transposed) {
            slab.form.sides.reverse();
            slab.form.transposed ^= true;
        }
        (slab.form.sides[0] >= sides[0] && slab.form.sides[1] >= sides[1]).then_some(slab)
    }

    /// The same, once a load has been put there at its place, if there is room.
    pub(super) fn stage(&self, node: &'static Node, sides: [usize; 2], purpose: Purpose) -> Option<Slab> {
        if let Some(slab) = Self::staged(node, sides).filter(|_| node.storage.get().is_none()) {
            return Some(slab);
        }
        let (load, sides) = (node.as_load()?, sides.map(|side| side.next_multiple_of(GRAIN)));
        let form =
            self.operand_form(load.source.memory.elem, sides, load.transposed, copy_width(load, node.shape));
        let has_way = self.is_asynchronous(load, node.shape) || self.fits_registers(load, node.shape, sides);
        let has_ring = self.stages > 1 && has_way && self.has_room(purpose, 2 * form.bytes());
        let steps =
            Kernel::get().innermost_loop().filter(|steps| has_ring && can_run_ahead(node, load, steps));
        let slab = match steps {
            Some(steps) => self.add_ring(&steps, load, node.shape, form, purpose),
            None if self.has_room(purpose, form.bytes()) => node.place.revisit(|| {
                let slab = self.declare_slabs(form, 1);
                sync();
                self.transfer(load, node.shape, slab).run();
                self.publish();
                slab
            }),
            None => return None,
        };
        node.staged.replace(Some(Rc::new(slab)));
        Some(slab)
    }

    /// Gives `load` a ring in the pipeline of `steps`, and returns the buffer of the step at hand.
    fn add_ring(&self, steps: &Loop, load: &Load, shape: Shape, form: Form, purpose: Purpose) -> Slab {
        let pipeline = self.pipeline(steps);
        let buffers =
            if self.is_asynchronous(load, shape) { self.ring_len(&pipeline, form, purpose) } else { 2 };
        let slab = self.declare_slabs(form, buffers);
        let has_fixed_lines = load.extents(shape)[0].time != steps.extent.time;
        let find = || self.transfer(load, shape, slab).find_corners(self.gpu.capability.is_some());
        let corners = has_fixed_lines.then(|| steps.before.revisit(find)).flatten();
        pipeline.rings.borrow_mut().push(Ring { load: load.clone(), shape, slab, buffers, corners });
        steps.top.revisit(|| Slab { start: steps.number % buffers * form.stride(), ..slab })
    }

    /// The buffers of a new ring for `cp.async`. The first ring leaves room for a second, and the shortest sets the lead of all.
    fn ring_len(&self, pipeline: &Pipeline, form: Form, purpose: Purpose) -> usize {
        let (most, spare) = pipeline.rings.borrow().last().map_or((self.stages, 2), |ring| (ring.buffers, 0));
        (3..=most).rev().find(|buffers| self.has_room(purpose, (buffers + spare) * form.bytes())).unwrap_or(2)
    }

    /// Shows each unit's writes to shared memory to the others, and to `wgmma`.
    pub(super) fn publish(&self) {
        if self.has_wgmma {
            crate::tile::show_to_tma::expand(scope());
        }
        sync();
    }

    /// Notes that the tensor cores have work here.
    pub(super) fn note_busy(&self) {
        let steps = Kernel::get().innermost_loop().filter(|steps| steps.top.block == block());
        let pipeline = steps.and_then(|steps| steps.pipeline.borrow().clone()?.downcast::<Pipeline>().ok());
        pipeline.inspect(|pipeline| _ = pipeline.busy.get_or_init(Place::here));
    }

    pub(super) fn pipeline(&self, steps: &Loop) -> Rc<Pipeline> {
        let mut own = steps.pipeline.borrow_mut();
        let any = own.get_or_insert_with(|| {
            let (pipeline, cube) = (Rc::<Pipeline>::default(), self.clone());
            let shared = pipeline.clone();
            steps.epilogues.borrow_mut().push(Box::new(move |steps| cube.run_ahead(steps, &shared)));
            pipeline
        });
        any.clone().downcast().unwrap_or_else(|_| unreachable!("a loop has one kind of pipeline"))
    }

    /// Adds the copies of `pipeline` to a loop that has been expanded. Those for steps past the last write zeros.
    fn run_ahead(&self, steps: &Loop, pipeline: &Pipeline) {
        let rings = pipeline.rings.borrow();
        let transfer = |ring: &Ring, number: Ix| -> Transfer {
            let step = steps.step(number);
            let [rows, cols] =
                [ring.shape.rows, ring.shape.cols].map(|own| own.map(|own| moved(own, steps, step)));
            let slab = Slab { start: number % ring.buffers * ring.slab.form.stride(), ..ring.slab };
            let mut transfer =
                self.transfer(&ring.load.clone().at(Shape { rows, cols }), Shape { rows, cols }, slab);
            transfer.corners = ring.corners.clone();
            transfer
        };
        let (asynchronous, plain): (Vec<_>, Vec<_>) =
            rings.iter().partition(|ring| self.is_asynchronous(&ring.load, ring.shape));
        let lead = asynchronous.iter().map(|ring| ring.buffers - 1).min();
        let start = |number: Ix| {
            asynchronous.iter().for_each(|ring| transfer(ring, number).start());
            instruction::expand(scope(), "cp.async.commit_group;");
        };
        let held: Vec<_> = steps.before.revisit(|| {
            sync();
            lead.inspect(|&lead| each(super::opaque(lead), start));
            let fetch = |&ring: &&'_ Ring| {
                let first = transfer(ring, Ix::ZERO);
                let registers = first.registers();
                first.fetch(registers);
                registers
            };
            plain.iter().map(fetch).collect()
        });
        steps.top.revisit(|| {
            plain.iter().zip(&held).for_each(|(ring, &held)| transfer(ring, steps.number).land(held));
            lead.inspect(|lead| instruction::expand(scope(), &format!("cp.async.wait_group {};", lead - 1)));
            trim(&rings.iter().map(|ring| transfer(ring, steps.number)).collect::<Vec<_>>());
            self.publish();
            plain.iter().zip(&held).for_each(|(ring, &held)| transfer(ring, steps.number + 1).fetch(held));
        });
        if let Some(lead) = lead {
            pipeline.busy.get().unwrap_or(&steps.top).revisit(|| start(steps.number + lead));
            instruction::expand(scope(), "cp.async.wait_group 0;");
        }
        let sized = rings.iter().map(|ring| (ring.slab.memory, ring.buffers * ring.slab.form.bytes()));
        let largest = sized.chain(self.spent.get()).max_by_key(|&(_, bytes)| bytes);
        self.spent.set(largest.filter(|_| self.gpu.capability.is_some()));
    }
}

/// `own`, for the step of `steps` that has the extent `to`.
pub(super) fn moved(own: ExtentExpand, steps: &Loop, to: ExtentExpand) -> ExtentExpand {
    if own.time == steps.extent.time { to } else { own }
}

/// Whether a block of `shape` at `place` is in the body of `steps` itself, and its extents change only with the loop's.
pub(super) fn follows(shape: Shape, place: Place, steps: &Loop) -> bool {
    let extents = [shape.rows, shape.cols].into_iter().flatten();
    place.block == steps.top.block
        && extents.clone().any(|extent| extent.time == steps.extent.time)
        && extents.clone().all(|extent| extent.time == steps.extent.time || extent.time < steps.before.time)
}

/// Whether `node` differs from step to step only by the loop's extent.
fn can_run_ahead(node: &Node, load: &Load, steps: &Loop) -> bool {
    let is_fixed = match load.first_matrix {
        Ix::Known(_) => true,
        Ix::Value(value) => match value.defining_entity() {
            DefiningEntity::Op(op) => op.deref(scope().ctx()).get_parent_block() != Some(steps.top.block),
            DefiningEntity::Block(block) => block != steps.top.block,
        },
    };
    is_fixed && follows(node.shape, node.place, steps)
}
