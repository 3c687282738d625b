//! Copies and sums among CUDA devices, through CubeCL's NCCL.
//!
//! **Unproven:** no machine has run this. A group takes it only once [`works`] has seen it give the right values.

use std::sync::Mutex;

use cubecl_runtime::server::ReduceOperation;
use kiln::{
    DType, Error, Result, Session, Tensor,
    cubecl::{client::Client, future::block_on, prelude::Scalar},
};
use kiln_launch::{Context, catch_panic};

use crate::{copy::duplicate, lock};

/// NCCL pairs sends with receives by their order, so there is one copy at a time.
static COPYING: Mutex<()> = Mutex::new(());

/// Whether two contexts are on different devices, with a way between them.
pub(crate) fn joins(a: &Context, b: &Context) -> bool {
    let (a, b) = (a.client(), b.client());
    let (first, second) = (a.service_id(), b.service_id());
    a.has_device_transport() && first.service == second.service && first.device != second.device
}

/// Whether there are several, and a way between any two.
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
        std::thread::scope(|scope| {
            let sum = |own| is(upload(own).and_then(|own| all_reduce(&own, sessions)), sessions.len());
            let ranks: Vec<_> = sessions.iter().map(|own| scope.spawn(move || sum(own))).collect();
            ranks.into_iter().all(|rank| rank.join().unwrap_or(false))
        })
    };
    let joined = pairs(sessions).find(|[a, b]| joins(a.context(), b.context()));
    joined.is_some_and(|[a, b]| is(upload(a).and_then(|sent| copy(&sent, b)), 1))
        && (!joins_all(sessions) || sums())
}

/// A row-major copy of `tensor` on `to`.
pub(crate) fn copy(tensor: &Tensor, to: &Session) -> Result<Tensor> {
    to.device().storage_type(tensor.dtype())?;
    let (sent, client) = (whole(tensor, tensor.dtype())?, to.client());
    let (handle, _turn) = (sent.export()?, lock(&COPYING));
    let received =
        finished(&client, || sent.context().client().to_client(handle, &client, u8::elem_type_native()))?;
    to.import(&received, sent.dtype(), sent.layout())
}

/// The sum of `tensor` over `sessions`, each of which must make this call on a thread of its own.
pub(crate) fn all_reduce(tensor: &Tensor, sessions: &[Session]) -> Result<Tensor> {
    let (sum, client) = (whole(tensor, tensor.dtype())?, tensor.context().client());
    let (handle, elem) = (sum.export()?, tensor.context().device().storage_type(sum.dtype())?);
    let devices = sessions.iter().map(|session| session.client().service_id().device).collect();
    finished(&client, || {
        client.clone().all_reduce(handle.clone(), handle.clone(), elem, devices, ReduceOperation::Sum);
        client.sync_collective();
    })?;
    client.check([&handle]).map_err(failed)?;
    Ok(sum)
}

/// A finished copy that fills its buffer, which is what CubeCL sends.
fn whole(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    duplicate(tensor, dtype).and_then(|copy| copy.wait().map(|()| copy))
}

/// Makes `call`, and waits for `client`.
fn finished<T>(client: &Client, call: impl FnOnce() -> T) -> Result<T> {
    let value = catch_panic(call).map_err(failed)?;
    block_on(client.sync()).map_err(failed).map(|()| value)
}

fn failed(reason: impl ToString) -> Error {
    Error::Device { op: "nccl", reason: reason.to_string() }
}
