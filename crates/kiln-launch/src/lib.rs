//! Tensors, checked arguments and the launch context that kiln's operators are built on.
//!
//! A call flows one way: an [`Op`] checks and describes its arguments, lists its [`Plan`]s for a
//! [`Device`], and hands kernels to a [`Launch`]. The [`Context`] queues and runs them. Kernels
//! reach tensors through [`View`]s.

mod args;
#[doc(hidden)]
pub mod cache_folder;
mod call;
mod case;
mod check;
mod choice;
mod compare;
mod context;
#[cfg_attr(not(feature = "cpu"), path = "cores/absent.rs")]
mod cores;
mod device;
mod dtype;
mod error;
mod event;
#[doc(hidden)]
pub mod exit;
mod faults;
#[doc(hidden)]
pub mod fingerprint;
mod gpu;
mod handle;
mod host;
mod job;
pub mod kernel_cache;
mod lanes;
mod launch;
mod layout;
pub mod lend;
mod mark;
mod meter;
mod op;
mod outputs;
mod packed;
mod print;
mod queue;
mod recording;
mod runner;
mod scratch;
mod shared;
mod sizes;
mod step;
mod steps;
mod storage;
mod stored_id;
mod stream;
mod tap;
mod tensor;
pub mod tensor_map;
mod view;

pub use args::Args;
pub use call::{Call, Operator};
pub use case::{Case, Draw, Fill, Input};
pub use check::Check;
pub use choice::{Choice, Chooser, Contest, ProblemId, StandIn};
pub use compare::{Allowance, compare};
pub use context::Context;
pub use device::{Addressing, ByteDot, Cpu, Device, DeviceKind};
pub use dtype::{DType, Element};
pub use error::{Error, Result, catch_panic};
pub use event::Event;
pub use faults::IndexFault;
pub use gpu::{Fragment, Gpu, MmaInput, Wgmma};
pub use handle::KernelHandle;
pub use host::HostBytes;
pub use launch::Launch;
pub use layout::{Layout, MAX_ELEMENTS, MAX_NARROW, MAX_RANK, broadcast_shapes};
pub use lend::{Lend, Lent, Loan};
pub use meter::{Observer, Ran, Timing};
pub use op::{Cost, Grid, Listed, Op, Output, Plan, Variant};
pub use outputs::Outputs;
pub use recording::Recording;
pub use scratch::Scratch;
pub use steps::{Steps, Stepwise, Summary};
pub use tap::{Tap, Tapped};
pub use tensor::Tensor;
pub use tensor_map::{TensorMapBuilder, TensorMapInputs, TensorMapInputsLaunch, TileMap};
pub use view::{AnyView, AnyViewArg, View, ViewArg, convert, settled};
