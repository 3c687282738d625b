//! What plans need to know about a device.

use cubecl::{
    client::Client,
    features::{Plane, TypeUsage},
    ir::{ElemType, FloatKind, IntKind, UIntKind},
};

use crate::{DType, Error, Result};

/// The shape of the hardware, which decides the shape of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A few cores with wide vectors. A unit is a thread, and barriers are slow.
    Cpu(Cpu),
    /// Many units with shared memory.
    Gpu {
        /// The number of units in a plane, if that is fixed and plane operations work.
        plane: Option<usize>,
    },
}

/// The properties of a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cpu {
    /// The number of cores.
    pub cores: usize,
    /// The number of vector registers in a core.
    pub registers: usize,
    /// The size of a core's first-level data cache, in bytes.
    pub l1_bytes: usize,
}

/// A device's properties. They are plain data, so plans can be made with no device at hand.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The name that the driver gives it.
    pub name: String,
    /// The shape of the hardware.
    pub kind: DeviceKind,
    /// The number of `f32` values in one vector load.
    pub vector_width: usize,
    /// The size of the largest buffer, in bytes.
    pub max_buffer_bytes: usize,
    /// How kernels see each element type that the device can hold.
    storage: Vec<(DType, ElemType)>,
}

impl Device {
    /// The properties of a CubeCL client's device.
    pub fn of(client: &Client) -> Self {
        let properties = client.properties();
        let (hardware, features) = (&properties.hardware, &properties.features);
        let kind = match hardware.num_cpu_cores {
            Some(cores) => DeviceKind::Cpu(Cpu {
                cores: cores as usize,
                registers: hardware.vector_register_count.unwrap_or(16) as usize,
                l1_bytes: hardware.max_shared_memory_size,
            }),
            None => {
                let fixed = hardware.plane_size_min == hardware.plane_size_max;
                let usable = fixed && features.plane.contains(Plane::Ops);
                DeviceKind::Gpu { plane: usable.then_some(hardware.plane_size_max as usize) }
            }
        };
        let needed = TypeUsage::Buffer | TypeUsage::Conversion;
        let storage = [
            (DType::F32, ElemType::Float(FloatKind::F32)),
            (DType::F16, ElemType::Float(FloatKind::F16)),
            (DType::BF16, ElemType::Float(FloatKind::BF16)),
            (DType::BF16, ElemType::UInt(UIntKind::U16)),
            (DType::I32, ElemType::Int(IntKind::I32)),
            (DType::I64, ElemType::Int(IntKind::I64)),
        ];
        let held = |&(_, elem): &(_, ElemType)| features.type_usage(elem).is_superset(needed);
        Self {
            name: properties.identity.name.clone(),
            kind,
            vector_width: hardware.load_width as usize / 32,
            max_buffer_bytes: properties.memory.max_page_size.try_into().unwrap_or(usize::MAX),
            storage: storage.into_iter().filter(held).collect(),
        }
    }

    /// The number of elements that a unit works on at once. On a CPU that is two registers, so that
    /// a chain of dependent operations does not leave the second pipe idle.
    pub fn lanes(&self) -> usize {
        match self.kind {
            DeviceKind::Cpu(_) => 2 * self.vector_width,
            DeviceKind::Gpu { .. } => self.vector_width.min(4),
        }
    }

    /// The type as which kernels see `dtype`. Where the device lacks bf16, that is `u16`, and
    /// [`convert`](crate::convert()) does the rest.
    pub fn storage_type(&self, dtype: DType) -> Result<ElemType> {
        let found = self.storage.iter().find(|(held, _)| *held == dtype);
        found
            .map(|&(_, elem)| elem)
            .ok_or_else(|| Error::UnsupportedDType { device: self.name.clone(), dtype })
    }
}
