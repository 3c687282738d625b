//! Buffers and jobs: the layer under kiln's launch context, with no tensor and no operator. It is internal to kiln,
//! and may change in any release.
//!
//! Each module imports only those that are listed after it:
//!
//! | module | holds |
//! |---|---|
//! | `queue` | jobs, streams, events and graphs, and what runs them on each kind of device |
//! | `buffer` | a buffer's memory and its error state |
//! | `cpu` | the allocator, the thread pool, and the compiler with its code cache |
//! | `cubecl` | all that depends on CubeCL's insides |
//! | `cache` | the settings and the folder of the caches on disk |
//! | `process` | what `fork`, `exit`, `dlopen` and stream capture need |

mod buffer;
pub mod cache;
mod cpu;
mod cubecl;
mod dtype;
mod error;
mod lock;
pub mod process;
mod queue;

pub use self::{
    buffer::{Access, Buffer, Region},
    cpu::{Block, MAX_THREADS, ThreadPool, try_copy, try_vec, with_thread_pool},
    cubecl::{
        BufferRef, GRANULE, KernelFn, RecordedLaunch, RecordingClient, checked, fingerprint, name_argument,
        note_compile, refuse,
    },
    dtype::{DType, Element},
    error::{Error, Result, catch_panic},
    lock::Lock,
    queue::{
        BY_ZERO, Backend, CallInfo, Capture, Cost, Event, FLAG_BYTES, Fault, Graph, Job, Kernels, MAX_FLAGS,
        MemoryUsage, Observer, ProblemId, Queue, Ran, Stream, Timing,
    },
};
