//! The kernels of an operator's plans.

use std::collections::{HashMap, HashSet};

use cubecl::prelude::KernelId;
use kiln_launch::{Case, DType, Operator, runtime::RecordedLaunch};

use super::{Offline, Target};
use crate::lacks_type;

/// Which of an operator's cases are compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    /// For each variant the first, in a type that differs from target to target. A variant that claims instructions
    /// gets each type.
    Variants,
    /// For each plan, the first with each set of types and options.
    Plans,
    /// All of them, and so also each class of layouts.
    Cases,
}

/// One plan of one case, with its kernels in the form `K`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finding<K> {
    /// The operator.
    pub op: &'static str,
    /// The variant.
    pub variant: &'static str,
    /// The case's first type, shapes and options.
    pub case: String,
    /// Whether that is one of the benchmarks.
    pub is_benchmark: bool,
    /// Its kernels that compiled.
    pub kernels: Vec<K>,
    /// All that is wrong with it.
    pub faults: Vec<String>,
}

/// The plans that `operator`'s fixed cases and benchmarks have on `target`, for the variants that are `wanted`.
/// `compile` gets one launch of each kernel, and gives what became of each in turn.
pub(crate) fn plans<K: Clone>(
    operator: &Operator,
    target: Target,
    coverage: Coverage,
    wanted: impl Fn(&str) -> bool,
    compile: impl FnOnce(Vec<RecordedLaunch>) -> Vec<Result<K, String>>,
) -> Vec<Finding<K>> {
    let gpu = Offline::new(target);
    let context = gpu.context();
    // Benchmarks come first, since their layouts are the ones whose speed matters.
    let benchmarks = (operator.benchmarks)(context.device()).into_iter().map(|case| (case, true));
    let fixed = DType::FLOATS.iter().flat_map(|&dtype| (operator.cases)(dtype)).map(|case| (case, false));
    let mut cases: Vec<_> = benchmarks.chain(fixed).collect();
    if coverage == Coverage::Variants {
        let turn = if let Target::Cuda(arch) = target { arch as usize } else { 1 };
        cases.sort_by_key(|(case, _)| case.inputs[0].dtype != DType::FLOATS[turn % DType::FLOATS.len()]);
    }
    let (mut variants, mut plans) = (HashSet::new(), HashSet::new());
    let (mut places, mut launches, mut pending) = (HashMap::<KernelId, usize>::new(), Vec::new(), Vec::new());
    for &(ref case, is_benchmark) in &cases {
        let dtype = case.inputs[0].dtype;
        let finding = |variant, faults| Finding {
            op: operator.name,
            variant,
            case: format!("{dtype} {case}"),
            is_benchmark,
            kernels: Vec::new(),
            faults,
        };
        let call = match operator.blank(context, case) {
            Ok(call) if call.outputs().iter().all(|(_, output)| output.numel() == 0) => continue,
            Ok(call) => call,
            Err(error) if lacks_type(context.device(), &error) => continue,
            Err(error) => {
                pending.push((finding("", vec![error.to_string()]), Vec::new()));
                continue;
            }
        };
        for (variant, blocks) in
            call.variants(context.device()).into_iter().zip(call.blocks(context.device()))
        {
            let has_claims = operator.claims.iter().any(|(name, _)| *name == variant);
            let is_new = match coverage {
                Coverage::Variants => variants.insert((variant, has_claims.then_some(dtype))),
                Coverage::Plans => plans.insert((blocks, signature(case))),
                Coverage::Cases => true,
            };
            if !wanted(variant) || !is_new {
                continue;
            }
            // What `from_args` launched is another operator's.
            gpu.launches();
            let outcome = call.run(context, &[], Some(variant)).and_then(|_| context.event().wait());
            let known = launches.len();
            let place = |launch: RecordedLaunch| {
                *places.entry(launch.kernel.id()).or_insert_with(|| {
                    launches.push(launch);
                    launches.len() - 1
                })
            };
            let own: Vec<_> = gpu.launches().into_iter().map(place).collect();
            if launches.len() > known || outcome.is_err() {
                pending
                    .push((finding(variant, outcome.err().iter().map(ToString::to_string).collect()), own));
            }
        }
    }
    let compiled = compile(launches);
    let complete = |(mut finding, own): (Finding<K>, Vec<usize>)| {
        for place in own {
            match compiled[place].clone() {
                Ok(kernel) => finding.kernels.push(kernel),
                Err(error) => finding.faults.push(error),
            }
        }
        finding
    };
    pending.into_iter().map(complete).collect()
}

/// The types of a case's tensors, and the names of its options.
fn signature(case: &Case) -> String {
    let types: Vec<_> = case.inputs.iter().map(|input| (input.name, input.dtype)).collect();
    format!("{types:?} {:?}", case.attrs.keys().collect::<Vec<_>>())
}
