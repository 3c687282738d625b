//! Products of half types on NVIDIA's tensor cores.
//!
//! A warp has a *stripe* of 16 rows of the result in each pair of slots. A comes from the registers of an earlier
//! result or by `ldmatrix`, and if it is small and from before the loop, only once. B comes by `ldmatrix` too, or on Hopper stays in shared memory for `wgmma`.

use std::{ops::Range, rc::Rc};

use cubecl::{
    ir::{ElemType, prelude::Value},
    prelude::ReadValue,
};

use super::{
    Cube,
    dot::Operand,
    pinned,
    shared::{PANEL, Slab},
};
use crate::{
    cuda::{AMPERE, asm, statement},
    hopper::{END_OF_BLOCK, GROUP, UPPER},
    lang::{
        emit::{Ix, now, scope},
        kernel::Kernel,
        lanes::{Lanes, U32},
        lowering::Storage,
        memory::Memory,
        steps::Loop,
    },
    plane::WARP,
};

/// The K of one instruction, and the columns of B that one `ldmatrix` brings.
const STEP: usize = 16;

/// The most columns of one `wgmma`.
const MAX_WGMMA_COLS: usize = 256;

/// The most registers that keep operands through a loop.
const MAX_HELD: usize = 32;

/// Registers of the array that is operand `number`, as operands of an `asm` statement.
fn registers(constraint: &str, number: usize, range: impl IntoIterator<Item = usize>) -> Vec<String> {
    let cast = if constraint.ends_with('f') { "float" } else { "unsigned" };
    range.into_iter().map(|at| format!(r#""{constraint}"((({cast}*)${number})[{at}])"#)).collect()
}

fn list(range: Range<usize>) -> String {
    format!("{{{}}}", range.map(|at| format!("%{at}")).collect::<Vec<_>>().join(", "))
}

fn first(memory: Memory) -> Value {
    memory.pointer(Ix::ZERO)
}

/// What loads the four squares of 8 by 8 from `corner` plus an offset on, down and then across. In each, a unit gets neighbours
/// along K, which is `k_axis`.
fn squares(
    slab: Slab,
    corner: &dyn Fn() -> [Ix; 2],
    k_axis: usize,
    steps: Option<&Loop>,
) -> impl Fn([usize; 2]) -> Memory + use<> {
    let Slab { form, start, .. } = slab;
    let own = || {
        let ([row, col], square) = (corner(), Ix::unit() % WARP / 8);
        let [line, col] = form.oriented([row + square % 2 * 8, col + square / 2 * 8]);
        slab.address(form.in_line(line + Ix::unit() % 8, col))
    };
    let (own, size) =
        (steps.map_or_else(own, |steps| steps.before.revisit(|| pinned(own()))), form.elem.size());
    let turn = if usize::from(form.transposed) == k_axis { ".trans" } else { "" };
    move |offset| {
        let ((flips, offset), words) = (form.distance(form.oriented(offset)), Memory::local(U32, 1, 4));
        let address = (own.xor((flips * size).into()) + start * size).word().read_value(scope());
        let text =
            format!("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {}, [%4+{}];", list(0..4), offset * size);
        statement(
            scope(),
            asm(&text, &registers("=r", 0, 0..4), &[r#""r"($1)"#.into()]),
            vec![first(words), address],
        );
        words
    }
}

/// The loop that code goes into, if an operand from K of `first` on has the same place in each of its steps.
fn steady_loop(first: Ix) -> Option<Rc<Loop>> {
    Kernel::get().innermost_loop().filter(|steps| steps.before.time < now() && matches!(first, Ix::Known(_)))
}

impl Cube {
    /// Adds `len` steps of K to `to`.
    pub(super) fn mma(&self, to: Storage, elem: ElemType, a: Operand, (b, b_first): (Slab, Ix), len: usize) {
        let name = crate::hopper::half_name(elem);
        let [rows, cols] = self.layout.slots(to.shape);
        let sums = |stripe: usize, slots: Range<usize>| {
            let start = self.layout.register(to.shape, [2 * stripe, slots.start]);
            registers("+f", 0, start..start + 4 * slots.len())
        };
        let lhs = self.lhs(a, elem, rows / 2, len);
        let has_groups =
            self.has_wgmma && self.layout.units.is_multiple_of(GROUP) && self.layout.warps_across == 1;
        if has_groups && b.form.is_swizzled && b.form.panel() == PANEL && 8 * cols <= MAX_WGMMA_COLS {
            let lhs: Vec<_> = (0..len).step_by(STEP).map(lhs).collect();
            let all = registers("+f", 0, 0..2 * rows * cols);
            let holding = |text: &str| statement(scope(), asm(text, &all, &[]), vec![first(to.memory)]);
            holding("wgmma.fence.sync.aligned;");
            for (step, stripes) in lhs.iter().enumerate() {
                let (descriptor, count) =
                    (descriptor(b, b_first + step * STEP).word().read_value(scope()), 4 * cols);
                let text = format!(
                    ".reg .b64 b; mov.b64 b, {{%{count}, {UPPER}}}; \
                     wgmma.mma_async.sync.aligned.m64n{}k16.f32.{name}.{name} {}, {}, b, 1, 1, 1, {};",
                    8 * cols,
                    list(0..count),
                    list(count + 1..count + 5),
                    u8::from(!b.form.transposed)
                );
                for (stripe, &words) in stripes.iter().enumerate() {
                    let read = [vec![r#""r"($1)"#.into()], registers("r", 2, 0..4)].concat();
                    let operands = vec![first(to.memory), descriptor, first(words)];
                    statement(scope(), asm(&text, &sums(stripe, 0..cols), &read), operands);
                }
            }
            return holding(&format!(
                "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {END_OF_BLOCK}"
            ));
        }
        // Turing has only half the K.
        let halves = if self.gpu.capability >= Some(AMPERE) { 1 } else { 2 };
        let (a_words, b_words) = (4 / halves, 2 / halves);
        let text = format!(
            "mma.sync.aligned.m16n8k{}.row.col.f32.{name}.{name}.f32 {}, {}, {}, {};",
            STEP / halves,
            list(0..4),
            list(4..4 + a_words),
            list(4 + a_words..4 + a_words + b_words),
            list(0..4)
        );
        let rhs = squares(b, &|| [b_first, self.layout.warp_corner()[1]], 0, steady_loop(b_first).as_deref());
        for k in (0..len).step_by(STEP) {
            let lhs = lhs(k);
            for pair in (0..cols).step_by(2) {
                let rhs = rhs([k, self.layout.square_offset([0, pair])[1]]);
                for (slot, (stripe, &words)) in (pair..cols.min(pair + 2))
                    .flat_map(|slot| lhs.iter().enumerate().map(move |own| (slot, own)))
                {
                    for half in 0..halves {
                        let b_start = 2 * (slot - pair) + half;
                        let read = [
                            registers("r", 1, half * 2..half * 2 + a_words),
                            registers("r", 2, b_start..b_start + b_words),
                        ];
                        let operands = vec![first(to.memory), first(words), first(rhs)];
                        statement(
                            scope(),
                            asm(&text, &sums(stripe, slot..slot + 1), &read.concat()),
                            operands,
                        );
                    }
                }
            }
            self.note_busy();
        }
    }

    /// What gives the four words of A in each of `stripes`, for a K below `len`.
    fn lhs(
        &self,
        a: Operand,
        elem: ElemType,
        stripes: usize,
        len: usize,
    ) -> Box<dyn Fn(usize) -> Vec<Memory>> {
        let (layout, all) = (self.layout, (0..len).step_by(STEP));
        let held: Vec<Vec<_>> = match a {
            Operand::Shared { slab, first, is_fixed } => {
                let (corner, steps) = (|| [layout.warp_corner()[0], first], steady_loop(first));
                let loader = |steps: Option<&Loop>| {
                    let squares = squares(slab, &corner, 1, steps);
                    move |k: usize| {
                        (0..stripes)
                            .map(|stripe| squares([layout.square_offset([2 * stripe, 0])[0], k]))
                            .collect()
                    }
                };
                let has_room = |steps: &_| {
                    let held = &self.pipeline(steps).held;
                    let wanted = held.get() + 4 * stripes * all.len();
                    (wanted <= MAX_HELD).then(|| held.set(wanted)).is_some()
                };
                match steps.as_deref() {
                    Some(steps) if is_fixed && has_room(steps) => {
                        steps.before.revisit(|| all.map(loader(None)).collect())
                    }
                    steps => return Box::new(loader(steps)),
                }
            }
            Operand::Registers { storage, first, end } => {
                let square = |k| {
                    (0..stripes).map(move |stripe| (Memory::local(U32, 1, 4), [2 * stripe, (first + k) / 8]))
                };
                let squares: Vec<Vec<_>> = all.map(|k| square(k).collect()).collect();
                let words = squares.iter().flatten().flat_map(|&(words, [row, col])| {
                    (0..4).map(move |at| (words, at, [row + at % 2, col + at / 2]))
                });
                for (words, at, slot) in words.clone() {
                    let values = match slot[1] < layout.slots(storage.shape)[1] {
                        true => storage.memory.load(layout.register(storage.shape, slot), 2),
                        false => Lanes::zeros(storage.elem, 2),
                    };
                    words.store(at, values.packed(elem));
                }
                end.lt(first + len).seldom(|| {
                    for (words, at, slot) in words {
                        let (word, col) = (Ix::of_word(words.load(at, 1).value.into()), layout.col(slot[1]));
                        let kept = (col + 1).lt(end).select(word, col.lt(end).select(word % (1 << 16), 0));
                        words.store(at, Lanes::scalar(kept.word()));
                    }
                });
                squares.iter().map(|stripes| stripes.iter().map(|&(words, _)| words).collect()).collect()
            }
        };
        Box::new(move |k| held[k / STEP].clone())
    }
}

/// The lower half of the matrix descriptor of the swizzled B from `k` on.
fn descriptor(b: Slab, k: Ix) -> Ix {
    let panel = b.form.lines()[0] * PANEL;
    // The leading offset is that of the next panel across, and is unused if the lines run along K.
    let (start, leading) = match b.form.transposed {
        true => (k / PANEL * panel + k % PANEL, 16),
        false => (k * PANEL, 2 * panel),
    };
    b.address(b.start + start) % (1 << 18) / 16 + (leading >> 4 << 16)
}
