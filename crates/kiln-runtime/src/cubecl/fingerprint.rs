//! What CubeCL tells only in the text of a device's fingerprint. The tests hold each match against its source.

use cubecl::ir::DeviceProperties;
use cubecl_runtime::config::compilation::F16Evaluation;

/// How the CPU runtime has chosen to evaluate f16, if these are its properties.
pub fn f16_evaluation(properties: &DeviceProperties) -> Option<F16Evaluation> {
    let is_chosen = |mode: &_| properties.identity.fingerprint.ends_with(&format!("-f16_{mode}"));
    [F16Evaluation::PerOperation, F16Evaluation::Chain, F16Evaluation::Accumulators]
        .into_iter()
        .find(is_chosen)
}
