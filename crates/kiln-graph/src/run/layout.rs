//! The order of a tensor's dimensions in memory.

use std::cmp::Reverse;

use kiln::{DType, Result, Session, Tensor};

use crate::node::{Dims, Slice, inverse};

/// The dimensions of `tensor` from the outermost to the innermost, unless that is row-major. Those that it does not step
/// along keep their places.
pub(super) fn memory_order(tensor: &Tensor) -> Option<Dims> {
    let strides = tensor.layout().strides();
    let places = || (0..strides.len()).filter(|&dim| strides[dim] != 0);
    if places().is_sorted_by_key(|dim| Reverse(strides[dim])) {
        return None;
    }
    let (mut order, mut sorted): (Dims, Dims) = ((0..strides.len()).collect(), places().collect());
    sorted.sort_by_key(|&dim| Reverse(strides[dim]));
    places().zip(sorted).for_each(|(place, dim)| order[place] = dim);
    Some(order)
}

/// A tensor for a result, whose dimensions have `order` in memory.
pub(super) fn arranged(
    session: &Session,
    shape: &[usize],
    dtype: DType,
    order: Option<&[usize]>,
) -> Result<Tensor> {
    let Some(order) = order else { return session.unallocated(shape, dtype) };
    session
        .unallocated(&order.iter().map(|&dim| shape[dim]).collect::<Dims>(), dtype)?
        .permute(inverse(order))
}

pub(super) fn sliced(tensor: &Tensor, slices: &[Slice]) -> Result<Tensor> {
    let (layout, shape): (_, Dims) = (tensor.layout(), slices.iter().map(|slice| slice.len).collect());
    let pairs = || slices.iter().zip(layout.strides());
    let strides: Dims = pairs().map(|(slice, stride)| slice.step.saturating_mul(*stride)).collect();
    let skipped = pairs().filter(|(slice, _)| slice.len > 0).map(|(slice, stride)| slice.start * stride);
    tensor.as_strided(shape, strides, layout.offset() + skipped.sum::<usize>())
}
