//! Exchanges between the lanes of a warp.

use super::act;
use crate::{
    fault::{Result, ensure},
    machine::{LANES, Lanes, Step},
    ptx::{Action, Gather, Operands, Register, Type},
};

/// What a lane gets from one that does not take part.
const UNDEFINED: u64 = u32::MAX as u64;

/// The member mask, which comes last.
fn member_mask(op: &mut Operands) -> Result<Register> {
    ensure!(op.has("sync"), Unknown, "`{}` without .sync", op.name);
    op.source(Type::U32).inspect(|&mask| op.gather = Gather::Mask(mask))
}

/// The lanes that take part with `lane`.
fn members(step: &Step, mask: Register, lane: usize) -> Result<Lanes> {
    let mask = Lanes(step.get(mask, lane) as u32);
    ensure!(mask.has(lane), Undefined, "lane {lane} is not in its member mask {:#010x}", mask.0);
    Ok(Lanes(mask.0 & step.lanes.0))
}

pub(super) fn shuffle(op: &mut Operands) -> Result<Action> {
    let mode = op.one_of(&["up", "down", "bfly", "idx"]).ok_or_else(|| op.unknown())?;
    let source: fn(i32, i32, i32) -> i32 = match mode {
        "up" => |lane, b, _| lane - b,
        "down" => |lane, b, _| lane + b,
        "bfly" => |lane, b, _| lane ^ b,
        _ => |lane, b, segment| lane & segment | b & !segment,
    };
    let (is_up, ty, [destination, predicate]) = (mode == "up", op.ty()?, op.destination_pair()?);
    let (value, b, c, mask) = (op.source(ty)?, op.source(ty)?, op.source(ty)?, member_mask(op)?);
    act(move |step| {
        let (mut values, mut in_range) = ([0; LANES], [0; LANES]);
        for lane in step.lanes.iter() {
            let (own, b, c) = (lane as i32, step.get(b, lane) as i32 & 31, step.get(c, lane) as i32);
            let segment = c >> 8 & 31;
            let (from, bound) = (source(own, b, segment), own & segment | c & 31 & !segment);
            let is_in_range = if is_up { from >= bound } else { from <= bound };
            let from = if is_in_range { from as usize } else { lane };
            values[lane] =
                if members(step, mask, lane)?.has(from) { step.get(value, from) } else { UNDEFINED };
            in_range[lane] = is_in_range.into();
        }
        step.set_row(destination, &values);
        step.set_row(predicate, &in_range);
        Ok(())
    })
}

pub(super) fn vote(op: &mut Operands) -> Result<Action> {
    let count: fn(u32, u32) -> u32 = match op.one_of(&["all", "any", "uni", "ballot"]) {
        Some("all") => |ayes, members| (ayes == members).into(),
        Some("any") => |ayes, _| (ayes != 0).into(),
        Some("uni") => |ayes, members| (ayes == 0 || ayes == members).into(),
        Some(_) => |ayes, _| ayes,
        None => return Err(op.unknown()),
    };
    let (_, destination, (predicate, is_negated), mask) =
        (op.ty()?, op.destination()?, op.predicate()?, member_mask(op)?);
    act(move |step| {
        let ayes = Lanes::of(step.row(predicate)).0 ^ if is_negated { u32::MAX } else { 0 };
        for lane in step.lanes.iter() {
            let members = members(step, mask, lane)?.0;
            step.set(destination, lane, count(ayes & members, members).into());
        }
        Ok(())
    })
}

pub(super) fn match_any(op: &mut Operands) -> Result<Action> {
    ensure!(op.has("any"), Unknown, "`match` without .any");
    let (ty, destination) = (op.ty()?, op.destination()?);
    let (value, mask) = (op.source(ty)?, member_mask(op)?);
    act(move |step| {
        let values = step.row(value).map(ty.extender());
        for lane in step.lanes.iter() {
            let alike = members(step, mask, lane)?.iter().filter(|&other| values[other] == values[lane]);
            step.set(destination, lane, alike.map(|other| 1 << other).sum());
        }
        Ok(())
    })
}

/// The ISA names no lane, so it is the last, which few kernels expect.
pub(super) fn elect(op: &mut Operands) -> Result<Action> {
    op.needs(90)?;
    let ([destination, predicate], mask) = (op.destination_pair()?, member_mask(op)?);
    act(move |step| {
        for lane in step.lanes.iter() {
            let leader = members(step, mask, lane)?.0.ilog2() as usize;
            step.set(destination, lane, leader as u64);
            step.set(predicate, lane, (lane == leader).into());
        }
        Ok(())
    })
}

pub(super) fn active_mask(op: &mut Operands) -> Result<Action> {
    let (_, destination) = (op.ty()?, op.destination()?);
    op.kernel().sees_convergence = true;
    act(move |step| {
        step.set_row(destination, &[step.lanes.0.into(); LANES]);
        Ok(())
    })
}
