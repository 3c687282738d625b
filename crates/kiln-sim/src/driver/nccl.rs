//! NCCL's collectives. One runs when all its ranks have joined it, and their streams have reached it. Until then a wait
//! for it blocks, as it would on hardware. Its errors are not NCCL's codes, but are not zero.

use std::collections::HashMap;

use super::{
    Driver, Handles, JOINED, Out, Status, call, refuse,
    stream::{Point, Work},
    symbols,
};
use crate::{
    Fault,
    fault::fault,
    isa::{from_bytes, sum, to_bytes},
    ptx::Type,
};

symbols![
    ncclGetVersion,
    ncclGetUniqueId,
    ncclCommInitRank,
    ncclGroupStart,
    ncclGroupEnd,
    ncclAllReduce,
    ncclAllGather,
    ncclReduceScatter,
    ncclBroadcast,
    ncclSend,
    ncclRecv,
];

/// `ncclDataType_t`
const TYPES: [&str; 10] = ["s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16"];

#[repr(C)]
struct UniqueId([u8; 128]);

#[derive(Default)]
pub(super) struct State {
    ids: u64,
    communicators: Handles<Communicator>,
    /// The ranks that have joined each meeting that has not run.
    parts: HashMap<Meeting, Vec<Part>>,
}

struct Communicator {
    id: u64,
    ranks: usize,
    rank: usize,
    /// The calls so far: of all ranks together, or from one to another.
    calls: HashMap<Option<[usize; 2]>, u64>,
}

/// One collective, or one send with its receive.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Meeting {
    id: u64,
    pair: Option<[usize; 2]>,
    number: u64,
    parties: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    /// From this rank. A send is one to the receiver alone.
    Broadcast(usize),
}

#[derive(Clone, Copy)]
struct Part {
    rank: usize,
    /// What its stream must finish first.
    after: Point,
    from: Option<u64>,
    to: Option<u64>,
    call: (Kind, Type, usize),
}

impl Driver {
    /// Runs `meeting` if it can and has not, and says whether it is over.
    pub(super) fn meet(&mut self, meeting: Meeting) -> Result<Result<bool, Fault>, Status> {
        let Some(mut parts) = self.nccl.parts.get(&meeting).cloned() else { return Ok(Ok(true)) };
        for part in &parts {
            if parts.len() < meeting.parties || !self.advance(part.after)? {
                return Ok(Ok(false));
            }
        }
        self.nccl.parts.remove(&meeting);
        self.activity.collectives += u64::from(meeting.pair.is_none());
        parts.sort_by_key(|part| part.rank);
        Ok(self.exchange(&parts).map(|()| true))
    }

    fn exchange(&mut self, parts: &[Part]) -> Result<(), Fault> {
        let (kind, ty, count) = parts[0].call;
        if let Some(other) = parts.iter().find(|part| part.call != parts[0].call) {
            return Err(*fault!(
                Deadlock,
                "one rank calls NCCL for {:?}, and another for {:?}",
                parts[0].call,
                other.call
            ));
        }
        let (size, mut result) = (ty.bytes(), Vec::new());
        let len = count * size * if kind == Kind::ReduceScatter { parts.len() } else { 1 };
        for from in parts.iter().filter_map(|part| part.from) {
            let own = self.bytes(from, len)?;
            if kind == Kind::AllGather || result.is_empty() {
                result.extend_from_slice(own);
            } else {
                let pairs = result.chunks_exact_mut(size).zip(own.chunks_exact(size));
                pairs.for_each(|(total, own)| to_bytes(sum(ty, from_bytes(total), from_bytes(own)), total));
            }
        }
        for (rank, to) in parts.iter().filter_map(|part| Some((part.rank, part.to?))) {
            let own = if kind == Kind::ReduceScatter {
                &result[rank * count * size..][..count * size]
            } else {
                &result
            };
            self.bytes(to, own.len())?.copy_from_slice(own);
        }
        Ok(())
    }
}

/// Joins a meeting. A send has no target, and a receive no source; both have a `peer`.
fn join(
    kind: Kind,
    (from, to): (Option<u64>, Option<u64>),
    (count, ty): (usize, u32),
    peer: Option<usize>,
    communicator: usize,
    stream: usize,
) -> Status {
    let status = call(|driver| {
        let ty = TYPES.get(ty as usize).and_then(|name| Type::named(name)).ok_or(Status::InvalidValue)?;
        let Communicator { id, ranks, rank, ref mut calls } = *driver.nccl.communicators.get(communicator)?;
        let pair = peer.map(|peer| if to.is_none() { [rank, peer] } else { [peer, rank] });
        let number = *calls.entry(pair).and_modify(|number| *number += 1).or_default();
        let meeting = Meeting { id, pair, number, parties: if pair.is_some() { 2 } else { ranks } };
        let kind = pair.map_or(kind, |[sender, _]| Kind::Broadcast(sender));
        let from = from.filter(|_| !matches!(kind, Kind::Broadcast(root) if root != rank));
        let part = Part { rank, after: driver.end_of(stream)?, from, to, call: (kind, ty, count) };
        driver.nccl.parts.entry(meeting).or_default().push(part);
        driver.push(stream, Work::Meet(meeting))
    });
    JOINED.notify_all();
    status
}

/// The same for a reduction, of which only the sum is simulated.
fn join_sum(
    kind: Kind,
    buffers: [u64; 2],
    elements: (usize, u32),
    operation: u32,
    communicator: usize,
    stream: usize,
) -> Status {
    match operation {
        0 => join(kind, (Some(buffers[0]), Some(buffers[1])), elements, None, communicator, stream),
        _ => refuse(format_args!("NCCL's reduction {operation} is not simulated")),
    }
}

extern "C" fn ncclGetVersion(version: Out<i32>) -> Status {
    version.write(22_800);
    Status::Success
}

extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    call(|driver| {
        driver.nccl.ids += 1;
        to_bytes(driver.nccl.ids, &mut id.write(UniqueId([0; _])).0);
        Ok(())
    })
}

extern "C" fn ncclCommInitRank(communicator: Out<usize>, ranks: i32, id: UniqueId, rank: i32) -> Status {
    let own = Communicator {
        id: from_bytes(&id.0[..8]),
        ranks: ranks as usize,
        rank: rank as usize,
        calls: HashMap::new(),
    };
    call(|driver| Ok(_ = communicator.write(driver.nccl.communicators.add(own))))
}

extern "C" fn ncclGroupStart() -> Status {
    Status::Success
}

extern "C" fn ncclGroupEnd() -> Status {
    Status::Success
}

extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    operation: u32,
    communicator: usize,
    stream: usize,
) -> Status {
    join_sum(Kind::AllReduce, [from, to], (count, ty), operation, communicator, stream)
}

extern "C" fn ncclReduceScatter(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    operation: u32,
    communicator: usize,
    stream: usize,
) -> Status {
    join_sum(Kind::ReduceScatter, [from, to], (count, ty), operation, communicator, stream)
}

extern "C" fn ncclAllGather(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    communicator: usize,
    stream: usize,
) -> Status {
    join(Kind::AllGather, (Some(from), Some(to)), (count, ty), None, communicator, stream)
}

extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    ty: u32,
    root: i32,
    communicator: usize,
    stream: usize,
) -> Status {
    join(Kind::Broadcast(root as usize), (Some(from), Some(to)), (count, ty), None, communicator, stream)
}

extern "C" fn ncclSend(
    from: u64,
    count: usize,
    ty: u32,
    peer: i32,
    communicator: usize,
    stream: usize,
) -> Status {
    join(Kind::Broadcast(0), (Some(from), None), (count, ty), Some(peer as usize), communicator, stream)
}

extern "C" fn ncclRecv(
    to: u64,
    count: usize,
    ty: u32,
    peer: i32,
    communicator: usize,
    stream: usize,
) -> Status {
    join(Kind::Broadcast(0), (None, Some(to)), (count, ty), Some(peer as usize), communicator, stream)
}
