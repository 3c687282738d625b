//! The CPU's GEMM kernels: loops around one SIMD micro-kernel, with the operands packed for it.

pub(super) mod blocked;
pub(super) mod dots;
pub(super) mod int8;
pub(super) mod packing;
pub(super) mod prefetch;
pub(super) mod stream;
