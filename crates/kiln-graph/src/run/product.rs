//! Matmuls and convolutions, and the forms of their weights.

use kiln::{
    Result, Session, Tensor,
    ops::{Expr, Linear, Matmul},
};

use kiln_launch::Check;

use super::{Owner, Run, Slot, layout::arranged};
use crate::{
    Plan,
    node::{ConvOptions, Dims, Op, Value, is_narrow_float},
};

impl Run<'_> {
    /// Queues the matmul or convolution `value`, with an `epilogue`. The call stands for `nodes`.
    pub(super) fn product(
        &mut self,
        value: Value,
        epilogue: Option<Expr>,
        nodes: &[Value],
    ) -> Result<Tensor> {
        let node = &self.plan.graph[value];
        let (x, out) = (self.tensor(node.operands[0])?, self.preferred(value)?);
        if let Op::Conv(options) = &node.op {
            let conv = options.op(&x, &self.filter(node.operands[1], options)?);
            return self.queue(
                &epilogue.into_iter().fold(conv, |conv, then| conv.then(then)),
                out.as_ref(),
                nodes,
            );
        }
        let weight = self.slot(node.operands[1])?;
        if let Owner::Frozen(frozen) = &*weight.owner
            && let Some(&[inputs, outputs]) = weight.tensor.shape().last_chunk()
            && weight.tensor.numel() == inputs * outputs
            && x.rank() == node.rank()
            && is_narrow_float(node.dtype)
        {
            let linear =
                Linear::new(&x, frozen.matrix(&weight.tensor.reshape([inputs, outputs])?.transpose(0, 1)?)?);
            return self.queue(&epilogue.into_iter().fold(linear, Linear::then), out.as_ref(), nodes);
        }
        let matmul = Matmul::new(&x, &weight.tensor);
        self.queue(&epilogue.into_iter().fold(matmul, Matmul::then), out.as_ref(), nodes)
    }

    /// A convolution's `weight`, as [taps.., channels, outputs] in memory if a copy of it can be kept. Otherwise the
    /// operator makes that copy at each call.
    fn filter(&mut self, weight: Value, options: &ConvOptions) -> Result<Tensor> {
        let Slot { tensor, owner, .. } = self.slot(weight)?.clone();
        match (&*owner, better_filter(self.session, &tensor, options)?) {
            (Owner::Frozen(frozen), Some(out)) => {
                frozen.filter(&tensor, || self.copy(&tensor, Some(&out), &[]))
            }
            _ => Ok(tensor),
        }
    }
}

impl Plan {
    /// Moves `tensor`, for input number `input`, to the order in memory that its kernel reads, if it is a convolution's weight
    /// and has another. It gives the tensor that the caller must keep in its place, so nothing can grow stale.
    ///
    /// If `tensor` has no gaps and `may_overwrite` holds, that is in the same memory. Otherwise it is a copy.
    pub fn rearrange(&self, input: usize, tensor: &Tensor, may_overwrite: bool) -> Result<Option<Tensor>> {
        let (session, layout) = (&self.graph.session, tensor.layout());
        let user = self.graph.inputs.get(input).and_then(|&value| Some((value, self.roles[value.0].conv?)));
        let Some((value, Op::Conv(options))) = user.map(|(value, conv)| (value, &self.graph[conv].op)) else {
            return Ok(None);
        };
        Check("rearrange").has_shape("tensor", tensor, self.graph.shape(value))?;
        let Some(copy) = better_filter(session, tensor, options)? else { return Ok(None) };
        session.copy_into(tensor, &copy)?;
        if !(may_overwrite && layout.is_injective() && layout.span().len() == tensor.numel()) {
            return Ok(Some(copy));
        }
        // If the copy has failed, the weight must stay as it is.
        copy.wait()?;
        let moved = tensor.as_strided(tensor.shape(), copy.layout().strides(), layout.offset())?;
        session.copy_into(&copy, &moved).map(|()| Some(moved))
    }
}

/// A tensor like `weight` that is [taps.., channels, outputs] in memory, if its convolution would make such a copy.
fn better_filter(session: &Session, weight: &Tensor, options: &ConvOptions) -> Result<Option<Tensor>> {
    let order: Dims = (2..weight.rank()).chain([1, 0]).collect();
    let is_ready = options.transposed || weight.permute(&order)?.layout().is_contiguous();
    (!is_ready).then(|| arranged(session, weight.shape(), weight.dtype(), Some(&order))).transpose()
}
