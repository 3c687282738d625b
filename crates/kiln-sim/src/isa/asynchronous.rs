//! `cp.async`, and TMA's bulk copies. A copy reads its source when it starts, and writes its target only when a thread
//! has waited for it. Until then the target is poison, and to touch shared memory at either end is a race.

use super::{
    mbarrier::{each_lane, signal},
    memory::space,
};
use crate::{
    fault::{Result, ensure},
    machine::{Load, Mode, POISON, SharedAddress, Space, Step, Store},
    ptx::{Action, Address, Operands, Register, Type},
    tensor_map::{self, Run, TensorMap},
};

pub(super) fn decode(op: &mut Operands) -> Result<Action> {
    ensure!(op.has("async"), Unknown, "`cp` without .async");
    let is_bulk = op.has("bulk");
    op.needs(if is_bulk { 90 } else { 80 })?;
    match (is_bulk, op.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"])) {
        (false, None) => copy(op),
        (false, Some("commit_group")) => each_lane(|step, lane| {
            step.warp.loads[lane].commit();
            Ok(())
        }),
        (false, Some("mbarrier")) if op.has("arrive") => arrive_after_copies(op),
        (false, Some(wait @ ("wait_group" | "wait_all"))) => {
            let pending = (wait == "wait_group").then(|| op.immediate()).transpose()?;
            each_lane(move |step, lane| {
                if pending.is_none() {
                    step.warp.loads[lane].commit();
                }
                for load in step.warp.loads[lane].take_due(pending.unwrap_or(0) as usize) {
                    step.cluster.finish_load(load, step.thread(lane));
                }
                Ok(())
            })
        }
        (true, None) => bulk_copy(op),
        (true, Some("commit_group")) => each_lane(|step, lane| {
            step.warp.stores[lane].commit();
            Ok(())
        }),
        (true, Some("wait_group")) => {
            let (only_reads, pending) = (op.has("read"), op.immediate()? as usize);
            each_lane(move |step, lane| {
                let (thread, groups) = (step.thread(lane), &mut step.warp.stores[lane]);
                let due = groups.due(pending);
                groups
                    .0
                    .iter_mut()
                    .take(due)
                    .flatten()
                    .for_each(|store| step.cluster.finish_reads(store, thread));
                let finished = if only_reads { Vec::new() } else { groups.take_due(pending) };
                finished.into_iter().try_for_each(|store| store.finish_writes(step.memory))
            })
        }
        _ => Err(op.unknown()),
    }
}

fn copy(op: &mut Operands) -> Result<Action> {
    op.ignore(&["ca", "cg", "L2::64B", "L2::128B", "L2::256B"]);
    ensure!((space(op), space(op)) == (Space::Shared, Space::Global), Unknown, "these state spaces");
    let (to, from, size) = (op.address()?, op.address()?, op.immediate()? as usize);
    ensure!([4, 8, 16].contains(&size), Unknown, "a copy of {size} bytes");
    let source_size = op.source_or(size as u64)?;
    each_lane(move |step, lane| {
        if lane == step.lanes.first() {
            step.count(Space::Shared, size, false, |step, lane| Some(step.address(to, lane)));
            step.count(Space::Global, size, true, |step, lane| {
                (step.get(source_size, lane) as u32 > 0).then(|| step.address(from, lane))
            });
        }
        let (from, len) = (step.address(from, lane), step.get(source_size, lane) as u32 as usize);
        ensure!(len <= size, Undefined, "{len} bytes of a copy of {size}");
        ensure!(
            (from as usize).is_multiple_of(size),
            OutOfBounds,
            "the address {from:#x} is no multiple of {size}"
        );
        let mut bytes = if len > 0 { step.memory.read(from, len, true)?.to_vec() } else { Vec::new() };
        bytes.resize(size, 0);
        let to =
            step.cluster.range(step.shared_address(Space::Shared, step.address(to, lane))?, size, size)?;
        let load = Load { to, bytes, mode: Mode::Write, pc: step.pc };
        step.cluster.start_load(&load, step.thread(lane))?;
        step.warp.loads[lane].open().push(load);
        step.progress = step.time;
        Ok(())
    })
}

fn arrive_after_copies(op: &mut Operands) -> Result<Action> {
    op.has("b64");
    let (increment, space, address) = (i64::from(!op.has("noinc")), space(op), op.address()?);
    each_lane(move |step, lane| {
        signal(step, space, address, lane, false, (increment, 0))?;
        let loads = step.warp.loads[lane].0.iter_mut().flat_map(std::mem::take).collect();

        step.cluster.track(loads, step.shared_address(space, step.address(address, lane))?, (-1, 0));
        Ok(())
    })
}

/// The global end of a bulk copy.
struct Source {
    address: Address,
    /// Those of a box, if the address is that of a tensor map.
    coordinates: Vec<Register>,
    im2col_offsets: Vec<Register>,
    /// The bytes, if it is not.
    size: Option<Register>,
}

/// The bytes of a bulk copy: its runs in the order of shared memory, before any swizzle.
struct Shape {
    runs: Vec<Run>,
    swizzle_span: usize,
    align: usize,
    fill: Vec<u8>,
}

impl Source {
    fn shape(&self, step: &mut Step, lane: usize, is_store: bool) -> Result<Shape> {
        let address = step.address(self.address, lane);
        step.progress = step.time;
        if let Some(size) = self.size {
            let len = step.get(size, lane) as u32 as usize;
            ensure!(
                (address | len as u64).is_multiple_of(16),
                OutOfBounds,
                "a bulk copy of {len} bytes at {address:#x}"
            );
            return Ok(Shape {
                runs: vec![Run { address: Some(address), len }],
                swizzle_span: 16,
                align: 16,
                fill: vec![0],
            });
        }
        let coordinates: Vec<_> =
            self.coordinates.iter().map(|&at| i64::from(step.get(at, lane) as i32)).collect();
        let offsets: Vec<_> =
            self.im2col_offsets.iter().map(|&at| i64::from(step.get(at, lane) as u16)).collect();
        ensure!(
            !is_store || coordinates.iter().all(|&at| at >= 0),
            Undefined,
            "a box is stored at {coordinates:?}"
        );
        let halves = [0, 64].map(|offset| {
            step.read(Space::Generic, address + offset, tensor_map::BYTES / 2, lane, Mode::Read)
                .map(<[u8]>::to_vec)
        });
        let map = TensorMap::from_bytes(&halves.into_iter().collect::<Result<Vec<_>>>()?.concat())?;
        Ok(Shape {
            runs: map.runs(&coordinates, &offsets)?,
            swizzle_span: map.swizzle_span,
            align: 128,
            fill: map.fill(),
        })
    }
}

impl Shape {
    fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len).sum()
    }

    /// Swizzles the bytes of a box at `offset` in shared memory, or undoes that.
    fn swizzle(&self, bytes: &[u8], offset: usize) -> Result<Vec<u8>> {
        let chunk =
            |at: usize| bytes.get(tensor_map::swizzle(offset + at, self.swizzle_span) - offset..)?.get(..16);
        let chunks: Option<Vec<_>> = (0..bytes.len()).step_by(16).map(chunk).collect();
        chunks
            .map(|chunks| chunks.concat())
            .ok_or_else(|| crate::fault::fault!(Unknown, "a box that ends within its swizzle's span"))
    }
}

fn bulk_copy(op: &mut Operands) -> Result<Action> {
    let is_tensor = op.has("tensor");
    let rank = op.find(|name| name.strip_suffix('d')?.parse::<usize>().ok()).unwrap_or(0);
    op.has("tile");
    let (spaces, is_im2col, is_multicast) =
        ((space(op), space(op)), op.has("im2col"), op.has("multicast::cluster"));
    let source = |op: &mut Operands| {
        let (address, coordinates) = op.tensor_address()?;
        ensure!(coordinates.len() == rank && is_tensor == (rank > 0), Unknown, "these coordinates");
        Ok(Source { address, coordinates, im2col_offsets: Vec::new(), size: None })
    };
    let size = |op: &mut Operands| (!is_tensor).then(|| op.source(Type::U32)).transpose();
    match spaces {
        (space @ (Space::Shared | Space::SharedCluster), Space::Global)
            if op.has("mbarrier::complete_tx::bytes") =>
        {
            let (to, from, size, barrier) = (op.address()?, source(op)?, size(op)?, op.address()?);
            let im2col_offsets = if is_im2col { op.sources(Type::U32)? } else { Vec::new() };
            let blocks = is_multicast.then(|| op.source(Type::U32)).transpose()?;
            let from = Source { size, im2col_offsets, ..from };
            each_lane(move |step, lane| {
                let [to, barrier] =
                    [to, barrier].map(|address| step.shared_address(space, step.address(address, lane)));
                let (shape, blocks) =
                    (from.shape(step, lane, false)?, blocks.map(|mask| step.get(mask, lane) as u16));
                load(step, lane, &shape, to?, barrier?, blocks)
            })
        }
        (Space::Global, Space::Shared) if op.has("bulk_group") && !is_im2col && !is_multicast => {
            let (to, from, size) = (source(op)?, op.address()?, size(op)?);
            let to = Source { size, ..to };
            each_lane(move |step, lane| {
                let shape = to.shape(step, lane, true)?;
                store(step, lane, &shape, step.shared_address(Space::Shared, step.address(from, lane))?)
            })
        }
        _ => Err(op.unknown()),
    }
}

/// With a mask of `blocks`, the bytes and the signal go to the same offsets in each.
fn load(
    step: &mut Step,
    lane: usize,
    shape: &Shape,
    to: SharedAddress,
    barrier: SharedAddress,
    blocks: Option<u16>,
) -> Result<()> {
    ensure!(to.rank == barrier.rank, Undefined, "the mbarrier lies in another block than the copy's target");
    let mut bytes = Vec::with_capacity(shape.len());
    for run in &shape.runs {
        match run.address {
            Some(address) => bytes.extend_from_slice(step.memory.read(address, run.len, true)?),
            None => bytes.extend(shape.fill.iter().cycle().take(run.len)),
        }
    }
    for rank in (0..16).filter(|&rank| blocks.map_or(rank == to.rank, |mask| mask >> rank & 1 == 1)) {
        let (range, barrier) = (
            step.cluster.range(SharedAddress { rank, ..to }, bytes.len(), shape.align)?,
            SharedAddress { rank, ..barrier },
        );
        let load =
            Load { to: range, bytes: shape.swizzle(&bytes, to.offset)?, mode: Mode::AsyncWrite, pc: step.pc };
        step.cluster.mbarrier(barrier, step.thread(lane))?;
        step.cluster.start_load(&load, step.thread(lane))?;
        step.cluster.track(vec![load], barrier, (0, -(bytes.len() as i64)));
    }
    Ok(())
}

fn store(step: &mut Step, lane: usize, shape: &Shape, from: SharedAddress) -> Result<()> {
    let range = step.cluster.range(from, shape.len(), shape.align)?;
    let bytes = shape.swizzle(step.cluster.start_read(&range, step.thread(lane), step.pc)?, from.offset)?;
    let (mut rest, mut runs) = (&bytes[..], Vec::new());
    for run in &shape.runs {
        let own = rest.split_off(..run.len).expect("the runs add up to the box");
        if let Some(address) = run.address {
            step.memory.write(address, run.len)?.fill(POISON);
            runs.push((address, own.to_vec()));
        }
    }
    step.warp.stores[lane].open().push(Store { from: vec![range], runs, pc: step.pc });
    Ok(())
}
