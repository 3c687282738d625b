//! Every variant of every operator, against its reference.

use kiln::{DType, Session, ops};
use kiln_check::{Effort, Report, check};
use kiln_launch::{Context, DeviceKind};

use crate::{CORES, SESSIONS, say};

fn setting<T: std::str::FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} cannot be `{text}`"));
    std::env::var(name).map_or(default, parse)
}

/// The CPU, planned for as if it had three cores, and AVX2's registers or AVX-512's: whichever it
/// has not. LLVM splits vectors that are too wide, so any processor runs these plans.
fn other_cpu(session: &Session) -> Option<Context> {
    let mut device = session.device().clone();
    let DeviceKind::Cpu(cpu) = &mut device.kind else { return None };
    (cpu.cores, cpu.registers, device.vector_width) =
        if device.vector_width == 16 { (3, 16, 8) } else { (3, 32, 16) };
    Some(Context::new(session.context().client(), device))
}

#[test]
fn every_variant_agrees_with_its_reference() {
    let _turn = CORES.lock();
    let effort = Effort {
        dtypes: DType::FLOATS,
        random_cases: setting("KILN_TEST_CASES", 24),
        seed: setting("KILN_TEST_SEED", 0),
    };
    let only = setting("KILN_TEST_OP", String::new());
    let operators: Vec<_> =
        ops::ALL.iter().filter(|op| only.is_empty() || op.name == only).copied().collect();
    assert!(!operators.is_empty(), "there is no operator `{only}`");

    let light = Effort { dtypes: &[DType::F32], random_cases: effort.random_cases / 6, ..effort };
    let mut targets: Vec<_> = SESSIONS.iter().map(|s| (s.backend(), s.context().clone(), effort)).collect();
    targets.extend(SESSIONS.iter().filter_map(other_cpu).map(|context| ("other cpu", context, light)));

    let report = Report::default();
    std::thread::scope(|scope| {
        for (backend, context, effort) in &targets {
            scope.spawn(|| operators.iter().for_each(|op| check(op, backend, context, *effort, &report)));
        }
    });
    let devices =
        SESSIONS.iter().map(|session| format!("{} is {}\n", session.backend(), session.device().name));
    say(&format!("\n{}{}", devices.collect::<String>(), report.coverage(&operators)));
    let failures = report.failures();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}
