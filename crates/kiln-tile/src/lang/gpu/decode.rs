//! Unpacking a block into shared memory. Neighbouring units take the runs of neighbouring columns. In a loop, the words of the
//! next step wait in registers while this step multiplies.

use std::{cell::OnceCell, rc::Rc};

use super::{
    Cube,
    pipeline::{GRAIN, follows, moved},
    shared::{CHUNK, Slab},
};
use crate::lang::{
    decode::Decoder,
    emit::{Cond, Ix, Place, sync},
    extent::ExtentExpand,
    kernel::Kernel,
    lanes::{F32, Lanes, U32},
    maps::tensor_core_input,
    memory::Memory,
    node::{Node, Op},
};

/// A unit's run: where it starts in the block and in the tensor, whether the slab has it, and whether it is inside the edges.
struct Run {
    own: [Ix; 2],
    start: [Ix; 2],
    exists: Cond,
    inside: Cond,
}

impl Cube {
    pub(super) fn decode_to_shared(&self, decoder: &mut Decoder) -> &'static Node {
        let (shape, elem, len, units) = (decoder.shape(), decoder.elem, decoder.run, self.layout.units);
        let rows = shape.sizes("a decoded block")[0].next_multiple_of(GRAIN);
        let sides = [rows, self.layout.covered(shape)[1].next_multiple_of(GRAIN)];
        let width = 1 << (len | self.gpu.lanes.min(CHUNK / elem.size())).trailing_zeros();
        let slab = self.declare_slabs(self.operand_form(elem, sides, true, width), 1);
        let count = rows.div_ceil(len) * sides[1];
        let runs = |extents: [ExtentExpand; 2]| {
            (0..count.div_ceil(units)).map(move |round| {
                let number = Ix::unit() + round * units;
                let own = [number / sides[1] * len, number % sides[1]];
                Run {
                    own,
                    start: [0, 1].map(|axis| extents[axis].start + own[axis]),
                    exists: if (round + 1) * units <= count { Cond::Known(true) } else { number.lt(count) },
                    inside: own[0].lt(extents[0].len) & own[1].lt(extents[1].len),
                }
            })
        };
        // The number of words is known only once `fetch` has been expanded.
        let (registers, entry) = (OnceCell::<(Memory, usize)>::new(), self.entry);
        let mut fetch = |extents| {
            for (round, Run { start, inside, .. }) in runs(extents).enumerate() {
                inside.then(|| {
                    let words = (decoder.fetch)(start);
                    let declare = || Memory::local(U32, 1, (count.div_ceil(units) * words.len()).max(1));
                    let &(memory, each) = registers.get_or_init(|| (entry.revisit(declare), words.len()));
                    words
                        .into_iter()
                        .enumerate()
                        .for_each(|(at, word)| memory.store(round * each + at, word));
                });
            }
        };
        let steps = Kernel::get().innermost_loop().filter(|steps| follows(shape, Place::here(), steps));
        match &steps {
            Some(steps) => {
                self.pipeline(steps);
                steps.number.is_zero().then(|| fetch(decoder.extents));
            }
            None => {
                fetch(decoder.extents);
                sync();
            }
        }
        for (round, Run { own, start, exists, inside }) in runs(decoder.extents).enumerate() {
            // Only the run that pads the slab can reach past it.
            let store = |values: &[Lanes], is_padding: bool| {
                for (first, part) in (0..len).step_by(width).zip(values.chunks(width)) {
                    let to = match len.is_power_of_two() {
                        true => slab.place_from(own, [first, 0]),
                        false => slab.place([own[0] + first, own[1]]),
                    };
                    let fits = if is_padding && !rows.is_multiple_of(len) {
                        (own[0] + first).lt(rows)
                    } else {
                        Cond::Known(true)
                    };
                    fits.then(|| store_rounded(slab, to, part));
                }
            };
            let unpack = || {
                let &(memory, each) = registers.get().expect("the words have been fetched");
                let words: Vec<_> = (0..each).map(|at| memory.load(round * each + at, 1)).collect();
                store(&(decoder.unpack)(&words, start), false);
            };
            inside.then_else(unpack, || exists.then(|| store(&vec![Lanes::zeros(F32, 1); len], true)));
        }
        if let Some(steps) = steps {
            let next = steps.step(steps.number + 1);
            fetch(decoder.extents.map(|own| moved(own, &steps, next)));
        }
        self.publish();
        let node = Node::new(Op::Staged, shape, F32, tensor_core_input(elem));
        node.staged.replace(Some(Rc::new(slab)));
        node
    }
}

/// Stores `values` from place `to` on. CUDA rounds two in one instruction, if it is asked to.
fn store_rounded(Slab { memory, form, .. }: Slab, to: Ix, values: &[Lanes]) {
    if form.is_swizzled && values.len() > 1 {
        let words: Vec<_> = values.chunks(2).map(|pair| Lanes::join(pair).packed(form.elem)).collect();
        memory.reinterpret(U32, words.len(), form.stride() / 2).store(to / 2, Lanes::join(&words));
    } else {
        memory.store(to, Lanes::join(values).convert(form.elem));
    }
}
