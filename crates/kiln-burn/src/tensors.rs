//! Burn's tensors as kiln's, and back, on the same buffers.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

use burn::{
    backend::{DispatchDevice, StreamId},
    tensor::{BoolStore, DType as Theirs, Device},
};
use burn_cubecl::{CubeDevice, tensor::CubeTensor};
use kiln::{
    DType, Error, Layout, Result, Session, Tensor,
    cubecl::{server::Handle, zspace::metadata::Metadata},
};

use crate::layer::Layer;

/// The most sessions that are kept. Burn has a stream for each thread, and threads come and go.
const SESSIONS: usize = 64;

pub(crate) const TILED: &str = "it is stored in tiles, which no strides describe";

const TYPES: [(DType, Theirs); 12] = [
    (DType::U8, Theirs::U8),
    (DType::U32, Theirs::U32),
    (DType::F32, Theirs::F32),
    (DType::F16, Theirs::F16),
    (DType::BF16, Theirs::BF16),
    (DType::F64, Theirs::F64),
    (DType::I32, Theirs::I32),
    (DType::I64, Theirs::I64),
    (DType::I8, Theirs::I8),
    (DType::Bool, Theirs::Bool(BoolStore::Native)),
    (DType::Bool, Theirs::Bool(BoolStore::U8)),
    (DType::Bool, Theirs::Bool(BoolStore::U32)),
];

/// The session that this crate's functions use for `device` on this thread, for its tuner and its counters.
pub fn session(device: &Device) -> Result<Session> {
    session_on(&cube_device(device)?)
}

pub(crate) fn cube_device(device: &Device) -> Result<CubeDevice> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Ok(device.clone()),
        other => Err(Error::Backend {
            backend: format!("{other:?}"),
            reason: "kiln needs one of Burn's CubeCL devices, such as `Device::cpu()`".into(),
        }),
    }
}

pub(crate) fn session_on(device: &CubeDevice) -> Result<Session> {
    static OPEN: Mutex<VecDeque<(CubeDevice, StreamId, Session)>> = Mutex::new(VecDeque::new());
    let (mut open, stream) = (OPEN.lock().unwrap_or_else(PoisonError::into_inner), StreamId::current());
    let known = open.iter().position(|known| known.0 == *device && known.1 == stream);
    let session = match known.and_then(|at| open.remove(at)) {
        Some((.., session)) => session,
        None => Session::from_client(&device.client())?,
    };
    open.truncate(SESSIONS - 1);
    open.push_front((device.clone(), stream, session.clone()));
    Ok(session)
}

/// [`Layer::run`], on Burn's tensors.
pub(crate) fn run(layer: Layer, inputs: &[CubeTensor], grad: Option<&CubeTensor>) -> Result<Vec<CubeTensor>> {
    let (device, work) = (&inputs[0].device, |session: &Session| run_in(session, &layer, inputs, grad));
    layer.home().map_or_else(|| work(&session_on(device)?), |home| home.visit(device, work))
}

fn run_in(
    session: &Session,
    layer: &Layer,
    inputs: &[CubeTensor],
    grad: Option<&CubeTensor>,
) -> Result<Vec<CubeTensor>> {
    let (op, names, _) = layer.signature();
    let import = |(tensor, name): (&CubeTensor, &&str)| {
        import(session, tensor).map_err(|error| Error::Argument { op, reason: format!("`{name}`: {error}") })
    };
    let ours = inputs.iter().zip(names).map(import).collect::<Result<Vec<_>>>()?;
    let grad = grad.map(|grad| import((grad, &"grad"))).transpose()?;
    layer.run(session, &ours, grad.as_ref())?.iter().map(|result| export(result, &inputs[0])).collect()
}

pub(crate) fn dtype(theirs: Theirs) -> Result<DType> {
    let known = TYPES.iter().find(|known| known.1 == theirs);
    known.map(|known| known.0).ok_or_else(|| Error::UnknownDType { name: theirs.name().into() })
}

pub(crate) fn import(session: &Session, tensor: &CubeTensor) -> Result<Tensor> {
    if tensor.meta.is_tiled() {
        return Err(Error::Shape { op: "import", reason: TILED.into() });
    }
    view(session, &tensor.handle, tensor.dtype, tensor.meta.shape(), tensor.meta.strides())
}

pub(crate) fn view(
    session: &Session,
    handle: &Handle,
    theirs: Theirs,
    shape: &[usize],
    strides: &[usize],
) -> Result<Tensor> {
    // A bool in a word is read from its first byte.
    let dtype = dtype(theirs)?;
    let strides: Vec<_> = strides.iter().map(|stride| stride * (theirs.size() / dtype.size())).collect();
    session.import(handle, dtype, &Layout::new(shape, &strides, 0)?)
}

/// Those of `tensor`, for Burn. kiln gives a length of 1 no stride, which Burn would take for a broadcast.
pub(crate) fn strides(tensor: &Tensor) -> Vec<usize> {
    let (mut strides, mut extent) = (tensor.layout().strides().to_vec(), 1);
    for (stride, &len) in strides.iter_mut().zip(tensor.shape()).rev() {
        *stride = if len == 1 || tensor.numel() == 0 { extent } else { *stride };
        extent = extent.max(*stride * len);
    }
    strides
}

/// `tensor`, which starts where its buffer does, on the device of `neighbour`.
fn export(tensor: &Tensor, neighbour: &CubeTensor) -> Result<CubeTensor> {
    let known = TYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
    let &(_, dtype) = known.ok_or_else(|| Error::UnknownDType { name: tensor.dtype().to_string() })?;
    let metadata = Metadata::new(tensor.shape().to_vec(), strides(tensor));
    Ok(CubeTensor::new(neighbour.client.clone(), tensor.export()?, metadata, neighbour.device.clone(), dtype))
}
