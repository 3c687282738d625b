//! The GPUs' GEMM kernels, on FMA units, on tensor cores and on Hopper's `wgmma`.

pub(super) mod columns;
pub(super) mod hopper;
pub(super) mod quantized;
pub(super) mod split_k;
pub(super) mod tasks;
pub(super) mod tiles;
