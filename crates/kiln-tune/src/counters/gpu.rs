//! An NVIDIA GPU's sensors, through NVML.

use kiln_launch::Context;
use serde::Serialize;

/// The state of a GPU at one moment. A sensor that the machine does not offer is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GpuReading {
    /// The power that the board draws.
    pub watts: Option<f64>,
    /// The temperature of the chip.
    pub celsius: Option<f64>,
    /// The clock of its multiprocessors.
    pub core_mhz: Option<f64>,
    /// The clock of its memory.
    pub memory_mhz: Option<f64>,
}

#[cfg(all(feature = "nvml", target_os = "linux"))]
pub(super) fn read(context: &Context) -> GpuReading {
    use std::sync::LazyLock;

    use nvml_wrapper::{
        Nvml,
        enum_wrappers::device::{Clock, TemperatureSensor},
    };

    static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
    // NVML and the backends number their devices differently.
    let address = context.runtime().properties().identity.physical.as_ref().and_then(|card| card.pci_address);
    let card = address.and_then(|address| NVML.as_ref()?.device_by_pci_bus_id(address.to_string()).ok());
    card.map_or_else(GpuReading::default, |card| GpuReading {
        watts: card.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1e3),
        celsius: card.temperature(TemperatureSensor::Gpu).ok().map(f64::from),
        core_mhz: card.clock_info(Clock::SM).ok().map(f64::from),
        memory_mhz: card.clock_info(Clock::Memory).ok().map(f64::from),
    })
}

#[cfg(not(all(feature = "nvml", target_os = "linux")))]
pub(super) fn read(_: &Context) -> GpuReading {
    GpuReading::default()
}
