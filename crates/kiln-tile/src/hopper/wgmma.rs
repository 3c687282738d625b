//! A consumer's multiply-add: 64 rows by a K of 64, across as many boxes as it has accumulators for.
//!
//! Each unit holds 32 accumulators for each box across. The work is asynchronous until [`finish`].

use cubecl::{
    intrinsic,
    ir::{ElemType, FloatKind},
    prelude::*,
};

use super::{
    SIDE,
    layout::{BOX_BYTES, Major, STEP, UPPER, descriptor},
    ring::Ring,
};
use crate::cuda::{asm, float_instruction, instruction, pointer, statement, words};

/// A loop that ends at once, but that the compiler must keep. Within one basic block ptxas 13.0 may move a
/// conversion of the accumulators above the wait for them, and so read them unfinished.
pub(crate) const END_OF_BLOCK: &str = ".reg .pred zero; .reg .u32 time; AGAIN: mov.u32 time, %%clock; setp.eq.u32 zero, time, 0; @zero bra AGAIN;";

/// Boxes of a ring that lie side by side across a product.
#[derive(CubeType)]
pub struct Operand {
    /// The number of the first.
    pub first: usize,
    #[cube(comptime)]
    pub major: Major,
}

#[cube]
impl Operand {
    /// A, from boxes of a map that is `transposed` or not.
    pub fn lhs(first: usize, #[comptime] transposed: bool) -> Operand {
        Operand { first, major: comptime!(if transposed { Major::Across } else { Major::Depth }) }
    }

    /// B, from boxes of a map that is `transposed` or not.
    pub fn rhs(first: usize, #[comptime] transposed: bool) -> Operand {
        Operand::lhs(first, comptime!(!transposed))
    }

    fn descriptor(&self, base: u32, #[comptime] step: usize) -> u32 {
        descriptor(base + self.first as u32 * BOX_BYTES, step, self.major)
    }
}

/// Starts `acc = lhs * rhs`, or if `keep` is set `acc += lhs * rhs`, as one batch.
#[cube]
pub fn multiply<E: Numeric>(ring: &Ring<E>, acc: &mut Array<f32>, lhs: &Operand, rhs: &Operand, keep: bool) {
    let len = acc.len();
    holding(acc, len, comptime!("wgmma.fence.sync.aligned;".to_string()));
    #[unroll]
    for step in 0..SIDE / STEP {
        let (a, b) = (lhs.descriptor(ring.base, step), rhs.descriptor(ring.base, step));
        let keep = u32::cast_from(keep || step > 0);
        from_shared::<E>(acc, len, a, b, keep, comptime!([lhs.major, rhs.major]));
    }
    instruction("wgmma.commit_group.sync.aligned;");
}

/// Like [`multiply()`], with an operand A that lies in registers as accumulators do: 16 pairs from `first` on.
#[cube]
pub fn multiply_registers<E: Numeric>(
    ring: &Ring<E>,
    acc: &mut Array<f32>,
    lhs: &Array<Vector<E, Const<2>>>,
    #[comptime] first: usize,
    rhs: &Operand,
) {
    let len = acc.len();
    holding(acc, len, comptime!("wgmma.fence.sync.aligned;".to_string()));
    #[unroll]
    for step in 0..SIDE / STEP {
        let b = rhs.descriptor(ring.base, step);
        from_registers::<E>(acc, len, lhs, comptime!(first + 4 * step), b, comptime!(rhs.major));
    }
    instruction("wgmma.commit_group.sync.aligned;");
}

/// Waits until at most `pending` batches are unfinished. Accumulators may be touched only with none.
#[cube]
pub fn finish(acc: &mut Array<f32>, #[comptime] pending: usize) {
    let len = acc.len();
    let after = comptime!(if pending == 0 { END_OF_BLOCK } else { "" });
    holding(acc, len, comptime!(format!("wgmma.wait_group.sync.aligned {pending}; {after}")));
}

/// Waits for the batches that write `acc`, which are all but the `later` newest. It may then be touched, while those run on.
#[cube]
pub fn finish_earlier(acc: &mut Array<f32>, #[comptime] later: usize) {
    let len = acc.len();
    holding(acc, len, comptime!(format!("wgmma.wait_group.sync.aligned {later}; {END_OF_BLOCK}")));
}

/// Keeps the compiler from moving the work on `values` across this place.
#[cube]
pub fn pin(values: &mut Array<f32>) {
    let len = values.len();
    holding(values, len, comptime!(String::new()));
}

/// The accumulators `at` and `at + 1`, which are neighbours in a row.
#[cube]
pub fn pair(acc: &Array<f32>, at: usize) -> Vector<f32, Const<2>> {
    let mut pair = Vector::<f32, Const<2>>::new(acc[at]);
    pair.insert(1usize, acc[at + 1]);
    pair
}

/// `2^x` in one instruction, which is good to 2 units in the last place.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses it")]
pub fn two_to_the(x: f32) -> f32 {
    intrinsic!(|scope| float_instruction(scope, "ex2.approx.ftz", vec![x.read_value(scope)]))
}

/// The accumulators in operand 0, as registers that are read and written.
fn registers(len: usize) -> Vec<String> {
    (0..len).map(|index| format!(r#""+f"(((float*)$0)[{index}])"#)).collect()
}

/// A half type's name in PTX.
pub(crate) fn half_name(elem: ElemType) -> &'static str {
    if elem == ElemType::Float(FloatKind::F16) { "f16" } else { "bf16" }
}

/// The instruction up to its operand A, for `len` accumulators of a product of `elem`.
fn opening(len: usize, elem: ElemType) -> String {
    let input = half_name(elem);
    let acc: Vec<_> = (0..len).map(|index| format!("%{index}")).collect();
    format!("wgmma.mma_async.sync.aligned.m64n{}k16.f32.{input}.{input} {{{}}}", 2 * len, acc.join(", "))
}

/// Runs PTX past which the compiler may move no use of the accumulators.
#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn holding(acc: &mut Array<f32>, #[comptime] len: usize, #[comptime] text: String) {
    intrinsic!(|scope| statement(scope, asm(&text, &registers(len), &[]), vec![pointer(scope, acc)]))
}

#[cube]
#[allow(unused_variables, clippy::extra_unused_type_parameters, reason = "only the expansion uses them")]
fn from_shared<E: Numeric>(
    acc: &mut Array<f32>,
    #[comptime] len: usize,
    a: u32,
    b: u32,
    keep: u32,
    #[comptime] majors: [Major; 2],
) {
    intrinsic!(|scope| {
        let [turn_a, turn_b] = majors.map(|major| u8::from(major == Major::Across));
        let text = format!(
            ".reg .b64 a, b; .reg .pred keep; mov.b64 a, {{%{len}, {UPPER}}}; mov.b64 b, {{%{}, {UPPER}}}; \
             setp.ne.b32 keep, %{}, 0; {}, a, b, keep, 1, 1, {turn_a}, {turn_b};",
            len + 1,
            len + 2,
            opening(len, E::elem_type(scope))
        );
        let operands = [a, b, keep].map(|operand| operand.read_value(scope));
        statement(
            scope,
            asm(&text, &registers(len), &words(1..4)),
            [&[pointer(scope, acc)], &operands[..]].concat(),
        )
    })
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn from_registers<E: Numeric>(
    acc: &mut Array<f32>,
    #[comptime] len: usize,
    lhs: &Array<Vector<E, Const<2>>>,
    #[comptime] first: usize,
    b: u32,
    #[comptime] major: Major,
) {
    intrinsic!(|scope| {
        let pairs = (first..first + 4).map(|index| format!(r#""r"(((const unsigned*)$2)[{index}])"#));
        let read: Vec<_> = words(1..2).into_iter().chain(pairs).collect();
        let a: Vec<_> = (1..=4).map(|index| format!("%{}", len + index)).collect();
        let text = format!(
            ".reg .b64 b; mov.b64 b, {{%{len}, {UPPER}}}; {}, {{{}}}, b, 1, 1, 1, {};",
            opening(len, E::elem_type(scope)),
            a.join(", "),
            u8::from(major == Major::Across)
        );
        let operands = vec![pointer(scope, acc), b.read_value(scope), pointer(scope, lhs)];
        statement(scope, asm(&text, &registers(len), &read), operands)
    })
}
