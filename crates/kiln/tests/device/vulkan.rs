//! What GPUs under Vulkan would be given, checked with none of them.

use kiln::{DType, ops::Attention};
use kiln_check::{
    offline::{Coverage, Offline, Target},
    vulkan::{Family, lint},
};
use kiln_launch::catch_panic;

use crate::{CORES, fixed_cases};

#[test]
fn every_plan_for_tensor_cores_fits_the_shared_memory_and_the_fragments() {
    let _turn = CORES.lock();
    let coverage = if fixed_cases().is_some() { Coverage::Variants } else { Coverage::Plans };
    let claims_them = |operator: &&kiln_check::Operator| operator.variants.contains(&"mma");
    for (operator, family) in
        kiln::ops::ALL.iter().filter(claims_them).flat_map(|op| Family::ALL.map(|family| (op, family)))
    {
        let findings = lint(operator, family, coverage);
        assert!(findings.iter().any(|finding| finding.variant == "mma"), "{} on {family:?}", operator.name);
        for finding in findings {
            assert_eq!(
                finding.faults, [""; 0],
                "{} {} {} on {family:?}",
                finding.op, finding.variant, finding.case
            );
        }
    }
}

/// The buffers that blocks share depend on both widths and on the options, so the cases do not reach the most.
#[test]
fn attention_and_its_gradient_fit_at_every_width() {
    let _turn = CORES.lock();
    let targets = Family::ALL
        .map(Target::Vulkan)
        .into_iter()
        .chain([Target::Metal, kiln_check::cuda::Arch::Sm75.into()]);
    let widths =
        [[128, 128], [64, 64], [128, 32], [32, 128], [64, 128], [128, 64], [64, 32], [32, 64], [32, 32]];
    for gpu in targets.map(Offline::new) {
        let context = gpu.context();
        for &[dim, value_dim] in &widths[..if fixed_cases().is_some() { 2 } else { widths.len() }] {
            let [q, v] = [dim, value_dim].map(|dim| context.empty(&[1, 2, 200, dim], DType::F16).unwrap());
            let plain = Attention::new(&q, &q, &v).causal(true);
            for op in [plain.clone(), plain.softcap(30.0).window(50).dropout(0.1, 0)] {
                context.run(&op, None, Some("mma")).unwrap();
                context.run_all(&op.backward(&v), &[], Some("mma")).unwrap();
            }
            let launches = gpu.launches();
            assert!(launches.len() >= 6);
            for launch in launches {
                let outcome = catch_panic(|| drop(launch.kernel.define()));
                assert_eq!(outcome, Ok(()), "heads of {dim} and {value_dim} on {}", context.device().name);
            }
        }
    }
}
