//! A tensor that is yet to be made.

use super::{Layout, Tensor};
use crate::{DType, Result};

/// The shape and type of an operator's result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// The length of each dimension.
    pub shape: Vec<usize>,
    /// The type of the elements.
    pub dtype: DType,
}

impl Output {
    /// A result of this shape and type, if a tensor can be that large.
    pub fn new(shape: Vec<usize>, dtype: DType) -> Result<Self> {
        Layout::contiguous(&shape)?;
        Ok(Self { shape, dtype })
    }

    /// A result with the shape and type of `tensor`.
    pub fn like(tensor: &Tensor) -> Self {
        Self { shape: tensor.shape().to_vec(), dtype: tensor.dtype() }
    }

    /// One row of `tensor`: its last dimension, and its type.
    pub fn row_of(tensor: &Tensor) -> Self {
        Self { shape: vec![tensor.shape().last().copied().unwrap_or(1)], dtype: tensor.dtype() }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the elements, in bytes.
    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }
}
