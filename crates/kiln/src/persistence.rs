//! The cache of compiled kernels for GPUs. CUDA and Vulkan take no code from outside, so it is CubeCL's own.

use kiln_launch::{Result, kernel_cache::Settings};

/// Checks the cache's settings, and hands them to CubeCL unless that has been configured or used already.
pub(crate) fn configure() -> Result<()> {
    let _settings = Settings::current()?;
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| _settings.subfolder("cubecl").into_iter().for_each(persist_in));
    }
    Ok(())
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn persist_in(folder: std::path::PathBuf) {
    use cubecl_environment::{persistence::CacheConfig, records::RecordLevel};
    use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig};
    use kiln_launch::cache_folder::{self, Access};

    let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
    let is_users_choice = config.compilation.cache || !matches!(config.environment.path, CacheConfig::Target);
    // CubeCL tells one build's kernels from another's by the build ID alone.
    if is_users_choice
        || buildid::build_id().is_none()
        || cache_folder::trust(&folder, Access::Write).is_err()
    {
        return;
    }
    config.compilation.cache = true;
    config.environment.path = CacheConfig::Directory(folder);
    if config.environment.records.level == RecordLevel::Basic {
        // Its log of every compile would grow for ever.
        config.environment.records.level = RecordLevel::Off;
    }
    CubeClRuntimeConfig::try_set(config);
}
