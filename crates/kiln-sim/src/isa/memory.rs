//! Loads, stores and addresses.

use rand::Rng;

use super::{act, from_bytes, map, to_bytes};
use crate::{
    fault::{Result, ensure},
    machine::{LANES, Mode, SHARED_WINDOW, SharedAddress, Space, Step},
    ptx::{Action, Operands},
};

/// Every store is seen at once, so the ordering and the scope of a global access change nothing.
pub(super) const ORDERINGS: &[&str] =
    &["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu", "sys"];
const CACHE_HINTS: &[&str] = &["ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4", "v8"];

pub(super) fn space(op: &mut Operands) -> Space {
    let space = op.find(|name| match name {
        "global" => Some(Space::Global),
        "local" => Some(Space::Local),
        "shared" | "shared::cta" => Some(Space::Shared),
        "shared::cluster" => Some(Space::SharedCluster),
        "param" | "param::entry" | "param::func" | "const" => Some(Space::Generic),
        _ => None,
    });
    space.unwrap_or(Space::Generic)
}

/// The executing lanes, in a random order.
pub(super) fn shuffled_lanes(step: &mut Step) -> impl Iterator<Item = usize> + use<> {
    let (lanes, flips) = (step.lanes, step.rng.random::<u32>() as usize % LANES);
    (0..LANES).map(move |lane| lane ^ flips).filter(move |&lane| lanes.has(lane))
}

fn is_strong(op: &mut Operands) -> bool {
    op.one_of(&["volatile", "relaxed", "acquire", "release"]).is_some()
}

pub(super) fn load(op: &mut Operands) -> Result<Action> {
    let mode = if is_strong(op) { Mode::AtomicRead } else { Mode::Read };
    op.ignore(&[ORDERINGS, CACHE_HINTS].concat());
    let space = if op.has("nc") && op.has("global") { Space::NonCoherent } else { space(op) };
    let (ty, destinations, address) = (op.ty()?, op.destinations()?, op.address()?);
    let (size, extend) = (ty.bytes(), ty.extender());
    ensure!(
        size > 0 && (size * destinations.len()).is_power_of_two() && destinations.len() <= 8,
        Unknown,
        "this load"
    );
    act(move |step| {
        let (mut values, mut last) = ([0; 8], None);
        step.count(space, size * destinations.len(), true, |step, lane| Some(step.address(address, lane)));
        for lane in step.lanes.iter() {
            // Lanes that read one address off the chip share the work.
            let at = step.address(address, lane);
            if last != Some(at) {
                let bytes = step.read(space, at, size * destinations.len(), lane, mode)?;
                values
                    .iter_mut()
                    .zip(bytes.chunks_exact(size))
                    .for_each(|(value, bytes)| *value = extend(from_bytes(bytes)));
                last = (at >= crate::machine::CONSTANT_WINDOW).then_some(at);
            }
            destinations.iter().zip(values).for_each(|(&to, value)| step.set(to, lane, value));
        }
        Ok(())
    })
}

pub(super) fn store(op: &mut Operands) -> Result<Action> {
    let mode = if is_strong(op) { Mode::Atomic } else { Mode::Write };
    op.ignore(&[ORDERINGS, CACHE_HINTS].concat());
    let (space, ty, address) = (space(op), op.ty()?, op.address()?);
    let (sources, size) = (op.sources(ty)?, ty.bytes());
    ensure!(
        size > 0 && (size * sources.len()).is_power_of_two() && sources.len() <= 8,
        Unknown,
        "this store"
    );
    act(move |step| {
        let mut values = [0; 8];
        step.count(space, size * sources.len(), false, |step, lane| Some(step.address(address, lane)));
        for lane in shuffled_lanes(step) {
            values.iter_mut().zip(&sources).for_each(|(value, &from)| *value = step.get(from, lane));
            let bytes = step.write(space, step.address(address, lane), size * sources.len(), lane, mode)?;
            bytes.chunks_exact_mut(size).zip(values).for_each(|(bytes, value)| to_bytes(value, bytes));
        }
        Ok(())
    })
}

pub(super) fn convert_address(op: &mut Operands) -> Result<Action> {
    let (is_to_space, space, ty) = (op.has("to"), space(op), op.ty()?);
    match space {
        Space::Shared | Space::SharedCluster if is_to_space => {
            map(op, ty, |[address]| address.wrapping_sub(SHARED_WINDOW))
        }
        Space::Shared | Space::SharedCluster => {
            map(op, ty, |[address]| SHARED_WINDOW + u64::from(address as u32))
        }
        _ => map(op, ty, |[address]| address),
    }
}

pub(super) fn map_address(op: &mut Operands) -> Result<Action> {
    op.needs(90)?;
    let (window, ty) = (if op.has("shared::cluster") { 0 } else { SHARED_WINDOW }, op.ty()?);
    map(op, ty, move |[address, rank]| {
        window + SharedAddress { rank: rank as u8 as usize, ..SharedAddress::of(address) }.bits()
    })
}
