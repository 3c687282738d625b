//! What plans need to know about a GPU.

use cubecl::{
    features::{Plane, Tma},
    ir::{DeviceProperties, ElemType, FloatKind, IntKind},
};
use serde::{Deserialize, Serialize};

use crate::DType;

/// The number of multiprocessors that is assumed where the driver does not say.
const TYPICAL_MULTIPROCESSORS: usize = 32;

/// The properties of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpu {
    /// The number of units in a plane, if that is fixed and plane operations work.
    pub plane: Option<usize>,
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

/// The matmul that a plane makes on tensor cores: [side, k_len] by [k_len, side].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Fragment {
    pub input: MmaInput,
    pub side: usize,
    pub k_len: usize,
}

impl Gpu {
    pub(crate) fn of(DeviceProperties { hardware, features, identity, .. }: &DeviceProperties) -> Self {
        let fixed = hardware.plane_size_min == hardware.plane_size_max;
        let fragment = |input: MmaInput| {
            let [elem, sum] = input.elems();
            let square = features.matmul.cmma.iter().filter(|config| config.m == config.n);
            let typed =
                square.filter(|config| (config.a_type, config.b_type, config.cd_type) == (elem, elem, sum));
            let largest = typed.max_by_key(|config| (config.m, config.k))?;
            Some(Fragment { input, side: largest.m as usize, k_len: largest.k as usize })
        };
        Self {
            plane: (fixed && features.plane.contains(Plane::Ops)).then_some(hardware.plane_size_max as usize),
            max_units: hardware.max_units_per_cube as usize,
            multiprocessors: hardware
                .num_streaming_multiprocessors
                .map_or(TYPICAL_MULTIPROCESSORS, |count| count as usize),
            tma: features.tma.contains(Tma::Base),
            capability: identity.fingerprint.strip_prefix("ptx_sm").and_then(|digits| digits.parse().ok()),
            is_software: identity.name.starts_with("llvmpipe"),
            fragments: MmaInput::ALL.map(fragment),
        }
    }

    /// Whether it has `wgmma`. Later generations than Hopper have TMA, but not that.
    pub fn has_wgmma(&self) -> bool {
        self.capability == Some(90)
    }

    /// The largest square matmul that its tensor cores make of `input`.
    pub fn fragment(&self, input: MmaInput) -> Option<Fragment> {
        self.fragments[input as usize]
    }
}
