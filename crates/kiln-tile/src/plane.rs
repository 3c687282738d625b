//! Exchanges among all units of a plane. Every unit must call them.
//!
//! On CUDA, CubeCL's own take the units that happen to run together, and after a branch or a loop that may be only
//! some. These wait for the whole warp.

use cubecl::{intrinsic, prelude::*};

use crate::cuda::{expression, is_target};

/// The units in a plane on CUDA.
pub const WARP: usize = 32;

/// The `value` of the unit whose place in the plane is this one's, exclusive-or `mask`.
#[cube]
pub fn shuffle_xor<T: Numeric>(value: T, #[comptime] mask: u32) -> T {
    if is_cuda() {
        on_warp::<T>(comptime!(format!("__shfl_xor_sync(0xffffffffu, $0, {mask})")), value)
    } else {
        plane_shuffle_xor(value, mask)
    }
}

/// The `value` of the first unit.
#[cube]
pub fn first(value: u32) -> u32 {
    if is_cuda() {
        on_warp::<u32>(comptime!("__shfl_sync(0xffffffffu, $0, 0)".to_string()), value)
    } else {
        plane_broadcast(value, 0u32)
    }
}

/// Whether `holds` does in any unit.
#[cube]
pub fn any(holds: bool) -> bool {
    if is_cuda() {
        on_warp::<bool>(comptime!("__any_sync(0xffffffffu, $0)".to_string()), holds)
    } else {
        plane_any(holds)
    }
}

#[cube]
pub(crate) fn is_cuda() -> comptime_type!(bool) {
    intrinsic!(|scope| is_target(scope))
}

#[cube]
#[allow(unused_variables, reason = "only the expansion uses them")]
fn on_warp<T: CubePrimitive>(#[comptime] text: String, value: T) -> T {
    intrinsic!(|scope| expression(scope, &text, vec![value.read_value(scope)]))
}
