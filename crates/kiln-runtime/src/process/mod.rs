//! What concerns the whole process: its forks, its end, its libraries and its CUDA captures.

pub mod capture;
pub mod exit;
mod fork;
pub mod library;
pub(crate) mod spin;

pub(crate) use fork::{Generation, note_cubecl_threads};
pub use fork::{PerProcess, check_cubecl_threads};
