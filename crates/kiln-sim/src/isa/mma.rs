//! `mma`, `ldmatrix` and `stmatrix`.

use super::{
    act,
    fragment::{Fragment, a_layout, accumulator_layout, b_layout, multiply_add, shape},
    from_bytes,
    memory::space,
    to_bytes,
};
use crate::{
    fault::{Result, ensure},
    machine::{LANES, Mode, Step},
    ptx::{Action, Gather, Operands, Type},
};

/// An instruction of a whole warp.
pub(super) fn collective(
    op: &mut Operands,
    execute: impl Fn(&mut Step) -> Result<()> + Send + Sync + 'static,
) -> Result<Action> {
    ensure!(op.has("sync") && op.has("aligned"), Unknown, "`{}` without .sync.aligned", op.name);
    op.gather = Gather::Warp;
    act(move |step| step.require_full_warp().and_then(|()| execute(step)))
}

/// `d = a * b + c`
pub(super) fn product(
    op: &mut Operands,
    [m, n, k]: [usize; 3],
    [d, a, b, c]: [Fragment; 4],
) -> Result<Action> {
    for (fragment, len) in [(&d, m * n), (&a, m * k), (&b, k * n), (&c, m * n)] {
        let fits = fragment.places.len() >= len && fragment.places.iter().all(|&place| place < len);
        ensure!(fits, Unknown, "{} registers for a matrix of {len} elements", fragment.registers.len());
    }
    collective(op, move |step| {
        let mut sums = c.read(step, m * n);
        multiply_add(&mut sums, &a.read(step, m * k), &b.read(step, k * n), n);
        d.write(step, 0, &sums);
        Ok(())
    })
}

/// The next type, which tensor cores must have on this target.
pub(super) fn element(op: &mut Operands) -> Result<Type> {
    let ty = op.ty()?;
    op.needs(if ["bf16", "tf32"].map(Type::named).contains(&Some(ty)) { 80 } else { 70 })?;
    if (8..=32).contains(&ty.bits()) { Ok(ty) } else { Err(op.unknown()) }
}

pub(super) fn multiply(op: &mut Operands) -> Result<Action> {
    let [m, n, k] = op.find(shape).filter(|_| op.has("row") && op.has("col")).ok_or_else(|| op.unknown())?;
    let [d, a, b, c] = [element(op)?, element(op)?, element(op)?, element(op)?];
    op.needs(if m * k * a.bytes() > 256 || (m == 16 && a.bytes() == 1) { 80 } else { 75 })?;
    let fragments = [
        Fragment::new(op.destinations()?, d, accumulator_layout(n)),
        Fragment::new(op.sources(Type::U32)?, a, a_layout(a, k)),
        Fragment::new(op.sources(Type::U32)?, b, b_layout(b, n)),
        Fragment::new(op.sources(c)?, c, accumulator_layout(n)),
    ];
    product(op, [m, n, k], fragments)
}

/// Lane `8 * i + r` names row `r` of matrix `i`. Four lanes hold a row, or with `.trans` a column.
pub(super) fn move_matrices(op: &mut Operands) -> Result<Action> {
    let is_load = op.name == "ldmatrix";
    op.needs(if is_load { 75 } else { 90 })?;
    ensure!(op.has("m8n8") && op.has("b16"), Unknown, "this shape or type");
    op.one_of(&["x1", "x2", "x4"]);
    let (is_transposed, space) = (op.has("trans"), space(op));
    let (registers, address) = match is_load {
        true => (op.destinations()?, op.address()?),
        false => op.address().and_then(|address| Ok((op.sources(Type::U32)?, address)))?,
    };
    ensure!(registers.len() <= 4, Unknown, "{} matrices", registers.len());
    collective(op, move |step| {
        let rows: [u64; LANES] = std::array::from_fn(|lane| step.address(address, lane));
        step.count(space, 16, is_load, |_, lane| (lane < 8 * registers.len()).then_some(rows[lane]));
        for (matrix, &register) in registers.iter().enumerate() {
            for lane in 0..LANES {
                let (stored, mut loaded) = (step.get(register, lane), 0);
                for half in 0..2 {
                    let (major, minor) = (lane / 4, lane % 4 * 2 + half);
                    let (row, col) = if is_transposed { (minor, major) } else { (major, minor) };
                    let row = step.shared_address(space, rows[8 * matrix + row])?;
                    step.cluster.range(row, 16, 16)?;
                    let (at, space) = (row.bits() + 2 * col as u64, crate::machine::Space::Shared);
                    match is_load {
                        true => {
                            loaded |= from_bytes(step.read(space, at, 2, lane, Mode::Read)?) << (16 * half)
                        }
                        false => {
                            to_bytes(stored >> (16 * half), step.write(space, at, 2, lane, Mode::Write)?)
                        }
                    }
                }
                step.set(register, lane, if is_load { loaded } else { stored });
            }
        }
        Ok(())
    })
}
