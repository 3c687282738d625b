//! Products of half types on NVIDIA's tensor cores.
//!
//! A warp has 16 rows of the result in each pair of slots, and all of their columns. A comes from the registers of an earlier
//! result or by `ldmatrix`. B comes by `ldmatrix` too, or on Hopper stays in shared memory for `wgmma`.

use std::ops::Range;

use cubecl::{
    ir::{ElemType, FloatKind, UIntKind, prelude::Value},
    prelude::ReadValue,
};

use super::{
    Cube,
    dot::Operand,
    layout::WARP_ROWS,
    shared::{PANEL, Slab},
};
use crate::{
    cuda::{asm, statement},
    hopper::{END_OF_BLOCK, GROUP, UPPER},
    lang::{
        emit::{Ix, scope},
        lanes::{Lanes, Memory},
        lowering::Storage,
    },
    plane::WARP,
};

/// The K of one instruction, and the columns of B that one `ldmatrix` brings.
const STEP: usize = 16;

/// The most columns of one `wgmma`.
const MAX_WGMMA_COLS: usize = 256;

const WORD: ElemType = ElemType::UInt(UIntKind::U32);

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

/// The four squares of 8 by 8 from `corner` on, down and then across. In each, a unit gets neighbours along K, which is
/// `k_axis`.
fn load_squares(slab: Slab, corner: [Ix; 2], k_axis: usize) -> Memory {
    let (square, line) = (Ix::unit() % WARP / 8, Ix::unit() % 8);
    let mut at = [corner[0] + square % 2 * 8, corner[1] + square / 2 * 8];
    at[usize::from(slab.form.transposed)] = at[usize::from(slab.form.transposed)] + line;
    let turn = if usize::from(slab.form.transposed) == k_axis { ".trans" } else { "" };
    let (words, address) =
        (Memory::local(WORD, 1, 4), slab.address(slab.place(at)).word().read_value(scope()));
    let text = format!("ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {}, [%4];", list(0..4));
    statement(
        scope(),
        asm(&text, &registers("=r", 0, 0..4), &[r#""r"($1)"#.into()]),
        vec![first(words), address],
    );
    words
}

impl Cube {
    /// Adds `len` steps of K to `to`.
    pub(super) fn mma(&self, to: Storage, elem: ElemType, a: Operand, (b, b_first): (Slab, Ix), len: usize) {
        let name = if elem == ElemType::Float(FloatKind::F16) { "f16" } else { "bf16" };
        let [rows, cols] = self.layout.slots(to.shape);
        let sums = |stripe: usize, slots: Range<usize>| {
            let start = self.layout.register(to.shape, [2 * stripe, slots.start]);
            registers("+f", 0, start..start + 4 * slots.len())
        };
        let lhs = |k: usize| (0..rows / 2).map(|stripe| self.lhs(a, elem, stripe, k)).collect::<Vec<_>>();
        if b.form.is_swizzled && self.layout.units.is_multiple_of(GROUP) && 8 * cols <= MAX_WGMMA_COLS {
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
        let halves = if self.gpu.capability >= Some(80) { 1 } else { 2 };
        let (a_words, b_words) = (4 / halves, 2 / halves);
        let text = format!(
            "mma.sync.aligned.m16n8k{}.row.col.f32.{name}.{name}.f32 {}, {}, {}, {};",
            STEP / halves,
            list(0..4),
            list(4..4 + a_words),
            list(4 + a_words..4 + a_words + b_words),
            list(0..4)
        );
        for k in (0..len).step_by(STEP) {
            let lhs = lhs(k);
            for pair in (0..cols).step_by(2) {
                let rhs = load_squares(b, [b_first + k, (8 * pair).into()], 0);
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
        }
    }

    /// The four words of A for this warp's rows in `stripe`, from `k` on.
    fn lhs(&self, a: Operand, elem: ElemType, stripe: usize, k: usize) -> Memory {
        match a {
            Operand::Shared { slab, first } => {
                let row = Ix::unit() / WARP * WARP_ROWS + stripe * self.layout.units / 2;
                load_squares(slab, [row, first + k], 1)
            }
            Operand::Registers { storage, first, end } => {
                let (pairs, slots) = (Memory::local(elem, 2, 4), self.layout.slots(storage.shape)[1]);
                for word in 0..4 {
                    let (slot, zeros) =
                        ([2 * stripe + word % 2, (first + k) / 8 + word / 2], Lanes::zeros(storage.elem, 2));
                    let held = (slot[1] < slots).then(|| {
                        let values = storage.memory.load(self.layout.register(storage.shape, slot), 2);
                        values.first(end.saturating_sub(self.layout.col(slot[1])), zeros.lane(0))
                    });
                    pairs.store(2 * word, held.unwrap_or(zeros).convert(elem));
                }
                pairs
            }
        }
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
