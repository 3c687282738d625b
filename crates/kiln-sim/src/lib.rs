//! Executes PTX without a GPU, under the worst schedules that the PTX ISA allows. It is a tool for tests: no backend,
//! and no source of timings.
//!
//! A [`Kernel`] runs on a [`Memory`] directly, or behind the stand-in for NVIDIA's [`driver`]. The crate uses nothing
//! of kiln's, so that it shares no mistake with the kernels that it checks.

pub mod driver;
mod fault;
mod gpu;
mod isa;
mod machine;
mod ptx;
mod tensor_map;

pub use fault::{Fault, FaultKind};
pub use gpu::Gpu;
pub use machine::{Launch, Memory, Traffic};
pub use ptx::Kernel;
