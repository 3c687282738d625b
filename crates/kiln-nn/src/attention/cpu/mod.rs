//! The CPU's attention kernels, for many queries and for few.

pub(super) mod decode;
pub(super) mod prefill;
