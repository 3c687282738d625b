//! The GPUs' GEMM kernels, on FMA units, on tensor cores and on Hopper's `wgmma`.

pub(super) mod columns;
pub(super) mod dots;
pub(super) mod dp4a;
pub(super) mod expanded;
mod few_rows;
pub(super) mod hopper;
pub(crate) mod normalize;
pub(super) mod quantized;
pub(crate) mod sizes;
pub(super) mod split_k;
pub(super) mod tasks;
pub(super) mod tiles;
