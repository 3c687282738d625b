//! CubeCL's own CPU runtime. kiln needs its device properties, and its client only to share buffers.

use std::{any::TypeId, sync::OnceLock};

use cubecl::{
    client::Client,
    cpu::{CpuRuntime, compute::server::CpuServer},
    ir::{DeviceProperties, TargetProperties},
    server::{Handle, Server},
};
use cubecl_common::device::{DeviceId, DeviceService};
use cubecl_runtime::runtime::Runtime;

use crate::process::exit::CompilerUse;

/// The CPU's properties. They come from a server of their own: a client's thread would poll for ever.
pub(crate) fn properties() -> &'static DeviceProperties {
    static PROPERTIES: OnceLock<DeviceProperties> = OnceLock::new();
    // A fork must not find them half made.
    let _permit = PROPERTIES.get().is_none().then(CompilerUse::begin);
    PROPERTIES.get_or_init(|| {
        let server = <CpuServer as DeviceService>::init(DeviceId { type_id: 0, index_id: 0 });
        DeviceProperties::clone(&Server::utilities(&server).properties)
    })
}

pub(crate) fn target() -> TargetProperties {
    CpuRuntime::target_properties()
}

pub(crate) fn client() -> Client {
    CpuRuntime::client(&Default::default())
}

pub(crate) fn is_cpu(client: &Client) -> bool {
    client.service_id().service == TypeId::of::<CpuServer>()
}

/// The address of `handle`, and what keeps CubeCL from moving it. It waits for CubeCL's queued work, and fails if
/// a kernel of CubeCL's failed to write the buffer.
pub(crate) fn pin(client: &Client, handle: &Handle) -> Result<(*mut u8, impl Send + use<>), String> {
    let resource = client.get_resource::<CpuServer>(handle.clone()).map_err(|error| error.to_string())?;
    client.flush().map_err(|error| error.to_string())?;
    Ok((resource.resource().get_write_ptr_and_length().0, resource))
}
