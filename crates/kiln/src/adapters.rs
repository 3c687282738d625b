//! The GPUs that wgpu reaches, listed without opening any.

use cubecl::{
    Device,
    device::{DeviceUnavailable, WgpuDeviceKind},
};

pub(crate) struct Adapter {
    pub kind: WgpuDeviceKind,
    pub name: String,
    /// The driver's own description of its version.
    pub driver: String,
}

impl Adapter {
    pub fn device(&self) -> Result<Device, DeviceUnavailable> {
        let kind = self.kind.clone();
        if cfg!(target_vendor = "apple") { Device::metal_msl(kind) } else { Device::vulkan(kind) }
    }
}

/// Discrete GPUs come first, and software last.
#[cfg(feature = "wgpu")]
pub(crate) fn all() -> &'static [Adapter] {
    use std::sync::OnceLock;

    use cubecl::wgpu::wgpu::{Backends, DeviceType, Instance, InstanceDescriptor};

    static ALL: OnceLock<Vec<Adapter>> = OnceLock::new();
    ALL.get_or_init(|| {
        let backends = if cfg!(target_vendor = "apple") { Backends::METAL } else { Backends::VULKAN };
        let instance = Instance::new(InstanceDescriptor {
            backends,
            ..InstanceDescriptor::new_without_display_handle()
        });
        let found = cubecl::future::block_on(instance.enumerate_adapters(backends));
        let of = |wanted, kind: fn(usize) -> WgpuDeviceKind| {
            let infos =
                found.iter().map(|adapter| adapter.get_info()).filter(move |info| info.device_type == wanted);
            infos.enumerate().map(move |(at, info)| Adapter {
                kind: kind(at),
                name: info.name,
                driver: info.driver_info,
            })
        };
        of(DeviceType::DiscreteGpu, WgpuDeviceKind::DiscreteGpu)
            .chain(of(DeviceType::IntegratedGpu, WgpuDeviceKind::IntegratedGpu))
            .chain(of(DeviceType::VirtualGpu, WgpuDeviceKind::VirtualGpu))
            // CubeCL can name only the first.
            .chain(of(DeviceType::Cpu, |_| WgpuDeviceKind::Cpu).take(1))
            .collect()
    })
}

#[cfg(not(feature = "wgpu"))]
pub(crate) fn all() -> &'static [Adapter] {
    &[]
}
