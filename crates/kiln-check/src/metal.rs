//! The offline Metal check: generates operators' source as wgpu would on Apple silicon, and holds it to that GPU's
//! limits. Only a Mac has the compiler that takes it from there.

use cubecl::{
    Compiler,
    ir::{DeviceIdentity, FloatKind, TargetProperties},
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
    offline::{Coverage, Finding, Target, plans, wgpu_properties},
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
    let identity =
        DeviceIdentity { name: "Apple silicon".into(), fingerprint: "metal".into(), physical: None };
    let mut properties =
        wgpu_properties(identity, SHARED_BYTES, &[FloatKind::F16, FloatKind::BF16, FloatKind::F32]);
    properties.hardware.max_bindings = MAX_BUFFERS as u32;
    register_wmma_features(supported_cmma_combinations_metal(&MetalArchitecture::Metal3), &mut properties);
    properties.features.alignment = true;
    RecordingClient::new("wgpu<msl>", properties, TargetProperties { mma: mma_properties_metal() })
}
