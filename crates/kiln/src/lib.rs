//! Portable compute kernels for ML frameworks, on CPU, CUDA and wgpu.
//!
//! ```
//! # fn main() -> kiln::Result<()> {
//! let session = kiln::Session::auto()?;
//! let a = session.tensor(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
//! let gram = session.matmul(&a, &a.transpose(0, 1)?)?;
//! assert_eq!(gram.to_vec::<f32>()?, [14.0, 32.0, 32.0, 77.0]);
//! # Ok(())
//! # }
//! ```
//!
//! The cargo features `cpu` (the default), `cuda` and `wgpu` choose which backends are linked.

mod adapters;
mod auto;
mod backend;
mod cuda;
mod devices;
mod lavapipe;
pub mod ops;
mod session;

pub use backend::Backend;
pub use cubecl;
pub use half::{bf16, f16};
pub use kiln_launch::{
    Case, DType, Device, Element, Error, Event, KernelHandle, Layout, Op, Outputs, Recording, Result, Tensor,
};
pub use kiln_tune as tune;
pub use session::Session;
