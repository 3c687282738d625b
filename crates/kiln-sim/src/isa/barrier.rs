//! Barriers of warps, blocks and clusters, fences, and `setmaxnreg`, which waits like one.

use super::act;
use crate::{
    fault::{Result, ensure, fault},
    machine::{LANES, Lanes, Step},
    ptx::{Action, Flow, Gather, Operands, Type},
};

const WORD: u64 = u32::MAX as u64;

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    op.ignore(&["cta", "aligned"]);
    op.gather = Gather::Warp;
    match (op.one_of(&["warp", "cluster"]), op.one_of(&["sync", "arrive", "wait"])) {
        (Some("warp"), Some("sync")) => warp(op),
        (Some("cluster"), Some(action @ ("arrive" | "wait"))) => cluster(op, action == "wait"),
        (None, Some(action @ ("sync" | "arrive"))) => block(op, action == "sync"),
        _ => Err(op.unknown()),
    }
}

fn warp(op: &mut Operands) -> Result<Action> {
    let mask = op.source(Type::U32)?;
    op.gather = Gather::Mask(mask);
    act(move |step| {
        let mut rest = step.lanes;
        while rest.0 != 0 {
            let members = Lanes(step.get(mask, rest.first()) as u32 & rest.0);
            ensure!(members.has(rest.first()), Undefined, "lane {} is not in its member mask", rest.first());
            step.cluster.clocks.synchronize((step.warp.first_thread, members));
            rest.0 &= !members.0;
        }
        Ok(())
    })
}

fn block(op: &mut Operands, waits: bool) -> Result<Action> {
    let (number, threads) = (op.source(Type::U32)?, op.source_or(0)?);
    let arrive = act(move |step| {
        let (number, threads) = (step.uniform(number, WORD)? as usize, step.uniform(threads, WORD)? as usize);
        ensure!(
            number < 16 && threads.is_multiple_of(LANES),
            Undefined,
            "barrier {number} for {threads} threads"
        );
        let (members, rank) = (step.members(), step.warp.rank);
        let barrier = &mut step.cluster.blocks[rank].barriers[number];
        step.warp.generation = barrier.generation;
        barrier.arrive(1, (threads > 0).then_some(threads / LANES), members, &mut step.cluster.clocks);
        step.cluster.complete_barriers(rank);
        Ok(())
    })?;
    if !waits {
        return Ok(arrive);
    }
    op.prelude = Some(arrive);
    Ok(Box::new(move |step| {
        let (number, members) = (step.uniform(number, WORD)? as usize, step.members());
        let barrier = &step.cluster.blocks[step.warp.rank].barriers[number];
        if barrier.generation == step.warp.generation {
            return Ok(Flow::Blocked);
        }
        step.cluster.clocks.acquire(members, &barrier.clock);
        Ok(Flow::Next)
    }))
}

fn cluster(op: &mut Operands, waits: bool) -> Result<Action> {
    op.needs(90)?;
    op.ignore(&["release", "acquire"]);
    if waits {
        return Ok(Box::new(|step| {
            if step.cluster.barrier.generation == step.warp.cluster_generation {
                return Ok(Flow::Blocked);
            }
            step.cluster.clocks.acquire(step.members(), &step.cluster.barrier.clock);
            Ok(Flow::Next)
        }));
    }
    let is_relaxed = op.has("relaxed");
    act(move |step| {
        let (members, cluster) =
            ((step.warp.first_thread, if is_relaxed { Lanes(0) } else { step.lanes }), &mut *step.cluster);
        step.warp.cluster_generation = cluster.barrier.generation;
        cluster.barrier.arrive(step.lanes.0.count_ones() as usize, None, members, &mut cluster.clocks);
        cluster.complete_barriers(step.warp.rank);
        Ok(())
    })
}

/// Only the fences of proxies and of `mbarrier.init` have an effect: other accesses are seen at once.
pub(super) fn fence(op: &mut Operands) -> Result<Action> {
    if op.has("proxy") && op.has("async") {
        op.needs(90)?;
        op.ignore(&["shared::cta", "shared::cluster"]);
        let covers_shared = !op.has("global");
        return act(move |step: &mut Step| {
            if covers_shared {
                step.cluster.clocks.proxy_fence(step.members());
            }
            Ok(())
        });
    }
    let covers_init = op.has("mbarrier_init");
    op.ignore(&["sc", "acq_rel", "acquire", "release", "cta", "cluster", "gpu", "gl", "sys"]);
    act(move |step| {
        step.lanes
            .iter()
            .filter(|_| covers_init)
            .for_each(|lane| step.cluster.fence_mbarrier_init(step.thread(lane)));
        Ok(())
    })
}

pub(super) fn set_max_registers(op: &mut Operands) -> Result<Action> {
    op.needs(90)?;
    op.ignore(&["sync", "aligned", "u32"]);
    op.gather = Gather::Warp;
    let (grows, wanted) =
        (op.one_of(&["inc", "dec"]).ok_or_else(|| op.unknown())? == "inc", op.immediate()? as u32);
    let initial = op.kernel().register_count.ok_or_else(|| {
        fault!(
            Undefined,
            "`setmaxnreg` in a kernel that states its registers by neither .maxnreg nor .minnctapersm"
        )
    })?;
    Ok(Box::new(move |step| {
        let held = step.warp.register_count.unwrap_or(initial);
        ensure!(wanted == held || (wanted > held) == grows, Undefined, "a thread has {held} registers");
        let spare = &mut step.cluster.blocks[step.warp.rank].spare_registers;
        let Some(left) = (*spare + held).checked_sub(wanted) else { return Ok(Flow::Blocked) };
        (*spare, step.warp.register_count) = (left, Some(wanted));
        step.cluster.wakeups += 1;
        Ok(Flow::Next)
    }))
}
