//! The instructions of mbarriers.

use super::{act, memory::space};
use crate::{
    fault::Result,
    machine::{LANES, Lanes, Space, Step},
    ptx::{Action, Address, Flow, Operands, Type},
};

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    op.needs(80)?;
    op.ignore(&["b64", "release", "acquire", "cta", "cluster"]);
    let space = space(op);
    match op.one_of(&["init", "inval", "arrive", "expect_tx", "test_wait", "try_wait"]) {
        Some("init") => {
            let (address, count) = (op.address()?, op.source(Type::U32)?);
            each_lane(move |step, lane| {
                let at = step.shared_address(space, step.address(address, lane))?;
                step.cluster.init_mbarrier(at, step.get(count, lane) as u32, step.thread(lane), step.pc)
            })
        }
        Some("inval") => {
            let address = op.address()?;
            each_lane(move |step, lane| {
                step.cluster.invalidate_mbarrier(step.shared_address(space, step.address(address, lane))?)
            })
        }
        Some("arrive") => {
            let (expects, is_relaxed) = (op.has("expect_tx"), op.has("relaxed"));
            let (state, address, number) = (op.destination()?, op.address()?, op.source_or(1)?);
            each_lane(move |step, lane| {
                let number = i64::from(step.get(number, lane) as u32);
                let counts = if expects { (-1, number) } else { (-number, 0) };
                signal(step, space, address, lane, !is_relaxed, counts)
                    .map(|phase| step.set(state, lane, phase.into()))
            })
        }
        Some("expect_tx") => {
            op.has("relaxed");
            let (address, bytes) = (op.address()?, op.source(Type::U32)?);
            each_lane(move |step, lane| {
                signal(step, space, address, lane, false, (0, (step.get(bytes, lane) as u32).into()))
                    .map(drop)
            })
        }
        Some(name) => wait(op, space, name == "try_wait"),
        None => Err(op.unknown()),
    }
}

pub(super) fn each_lane(
    execute: impl Fn(&mut Step, usize) -> Result<()> + Send + Sync + 'static,
) -> Result<Action> {
    act(move |step| step.lanes.iter().try_for_each(|lane| execute(step, lane)))
}

/// Adds to the pending arrivals and the tx-count of an mbarrier, and gives the phase that it was in.
pub(super) fn signal(
    step: &mut Step,
    space: Space,
    address: Address,
    lane: usize,
    releases: bool,
    (arrivals, transactions): (i64, i64),
) -> Result<u32> {
    let at = step.shared_address(space, step.address(address, lane))?;
    let (barrier, clocks) = step.cluster.mbarrier(at, step.warp.first_thread + lane)?;
    if releases {
        clocks.release((step.warp.first_thread, Lanes(1 << lane)), &mut barrier.arriving);
    }
    let (phase, is_complete) = (barrier.phase, barrier.add(arrivals, transactions)?);
    step.cluster.wakeups += u64::from(is_complete);
    Ok(phase)
}

/// A state is the number of a phase, so that its parity serves for both forms.
fn wait(op: &mut Operands, space: Space, may_block: bool) -> Result<Action> {
    op.has("parity");
    let (predicate, address, phase, _time_limit) =
        (op.destination()?, op.address()?, op.source(Type::U64)?, op.source_or(0)?);
    Ok(Box::new(move |step| {
        let (mut rest, mut complete) = (step.lanes, Lanes(0));
        while rest.0 != 0 {
            let operands = |lane| (step.address(address, lane), step.get(phase, lane) as u32 % 2);
            let (at, parity) = operands(rest.first());
            let alike =
                Lanes(rest.iter().filter(|&lane| operands(lane) == (at, parity)).map(|lane| 1 << lane).sum());
            let (at, first_thread) = (step.shared_address(space, at)?, step.warp.first_thread);
            let (barrier, clocks) = step.cluster.mbarrier(at, first_thread + alike.first())?;
            if barrier.phase % 2 == parity {
                barrier.is_awaited = true;
            } else {
                clocks.acquire((first_thread, alike), &barrier.clock);
                complete.0 |= alike.0;
            }
            rest.0 &= !alike.0;
        }
        if complete.0 == 0 && may_block {
            return Ok(Flow::Blocked);
        }
        if complete.0 == 0 {
            step.cluster.finish_awaited(step.rng)?;
        }
        step.set_row(predicate, &std::array::from_fn::<_, LANES, _>(|lane| complete.has(lane).into()));
        Ok(Flow::Next)
    }))
}
