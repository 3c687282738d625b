//! The cache of compiled kernels for GPUs. CUDA and Vulkan take no code from outside, so it is CubeCL's own. It serves
//! every kernel on a device, and is safe only for those that kiln launches, so a program must ask for it.

use std::sync::{Arc, OnceLock};

use cubecl_environment::{persistence::CacheConfig, records::RecordLevel};
use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig};
use kiln_launch::{
    Result,
    kernel_cache::Settings,
    runtime::cache::folder::{self as cache_folder, Access},
};

/// Whether CubeCL has taken kiln's folder.
static IS_KILNS: OnceLock<bool> = OnceLock::new();

/// Checks the cache's settings, and if they ask for that, gives CubeCL its folder unless that has been configured or used already.
pub(crate) fn configure() -> Result<()> {
    let settings = Settings::current()?;
    IS_KILNS.get_or_init(|| settings.gpus && offer(settings));
    Ok(())
}

fn offer(settings: &Settings) -> bool {
    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    let is_users = config.compilation.cache || !matches!(config.environment.path, CacheConfig::Target);
    // CubeCL tells one build's kernels from another's by the build ID alone.
    let Some(folder) = settings.subfolder("cubecl").filter(|_| !is_users && buildid::build_id().is_some())
    else {
        return false;
    };
    if cache_folder::trust(&folder, Access::Write).is_err() {
        return false;
    }
    config.environment.path = CacheConfig::Directory(folder);
    if config.environment.records.level == RecordLevel::Basic {
        // Its log of every compile would grow for ever.
        config.environment.records.level = RecordLevel::Off;
    }
    CubeClRuntimeConfig::try_set(config)
}

/// Calls `open`, and gives a GPU that it opens the cache. CubeCL looks at the switch whenever it opens a device. Left on,
/// that would make the CPU open the database too, and wait for it.
pub(crate) fn for_gpu<T>(open: impl FnOnce() -> T) -> T {
    struct Restore(Option<Arc<CubeClRuntimeConfig>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            *CubeClRuntimeConfig::storage().lock() = self.0.take();
        }
    }
    let _restore = (IS_KILNS.get() == Some(&true)).then(|| {
        let mut config = CubeClRuntimeConfig::clone(&CubeClRuntimeConfig::get());
        config.compilation.cache = true;
        Restore(CubeClRuntimeConfig::storage().lock().replace(Arc::new(config)))
    });
    open()
}
