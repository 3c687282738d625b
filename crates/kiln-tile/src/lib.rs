//! What kiln's kernels are built from: ways to share out work, reductions, multiply-add tiles and
//! activations. Arithmetic is in `f32` whatever the storage type.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

pub mod activation;
#[doc(hidden)]
pub mod axis;
#[doc(hidden)]
pub mod cpu;
mod cuda;
#[doc(hidden)]
pub mod elementary;
#[doc(hidden)]
pub mod elementwise;
pub mod expr;
#[doc(hidden)]
pub mod hopper;
pub mod indices;
pub mod math;
mod mean;
pub mod mma;
#[doc(hidden)]
pub mod order;
pub mod plane;
#[doc(hidden)]
pub mod random;
pub mod registers;
#[doc(hidden)]
pub mod row;
#[doc(hidden)]
pub mod shared;
pub mod spread;
pub mod sum;
pub mod team;
pub mod tile;
#[doc(hidden)]
pub mod window;
