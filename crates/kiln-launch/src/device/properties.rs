//! What plans need to know about a device.

use cubecl::{
    client::Client,
    features::TypeUsage,
    ir::{AddressType, DeviceProperties, ElemType, FloatKind, UIntKind},
};

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Gpu, PlaneSize, Result};

/// The shape of the hardware, which decides the shape of the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceKind {
    /// A few cores with wide vectors. A unit is a thread, and barriers are slow.
    Cpu(Cpu),
    /// Many units with shared memory.
    Gpu(Gpu),
}

/// The properties of a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cpu {
    /// The number of threads that a kernel runs on: the number of cores, unless the session has another.
    pub cores: usize,
    /// The number of vector registers in a core.
    pub registers: usize,
    /// The size of a core's first-level data cache, in bytes.
    pub l1_bytes: usize,
    /// The size of its second-level cache, in bytes.
    pub l2_bytes: usize,
    /// How it multiplies bytes.
    pub byte_dot: ByteDot,
    /// The pages that a core prefetches side by side, to read memory at its best rate.
    pub page_streams: usize,
}

/// A processor's instructions for sums of products of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ByteDot {
    /// None that kiln knows: each byte is widened. That is slower than floats.
    Widened,
    /// AVX2's, which add up pairs in 16 bits.
    Avx2,
    /// VNNI's, which add up four in 32 bits.
    Vnni,
}

impl ByteDot {
    /// The best that this processor has.
    #[doc(hidden)]
    pub fn of_host() -> Self {
        #[cfg(all(feature = "cpu", target_arch = "x86_64"))]
        if is_x86_feature_detected!("avx512f") {
            let has_vnni = is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512vl");
            return if has_vnni { Self::Vnni } else { Self::Avx2 };
        } else if is_x86_feature_detected!("avx2") {
            return if is_x86_feature_detected!("avxvnni") { Self::Vnni } else { Self::Avx2 };
        }
        Self::Widened
    }
}

/// The size of the first core's second-level cache, where Linux tells it. CubeCL does not.
fn l2_bytes() -> Option<usize> {
    (0..4).find_map(|index| {
        let read =
            |file| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{file}"));
        let size = read("level").ok().filter(|level| level.trim() == "2").and_then(|_| read("size").ok())?;
        Some(size.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10)
    })
}

/// Most cores get more from memory in several streams than in one. Zen 5 gets a quarter less, since that upsets its own prefetcher.
fn page_streams() -> usize {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid;
        const ZEN_5: u32 = 0x1a;
        let signature = __cpuid(1).eax;
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        if __cpuid(0).ebx.to_le_bytes() == *b"Auth" && family >= ZEN_5 {
            return 1;
        }
    }
    4
}

/// The width of `usize` in a device's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Addressing {
    /// 32 bits. Tensors past [`MAX_NARROW`](crate::MAX_NARROW) elements are refused.
    Narrow,
    /// 64 bits for the launches that need them.
    Either,
    /// Always 64 bits. Tests set this, to run that code on small tensors.
    Wide,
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
    /// The most elements in any vector.
    pub max_lanes: usize,
    /// The most shared memory that a cube can have, in bytes.
    pub shared_bytes: usize,
    /// The size of the largest buffer, in bytes.
    pub max_buffer_bytes: usize,
    /// The most buffers that a kernel can take.
    pub max_buffers: usize,
    /// The width of addresses.
    pub addressing: Addressing,
    /// Whether kernels that are launched unchecked, as kiln's own are, get the checks too. Tests set this.
    pub checks_all: bool,
    /// How kernels see each element type that the device can hold.
    storage: Vec<(DType, ElemType)>,
}

impl Device {
    /// The properties of a CubeCL client's device.
    pub fn of(client: &Client) -> Self {
        Self::with(client.properties())
    }

    /// The same, from CubeCL's description.
    #[doc(hidden)]
    pub fn with(properties: &DeviceProperties) -> Self {
        let (hardware, features) = (&properties.hardware, &properties.features);
        let kind = match hardware.num_cpu_cores {
            Some(cores) => DeviceKind::Cpu(Cpu {
                cores: cores as usize,
                registers: hardware.vector_register_count.unwrap_or(16) as usize,
                l1_bytes: hardware.max_shared_memory_size,
                l2_bytes: l2_bytes().unwrap_or(16 * hardware.max_shared_memory_size),
                byte_dot: ByteDot::of_host(),
                page_streams: page_streams(),
            }),
            None => DeviceKind::Gpu(Gpu::of(properties)),
        };
        let needed = TypeUsage::Buffer | TypeUsage::Conversion;
        let natural = DType::ALL.iter().map(|&dtype| (dtype, dtype.elem()));
        let storage = natural.chain([(DType::BF16, ElemType::UInt(UIntKind::U16))]);
        // Most processors cannot round to bf16. LLVM then calls a library for each value, which may be missing.
        let is_sound = |elem| matches!(kind, DeviceKind::Gpu(_)) || elem != ElemType::Float(FloatKind::BF16);
        let held =
            |&(_, elem): &(_, ElemType)| is_sound(elem) && features.type_usage(elem).is_superset(needed);
        Self {
            name: properties.identity.name.clone(),
            kind,
            vector_width: hardware.load_width as usize / 32,
            max_lanes: hardware.max_vector_size,
            shared_bytes: hardware.max_shared_memory_size,
            max_buffer_bytes: properties.memory.max_page_size.try_into().unwrap_or(usize::MAX),
            max_buffers: hardware.max_bindings as usize,
            addressing: match properties.supports_address(AddressType::U64) {
                true => Addressing::Either,
                false => Addressing::Narrow,
            },
            checks_all: false,
            storage: storage.filter(held).collect(),
        }
    }

    /// The number of elements that a unit works on at once. On a CPU that is two registers, so that
    /// a chain of dependent operations does not leave the second pipe idle.
    pub fn lanes(&self) -> usize {
        match self.kind {
            DeviceKind::Cpu(_) => 2 * self.vector_width,
            DeviceKind::Gpu(_) => self.vector_width.min(4),
        }
    }

    /// The number of elements of `dtype` that a unit moves at once: on a GPU 16 bytes, if it can.
    pub fn lanes_of(&self, dtype: DType) -> usize {
        match self.kind {
            DeviceKind::Cpu(_) => self.lanes(),
            DeviceKind::Gpu(_) => (16 / dtype.size()).min(self.max_lanes),
        }
    }

    /// Whether it is a GPU in hardware, for which benchmarks must be large.
    pub fn is_large(&self) -> bool {
        matches!(self.kind, DeviceKind::Gpu(gpu) if !gpu.is_software)
    }

    /// [`Gpu::capability`].
    pub fn capability(&self) -> Option<u32> {
        match self.kind {
            DeviceKind::Gpu(gpu) => gpu.capability,
            DeviceKind::Cpu(_) => None,
        }
    }

    /// [`Gpu::plane`].
    pub fn plane(&self) -> Option<PlaneSize> {
        match self.kind {
            DeviceKind::Gpu(gpu) => gpu.plane,
            DeviceKind::Cpu(_) => None,
        }
    }

    /// Whether tensor maps can use TMA.
    pub fn has_tma(&self) -> bool {
        matches!(self.kind, DeviceKind::Gpu(gpu) if gpu.tma)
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
