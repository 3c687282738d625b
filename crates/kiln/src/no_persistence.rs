//! Stands for the module in a build with no GPU backend.

use kiln_launch::{Result, kernel_cache::Settings};

/// Checks the cache's settings.
pub(crate) fn configure() -> Result<()> {
    Settings::current().map(drop)
}

pub(crate) fn for_gpu<T>(open: impl FnOnce() -> T) -> T {
    open()
}
