//! Tensors, checked arguments and the launch context that kiln's operators are built on.
//!
//! A call flows one way: an [`Op`] checks and describes its arguments, lists its [`Plan`]s for a
//! [`Device`], and hands kernels to a [`Launch`]. The [`Context`] queues and runs them. Kernels
//! reach tensors through [`View`]s.

// Each of these uses only those after it: registry, context, op, args, tensor, device, check.
mod args;
mod check;
mod context;
mod device;
mod op;
mod registry;
mod tensor;

pub use args::{
    Access, AnyView, AnyViewArg, AnyViewMut, Grid, IndexFault, Launch, Plan, Scratch, ScratchArg, View,
    ViewArg, ViewMut, ViewMutArg, convert,
    lend::{self, Lend, Lent, Loan},
    settled,
    tensor_map::{self, TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, TileMap, TileMapMut},
};
pub use check::Check;
pub use context::{Candidates, Choice, Chooser, DynOp, KernelHandle, Placeholder, Recording};
pub use device::{Addressing, ByteDot, Context, Cpu, Device, DeviceKind, Fragment, Gpu, MmaInput, PlaneSize};
pub use kiln_runtime::{
    BY_ZERO, Cost, DType, Element, Error, Event, MAX_THREADS, MemoryUsage, Result, ThreadPool, Timing,
    with_thread_pool,
};
#[doc(hidden)]
pub use kiln_runtime::{Observer, ProblemId, Ran, catch_panic};
pub use op::{Fill, Op, OpLaunch, Outputs, Setting, Steps, Summary, Variant, Wanted};
pub use registry::{Args, Call, Case, Draw, Input, Listed, Operator, Rounded, Tolerance, compare};
pub use tensor::{
    HostBytes, HostSlice, Layout, MAX_ELEMENTS, MAX_NARROW, MAX_RANK, Output, Scope, Tensor, broadcast_shapes,
};
#[doc(hidden)]
pub use {kiln_runtime as runtime, serde};

/// The cache of compiled kernels: its settings, and what it has done in this process.
///
/// ```no_run
/// # use kiln_launch::kernel_cache;
/// let mut settings = kernel_cache::Settings::from_env()?;
/// settings.folder = Some("/var/cache/my-service".into());
/// settings.install()?; // before the first session
/// println!("{} compiles", kernel_cache::statistics().compiles);
/// # Ok::<(), kiln_launch::Error>(())
/// ```
pub mod kernel_cache {
    pub use kiln_runtime::cache::kernels::{Settings, Statistics, statistics};
}
