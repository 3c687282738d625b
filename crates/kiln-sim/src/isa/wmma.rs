//! `wmma`. The ISA does not say which lane holds which element, so here they are scrambled, and a kernel that relies on
//! some GPU's layout goes wrong.

use super::{
    Format,
    fragment::{Fragment, Layout, shape},
    from_bytes,
    memory::space,
    mma::{collective, element, product},
    to_bytes,
};
use crate::{
    fault::{Result, ensure},
    machine::{LANES, Mode},
    ptx::{Action, Operands, Register, Type},
};

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    let [m, n, k] = op
        .find(shape)
        .filter(|sides| sides.iter().all(|side| side.is_power_of_two()))
        .ok_or_else(|| op.unknown())?;
    match (op.one_of(&["load", "store", "mma"]), op.one_of(&["a", "b", "c", "d"])) {
        (Some("load"), Some("a")) => transfer(op, true, [m, k], true),
        (Some("load"), Some("b")) => transfer(op, true, [k, n], true),
        (Some("load"), Some("c")) => transfer(op, true, [m, n], false),
        (Some("store"), Some("d")) => transfer(op, false, [m, n], false),
        (Some("mma"), None) => {
            let (a_by_columns, b_by_columns, d, second) =
                (by_columns(op)?, by_columns(op)?, element(op)?, element(op)?);
            let half = Type::Float(Format::F16);
            let [a, b, c] = if op.last_type().is_some() {
                [second, element(op)?, element(op)?]
            } else {
                [half, half, second]
            };
            let fragments = [
                fragment(op.destinations()?, d, [m, n], false),
                fragment(op.sources(Type::U32)?, a, [m, k], a_by_columns),
                fragment(op.sources(Type::U32)?, b, [k, n], b_by_columns),
                fragment(op.sources(c)?, c, [m, n], false),
            ];
            product(op, [m, n, k], fragments)
        }
        _ => Err(op.unknown()),
    }
}

fn by_columns(op: &mut Operands) -> Result<bool> {
    op.one_of(&["row", "col"]).map(|layout| layout == "col").ok_or_else(|| op.unknown())
}

/// A register's elements are neighbours. Those of A and B follow the layout that the fragment was loaded from.
fn fragment(registers: Vec<Register>, element: Type, [rows, cols]: [usize; 2], by_columns: bool) -> Fragment {
    let (packed, count) = (4 / element.bytes(), registers.len());
    let layout: Layout = Box::new(move |lane, at| {
        let place = (((lane * count + at / packed) * 37 + 11) * packed + at % packed) % (rows * cols);
        if by_columns { place % rows * cols + place / rows } else { place }
    });
    Fragment::new(registers, element, layout)
}

fn transfer(
    op: &mut Operands,
    is_load: bool,
    [rows, cols]: [usize; 2],
    is_multiplicand: bool,
) -> Result<Action> {
    let (by_columns, space, element) = (by_columns(op)?, space(op), element(op)?);
    let (registers, address) = match is_load {
        true => (op.destinations()?, op.address()?),
        false => op.address().and_then(|address| Ok((op.sources(element)?, address)))?,
    };
    let stride = op.source_or(if by_columns { rows } else { cols } as u64)?;
    let (fragment, size) =
        (fragment(registers, element, [rows, cols], by_columns && is_multiplicand), element.bytes());
    // Whole registers move at once where their elements are neighbours in memory too.
    let piece = if is_multiplicand || !by_columns { 4 } else { size };
    let lines = fragment.places.iter().step_by(piece / size).map(|place| [place / cols, place % cols]);
    let lines: Vec<_> = lines.map(|[row, col]| if by_columns { [col, row] } else { [row, col] }).collect();
    collective(op, move |step| {
        let start = step.uniform(address.base, u64::MAX)?.wrapping_add(address.offset);
        let stride = step.uniform(stride, u32::MAX.into())? * size as u64;
        // This is the CUDA programming guide's rule, but for bytes: the ISA asks less of them, and NVIDIA's own sample
        // starts their fragments 16 apart.
        ensure!(
            start.is_multiple_of(if size == 1 { 16 } else { 32 }) && stride.is_multiple_of(16),
            OutOfBounds,
            "a matrix at {start:#x} with lines {stride} bytes apart"
        );
        let mut lines = lines.iter();
        for lane in 0..LANES {
            for &register in &fragment.registers {
                let (stored, mut loaded) = (step.get(register, lane), 0);
                for (shift, &[line, within]) in (0..32).step_by(8 * piece).zip(&mut lines) {
                    let at = start.wrapping_add(line as u64 * stride + (within * size) as u64);
                    match is_load {
                        true => loaded |= from_bytes(step.read(space, at, piece, lane, Mode::Read)?) << shift,
                        false => to_bytes(stored >> shift, step.write(space, at, piece, lane, Mode::Write)?),
                    }
                }
                step.set(register, lane, if is_load { loaded } else { stored });
            }
        }
        Ok(())
    })
}
