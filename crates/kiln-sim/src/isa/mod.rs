//! The instructions, after NVIDIA's "Parallel Thread Execution ISA". Each family decodes to closures that execute it.

mod asynchronous;
mod atomic;
mod barrier;
mod bits;
mod convert;
mod float;
mod format;
mod fragment;
mod integer;
mod mbarrier;
mod memory;
mod mma;
mod warp;
mod wgmma;
mod wmma;

pub(crate) use atomic::sum;
pub(crate) use format::Format;
pub(crate) use wgmma::Wgmma;

use crate::{
    fault::{Result, fault},
    machine::{Row, Step},
    ptx::{Action, Flow, Operands, Type},
};

pub(crate) fn decode(op: &mut Operands) -> Result<Action> {
    match op.name {
        "mov" => bits::mov(op),
        "selp" => bits::select(op),
        "and" | "or" | "xor" | "not" | "lop3" | "shl" | "shr" | "shf" | "prmt" | "bfe" | "bfi" | "brev"
        | "clz" | "popc" | "bfind" => bits::decode(op),
        "setp" | "set" => convert::compare(op),
        "cvt" => convert::convert(op),
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" | "rem" | "dp4a" | "dp2a"
            if matches!(op.last_type(), Some(Type::Integer { .. })) =>
        {
            integer::decode(op)
        }
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" | "fma" | "copysign"
        | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" => float::decode(op),
        "addc" | "subc" | "madc" => integer::decode(op),
        "ld" => memory::load(op),
        "st" => memory::store(op),
        "cvta" => memory::convert_address(op),
        "mapa" => memory::map_address(op),
        "atom" | "red" => atomic::decode(op),
        "shfl" => warp::shuffle(op),
        "vote" => warp::vote(op),
        "match" => warp::match_any(op),
        "elect" => warp::elect(op),
        "activemask" => warp::active_mask(op),
        "bar" | "barrier" => barrier::decode(op),
        "fence" | "membar" => barrier::fence(op),
        "setmaxnreg" => barrier::set_max_registers(op),
        "mbarrier" => mbarrier::decode(op),
        "cp" => asynchronous::decode(op),
        "ldmatrix" | "stmatrix" => mma::move_matrices(op),
        "mma" => mma::multiply(op),
        "wmma" => wmma::decode(op),
        "wgmma" => wgmma::decode(op),
        "nanosleep" => op.ty().and_then(|ty| op.source(ty)).and_then(|_| act(|_| Ok(()))),
        "trap" => act(|_| Err(fault!(Undefined, "the kernel traps"))),
        name => Err(fault!(Unknown, "the instruction `{name}`")),
    }
}

/// An instruction that never blocks.
fn act(execute: impl Fn(&mut Step) -> Result<()> + Send + Sync + 'static) -> Result<Action> {
    Ok(Box::new(move |step| execute(step).map(|()| Flow::Next)))
}

/// An instruction in which each lane computes one destination from `N` sources of type `ty`.
fn map<const N: usize>(
    op: &mut Operands,
    ty: Type,
    compute: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Result<Action> {
    let destination = op.destination()?;
    let mut sources = [destination; N];
    for source in &mut sources {
        *source = op.source(ty)?;
    }
    act(move |step| {
        if step.lanes.0.count_ones() <= 8 {
            for lane in step.lanes.iter() {
                step.set(destination, lane, compute(sources.map(|source| step.get(source, lane))));
            }
        } else {
            let rows = sources.map(|source| step.row(source));
            let values: Row = std::array::from_fn(|lane| compute(rows.map(|row| row[lane])));
            step.set_row(destination, &values);
        }
        Ok(())
    })
}

/// The little-endian number in up to eight bytes.
#[inline]
pub(crate) fn from_bytes(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

#[inline]
pub(crate) fn to_bytes(value: u64, bytes: &mut [u8]) {
    bytes.iter_mut().zip(value.to_le_bytes()).for_each(|(to, byte)| *to = byte);
}
