//! Collectives among processes, which are MPI's own. A tensor on the CPU is reduced where it lies.

use std::{env, sync::Mutex};

use bytemuck::Pod;
use kiln::{DType, Error, Result, Session, Tensor};
use kiln_launch::{Check, HostBytes};
use mpi::{
    Threading,
    collective::SystemOperation,
    environment::Universe,
    topology::{Communicator as _, SimpleCommunicator},
    traits::{CommunicatorCollectives, Equivalence, Root},
};

use super::{
    Communicator, Link,
    header::{Call, Header, agree},
};

/// The size of a header on its way. Any description fits; a long cause is cut.
const HEADER_BYTES: usize = 256;

/// The most bytes in one call of an all-reduce or a broadcast. The copy that MPI sums from stays in the cache.
const PIECE_BYTES: usize = 1 << 20;

/// The most bytes of a tensor that all-gather gives or reduce-scatter takes, since MPI counts in `i32`.
const MAX_BYTES: usize = i32::MAX as usize;

impl Communicator {
    /// Whether `mpirun` or its like started this process.
    pub fn is_under_mpi() -> bool {
        ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"].iter().any(|name| env::var_os(name).is_some())
    }

    /// Starts MPI, and gives this process's rank among all. It can be called once. Drop the result on this thread: that
    /// waits for the other ranks, and ends MPI. If a process dies instead, `mpirun` ends the others.
    pub fn mpi(session: &Session) -> Result<Self> {
        let refuse = |reason: &str| Error::Ranks { op: "mpi", reason: reason.into() };
        let (universe, threading) = mpi::initialize_with_threading(Threading::Serialized)
            .ok_or_else(|| refuse("MPI has been started in this process before"))?;
        let (rank, size) = (universe.world().rank() as usize, universe.world().size() as usize);
        let link = Processes { universe, session: session.clone(), size, parting: None };
        if threading < Threading::Serialized {
            return Err(refuse("this MPI cannot be called from several threads in turn"));
        }
        Ok(Self { session: session.clone(), rank, size, link: Mutex::new(Box::new(link)) })
    }
}

struct Processes {
    universe: Universe,
    session: Session,
    size: usize,
    /// The headers among which one left. No rank calls MPI after those.
    parting: Option<Vec<Header>>,
}

/// A tensor's elements on the host.
enum Held<'a> {
    InPlace(HostBytes<'a>),
    /// In words, which align any type.
    Copied(Vec<u64>, usize),
}

impl<'a> Held<'a> {
    fn of(tensor: &'a Tensor) -> Result<Self> {
        match HostBytes::of(tensor)? {
            Some(bytes) => Ok(Self::InPlace(bytes)),
            None => Ok(Self::Copied(bytemuck::pod_collect_to_vec(&tensor.to_bytes()?), tensor.bytes())),
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::InPlace(bytes) => bytes,
            Self::Copied(words, len) => &mut bytemuck::cast_slice_mut(words)[..*len],
        }
    }
}

impl Processes {
    fn headers(&mut self, own: &Header) -> Vec<Header> {
        if let Some(parting) = &self.parting {
            return parting.clone();
        }
        let (kind, text) = match own {
            Header::Ready(text) => (0, &text[..]),
            Header::Failed(text) => (1, &text[..]),
            Header::Left => (2, ""),
        };
        let (mut sent, mut all) = ([&[kind], text.as_bytes()].concat(), vec![0u8; HEADER_BYTES * self.size]);
        sent.resize(HEADER_BYTES, 0);
        self.universe.world().all_gather_into(&sent[..], &mut all[..]);
        let header = |bytes: &[u8]| match (
            bytes[0],
            String::from_utf8_lossy(&bytes[1..]).trim_end_matches('\0').into(),
        ) {
            (0, text) => Header::Ready(text),
            (1, text) => Header::Failed(text),
            _ => Header::Left,
        };
        let headers: Vec<_> = all.chunks(HEADER_BYTES).map(header).collect();
        self.parting = headers.contains(&Header::Left).then(|| headers.clone());
        headers
    }
}

impl Link for Processes {
    fn exchange(&mut self, call: Call, description: String, input: Result<Tensor>) -> Result<Tensor> {
        let held = input.as_ref().map_err(Error::clone).and_then(|input| {
            let whole = match call {
                Call::AllGather => input.bytes().saturating_mul(self.size),
                Call::ReduceScatter(_) => input.bytes(),
                _ => 0,
            };
            Check(call.name()).limit(whole, MAX_BYTES, || format!("a tensor of {whole} bytes"))?;
            Ok((input, Held::of(input)?))
        });
        let headers = self.headers(&Header::of(&description, &held));
        let ((input, mut held), world) = (held?, self.universe.world());
        agree(call, &headers)?;

        let (bytes, dtype, mut shape) = (held.bytes(), input.dtype(), input.shape().to_vec());
        let new = match call {
            // The address of an empty slice is Open MPI's mark for a call in place.
            _ if bytes.is_empty() => Some(Vec::new()),
            Call::AllGather => {
                let mut all = vec![0; bytes.len() * self.size];
                world.all_gather_into(&*bytes, &mut all[..]);
                Some(all)
            }
            Call::Broadcast(root) => {
                bytes
                    .chunks_mut(PIECE_BYTES)
                    .for_each(|piece| world.process_at_rank(root as i32).broadcast_into(piece));
                None
            }
            _ => match dtype {
                DType::F64 => sum::<f64>(&world, call, bytes),
                DType::I32 => sum::<i32>(&world, call, bytes),
                DType::I64 => sum::<i64>(&world, call, bytes),
                _ => sum::<f32>(&world, call, bytes),
            },
        };
        match call {
            Call::AllGather => shape[0] = shape[0].saturating_mul(self.size),
            Call::ReduceScatter(_) => shape[0] /= self.size,
            _ => {}
        }
        let new = new.or_else(|| matches!(held, Held::Copied(..)).then(|| held.bytes().to_vec()));
        drop(held);
        new.map_or_else(|| Ok(input.clone()), |bytes| self.session.tensor_from_bytes(bytes, shape, dtype))
    }
}

/// Gives this rank's part of a reduce-scatter, or else sums in place.
fn sum<T: Pod + Equivalence>(world: &SimpleCommunicator, call: Call, bytes: &mut [u8]) -> Option<Vec<u8>> {
    let values: &mut [T] = bytemuck::cast_slice_mut(bytes);
    if let Call::ReduceScatter(_) = call {
        let mut own = vec![T::zeroed(); values.len() / world.size() as usize];
        world.reduce_scatter_block_into(&*values, &mut own[..], SystemOperation::sum());
        return Some(bytemuck::cast_slice(&own).to_vec());
    }
    let mut sent = Vec::new();
    for piece in values.chunks_mut(PIECE_BYTES / size_of::<T>()) {
        piece.clone_into(&mut sent);
        world.all_reduce_into(&sent[..], piece, SystemOperation::sum());
    }
    None
}

impl Drop for Processes {
    /// A rank that is in a collective gets this header, and so does not wait for good.
    fn drop(&mut self) {
        self.headers(&Header::Left);
    }
}
