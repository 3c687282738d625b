//! What the gradients need to know of each query's softmax, as `f32` of [batch, heads, 3, queries].

use kiln_array::{Expr, Map, Reduce, Reduction};
use kiln_launch::{DType, Launch, Result, Tensor};

use super::Call;
use crate::attention::denominator::MAX_SINK_GAP;

/// The rows: a weight is `exp(score - max) * inverse`, and `mean` is the weights' mean gradient, before dropout's boost.
pub(super) const MAX: usize = 0;
pub(super) const INVERSE: usize = 1;
pub(super) const MEAN: usize = 2;

fn rows(statistics: &Tensor) -> Result<[Tensor; 3]> {
    let [max, inverse, mean] = [MAX, INVERSE, MEAN].map(|row| statistics.select(2, row as isize));
    Ok([max?, inverse?, mean?])
}

impl Call<'_> {
    /// Room for them. They are in it already if the forward results are saved.
    pub(super) fn statistics(&self, launch: &mut Launch) -> Result<Tensor> {
        let [batch, heads, queries, _] = self.problem.scores();
        let statistics = launch.temporary(&[batch, heads, 3, queries], DType::F32)?;
        let fill =
            |launch: &mut Launch, out: &Tensor, value: Expr| launch.run(&Map::like(value, out), &[out]);
        if let Some([out, lse]) = &self.saved {
            let [max, inverse, mean] = rows(&statistics)?;
            fill(launch, &max, Expr::from(lse).eq(f64::NEG_INFINITY).select(0.0, lse))?;
            fill(launch, &inverse, 1.0.into())?;
            let terms = Expr::from(&self.grad) * out * self.problem.options.boost().recip();
            launch.run(&Reduce::new(Reduction::Sum, terms, [3]).dtype(DType::F32), &[&mean])?;
        } else if self.problem.has_sinks {
            // No kernel may come by a query that sees no key.
            fill(launch, &statistics, 0.0.into())?;
        }
        Ok(statistics)
    }

    /// Queues the gradient of the sinks, if it is wanted.
    pub(super) fn sink_gradient(&self, launch: &mut Launch, statistics: &Tensor) -> Result<()> {
        let (Some(sinks), Some(out)) = (&self.forward.sinks, launch.output("grad_sinks")) else {
            return Ok(());
        };
        let [max, inverse, mean] = rows(statistics)?;
        let weight = (Expr::from(sinks.unsqueeze(1)?) - max).minimum(MAX_SINK_GAP).exp() * inverse;
        let terms = weight * mean * -self.problem.options.boost();
        launch.run(&Reduce::new(Reduction::Sum, terms, [0, 2]).dtype(out.dtype()), &[&out]).map(drop)
    }
}
