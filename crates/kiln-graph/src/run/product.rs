//! Matmuls and convolutions, and the forms of their weights.

use kiln::{
    Result, Tensor,
    ops::{Expr, Linear, Matmul},
};

use super::{Owner, Run, layout::arranged};
use crate::node::{ConvOptions, Dims, Op, Value, is_narrow_float};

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
        let slot = self.slot(weight)?.clone();
        let (tensor, session) = (&slot.tensor, self.session);
        let order: Dims = (2..tensor.rank()).chain([1, 0]).collect();
        if options.transposed || tensor.permute(&order)?.layout().is_contiguous() {
            return Ok(slot.tensor);
        }
        let out = || arranged(session, tensor.shape(), tensor.dtype(), Some(&order));
        match &*slot.owner {
            Owner::Frozen(frozen) => frozen.filter(tensor, || self.copy(tensor, Some(&out()?), &[])),
            &Owner::Movable(number) if self.plan.graph.inputs[number] == weight => {
                let moved = self.copy(tensor, Some(&out()?), &[])?;
                self.moved.push((number, moved.clone()));
                self.slots[weight.0].iter_mut().for_each(|slot| slot.tensor = moved.clone());
                Ok(moved)
            }
            _ => Ok(slot.tensor),
        }
    }
}
