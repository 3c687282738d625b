//! The resources that kernels run with.

use serde::{Deserialize, Serialize};

use crate::Device;

/// A variant, and the resources that it runs with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan<V> {
    /// The kernel and its block sizes.
    pub variant: V,
    /// The units that run it.
    pub grid: Grid,
    /// The number of elements in a vector.
    pub lanes: usize,
    /// The number of `f32` values of scratch memory.
    pub scratch: usize,
}

impl<V> Plan<V> {
    /// The plan of a variant that sizes each of its kernels as it queues it, with
    /// [`Launch::replan`](crate::Launch::replan).
    pub fn of_steps(variant: V, device: &Device) -> Self {
        Self { variant, grid: Grid { cubes: 1, units: 1 }, lanes: device.lanes(), scratch: 0 }
    }

    /// The same resources, with the variant wrapped by `wrap`.
    pub fn map<U>(self, wrap: impl FnOnce(V) -> U) -> Plan<U> {
        Plan { variant: wrap(self.variant), grid: self.grid, lanes: self.lanes, scratch: self.scratch }
    }
}

/// The units that run a kernel.
///
/// More cubes than a device takes in one dimension are folded into two, which may add a few. So a
/// kernel numbers its cubes by `CUBE_POS`, and tests that against its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    /// The number of cubes.
    pub cubes: usize,
    /// The number of units in a cube.
    pub units: usize,
}
