//! The CPU as a device: kiln owns its memory and its threads, and CubeCL compiles its kernels.

mod block;
#[cfg(feature = "cpu")]
mod jit;
mod lent;
#[cfg(unix)]
mod pages;
#[cfg(feature = "cpu")]
mod pool;

#[cfg(feature = "cpu")]
pub(crate) use self::{block::usage, jit::Program};
pub use block::{Block, try_copy, try_vec};
pub(crate) use lent::is_pool_lent;
pub use lent::{ThreadPool, with_thread_pool};

/// The most threads that a kernel can run on.
pub const MAX_THREADS: usize = 1024;

/// The programs of a job's launches.
pub(crate) type Programs = smallvec::SmallVec<[std::sync::Arc<Program>; 2]>;

/// The same, for as long as they stay loaded.
pub(crate) type WeakPrograms = Vec<std::sync::Weak<Program>>;

/// A build without the feature `cpu` has none.
#[cfg(not(feature = "cpu"))]
pub(crate) enum Program {}

#[cfg(not(feature = "cpu"))]
impl Program {
    pub fn is_ready(&self) -> bool {
        match *self {}
    }

    pub fn wait(&self) {
        match *self {}
    }
}
