//! GPUs under Vulkan that are not there, with the properties that their drivers report.

use cubecl::{
    features::{MmaConfig, Plane},
    ir::{DeviceIdentity, FloatKind},
};
use kiln_launch::{
    MmaInput, Operator, catch_panic,
    runtime::{RecordedLaunch, RecordingClient},
};

use crate::{
    offline::{Coverage, Finding, Target, plans, wgpu_properties},
    parallel::in_parallel,
};

/// A family of GPUs. Each has cooperative matrices of `f16` with `f32` sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// NVIDIA's, from Turing on.
    Nvidia,
    /// AMD's RDNA 3.
    Rdna3,
    /// Intel's Arc A series, under Windows.
    Alchemist,
    /// Intel's Arc B series, under Mesa.
    Battlemage,
}

impl Family {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Nvidia, Self::Rdna3, Self::Alchemist, Self::Battlemage];

    pub(crate) fn recorder(self) -> RecordingClient {
        let (kib, planes, [m, n, k]) = match self {
            Self::Nvidia => (48, [32, 32], [16, 16, 16]),
            Self::Rdna3 => (64, [32, 64], [16, 16, 16]),
            Self::Alchemist => (32, [8, 32], [8, 8, 16]),
            Self::Battlemage => (48, [16, 32], [8, 16, 16]),
        };
        let identity =
            DeviceIdentity { name: format!("{self:?}"), fingerprint: "spirv".into(), physical: None };
        let mut properties = wgpu_properties(identity, kib << 10, &[FloatKind::F16, FloatKind::F32]);
        [properties.hardware.plane_size_min, properties.hardware.plane_size_max] = planes;
        let [half, sum] = MmaInput::F16.elems();
        properties.features.matmul.cmma.insert(MmaConfig {
            a_type: half,
            b_type: half,
            cd_type: sum,
            m,
            n,
            k,
        });
        properties.features.plane |= Plane::NonUniformControlFlow;
        RecordingClient::new("wgpu<spirv>", properties, Default::default())
    }
}

/// Expands the plans of `operator`'s fixed cases and benchmarks. That finds blocks that do not fit the shared memory, and
/// tiles that do not fit the fragments.
pub fn lint(operator: &Operator, family: Family, coverage: Coverage) -> Vec<Finding<()>> {
    let expand = |launch: RecordedLaunch| catch_panic(|| drop(launch.kernel.define()));
    plans(operator, Target::Vulkan(family), coverage, |_| true, |launches| in_parallel(launches, expand))
}
