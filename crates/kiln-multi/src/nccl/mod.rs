//! Copies and collectives among CUDA devices, through CubeCL's NCCL.
//!
//! **Unproven:** only a simulation has run this. A group takes it only once a [`trial`] has given the right values.

pub(crate) mod trial;

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use cubecl_runtime::{
    client::{ClientGroup, MemberBuffers},
    server::ReduceOperation,
};
use kiln::{
    Context, Error, Result, Session, Tensor,
    cubecl::{client::Client, future::block_on, server::Handle},
};
use kiln_launch::catch_panic;

use crate::{copy::duplicate, lock};

/// Set by a failed call, which may leave a send that would meet a later receive.
static BROKEN: AtomicBool = AtomicBool::new(false);

/// NCCL pairs the calls of devices by their order, so there is one copy or collective at a time.
fn turn() -> Result<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    let check = || if BROKEN.load(Relaxed) { Err(failed("an earlier call has failed")) } else { Ok(()) };
    // A call that hangs keeps the turn.
    let turn = check().map(|()| lock(&TURN))?;
    check().map(|()| turn)
}

/// Whether two contexts are on different devices, with a direct link between them.
pub(crate) fn joins(a: &Context, b: &Context) -> bool {
    let (a, b) = (a.client(), b.client());
    let (first, second) = (a.service_id(), b.service_id());
    a.has_device_transport()
        && first.service == second.service
        && first.device != second.device
        && !BROKEN.load(Relaxed)
}

/// A row-major copy of `tensor` on `to`.
pub(crate) fn copy(tensor: &Tensor, to: &Session) -> Result<Tensor> {
    // A receive that cannot allocate would leave its send waiting.
    to.empty(tensor.shape(), tensor.dtype())?;
    let (sent, client) = (finished_copy(tensor)?, to.client());
    let (handle, _turn) = (sent.export()?, turn()?);
    // A receive does not wait for the kernels that last used its memory.
    to.sync()?;
    let received = breaking(|| {
        let received = sent.context().client().to_client(handle, &client);
        wait(&client, &received).map(|()| received)
    })?;
    to.import(&received, sent.dtype(), sent.layout())
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast(usize),
}

impl Collective {
    /// The source and the target of `rank` among so many `ranks`. This is all that can fail on one rank alone.
    pub fn buffers(
        self,
        session: &Session,
        input: &Tensor,
        rank: usize,
        ranks: usize,
    ) -> Result<[Tensor; 2]> {
        let empty = |shape: &[usize]| {
            let target = session.empty(shape, input.dtype())?;
            target.export().and_then(|_| session.sync()).map(|()| target)
        };
        let (in_place, mut shape) = (|both: Tensor| [both.clone(), both], input.shape().to_vec());
        match self {
            Self::Broadcast(root) if root != rank => return empty(&shape).map(in_place),
            Self::AllReduce | Self::Broadcast(_) => return finished_copy(input).map(in_place),
            Self::ReduceScatter => shape[0] /= ranks,
            Self::AllGather => shape[0] *= ranks,
        }
        Ok([finished_copy(input)?, empty(&shape)?])
    }
}

/// Devices that run collectives together.
pub(crate) struct Clique(ClientGroup);

impl Clique {
    /// That of `sessions`, if they are several, all joined, and in the order of their devices.
    pub fn of(sessions: &[Session]) -> Option<Self> {
        let group = ClientGroup::new(sessions.iter().map(Session::client).collect()).ok();
        group.filter(|_| sessions.len() > 1 && !BROKEN.load(Relaxed)).map(Self)
    }

    /// Runs `collective` on the [buffers](Collective::buffers) of all ranks, and waits for it.
    pub fn run(&self, collective: Collective, buffers: &[[Tensor; 2]]) -> Result<()> {
        let (first, group) = (&buffers[0][0], &self.0);
        if first.numel() == 0 {
            return Ok(());
        }
        // Padding would shift the ranks' chunks.
        let exact = |tensor: &Tensor| {
            tensor
                .export()
                .map(|whole| whole.clone().offset_end(whole.size_in_used() - tensor.bytes() as u64))
        };
        let member =
            |[source, target]: &[Tensor; 2]| Ok(MemberBuffers { src: exact(source)?, dst: exact(target)? });
        let members = buffers.iter().map(member).collect::<Result<Vec<_>>>()?;
        let targets: Vec<_> = members.iter().map(|member| member.dst.clone()).collect();
        let (elem, _turn) = (first.context().device().storage_type(first.dtype())?, turn()?);
        breaking(|| {
            match collective {
                Collective::AllReduce => group.all_reduce(members, elem, ReduceOperation::Sum),
                Collective::ReduceScatter => group.reduce_scatter(members, elem, ReduceOperation::Sum),
                Collective::AllGather => group.all_gather(members),
                Collective::Broadcast(root) => group.broadcast(targets[root].clone(), targets.clone()),
            }
            group.clients().iter().zip(&targets).try_for_each(|(client, target)| wait(client, target))
        })
    }
}

/// A copy that fills its buffer, which is what CubeCL sends.
fn finished_copy(tensor: &Tensor) -> Result<Tensor> {
    duplicate(tensor, tensor.dtype()).and_then(|copy| copy.wait().map(|()| copy))
}

/// Waits until `handle` is written. It does so on the device's thread, where it invalidates no capture.
fn wait(client: &Client, handle: &Handle) -> Result<()> {
    client
        .exclusive(|| block_on(client.sync()))
        .flatten()
        .and_then(|()| client.check([handle]))
        .map_err(failed)
}

/// Makes a call whose failure ends the use of NCCL.
fn breaking<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(call).map_err(failed).flatten().inspect_err(|_| BROKEN.store(true, Relaxed))
}

fn failed(reason: impl ToString) -> Error {
    Error::Device { op: "nccl", reason: reason.to_string() }
}
