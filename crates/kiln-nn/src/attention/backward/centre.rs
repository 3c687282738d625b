//! Taking from the values of a sequence what they all have.
//!
//! Where a query's weights add up to one, that changes no gradient. But left in, it is rounded along with the weights' gradients,
//! whose small differences are all that counts. Each feature loses the number nearest zero in its range, so no value grows.

use cubecl::prelude::*;
use kiln_launch::{DType, DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::spread::{Spread, share};

use super::Call;
use crate::attention::mask::Sizes;

impl Call<'_> {
    /// `v`, centred where that is allowed, and where a gradient needs that of the scores. A half type has too few digits to gain from it.
    pub(super) fn centred_values(&self, launch: &mut Launch, learned: &[Tensor]) -> Result<Tensor> {
        let (problem, v) = (self.problem, &self.forward.v);
        let is_free = self.saved.is_none() && !problem.has_sinks && problem.options.dropout.is_none();
        let is_needed = self.outs[..2].iter().any(Option::is_some)
            || launch.output("grad_mask").is_some()
            || !learned.is_empty();
        if !is_free || !is_needed || v.dtype() != DType::F32 || v.numel() == 0 || self.grad.numel() == 0 {
            return Ok(v.clone());
        }
        let centred = launch.temporary(v.shape(), DType::F32)?;
        let key_heads = problem.key_heads * problem.segments().unwrap_or(1);
        let lanes = if let DeviceKind::Cpu(_) = launch.device().kind { launch.device().lanes() } else { 1 };
        launch.scope(|launch| {
            let spread =
                Spread::tasks(launch, key_heads * problem.value_dim.div_ceil(lanes), v.numel(), lanes)?;
            let sizes = self.forward.sizes_with(launch, problem, None, None)?;
            // SAFETY: both have the matrices and the keys that `sizes` gives.
            unsafe {
                let (from, to) = (launch.matrices(v), launch.matrices_mut(&centred)?);
                launch!(launch, centre_kernel::launch_unchecked, lanes, from, to, sizes, key_heads, spread);
            }
            Ok(())
        })?;
        Ok(centred)
    }
}

/// A task is a vector of the features of one head of one sequence. Values past its length become zeros.
#[cube(launch_unchecked, address_type = "dynamic")]
fn centre_kernel<N: Size>(
    v: &View<f32>,
    out: &mut ViewMut<f32>,
    sizes: &mut Sizes,
    key_heads: usize,
    #[comptime] spread: Spread,
) {
    let (vectors, zero) = (v.len.div_ceil(N::value()), Vector::<f32, N>::new(0.0f32));
    let tasks = share(key_heads * vectors, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (key_head, col) = (task / vectors, task % vectors * N::value());
        let (first, end) = sizes.keys_of(key_head);
        let (matrix, length) = (sizes.matrix(key_head), sizes.length(key_head));
        let (from, to) = (v.start(matrix), out.start(matrix));
        let (mut least, mut most) = (Vector::<f32, N>::max_value(), Vector::<f32, N>::min_value());
        for key in first..length {
            let values = v.load::<N>(from + key * v.pitch, col);
            least = min(least, values);
            most = max(most, values);
        }
        let common = min(max(least, zero), most);
        for key in first..length {
            out.store::<f32, N>(to + key * out.pitch, col, v.load::<N>(from + key * v.pitch, col) - common);
        }
        for key in length..end {
            out.store::<f32, N>(to + key * out.pitch, col, zero);
        }
    }
}
