//! The GPUs that kernels are compiled for, as CubeCL's CUDA runtime would describe them.

use std::fmt;

use cubecl::{
    features::{Plane, Tma, TypeUsage},
    ir::{
        DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties, MemoryDeviceProperties,
        OpaqueType,
    },
    profile::TimingMethod,
};
use cubecl_cpp::{
    cuda::{arch::CudaArchitecture, mma::CudaCmmaCompiler},
    shared::{CompilationOptions, CppSupportedFeatures, register_supported_types, register_wmma_features},
};

/// A generation of NVIDIA GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// A T4.
    Sm75,
    /// An A100.
    Sm80,
    /// An RTX 4090.
    Sm89,
    /// An H100, with the instructions that only it has.
    Sm90a,
    /// An RTX 5090. CubeCL compiles for `sm_120a`.
    Sm120,
}

impl Arch {
    /// All, oldest first.
    pub const ALL: [Self; 5] = [Self::Sm75, Self::Sm80, Self::Sm89, Self::Sm90a, Self::Sm120];

    /// Its compute capability times ten, its multiprocessors, and the KiB of shared memory that a cube can have.
    fn limits(self) -> (u32, u32, usize) {
        [(75, 40, 64), (80, 108, 163), (89, 128, 99), (90, 132, 227), (120, 170, 99)][self as usize]
    }

    /// The most shared memory that a cube can have, in bytes.
    pub fn shared_bytes(self) -> usize {
        self.limits().2 << 10
    }

    pub(crate) fn properties(self) -> DeviceProperties {
        let (version, multiprocessors, _) = self.limits();
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: 32,
            plane_size_max: 32,
            max_bindings: 1024,
            max_shared_memory_size: self.shared_bytes(),
            max_cube_count: (i32::MAX as u32, 65_535, 65_535),
            max_units_per_cube: 1024,
            max_cube_dim: (1024, 1024, 64),
            num_streaming_multiprocessors: Some(multiprocessors),
            num_tensor_cores: Some(4),
            min_tensor_cores_dim: Some(8),
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: usize::MAX,
            cube_mma_reserved_shared_memory: 0,
        };
        let identity = DeviceIdentity {
            name: self.to_string(),
            fingerprint: format!("ptx_sm{version}"),
            physical: None,
        };
        let memory = MemoryDeviceProperties::new(20 << 30, 512);
        let mut properties =
            DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
        register_supported_types(&mut properties);
        if version >= 80 {
            properties.register_type_usage(ElemType::Float(FloatKind::TF32), TypeUsage::Conversion);
        }
        properties.register_opaque_type(OpaqueType::Barrier);
        let fragments = CudaCmmaCompiler::Cpp
            .supported_cmma_combinations(&CudaArchitecture { version, tensor_cores: true });
        register_wmma_features(fragments, &mut properties);
        let features = &mut properties.features;
        features.plane = Plane::Ops | Plane::Sync | Plane::NonUniformControlFlow;
        (features.memory_reinterpret, features.alignment, features.copy_async) = (true, true, version >= 80);
        if version >= 90 {
            features.tma.insert(Tma::Base);
            features.cube_cluster = true;
            properties.register_opaque_type(OpaqueType::TensorMap);
        }
        properties
    }

    pub(super) fn options(self) -> CompilationOptions {
        let has_clusters = self.limits().0 >= 90;
        let supports_features = CppSupportedFeatures {
            grid_constants: true,
            clusters: has_clusters,
            fast_math: true,
            fast_tanh: true,
            elect_sync: has_clusters,
            dp4a: true,
        };
        CompilationOptions { warp_size: 32, supports_features, ..Default::default() }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version = self.limits().0;
        f.pad(&format!("sm_{version}{}", if version >= 90 { "a" } else { "" }))
    }
}
