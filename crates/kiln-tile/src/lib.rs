//! What kiln's kernels are built from: ways to share out work, reductions, multiply-add tiles and
//! activations. Arithmetic is in `f32` whatever the storage type.

// CubeCL's macros generate public items without docs.
#![allow(missing_docs)]

pub mod activation;
pub mod axis;
pub mod cpu;
mod cuda;
pub mod elementary;
pub mod elementwise;
pub mod expr;
pub mod hopper;
pub mod indices;
pub mod lang;
pub mod lookup;
pub mod math;
mod mean;
pub mod mma;
pub mod order;
pub mod plane;
pub mod random;
pub mod registers;
pub mod row;
pub mod scaled;
pub mod spread;
pub mod square;
pub mod sum;
pub mod team;
pub mod tile;
pub mod window;

#[doc(hidden)]
pub use kiln_launch;
