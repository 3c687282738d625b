//! The caches on disk: their folder, and the settings of the one for kernels.

pub mod folder;
pub mod kernels;
