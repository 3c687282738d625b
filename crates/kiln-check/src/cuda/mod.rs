//! The offline CUDA check: compiles operators' kernels to machine code with no GPU, and inspects it.
//!
//! An operator runs on an [offline](crate::offline) GPU. Its kernels then go through CubeCL's C++ compiler,
//! NVRTC and ptxas, as they would on that GPU.

mod cubin;
mod machine_code;
mod target;
mod toolkit;

use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::{shared::CppCompiler, target::Cuda};
use kiln_launch::{Operator, catch_panic};
pub use machine_code::{MachineCode, faults};
pub use target::Arch;
pub use toolkit::Toolkit;

use crate::{
    offline::{Coverage, Finding, plans},
    parallel::in_parallel,
};

/// Compiles the plans that `operator`'s fixed cases and benchmarks have on `arch`, for the variants that
/// are `wanted`.
pub fn lint(
    operator: &Operator,
    arch: Arch,
    toolkit: &Toolkit,
    coverage: Coverage,
    wanted: impl Fn(&str) -> bool,
) -> Vec<Finding<MachineCode>> {
    let mut findings = plans(operator, arch.into(), coverage, wanted, |launches| {
        with_listings(in_parallel(launches, |launch| assemble(&*launch.kernel, arch, toolkit)), arch, toolkit)
    });
    for finding in findings.iter_mut().filter(|finding| finding.faults.is_empty()) {
        let claims = operator.claims.iter().find(|(variant, _)| *variant == finding.variant);
        finding.faults = faults(&finding.kernels, claims.map_or(&[], |claims| claims.1), arch);
        if finding.is_benchmark {
            finding.faults.extend(machine_code::main_loop_faults(&finding.kernels, arch));
        }
    }
    findings
}

/// Compiles one kernel for `arch`.
pub fn compile(kernel: &dyn CubeKernel, arch: Arch, toolkit: &Toolkit) -> Result<MachineCode, String> {
    with_listings(vec![assemble(kernel, arch, toolkit)], arch, toolkit).remove(0)
}

/// A kernel that lacks its listing, and the bytes to make that from.
type Assembled = Result<(MachineCode, Vec<u8>), String>;

fn assemble(kernel: &dyn CubeKernel, arch: Arch, toolkit: &Toolkit) -> Assembled {
    let emit = || CppCompiler::<Cuda>::default().compile(kernel.define(), &arch.options());
    let emitted = catch_panic(emit)?.map_err(|error| error.to_string())?;
    let (log, bytes) = toolkit.assemble(&emitted.source, arch)?;
    Ok((MachineCode::read(&log, emitted.source, emitted.shared_memory_size)?, bytes))
}

fn with_listings(kernels: Vec<Assembled>, arch: Arch, toolkit: &Toolkit) -> Vec<Result<MachineCode, String>> {
    let codes: Vec<&[u8]> =
        kernels.iter().map(|kernel| kernel.as_ref().map_or(&[][..], |it| &it.1)).collect();
    let listings = toolkit.disassemble(&codes, arch);
    let finish = |(at, kernel): (usize, Assembled)| {
        let (code, _) = kernel?;
        Ok(MachineCode { listing: listings.as_ref().map_err(String::clone)?[at].clone(), ..code })
    };
    kernels.into_iter().enumerate().map(finish).collect()
}
