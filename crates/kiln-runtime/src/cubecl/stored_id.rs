//! Kernel IDs that are safe in CubeCL's cache on disk.
//!
//! That cache knows a kernel by the hash of its ID alone, and the hash of an enum argument, such as a `ComptimeOption`,
//! leaves out the variant. So a kernel with an optional argument would get the code of the one without it.

use cubecl::prelude::KernelId;
use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig};

use crate::cache::kernels::Settings;

/// Whether a GPU's kernels may go through that cache, by kiln's settings or by CubeCL's own.
pub(crate) fn is_needed() -> bool {
    Settings::current().is_ok_and(|settings| settings.gpus) || is_on_in_cubecl()
}

/// The field exists only if some crate of the program has turned on CubeCL's feature `persistence`.
fn is_on_in_cubecl() -> bool {
    serde_json::to_value(&CubeClRuntimeConfig::get().compilation).is_ok_and(|fields| fields["cache"] == true)
}

/// `id`, with its text in its hash. That names every variant.
pub(crate) fn of(id: KernelId) -> KernelId {
    let text = id.stable_format();
    id.clone().info((id, text))
}
