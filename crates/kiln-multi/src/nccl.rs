//! Copies and sums among CUDA devices, through CubeCL's NCCL.
//!
//! **Unproven:** no machine has run this. A group takes it only once [`works`] has seen it give the right values.

use std::sync::{
    Mutex, MutexGuard,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use cubecl_runtime::server::ReduceOperation;
use kiln::{
    Context, Error, Result, Session, Tensor,
    cubecl::{client::Client, future::block_on, ir::ElemType, server::Handle},
};
use kiln_launch::catch_panic;

use crate::{copy::duplicate, lock};

/// Set by a failed call, which may leave a send that would meet a later receive.
static BROKEN: AtomicBool = AtomicBool::new(false);

/// NCCL pairs the calls of devices by their order, so there is one copy or sum at a time.
pub(crate) fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

pub(crate) fn check_unbroken() -> Result<()> {
    if BROKEN.load(Relaxed) { Err(failed("an earlier call has failed")) } else { Ok(()) }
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

/// Whether there are several, and a direct link between any two.
pub(crate) fn joins_all(sessions: &[Session]) -> bool {
    sessions.len() > 1 && pairs(sessions).all(|[a, b]| joins(a.context(), b.context()))
}

fn pairs(sessions: &[Session]) -> impl Iterator<Item = [&Session; 2]> {
    sessions.iter().enumerate().flat_map(|(at, a)| sessions[at + 1..].iter().map(move |b| [a, b]))
}

/// Whether some of `sessions` are joined, and a trial gives the right values.
pub(crate) fn works(sessions: &[Session]) -> bool {
    let values: Vec<f32> = (0..1001u16).map(f32::from).collect();
    let upload = |session: &Session| session.tensor(&values, [values.len()]);
    let is = |got: Result<Tensor>, times: usize| {
        let want = values.iter().map(|value| value * times as f32);
        got.and_then(|got| got.to_vec::<f32>()).is_ok_and(|got| want.eq(got))
    };
    let sums = || {
        let parts = sessions.iter().map(|session| Buffer::of(&upload(session)?)).collect::<Result<Vec<_>>>();
        let _turn = turn();
        parts.is_ok_and(|parts| {
            std::thread::scope(|scope| {
                let start = |part: Buffer| scope.spawn(|| is(part.all_reduce(sessions), sessions.len()));
                parts
                    .into_iter()
                    .map(start)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .all(|rank| rank.join().unwrap_or(false))
            })
        })
    };
    let joined = pairs(sessions).find(|[a, b]| joins(a.context(), b.context()));
    joined.is_some_and(|[a, b]| is(upload(a).and_then(|sent| copy(&sent, b)), 1))
        && (!joins_all(sessions) || sums())
}

/// A row-major copy of `tensor` on `to`.
pub(crate) fn copy(tensor: &Tensor, to: &Session) -> Result<Tensor> {
    // A receive that cannot allocate would leave its send waiting.
    to.empty(tensor.shape(), tensor.dtype())?;
    let (Buffer { tensor: sent, handle, .. }, client, _turn) = (Buffer::of(tensor)?, to.client(), turn());
    check_unbroken()?;
    // A receive does not wait for the kernels that last used its memory.
    to.sync()?;
    let received = finished(&client, || sent.context().client().to_client(handle, &client))?;
    to.import(&received, sent.dtype(), sent.layout())
}

/// A finished copy that fills its buffer, which is what CubeCL sends.
pub(crate) struct Buffer {
    tensor: Tensor,
    handle: Handle,
    elem: ElemType,
}

impl Buffer {
    /// All that can fail on one rank alone.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let tensor = duplicate(tensor, tensor.dtype())?;
        tensor.wait()?;
        Ok(Self {
            handle: tensor.export()?,
            elem: tensor.context().device().storage_type(tensor.dtype())?,
            tensor,
        })
    }

    /// Its sum over `sessions`. Each must make this call on a thread of its own, while one has the [`turn`].
    pub fn all_reduce(self, sessions: &[Session]) -> Result<Tensor> {
        let (Self { tensor, handle, elem }, devices) =
            (self, sessions.iter().map(|session| session.client().service_id().device).collect());
        let client = tensor.context().client();
        finished(&client, || {
            client.clone().all_reduce(handle.clone(), handle.clone(), elem, devices, ReduceOperation::Sum);
            client.sync_collective();
            handle
        })?;
        Ok(tensor)
    }
}

/// Makes `call`, and waits until the buffer that it gives is written.
fn finished(client: &Client, call: impl FnOnce() -> Handle) -> Result<Handle> {
    let wait = |handle| {
        block_on(client.sync()).and_then(|()| client.check([&handle])).map(|()| handle).map_err(failed)
    };
    catch_panic(call).map_err(failed).and_then(wait).inspect_err(|_| BROKEN.store(true, Relaxed))
}

fn failed(reason: impl ToString) -> Error {
    Error::Device { op: "nccl", reason: reason.to_string() }
}
