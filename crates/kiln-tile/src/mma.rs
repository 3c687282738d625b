//! What a kernel needs that drives tensor cores itself. [`Block::dot`](crate::lang::Block::dot) does so for most.

use cubecl::{intrinsic, prelude::*};

pub use crate::cuda::{AMPERE, take_all_registers};

/// Shows each unit of a plane the writes of the others.
///
/// Lavapipe runs a plane in lockstep and needs no barrier. It must not get one either: it counts a plane's
/// barrier as the cube's, and drops the work of planes that meet more of them than the rest.
#[cube]
pub fn sync() {
    intrinsic!(|scope| {
        let properties = scope.state().device_properties.clone();
        if !properties.is_some_and(|device| device.identity.name.starts_with("llvmpipe")) {
            sync_plane::expand(scope);
        }
    })
}
