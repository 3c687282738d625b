//! Hopper's tile layer: TMA into a ring of swizzled boxes, and `wgmma` from them.
//!
//! A cube is a *producer*, one unit that keeps the ring full, and *consumers*, groups of 128 units that
//! multiply. Every box is 64 by 64 half-precision elements.

mod layout;
mod ring;
mod wgmma;

pub use layout::{Major, sum_col, sum_row};
pub use ring::{Ring, Staging};
pub use wgmma::{Operand, finish, finish_earlier, multiply, multiply_registers, pair, pin, two_to_the};
pub(crate) use {
    layout::UPPER,
    wgmma::{END_OF_BLOCK, half_name},
};

use kiln_launch::{Tensor, TensorMapBuilder, tensor_map::Swizzle};

/// The rows and the columns of a box.
pub const SIDE: usize = 64;

/// The units in a consumer.
pub const GROUP: usize = 128;

/// The accumulators of one box that a unit holds.
pub const OWN: usize = SIDE * SIDE / GROUP;

/// The map of the matrices of `tensor`, in boxes for a [`Ring`].
pub fn boxes(tensor: &Tensor) -> TensorMapBuilder {
    TensorMapBuilder::matrices(tensor, [SIDE, SIDE]).swizzle(Swizzle::B128)
}
