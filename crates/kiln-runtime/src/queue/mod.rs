//! Jobs, streams and events.
//!
//! Jobs are collected on the callers' threads and run in batches, by the caller that first needs a result. On the CPU
//! that thread runs the kernels itself, with the pool's help. For a GPU it hands the batch to CubeCL's thread and
//! sleeps. There a panic in a compiler is seen, where it would otherwise leave stale data behind, and the stream is
//! kiln's choice, where CubeCL's are per thread and unordered.

mod backlog;
#[cfg(feature = "cpu")]
mod cpu;
mod event;
mod executor;
mod fence;
mod flags;
mod gpu;
mod graph;
mod group;
mod job;
mod locked;
mod meter;
mod runner;
mod shared;
mod step;
mod stream;
mod transfer;

pub use self::{
    event::Event,
    graph::{Capture, Graph},
    group::Backend,
    job::{BY_ZERO, CallInfo, Cost, FLAG_BYTES, Fault, Job, Kernels, MAX_FLAGS, ProblemId},
    locked::Queue,
    meter::{Observer, Ran, Timing},
    stream::{MemoryUsage, Stream},
};
