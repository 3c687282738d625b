//! The GPUs' attention kernels: for decoding, for many queries, and for the gradients.

pub(super) mod backward;
pub(super) mod decode;
pub(super) mod hopper;
mod scores;
mod softmax;
pub(super) mod tiles;
