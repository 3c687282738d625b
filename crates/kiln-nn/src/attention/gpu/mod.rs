//! The GPUs' attention kernels: one for decoding, and three for many queries.

pub(super) mod decode;
pub(super) mod hopper;
pub(super) mod tiles;
