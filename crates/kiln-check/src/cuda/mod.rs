//! The offline CUDA check: compiles operators' kernels to machine code with no GPU, and inspects it.
//!
//! An operator runs on an [`Offline`] GPU. Its kernels then go through CubeCL's C++ compiler,
//! NVRTC and ptxas, as they would on that GPU.

mod cubin;
mod machine_code;
mod offline;
mod target;
mod toolkit;

use std::{
    collections::{HashMap, HashSet},
    sync::Mutex,
};

use cubecl::{Compiler, CubeKernel, prelude::KernelId};
use cubecl_cpp::{shared::CppCompiler, target::Cuda};
use kiln_launch::{Case, DType, Operator, catch_panic};
pub use machine_code::{MachineCode, faults};
pub use offline::Offline;
pub use target::Arch;
pub use toolkit::Toolkit;

/// Which of an operator's cases are compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// For each variant, the first with each type of its first input.
    Variants,
    /// For each plan, the first with each set of types and options.
    Plans,
    /// All of them, and so also each class of layouts.
    Cases,
}

/// One plan of one case, compiled.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finding {
    /// The operator.
    pub op: &'static str,
    /// The variant.
    pub variant: &'static str,
    /// The case's first type, shapes and options.
    pub case: String,
    /// Its kernels that compiled.
    pub kernels: Vec<MachineCode>,
    /// All that is wrong with it.
    pub faults: Vec<String>,
}

/// Compiles the plans that `operator`'s fixed cases and benchmarks have on `arch`, for the variants that
/// are `wanted`.
pub fn lint(
    operator: &Operator,
    arch: Arch,
    toolkit: &Toolkit,
    coverage: Coverage,
    wanted: impl Fn(&str) -> bool,
) -> Vec<Finding> {
    let gpu = Offline::new(arch);
    let context = gpu.context();
    // Benchmarks come first, since their layouts are the ones whose speed matters.
    let mut cases = (operator.benchmarks)(context.device());
    cases.extend(DType::FLOATS.iter().flat_map(|&dtype| (operator.cases)(dtype)));
    let (mut variants, mut plans) = (HashSet::new(), HashSet::new());
    let (mut kernels, mut pending) = (HashMap::new(), Vec::new());
    for case in &cases {
        let finding = |variant, faults| Finding {
            op: operator.name,
            variant,
            case: format!("{} {case}", case.inputs[0].dtype),
            kernels: Vec::new(),
            faults,
        };
        let call = match operator.blank(context, case) {
            Ok(call) if call.outputs().iter().all(|(_, output)| output.numel() == 0) => continue,
            Ok(call) => call,
            Err(error) => {
                pending.push((finding("", vec![error.to_string()]), Vec::new()));
                continue;
            }
        };
        for (variant, blocks) in
            call.variants(context.device()).into_iter().zip(call.blocks(context.device()))
        {
            let is_new = match coverage {
                Coverage::Variants => variants.insert((variant, case.inputs[0].dtype)),
                Coverage::Plans => plans.insert((blocks, signature(case))),
                Coverage::Cases => true,
            };
            if !wanted(variant) || !is_new {
                continue;
            }
            // What `from_args` launched is another operator's.
            gpu.launches();
            let outcome = call.run(context, &[], Some(variant)).and_then(|_| context.event().wait());
            let (launched, known) = (gpu.launches(), kernels.len());
            let ids: Vec<_> = launched.iter().map(|launch| launch.kernel.id()).collect();
            kernels.extend(ids.iter().cloned().zip(launched.into_iter().map(|launch| launch.kernel)));
            if kernels.len() > known || outcome.is_err() {
                pending
                    .push((finding(variant, outcome.err().iter().map(ToString::to_string).collect()), ids));
            }
        }
    }
    let compiled = compile_all(kernels, arch, toolkit);
    let judge = |(mut finding, ids): (Finding, Vec<KernelId>)| {
        for id in &ids {
            match &compiled[id] {
                Ok(code) => finding.kernels.push(code.clone()),
                Err(error) => finding.faults.push(error.clone()),
            }
        }
        if finding.faults.is_empty() {
            let claims = operator.claims.iter().find(|(variant, _)| *variant == finding.variant);
            finding.faults = faults(&finding.kernels, claims.map_or(&[], |claims| claims.1), arch);
        }
        finding
    };
    pending.into_iter().map(judge).collect()
}

/// The types of a case's tensors, and the names of its options.
fn signature(case: &Case) -> String {
    let types: Vec<_> = case.inputs.iter().map(|input| (input.name, input.dtype)).collect();
    format!("{types:?} {:?}", case.attrs.keys().collect::<Vec<_>>())
}

type Compiled = HashMap<KernelId, Result<MachineCode, String>>;

fn compile_all(kernels: HashMap<KernelId, Box<dyn CubeKernel>>, arch: Arch, toolkit: &Toolkit) -> Compiled {
    let (queue, compiled) = (Mutex::new(kernels.into_iter()), Mutex::new(HashMap::new()));
    let work = || {
        let taken = std::iter::from_fn(|| queue.lock().ok()?.next());
        let (ids, assembled): (Vec<_>, Vec<_>) =
            taken.map(|(id, kernel)| (id, assemble(&*kernel, arch, toolkit))).unzip();
        let codes = with_listings(assembled, arch, toolkit);
        compiled.lock().map(|mut compiled| compiled.extend(ids.into_iter().zip(codes))).ok();
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    compiled.into_inner().unwrap_or_default()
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
