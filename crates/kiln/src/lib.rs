//! Portable compute kernels for ML frameworks, on CPU, CUDA and wgpu.
//!
//! ```
//! use kiln::{Session, ops::Expr};
//!
//! fn main() -> kiln::Result<()> {
//!     let session = Session::auto()?;
//!     let a = session.tensor(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
//!     let gram = session.matmul(&a, &a.transpose(0, 1)?)?;
//!     let fused = session.eval((Expr::from(&gram) * 0.1 - 2.0).gelu())?; // one kernel
//!     println!("{gram}\n{fused:.2}");
//!     Ok(())
//! }
//! ```
//!
//! The cargo features `cpu` (the default), `cuda` and `wgpu` choose which backends are linked, and `ndarray`
//! and `safetensors` add [conversions](convert). [`ops`] has an example of each operator, and [`kernel`] is for writing your own.

mod adapters;
mod auto;
mod backend;
mod builder;
pub mod convert;
mod cuda;
mod devices;
pub mod kernel;
mod lavapipe;
pub mod ops;
mod passed_over;
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), path = "no_persistence.rs")]
mod persistence;
mod session;

pub use backend::Backend;
pub use builder::SessionBuilder;
pub use cubecl;
pub use half::{bf16, f16};
pub use kiln_launch::{
    Case, Context, DType, Device, DeviceKind, DynOp, Element, Error, Event, Fill, Grid, HostSlice,
    KernelHandle, Layout, MemoryUsage, Op, Output, Outputs, Plan, Recording, Result, Scope, Tensor,
    ThreadPool, kernel_cache, with_thread_pool,
};
pub use kiln_sparse as sparse;
pub use kiln_tune as tune;
pub use serde_json::json;
pub use session::Session;
