//! Integer arithmetic.

use super::{act, map};
use crate::{
    fault::Result,
    ptx::{Action, Operands, Type},
};

/// What a division by zero gives. The ISA leaves it to the machine.
const UNSPECIFIED: u64 = u64::MAX;

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    let (ty, writes_carry) = (op.ty()?, op.has("cc"));
    if writes_carry || op.name.ends_with('c') {
        return with_carry(op, ty, writes_carry);
    }
    let (extend, mask) = (ty.extender(), ty.mask());
    // With this flipped, extended values compare as unsigned ones.
    let bias = u64::from(ty.is_signed()) << 63;
    let high = move |a, b| (ty.integer(a).wrapping_mul(ty.integer(b)) >> ty.bits()) as u64;
    let wide = move |a, b| extend(a).wrapping_mul(extend(b));
    let divide = move |a, b, remainder: bool| match (extend(a), extend(b)) {
        (_, 0) => UNSPECIFIED,
        (a, b) if bias == 0 && remainder => a % b,
        (a, b) if bias == 0 => a / b,
        (a, b) if remainder => (a as i64).wrapping_rem(b as i64) as u64,
        (a, b) => (a as i64).wrapping_div(b as i64) as u64,
    };
    match (op.name, op.one_of(&["lo", "hi", "wide"])) {
        ("add", None) => map(op, ty, move |[a, b]| a.wrapping_add(b) & mask),
        ("sub", None) => map(op, ty, move |[a, b]| a.wrapping_sub(b) & mask),
        ("neg", None) => map(op, ty, move |[a]| a.wrapping_neg() & mask),
        ("abs", None) => map(op, ty, move |[a]| (extend(a) as i64).unsigned_abs()),
        ("min", None) => map(op, ty, move |[a, b]| ((extend(a) ^ bias).min(extend(b) ^ bias) ^ bias) & mask),
        ("max", None) => map(op, ty, move |[a, b]| ((extend(a) ^ bias).max(extend(b) ^ bias) ^ bias) & mask),
        ("div", None) => map(op, ty, move |[a, b]| divide(a, b, false) & mask),
        ("rem", None) => map(op, ty, move |[a, b]| divide(a, b, true) & mask),
        ("mul", Some("lo")) => map(op, ty, move |[a, b]| a.wrapping_mul(b) & mask),
        ("mul", Some("hi")) => map(op, ty, move |[a, b]| high(a, b) & mask),
        ("mul", Some("wide")) => map(op, ty, move |[a, b]| wide(a, b)),
        ("mad", Some("lo")) => map(op, ty, move |[a, b, c]| a.wrapping_mul(b).wrapping_add(c) & mask),
        ("mad", Some("hi")) => map(op, ty, move |[a, b, c]| high(a, b).wrapping_add(c) & mask),
        ("mad", Some("wide")) => map(op, ty, move |[a, b, c]| wide(a, b).wrapping_add(c)),
        ("dp4a", None) => dot(op, ty, 8, 0),
        ("dp2a", Some(half @ ("lo" | "hi"))) => dot(op, ty, 16, if half == "hi" { 16 } else { 0 }),
        _ => Err(op.unknown()),
    }
}

/// Extended precision: `add`, `sub` and `mad` with `.cc` write the carry flag, and `addc`, `subc` and `madc` read it.
fn with_carry(op: &mut Operands, ty: Type, writes_carry: bool) -> Result<Action> {
    let (reads_carry, is_difference, half) =
        (op.name.ends_with('c'), op.name.starts_with("sub"), op.one_of(&["lo", "hi"]));
    let (destination, a, b, carry) = (op.destination()?, op.source(ty)?, op.source(ty)?, op.carry()?);
    let product =
        half.map(|half| op.source(ty).map(|c| (if half == "hi" { ty.bits() } else { 0 }, c))).transpose()?;
    let unsigned = Type::Integer { bits: ty.bits(), is_signed: false };
    act(move |step| {
        for lane in step.lanes.iter() {
            let (a, b) = (step.get(a, lane), step.get(b, lane));
            let (a, b) = product.map_or((a, b), |(shift, c)| {
                ((ty.integer(a).wrapping_mul(ty.integer(b)) >> shift) as u64, step.get(c, lane))
            });
            let b = unsigned.integer(b) + i128::from(reads_carry && step.get(carry, lane) == 1);
            let result = unsigned.integer(a) + if is_difference { -b } else { b };
            step.set(destination, lane, unsigned.extender()(result as u64));
            if writes_carry {
                step.set(carry, lane, (result >> ty.bits() != 0).into());
            }
        }
        Ok(())
    })
}

/// The dot product of the parts of `a`, each of `bits`, with the bytes of `b` from bit `first` on.
fn dot(op: &mut Operands, a_type: Type, bits: u32, first: u32) -> Result<Action> {
    let part = Type::Integer { bits, is_signed: a_type.is_signed() }.extender();
    let byte = Type::Integer { bits: 8, is_signed: op.ty()?.is_signed() }.extender();
    map(op, a_type, move |[a, b, c]| {
        let products =
            (0..32 / bits).map(|at| part(a >> (at * bits)).wrapping_mul(byte(b >> (first + 8 * at))));
        (products.fold(c, u64::wrapping_add) as u32).into()
    })
}
