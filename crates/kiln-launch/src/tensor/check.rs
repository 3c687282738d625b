//! The checks of tensor arguments.

use super::{Output, Tensor, broadcast_shapes};
use crate::{Check, DType, Error, Result};

impl Check {
    /// Requires `tensor` to have exactly `shape`.
    pub fn has_shape(self, argument: &str, tensor: &Tensor, shape: &[usize]) -> Result<()> {
        self.shape(tensor.shape() == shape, || {
            format!("`{argument}` has shape {:?}, but must have {shape:?}", tensor.shape())
        })
    }

    /// Requires `tensor` to broadcast to `shape`, and gives that view.
    pub fn broadcast(self, argument: &str, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
        self.shape(broadcast_shapes(tensor.shape(), shape).is_some_and(|both| both == shape), || {
            format!("`{argument}` has shape {:?}, which does not broadcast to {shape:?}", tensor.shape())
        })?;
        tensor.broadcast_to(shape)
    }

    /// Requires `tensor` to have the dimensions `names`, and gives their lengths.
    pub fn dims<const RANK: usize>(
        self,
        argument: &str,
        tensor: &Tensor,
        names: [&str; RANK],
    ) -> Result<[usize; RANK]> {
        tensor.shape().try_into().map_err(|_| {
            let (shape, names) = (tensor.shape(), names.join(", "));
            let reason = format!("`{argument}` has shape {shape:?}, but must be [{names}]");
            Error::Shape { op: self.0, reason }
        })
    }

    /// Requires `tensor` to have one of the types `allowed`.
    pub fn dtype(self, argument: &'static str, tensor: &Tensor, allowed: &[DType]) -> Result<()> {
        if allowed.contains(&tensor.dtype()) {
            return Ok(());
        }
        let expected = allowed.iter().map(DType::to_string).collect::<Vec<_>>().join(" or ");
        Err(Error::DType { op: self.0, argument, found: tensor.dtype(), expected })
    }

    /// Requires `tensor` to hold floats of at most 32 bits.
    pub fn float(self, argument: &'static str, tensor: &Tensor) -> Result<()> {
        self.dtype(argument, tensor, DType::FLOATS)
    }

    /// Requires `tensor` to have the shape and type of `other`.
    pub fn like(self, argument: &'static str, tensor: &Tensor, other: &Output) -> Result<()> {
        self.has_shape(argument, tensor, &other.shape)?;
        self.dtype(argument, tensor, &[other.dtype])
    }

    /// Requires `tensor` not to be read-only.
    pub(crate) fn writable(self, argument: &str, tensor: &Tensor) -> Result<()> {
        self.argument(!tensor.buffer.is_read_only(), || format!("`{argument}` is read-only; use a copy"))
    }

    /// Requires `tensor` to hold indices.
    pub fn index(self, argument: &'static str, tensor: &Tensor) -> Result<()> {
        self.dtype(argument, tensor, &[DType::I32, DType::I64, DType::U32])
    }
}
