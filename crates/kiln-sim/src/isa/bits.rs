//! Moves, logic, shifts and bit fields.

use super::{act, map};
use crate::{
    fault::Result,
    machine::{LANES, Row},
    ptx::{Action, Operands},
};

pub(super) fn mov(op: &mut Operands) -> Result<Action> {
    let (ty, destinations) = (op.ty()?, op.destinations()?);
    if op.named(&["%clock", "%clock64", "%globaltimer"]) {
        return act(move |step| {
            step.set_row(destinations[0], &[step.time; LANES]);
            Ok(())
        });
    }
    let sources = op.sources(ty)?;
    let bits = ty.bits() as usize / destinations.len().max(sources.len()).max(1);
    let mask = u64::MAX >> (64 - bits.max(1));
    match (&destinations[..], &sources[..]) {
        (&[to], &[from]) => {
            op.is_move = bits == 32;
            act(move |step| {
                step.set_row(to, &{ *step.row(from) });
                Ok(())
            })
        }
        (&[to], _) => act(move |step| {
            let packed = |lane| {
                sources
                    .iter()
                    .enumerate()
                    .map(|(at, &from)| (step.get(from, lane) & mask) << (at * bits))
                    .sum()
            };
            step.set_row(to, &std::array::from_fn(packed));
            Ok(())
        }),
        (_, &[from]) => act(move |step| {
            let packed: Row = *step.row(from);
            for (at, &to) in destinations.iter().enumerate() {
                step.set_row(to, &packed.map(|packed| packed >> (at * bits) & mask));
            }
            Ok(())
        }),
        _ => Err(op.unknown()),
    }
}

pub(super) fn select(op: &mut Operands) -> Result<Action> {
    let ty = op.ty()?;
    map(op, ty, |[a, b, predicate]| b ^ ((a ^ b) & (predicate & 1).wrapping_neg()))
}

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    let ty = op.ty()?;
    let (bits, extend, mask) = (ty.bits(), ty.extender(), ty.mask());
    let left = |value: u64, by: u64| value.unbounded_shl(by as u32);
    let right = move |value: u64, by: u64| match ty.is_signed() {
        true => (extend(value) as i64).unbounded_shr(by as u32) as u64,
        false => extend(value).unbounded_shr(by as u32),
    };
    match op.name {
        "and" => map(op, ty, move |[a, b]| a & b & mask),
        "or" => map(op, ty, move |[a, b]| (a | b) & mask),
        "xor" => map(op, ty, move |[a, b]| (a ^ b) & mask),
        "not" => map(op, ty, move |[a]| !a & mask),
        "lop3" => map(op, ty, move |[a, b, c, table]| {
            let minterm = |row: u64| {
                [(a, 4), (b, 2), (c, 1)]
                    .iter()
                    .fold(mask, |all, &(x, bit)| all & if row & bit > 0 { x } else { !x })
            };
            (0..8).filter(|row| table >> row & 1 == 1).map(minterm).sum()
        }),
        "shl" => map(op, ty, move |[a, by]| left(a, by) & mask),
        "shr" => map(op, ty, move |[a, by]| right(a, by) & mask),
        "shf" => {
            let (Some(direction), Some(mode)) = (op.one_of(&["l", "r"]), op.one_of(&["wrap", "clamp"]))
            else {
                return Err(op.unknown());
            };
            let (is_left, wraps) = (direction == "l", mode == "wrap");
            map(op, ty, move |[low, high, by]| {
                let by = if wraps { by as u32 % 32 } else { (by as u32).min(32) };
                (high << 32 | low & mask) >> (if is_left { 32 - by } else { by }) & mask
            })
        }
        "prmt" => map(op, ty, move |[low, high, selectors]| {
            let byte = |at: u64| {
                let selector = selectors >> (4 * at);
                let byte = ((high << 32 | low & mask) >> (selector % 8 * 8)) as i8;
                u64::from(if selector & 8 > 0 { byte >> 7 } else { byte } as u8) << (8 * at)
            };
            (0..4).map(byte).sum()
        }),
        "bfe" => map(op, ty, move |[a, start, len]| {
            let (field, len) = (right(a, start & 0xff), (len & 0xff).min(bits.into()));
            let is_negative = ty.is_signed() && len > 0 && field >> (len - 1) & 1 == 1;
            (if is_negative { field | left(u64::MAX, len) } else { field & !left(u64::MAX, len) }) & mask
        }),
        "bfi" => map(op, ty, move |[field, base, start, len]| {
            let place = left(!left(u64::MAX, len & 0xff), start & 0xff);
            (base & !place | left(field, start & 0xff) & place) & mask
        }),
        "brev" => map(op, ty, move |[a]| a.reverse_bits() >> (64 - bits)),
        "popc" => map(op, ty, move |[a]| (a & mask).count_ones().into()),
        "clz" => map(op, ty, move |[a]| ((a & mask).leading_zeros() + bits - 64).into()),
        "bfind" if !ty.is_signed() => {
            let gives_shift = op.has("shiftamt");
            let place = move |highest: u32| if gives_shift { bits - 1 - highest } else { highest };
            map(op, ty, move |[a]| (a & mask).checked_ilog2().map_or(u32::MAX, place).into())
        }
        _ => Err(op.unknown()),
    }
}
