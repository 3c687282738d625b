//! The GPUs' attention kernels: for decoding, for many queries, and for the gradients.

pub(super) mod decode;
pub(super) mod hopper;
pub(super) mod scores;
mod softmax;
pub(super) mod strip;
pub(super) mod tiles;
