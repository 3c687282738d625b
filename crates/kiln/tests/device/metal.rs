//! What a Mac would be given, checked with no Mac.

use std::process::Command;

use kiln_check::{metal::lint, offline::Coverage};

use crate::{CORES, fixed_cases, say};

#[test]
fn every_plan_has_metal_source_with_safe_math_within_apples_limits() {
    let _turn = CORES.lock();
    let coverage = if fixed_cases().is_some() { Coverage::Variants } else { Coverage::Plans };
    let (mut kernels, mut faults) = (0, Vec::new());
    for operator in kiln::ops::ALL {
        let findings = lint(operator, coverage);
        assert!(!findings.is_empty(), "{} has no plan", operator.name);
        for finding in findings {
            faults.extend(
                finding
                    .faults
                    .iter()
                    .map(|fault| format!("{} {} {}: {fault}", finding.op, finding.variant, finding.case)),
            );
            for source in &finding.kernels {
                let (before, _) = source.split_once("[[kernel]]").expect(source);
                assert!(before.contains("#pragma METAL fp math_mode(safe)"), "{source}");
                kernels += 1;
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    say(&format!("\nMetal's source was generated for {kernels} kernels; NOT COMPILED, for lack of a Mac"));
}

/// With SPIR-V, CubeCL's build script needs the Vulkan SDK there.
#[test]
fn a_mac_builds_wgpu_with_metal_and_without_spirv() {
    let mut tree = Command::new(env!("CARGO"));
    tree.args(
        "tree --locked --workspace --features kiln-train/wgpu --target aarch64-apple-darwin --prefix none"
            .split(' '),
    );
    let output =
        tree.args(["--format", "{p} {f},"]).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
    let listing = String::from_utf8_lossy(&output.stdout);
    let line =
        listing.lines().find(|line| line.starts_with("cubecl-wgpu ")).unwrap_or_else(|| panic!("{output:?}"));
    assert!(line.contains("msl,") && !line.contains("spirv"), "{line}");
}
