//! What kiln's threads need when the process forks or ends.

pub mod exit;
mod fork;
pub(crate) mod spin;

pub(crate) use fork::{Generation, note_cubecl_threads};
pub use fork::{PerProcess, check_cubecl_threads};
