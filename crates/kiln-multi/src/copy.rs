//! Copies between devices.

use std::sync::Arc;

use kiln::{
    DType, Output, Result, Session, Tensor,
    ops::{Cast, Concat},
};
use kiln_launch::DeviceKind;

use crate::nccl;

/// How copies travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    Host,
    /// From device to device, where both have a way.
    Direct,
}

/// A tensor on its way to other devices.
#[derive(Clone)]
pub(crate) enum Parcel {
    Tensor(Tensor),
    Bytes(Arc<(Vec<u8>, Output)>),
}

impl Parcel {
    /// A tensor on the CPU is read at once. Later the reader would have to wait for all that is queued by then.
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(match tensor.context().device().kind {
            DeviceKind::Cpu(_) => Self::Bytes(Arc::new((
                download(tensor)?,
                Output::new(tensor.shape().to_vec(), tensor.dtype())?,
            ))),
            DeviceKind::Gpu(_) => Self::Tensor(tensor.clone()),
        })
    }

    /// A row-major copy on `to`.
    pub fn deliver(&self, to: &Session, route: Route) -> Result<Tensor> {
        match self {
            Self::Bytes(held) => to.tensor_from_bytes(held.0.clone(), &held.1.shape, held.1.dtype),
            Self::Tensor(tensor) if to.context().owns(tensor) => {
                tensor.wait().and_then(|()| to.cast(tensor, tensor.dtype()))
            }
            Self::Tensor(tensor) if route == Route::Direct && nccl::joins(tensor.context(), to.context()) => {
                nccl::copy(tensor, to)
            }
            Self::Tensor(tensor) => to.tensor_from_bytes(download(tensor)?, tensor.shape(), tensor.dtype()),
        }
    }
}

/// The elements of `tensor` in row-major order. A view is gathered on its device, so that only they travel.
pub(crate) fn download(tensor: &Tensor) -> Result<Vec<u8>> {
    dense(tensor, tensor.dtype())?.to_bytes()
}

/// `tensor` if it is row-major and of `dtype`, and else a copy that is.
pub(crate) fn dense(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    match tensor.layout().is_contiguous() && tensor.dtype() == dtype {
        true => Ok(tensor.clone()),
        false => duplicate(tensor, dtype),
    }
}

/// A row-major copy of `tensor` on its own device.
pub(crate) fn duplicate(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor.context().run(&Cast::new(tensor, dtype), None, None)
}

/// `parts` joined along `dim`, though a group has more devices than one [`Concat`] takes tensors.
pub(crate) fn joined(session: &Session, parts: &[Tensor], dim: isize) -> Result<Tensor> {
    const MOST: usize = 32;
    let join = |parts: &[Tensor]| session.run(&Concat::new(parts, dim));
    if parts.len() <= MOST {
        return join(parts);
    }
    join(&parts.chunks(MOST).map(join).collect::<Result<Vec<_>>>()?)
}

/// The type in which partial sums of `dtype` travel.
pub(crate) fn widened(dtype: DType) -> DType {
    if dtype.is_float() { dtype.arithmetic() } else { dtype }
}
