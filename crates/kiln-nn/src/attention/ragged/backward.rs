//! The gradients of attention on packed sequences.

use kiln_launch::{Check, Cost, Device, Op, OpLaunch, Output, Plan, Result, Rounded, Tensor};

use super::{RaggedAttention, bounds, by_head, by_token, log_sum_exp};
use crate::attention::{
    Attention, AttentionBackward, Host,
    backward::{Call, Gradients, Method, NAMES, from_gradients, tiles},
    reference,
};

/// The gradients `grad_q`, `grad_k` and `grad_v` of a [`RaggedAttention`], and `grad_sinks` if it has those.
///
/// No scores are in memory: it needs 12 bytes for each query, and at most a copy of `v`. The rounding is that of [`AttentionBackward`]. Padding gets zeros.
#[derive(Clone, Debug)]
pub struct RaggedAttentionBackward {
    /// It has the tensors as they were given.
    pub(super) backward: AttentionBackward,
    pub(super) offsets: [Tensor; 2],
}

impl RaggedAttention {
    /// Its gradients, given `grad` for its result.
    pub fn backward(self, grad: &Tensor) -> RaggedAttentionBackward {
        RaggedAttentionBackward { backward: self.attention.backward(grad), offsets: self.offsets }
    }
}

impl RaggedAttentionBackward {
    /// As [`AttentionBackward::only`].
    pub fn only(self, results: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self { backward: self.backward.only(results), ..self }
    }

    /// As [`AttentionBackward::saved`].
    pub fn saved(self, out: &Tensor, lse: &Tensor) -> Self {
        Self { backward: self.backward.saved(out, lse), ..self }
    }

    fn forward(&self) -> RaggedAttention {
        RaggedAttention { attention: self.backward.forward.clone(), offsets: self.offsets.clone() }
    }

    fn saved_by_head(&self) -> Result<Option<[Tensor; 2]>> {
        self.backward.saved.as_ref().map(|[out, lse]| Ok([by_head(out)?, lse.unsqueeze(0)?])).transpose()
    }

    /// The wanted among the values that `make` gives for `grad`.
    fn on_host(
        &self,
        problem: &Gradients,
        make: impl Fn(&Host, &[f64]) -> reference::Gradients,
    ) -> Result<Vec<f64>> {
        let (mut host, Attention { q, k, v, .. }) =
            (self.forward().host(&problem.forward)?, &self.backward.forward);
        host.save(&self.saved_by_head()?)?;
        let mut all = make(&host, &by_head(&self.backward.grad)?.to_f64()?);
        all.qkv.iter_mut().zip([q, k, v]).for_each(|(values, like)| *values = by_token(values, like.shape()));
        Ok(self.backward.select(&problem.forward, all))
    }
}

impl Op for RaggedAttentionBackward {
    const NAME: &str = "ragged_attention_backward";
    from_gradients!();

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.backward.inputs().into_iter().chain(bounds::NAMES.into_iter().zip(&self.offsets)).collect()
    }

    fn problem(&self) -> Result<Gradients> {
        let problem = self.forward().problem()?;
        let results = [RaggedAttention::output(&problem), log_sum_exp(&problem)];
        self.backward.check(Check(Self::NAME), problem, results)
    }

    fn plans(Gradients { forward, .. }: &Gradients, device: &Device) -> Vec<Plan<Method>> {
        let method = tiles::mma_sizes(forward, device)
            .map_or(Method::Tiles(tiles::fma_sizes(forward, device)), Method::Mma);
        vec![Plan::of_steps(method, device)]
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Gradients,
        &method: &Method,
        _: &Tensor,
    ) -> Result<()> {
        let (problem, grad, saved) = (&problem.forward, by_head(&self.backward.grad)?, self.saved_by_head()?);
        let forward = &self.forward().resolve(launch, problem)?;
        let [q, k, v] = NAMES.map(|name| launch.output(name).as_ref().map(by_head).transpose());
        Call { forward, problem, grad, saved, outs: [q?, k?, v?] }.queue(launch, method, &[])
    }

    fn reference(&self, problem: &Gradients) -> Result<Vec<f64>> {
        self.on_host(problem, |host, grad| host.backward(grad))
    }

    fn rounded_reference(&self, problem: &Gradients, method: &Method) -> Result<Option<Rounded>> {
        let rounded = || {
            Ok(Rounded {
                values: self.reference(problem)?,
                bounds: self.on_host(problem, |host, grad| host.rounding_bounds(grad))?,
            })
        };
        matches!(method, Method::Mma(_)).then(rounded).transpose()
    }
}
