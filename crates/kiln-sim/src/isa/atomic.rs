//! `atom` and `red`.

use super::{
    Format, act,
    format::{Exact, Rounding},
    from_bytes,
    memory::{ORDERINGS, shuffled_lanes, space},
    to_bytes,
};
use crate::{
    fault::Result,
    machine::Mode,
    ptx::{Action, Operands, Type},
};

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    op.ignore(ORDERINGS);
    op.ignore(&["noftz", "v2", "v4", "v8"]);
    let (name, space, ty) =
        (op.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "cas"]), space(op), op.ty()?);
    let update: fn(Type, [u64; 3]) -> u64 = match (name, ty) {
        (Some("add"), _) => |ty, [old, b, _]| sum(ty, old, b),
        (Some("min"), Type::Integer { .. }) => |ty, [old, b, _]| ty.integer(old).min(ty.integer(b)) as u64,
        (Some("max"), Type::Integer { .. }) => |ty, [old, b, _]| ty.integer(old).max(ty.integer(b)) as u64,
        (Some("and"), _) => |_, [old, b, _]| old & b,
        (Some("or"), _) => |_, [old, b, _]| old | b,
        (Some("xor"), _) => |_, [old, b, _]| old ^ b,
        (Some("exch"), _) => |_, [_, b, _]| b,
        (Some("cas"), _) => |ty, [old, b, c]| if ty.integer(old) == ty.integer(b) { c } else { old },
        _ => return Err(op.unknown()),
    };
    let destinations = if op.name == "atom" { op.destinations()? } else { Vec::new() };
    let (address, sources, c) = (op.address()?, op.sources(ty)?, op.source_or(0)?);
    act(move |step| {
        for lane in shuffled_lanes(step) {
            // Each element of a vector is an access of its own.
            for (at, &b) in sources.iter().enumerate() {
                let (b, c, to) = (
                    step.get(b, lane),
                    step.get(c, lane),
                    step.address(address, lane) + (at * ty.bytes()) as u64,
                );
                let bytes = step.write(space, to, ty.bytes(), lane, Mode::Atomic)?;
                let old = from_bytes(bytes);
                to_bytes(update(ty, [old, b, c]), bytes);
                destinations.get(at).into_iter().for_each(|&to| step.set(to, lane, old));
            }
        }
        Ok(())
    })
}

pub(crate) fn sum(ty: Type, old: u64, b: u64) -> u64 {
    let sum = |format: Format, shift: u32| {
        let [old, b] = [old, b].map(|bits| format.flush(format.value(bits >> shift), format == Format::F32));
        format.round(Exact::sum(old, b), Rounding::NearestEven) << shift
    };
    match ty {
        Type::Integer { .. } => old.wrapping_add(b),
        Type::Float(format) => sum(format, 0),
        Type::Pair(format) => sum(format, 0) | sum(format, 16),
    }
}
