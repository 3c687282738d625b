//! Devices: their properties, and a stream of work on one.

mod gpu;
mod properties;
mod stream;

pub use gpu::{Fragment, Gpu, MmaInput, PlaneSize};
pub use properties::{Addressing, ByteDot, Cpu, Device, DeviceKind};
pub use stream::Context;
