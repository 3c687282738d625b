//! What kiln's kernels are built from: ways to share out work, reductions, multiply-add tiles and
//! activations. Arithmetic is in `f32` whatever the storage type.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

pub mod activation;
pub mod axis;
pub mod elementwise;
pub mod math;
pub mod registers;
pub mod shared;
pub mod spread;
pub mod team;
pub mod tile;
