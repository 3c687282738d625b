//! What CubeCL reports of every GPU under wgpu.

use cubecl::{
    features::{Plane, TypeUsage},
    ir::{
        AddressType, DeviceIdentity, DeviceProperties, ElemType, FloatKind, HardwareProperties, IntKind,
        MemoryDeviceProperties, UIntKind,
    },
    profile::TimingMethod,
};

use crate::cuda::Arch;

/// Those of one with planes of 32, and no matrix hardware.
pub(crate) fn wgpu_properties(
    identity: DeviceIdentity,
    shared_bytes: usize,
    floats: &[FloatKind],
) -> DeviceProperties {
    let hardware = HardwareProperties {
        max_shared_memory_size: shared_bytes,
        max_cube_count: (65_535, 65_535, 65_535),
        max_cube_dim: (1024, 1024, 1024),
        max_vector_size: 4,
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        ..Arch::Sm80.properties().hardware
    };
    let memory = MemoryDeviceProperties::new(8 << 30, 256);
    let mut properties =
        DeviceProperties::new(Default::default(), memory, hardware, TimingMethod::Device, identity);
    [AddressType::U32, AddressType::U64]
        .into_iter()
        .for_each(|width| properties.register_address_type(width));
    let unsigned = [UIntKind::U8, UIntKind::U16, UIntKind::U32, UIntKind::U64].map(ElemType::UInt);
    let signed = [IntKind::I8, IntKind::I16, IntKind::I32, IntKind::I64].map(ElemType::Int);
    let floats: Vec<_> = floats.iter().copied().map(ElemType::Float).collect();
    for elem in [&[ElemType::Index, ElemType::Bool][..], &unsigned, &signed, &floats].concat() {
        properties.register_type_usage(elem, TypeUsage::all());
    }
    properties.features.plane = Plane::Ops | Plane::Sync;
    properties
}
