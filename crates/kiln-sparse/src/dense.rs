//! The dense operands of sparse operators.

use kiln_array::{Cast, Map};
use kiln_launch::{Check, Error, Launch, Result, Tensor, broadcast_shapes};

/// A dense operand of shape `[len]` as `[len, 1]`, and any of shape `[.., len, n]` as it is.
pub(crate) fn as_matrices(check: Check, argument: &str, x: &Tensor, len: usize) -> Result<Tensor> {
    check.shape(x.shape().get(x.rank().saturating_sub(2)) == Some(&len), || {
        format!("`{argument}` has shape {:?}, but the matrix needs [{len}] or [{len}, n]", x.shape())
    })?;
    if x.rank() == 1 { x.reshape([len, 1]) } else { Ok(x.clone()) }
}

/// The batch that two operands broadcast to. Each comes with its name, and the number of its own dimensions.
pub(crate) fn batch(check: Check, operands: [(&str, &Tensor, usize); 2]) -> Result<Vec<usize>> {
    let [(a, left), (b, right)] = operands.map(|(name, x, own)| (name, &x.shape()[..x.rank() - own]));
    let reason = || format!("the batches {left:?} of `{a}` and {right:?} of `{b}` do not broadcast");
    broadcast_shapes(left, right).ok_or_else(|| Error::Shape { op: check.0, reason: reason() })
}

/// `x`, whose last `own` dimensions stay, for each matrix of `batch`.
pub(crate) fn batched(x: &Tensor, own: usize, batch: &[usize]) -> Result<Tensor> {
    x.broadcast_to([batch, &x.shape()[x.rank() - own..]].concat())
}

/// `x`, or a copy if the elements of its rows lie apart. Rows are read many times, in no order.
pub(crate) fn with_whole_rows(launch: &mut Launch, x: &Tensor) -> Result<Tensor> {
    if x.layout().strides()[x.rank() - 1] > 1 { Cast::dense(launch, x, x.dtype()) } else { Ok(x.clone()) }
}

pub(crate) fn clear(launch: &mut Launch, out: &Tensor) -> Result<()> {
    launch.run(&Map::like(0, out), &[out]).map(drop)
}

/// Has `fill` compute `out` in place, in a row-major tensor of its arithmetic type.
pub(crate) fn through_workspace(
    launch: &mut Launch,
    out: &Tensor,
    fill: impl FnOnce(&mut Launch, &Tensor) -> Result<()>,
) -> Result<()> {
    let arithmetic = out.dtype().arithmetic();
    if out.dtype() == arithmetic && out.layout().is_contiguous() {
        return fill(launch, out);
    }
    let work = launch.temporary(out.shape(), arithmetic)?;
    fill(launch, &work)?;
    Cast::store(launch, &work, out)
}
