//! What plans need to know about a GPU.

use cubecl::{
    features::{Plane, Tma},
    ir::{DeviceIdentity, DeviceProperties, ElemType, FloatKind, IntKind},
};
use serde::{Deserialize, Serialize};

use crate::DType;

/// The number of multiprocessors that is assumed where the driver does not say.
const TYPICAL_MULTIPROCESSORS: usize = 32;

/// What wgpu reports under Metal on any GPU but Apple's. CubeCL lists fragments there too, which those GPUs lack.
const INTEL_MAC: PlaneSize = PlaneSize { min: 4, max: 64 };

/// The properties of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// The number of units in a plane, if plane operations work and every plane is full.
    pub plane: Option<PlaneSize>,
    /// The most units in a cube.
    pub max_units: usize,
    /// The number of multiprocessors.
    pub multiprocessors: usize,
    /// Whether it has TMA.
    pub tma: bool,
    /// An NVIDIA GPU's compute capability under CUDA, times ten.
    pub capability: Option<u32>,
    /// Whether it is a program that imitates a GPU.
    pub is_software: bool,
    fragments: [Option<Fragment>; MmaInput::ALL.len()],
}

/// The units in a plane, a power of two. Where the bounds differ, the driver chooses for each kernel, and `PLANE_DIM` tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct PlaneSize {
    pub min: usize,
    pub max: usize,
}

/// A type that tensor cores multiply. Floats add up in `f32`, and integers in `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum MmaInput {
    F16,
    BF16,
    /// An `f32` of which the upper 19 bits count.
    TF32,
    I8,
}

impl MmaInput {
    const ALL: [Self; 4] = [Self::F16, Self::BF16, Self::TF32, Self::I8];

    /// The one that holds every value of `dtype`.
    pub fn exact(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::BF16),
            DType::I8 => Some(Self::I8),
            _ => None,
        }
    }

    /// Its type in kernels, and that of its accumulators.
    pub fn elems(self) -> [ElemType; 2] {
        let float = |kind| [kind, FloatKind::F32].map(ElemType::Float);
        match self {
            Self::F16 => float(FloatKind::F16),
            Self::BF16 => float(FloatKind::BF16),
            Self::TF32 => float(FloatKind::TF32),
            Self::I8 => [IntKind::I8, IntKind::I32].map(ElemType::Int),
        }
    }
}

/// The matmul that a plane makes on tensor cores: [rows, k_len] by [k_len, cols].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Fragment {
    pub input: MmaInput,
    pub rows: usize,
    pub cols: usize,
    pub k_len: usize,
}

impl Gpu {
    pub(crate) fn of(DeviceProperties { hardware, features, identity, .. }: &DeviceProperties) -> Self {
        let fragment = |input: MmaInput| {
            let ([elem, sum], all) = (input.elems(), features.matmul.cmma.iter());
            let typed =
                all.filter(|config| (config.a_type, config.b_type, config.cd_type) == (elem, elem, sum));
            let best = typed.max_by_key(|config| (config.m.min(config.n), config.m * config.n, config.k))?;
            Some(Fragment { input, rows: best.m as usize, cols: best.n as usize, k_len: best.k as usize })
        };
        let plane =
            PlaneSize { min: hardware.plane_size_min as usize, max: hardware.plane_size_max as usize };
        // A plane of varying size is sure to be full only from SPIR-V 1.6 on. CubeCL writes that for Vulkan 1.3, and does not
        // tell the version; cooperative matrices are the sign of it, since they need full planes themselves.
        let is_full = plane.min == plane.max || !features.matmul.cmma.is_empty() && plane != INTEL_MAC;
        Self {
            plane: (is_full && features.plane.contains(Plane::Ops)).then_some(plane),
            max_units: hardware.max_units_per_cube as usize,
            multiprocessors: hardware
                .num_streaming_multiprocessors
                .map_or(TYPICAL_MULTIPROCESSORS, |count| count as usize),
            tma: features.tma.contains(Tma::Base),
            capability: Self::capability_of(identity),
            is_software: identity.name.starts_with("llvmpipe"),
            fragments: MmaInput::ALL.map(fragment),
        }
    }

    /// The [`capability`](Self::capability) of a device.
    #[doc(hidden)]
    pub fn capability_of(identity: &DeviceIdentity) -> Option<u32> {
        identity.fingerprint.strip_prefix("ptx_sm")?.parse().ok()
    }

    /// Whether it has `wgmma`. Later generations than Hopper have TMA, but not that.
    pub fn has_wgmma(&self) -> bool {
        self.capability == Some(90)
    }

    /// The largest matmul that its tensor cores make of `input`.
    pub fn fragment(&self, input: MmaInput) -> Option<Fragment> {
        self.fragments[input as usize]
    }
}
