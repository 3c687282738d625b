//! kiln's neural-network operators.

mod adamw;
mod attention;
mod cross_entropy;
mod grad_norm;
mod grid_sample;
mod norm;
mod pool;
mod resize;
mod rope;
mod sample;
mod softmax;
mod swiglu;

pub use adamw::{AdamW, AdamWSettings};
pub use attention::{
    Attention, AttentionBackward, MAX_HEAD_DIM, PageTable, PagedAppend, PagedAttention, RaggedAttention,
    RaggedAttentionBackward, ScoreIndices,
};
pub use cross_entropy::{CrossEntropy, CrossEntropyBackward, LinearCrossEntropy, LinearCrossEntropyBackward};
pub use grad_norm::GradNorm;
pub use grid_sample::{Border, GridSample, GridSampleBackward};
pub use norm::{
    BatchNorm, BatchNormBackward, GroupNorm, GroupNormBackward, LayerNorm, Norm, NormBackward, RmsNorm,
};
pub use pool::{Pool, PoolBackward, Pooling};
pub use resize::{Resampling, Resize, ResizeBackward};
pub use rope::{Pairing, Rope, RopeBackward};
pub use sample::Sample;
pub use softmax::{Softmax, SoftmaxBackward};
pub use swiglu::{SwiGlu, SwiGluBackward};

use kiln_launch::Tensor;

/// An operator's inputs: those that it always has, and those of the others that are given.
fn named<'a, const A: usize, const B: usize>(
    always: [(&'static str, &'a Tensor); A],
    optional: [(&'static str, &'a Option<Tensor>); B],
) -> Vec<(&'static str, &'a Tensor)> {
    always
        .into_iter()
        .chain(optional.into_iter().filter_map(|(name, tensor)| Some((name, tensor.as_ref()?))))
        .collect()
}
