//! The gradients of the scatters.

use kiln_launch::{Check, DType, Layout, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, Wanted, only};

use super::{Scatter, Update};
use crate::{Cast, Gather, IndexSelect, Map, gather::targets};

/// The gradients `grad_x` and `grad_source` of a [`Scatter`] or a [`ScatterAdd`](super::ScatterAdd) of floats. As in
/// PyTorch, each of a repeated index gets its place's gradient, even if a later one replaces it.
#[derive(Clone, Debug)]
pub struct ScatterBackward {
    update: Update,
    grad: Tensor,
    pub(super) wanted: Wanted,
}

impl ScatterBackward {
    pub(super) fn new(update: Update, grad: &Tensor) -> Self {
        Self { update: Update { op: Self::NAME, ..update }, grad: grad.clone(), wanted: Wanted::default() }
    }

    only!();
}

impl Op for ScatterBackward {
    const NAME: &str = "scatter_backward";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("index", &self.update.index), ("grad", &self.grad)]
    }

    fn problem(&self) -> Result<Summary> {
        let (check, Update { x, source, .. }) = (Check(Self::NAME), &self.update);
        check.dtype("x", x, &[DType::FLOATS, &[DType::F64]].concat())?;
        check.like("grad", &self.grad, self.update.problem()?.output())?;
        self.wanted.summary(
            check,
            [("grad_x", Some(Output::like(x)), 0), ("grad_source", Some(Output::like(source)), 0)],
        )
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let (update @ &Update { dim, by_slices, adds, .. }, grad) = (&self.update, &self.grad);
        match launch.output("grad_x") {
            Some(out) if adds => Cast::store(launch, grad, &out)?,
            Some(out) => {
                let zero = launch.run(&Map::new(0.0).dtype(grad.dtype()), &[])?;
                let source = zero.broadcast_to(update.source.shape())?;
                launch.run(&Scatter(Update { x: grad.clone(), source, ..update.clone() }), &[&out])?;
            }
            None => {}
        }
        let Some(out) = launch.output("grad_source") else { return Ok(()) };
        if by_slices {
            return launch.run(&IndexSelect::new(grad, dim, &update.index), &[&out]).map(drop);
        }
        if out.shape() != update.index.shape() {
            launch.run(&Map::like(0.0, &out), &[&out])?;
        }
        let used = out.as_strided(update.index.shape(), out.layout().strides(), out.layout().offset())?;
        launch.run(&Gather::new(grad, dim, &update.index), &[&used]).map(drop)
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let update = self.update.in_lines()?;
        let ((dim, index, _), Update { x, source, adds, .. }) = (update.operands()?, &update);
        let grad = self.grad.to_f64()?;
        let (mut grad_x, mut grad_source) = (grad.clone(), vec![0.0; source.numel()]);
        let used = Layout::new(index.shape(), Layout::contiguous(source.shape())?.strides(), 0)?;
        for (target, own) in targets(x, dim, &index)?.into_iter().zip(used.positions()) {
            grad_source[own] = grad[target];
            grad_x[target] = if *adds { grad[target] } else { 0.0 };
        }
        Ok(self.wanted.keep([("grad_x", grad_x), ("grad_source", grad_source)]))
    }
}
