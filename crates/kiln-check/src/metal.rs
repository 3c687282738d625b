//! The offline Metal check: generates operators' source as wgpu would on Apple silicon, and holds it to that GPU's
//! limits. Only a Mac has the compiler that takes it from there.

use cubecl::{
    Compiler,
    features::{Plane, TypeUsage},
    ir::{
        AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties, IntKind,
        MemoryDeviceProperties, TargetProperties, UIntKind,
    },
    profile::TimingMethod,
};
use cubecl_cpp::{
    metal::{arch::MetalArchitecture, mma::mma_properties_metal, supported_cmma_combinations_metal},
    shared::{CppCompiler, register_wmma_features},
    target::Metal,
};
use kiln_launch::{
    Operator, catch_panic,
    runtime::{RecordedLaunch, RecordingClient},
};

use crate::{
    offline::{Coverage, Finding, Target, plans},
    parallel::in_parallel,
};

const SHARED_BYTES: usize = 32 << 10;
const MAX_BUFFERS: usize = 28;

/// The source of the plans that `operator`'s fixed cases and benchmarks have.
pub fn lint(operator: &Operator, coverage: Coverage) -> Vec<Finding<String>> {
    plans(operator, Target::Metal, coverage, |_| true, |launches| in_parallel(launches, source))
}

fn source(RecordedLaunch { kernel, arguments, .. }: RecordedLaunch) -> Result<String, String> {
    let emit = || CppCompiler::<Metal>::default().compile(kernel.define(), &Default::default());
    let (emitted, name) = (catch_panic(emit)?.map_err(|error| error.to_string())?, kernel.name());
    // One more buffer may guard it.
    match (emitted.shared_memory_size, arguments.resources.len() + 1) {
        (bytes, _) if bytes > SHARED_BYTES => {
            Err(format!("{name} needs {bytes} bytes of shared memory, of {SHARED_BYTES}"))
        }
        (_, buffers) if buffers > MAX_BUFFERS => {
            Err(format!("{name} needs {buffers} buffers, of {MAX_BUFFERS}"))
        }
        _ => Ok(emitted.source),
    }
}

/// A client with the properties that CubeCL gives Apple silicon.
pub(crate) fn recorder() -> RecordingClient {
    let hardware = HardwareProperties {
        max_bindings: MAX_BUFFERS as u32,
        max_shared_memory_size: SHARED_BYTES,
        max_cube_count: (65_535, 65_535, 65_535),
        max_cube_dim: (1024, 1024, 1024),
        max_vector_size: 4,
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        ..crate::cuda::Arch::Sm80.properties().hardware
    };
    let identity =
        DeviceIdentity { name: "Apple silicon".into(), fingerprint: "metal".into(), physical: None };
    let memory = MemoryDeviceProperties::new(8 << 30, 256);
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
    [AddressType::U32, AddressType::U64]
        .into_iter()
        .for_each(|width| properties.register_address_type(width));
    let unsigned = [UIntKind::U8, UIntKind::U16, UIntKind::U32, UIntKind::U64].map(ElemType::UInt);
    let signed = [IntKind::I8, IntKind::I16, IntKind::I32, IntKind::I64].map(ElemType::Int);
    let floats = [FloatKind::F16, FloatKind::BF16, FloatKind::F32].map(ElemType::Float);
    for elem in [&[ElemType::Index, ElemType::Bool][..], &unsigned, &signed, &floats].concat() {
        properties.register_type_usage(elem, TypeUsage::all());
    }
    register_wmma_features(supported_cmma_combinations_metal(&MetalArchitecture::Metal3), &mut properties);
    (properties.features.plane, properties.features.alignment) = (Plane::Ops | Plane::Sync, true);
    RecordingClient::new("wgpu<msl>", properties, TargetProperties { mma: mma_properties_metal() })
}
