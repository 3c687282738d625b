//! Conversions and comparisons.

use super::{
    float::Modifiers,
    format::{Exact, Format, Rounding},
    map,
};
use crate::{
    fault::Result,
    ptx::{Action, Operands, Type},
};

pub(super) fn convert(op: &mut Operands) -> Result<Action> {
    let (to, from) = (op.ty()?, op.ty()?);
    let integral = op.find(|modifier| Rounding::named(modifier.strip_suffix('i')?));
    match (to, from) {
        (Type::Integer { .. }, Type::Integer { .. }) if op.has("sat") => {
            map(op, from, move |[a]| to.saturate(from.integer(a)))
        }
        (Type::Integer { .. }, Type::Integer { .. }) => {
            let (read, write) = (from.extender(), to.extender());
            map(op, from, move |[a]| write(read(a)))
        }
        (Type::Integer { bits, .. }, Type::Float(source)) => {
            let (rounding, flushes) = (integral.ok_or_else(|| op.unknown())?, op.has("ftz"));
            op.has("sat");
            let nan = if source == Format::F64 || bits == 64 { 1 << (bits - 1) } else { 0 };
            map(op, from, move |[a]| match source.flush(source.value(a), flushes) {
                value if value.is_nan() => nan,
                value => to.saturate(rounding.to_integer(value) as i128),
            })
        }
        (Type::Float(format), Type::Integer { .. }) => {
            let how = Modifiers::take(op, format);
            map(op, from, move |[a]| {
                let (exact, near) = (from.integer(a), from.integer(a) as f64);
                how.finish(format, Exact(near, (exact - near as i128) as f64))
            })
        }
        (Type::Float(format) | Type::Pair(format), Type::Float(source)) => {
            let mut how = Modifiers::take(op, format);
            // Only `f32` values are flushed.
            let flushes = how.flushes && source == Format::F32;
            how.flushes &= format == Format::F32;
            let one = move |bits| {
                let value = source.flush(source.value(bits), flushes);
                how.finish(format, Exact(integral.map_or(value, |rounding| rounding.to_integer(value)), 0.0))
            };
            match to {
                Type::Pair(_) => map(op, from, move |[high, low]| one(high) << 16 | one(low)),
                _ => map(op, from, move |[a]| one(a)),
            }
        }
        _ => Err(op.unknown()),
    }
}

/// `setp` and `set`, without a second predicate to combine with.
pub(super) fn compare(op: &mut Operands) -> Result<Action> {
    // The outcomes for which it holds: less, equal, greater and unordered.
    let outcomes = op.find(|name| {
        Some(match name {
            "lt" | "lo" => 0b0001,
            "eq" => 0b0010,
            "le" | "ls" => 0b0011,
            "gt" | "hi" => 0b0100,
            "ne" => 0b0101,
            "ge" | "hs" => 0b0110,
            "num" => 0b0111,
            "nan" => 0b1000,
            "ltu" => 0b1001,
            "equ" => 0b1010,
            "leu" => 0b1011,
            "gtu" => 0b1100,
            "neu" => 0b1101,
            "geu" => 0b1110,
            _ => return None,
        })
    });
    let outcomes: u8 = outcomes.ok_or_else(|| op.unknown())?;
    let (result, ty, flushes) =
        (if op.name == "set" { op.ty()? } else { Type::PREDICATE }, op.ty()?, op.has("ftz"));
    let truth = match result {
        Type::Float(format) | Type::Pair(format) => format.nearest(1.0),
        Type::Integer { bits, .. } => u64::MAX >> (64 - if matches!(ty, Type::Pair(_)) { 16 } else { bits }),
    };
    let [less, equal, greater, unordered] =
        [0, 1, 2, 3].map(|bit| if outcomes >> bit & 1 == 1 { truth } else { 0 });
    match ty {
        Type::Integer { .. } => {
            let (extend, bias) = (ty.extender(), u64::from(ty.is_signed()) << 63);
            map(op, ty, move |[a, b]| {
                let (a, b) = (extend(a) ^ bias, extend(b) ^ bias);
                (less * u64::from(a < b)) | (equal * u64::from(a == b)) | (greater * u64::from(a > b))
            })
        }
        Type::Float(format) | Type::Pair(format) => {
            let holds = move |a, b| {
                let [a, b] = [a, b].map(|bits| format.flush(format.value(bits), flushes));
                a.partial_cmp(&b)
                    .map_or(unordered, |order| [less, equal, greater][(order as i8 + 1) as usize])
            };
            match ty {
                Type::Pair(_) => map(op, ty, move |[a, b]| holds(a, b) | holds(a >> 16, b >> 16) << 16),
                _ => map(op, ty, move |[a, b]| holds(a, b)),
            }
        }
    }
}
