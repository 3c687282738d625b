//! The whole test of a list of operators, on every backend that this machine has.

use std::{io::Write, str::FromStr};

use kiln_launch::{Addressing, ByteDot, Context, Device, DeviceKind, Gpu, Operator, PlaneSize, Result};

use crate::{Effort, Report, check};

/// The fixed cases that each variant runs in on a [`disguised`] device, where the others get all.
const LIGHT_CASES: usize = 12;

/// Declares tests that run [`assert_conforms`] for these [`Listed`](kiln_launch::Listed) operators: on each backend that
/// `kiln` links, and if that includes CUDA, on simulated GPUs too. It needs `kiln` as a development dependency.
#[macro_export]
macro_rules! tests {
    ($($op:ty),+ $(,)?) => {
        #[test]
        fn every_variant_agrees_with_its_reference() {
            let linked = ::kiln::Backend::ALL.iter().filter(|backend| backend.is_linked());
            let open = |&backend| ::kiln::Session::open(backend).map(|session| session.context().clone());
            let backends = linked.map(|backend| (backend.name(), open(backend)));
            $crate::assert_conforms(&[$($crate::Operator::of::<$op>()),+], &$crate::present(backends));
        }

        #[test]
        fn every_cuda_variant_agrees_with_its_reference_in_the_simulator() {
            if $crate::simulator::is_available(::kiln::Backend::Cuda.is_linked()) {
                let open = || ::kiln::Session::open(::kiln::Backend::Cuda).map(|session| session.context().clone());
                $crate::simulator::assert_conforms(&[$($crate::Operator::of::<$op>()),+], open);
            }
        }
    };
}

/// Prints past the test harness, which would hide the output of a passing test.
#[doc(hidden)]
pub fn say(text: &str) {
    let _ = writeln!(std::io::stderr().lock(), "{text}");
}

/// The named backends that opened. The others are named aloud.
///
/// # Panics
///
/// If none opened, or if `CI` is set and one other than CUDA did not.
#[doc(hidden)]
pub fn present<T>(backends: impl IntoIterator<Item = (&'static str, Result<T>)>) -> Vec<(&'static str, T)> {
    let opened = |(name, outcome): (&'static str, Result<T>)| match outcome {
        Ok(opened) => Some((name, opened)),
        Err(error) => {
            assert!(name == "cuda" || std::env::var_os("CI").is_none(), "{error}");
            say(&format!("\nNOT RUN on {name}: {error}"));
            None
        }
    };
    let present: Vec<_> = backends.into_iter().filter_map(opened).collect();
    assert!(!present.is_empty(), "no backend has a device");
    present
}

/// Runs [`check`] for each operator on each backend, and prints what ran where. A few cases also run
/// with every kernel checked, with 64-bit addresses, and on a CPU with the plans for another core count and vector width.
///
/// `KILN_TEST_OP`, `KILN_TEST_VARIANT`, `KILN_TEST_CASES`, `KILN_TEST_CLASSES` and `KILN_TEST_SEED` choose
/// operators (with commas between them), one variant, the number of random cases, their [classes](Effort::classes) and their seed.
/// `KILN_TEST_FIXED` limits the [fixed cases](Effort::fixed_cases).
///
/// # Panics
///
/// With a list of all that failed. With a CPU and lavapipe among the backends, that includes any proven variant
/// that passed no case. Other GPUs differ in the variants that they offer.
pub fn assert_conforms(operators: &[Operator], backends: &[(&'static str, Context)]) {
    let Request { effort, operators: chosen } = Request::from_env(operators);
    let light = Effort {
        fixed_cases: Some(if effort.fixed_cases.is_some() { 1 } else { LIGHT_CASES }),
        random_cases: effort.random_cases / 6,
        long_rows: false,
        ..effort
    };
    let mut targets = Vec::new();
    for (name, context) in backends {
        say(&format!("\n{name} is {}", context.device().name));
        targets.push((name.to_string(), context.clone(), effort));
        targets.push((format!("checked {name}"), disguised(context), light));
    }
    let report = Report::default();
    std::thread::scope(|scope| {
        for (name, context, effort) in &targets {
            scope.spawn(|| chosen.iter().for_each(|op| check(op, name, context, *effort, &report)));
        }
    });
    say(&report.coverage(&chosen));
    let has = |wanted: fn(&Device) -> bool| backends.iter().any(|(_, context)| wanted(context.device()));
    if effort.variant.is_none()
        && has(|device| matches!(device.kind, DeviceKind::Cpu(_)))
        && has(|device| device.name.contains("llvmpipe"))
    {
        report.require_coverage(&chosen, false);
    }
    report.assert_no_failure();
}

/// What the environment asks to be tested.
pub(crate) struct Request {
    pub effort: Effort,
    pub operators: Vec<Operator>,
}

impl Request {
    pub fn from_env(operators: &[Operator]) -> Self {
        let mut effort = Effort::default();
        effort.random_cases = setting("KILN_TEST_CASES", effort.random_cases);
        effort.fixed_cases = Some(setting("KILN_TEST_FIXED", 0)).filter(|&most| most > 0);
        effort.classes = setting("KILN_TEST_CLASSES", effort.classes);
        effort.seed = setting("KILN_TEST_SEED", effort.seed);
        let name = setting("KILN_TEST_VARIANT", String::new());
        effort.variant =
            operators.iter().flat_map(|op| op.variants).copied().find(|variant| *variant == name);
        assert!(name.is_empty() || effort.variant.is_some(), "there is no variant `{name}`");
        let only = setting("KILN_TEST_OP", String::new());
        let operators: Vec<_> = operators
            .iter()
            .filter(|op| only.is_empty() || only.split(',').any(|name| name == op.name))
            .copied()
            .collect();
        assert!(!operators.is_empty(), "there is no operator `{only}`");
        Self { effort, operators }
    }
}

pub(crate) fn setting<T: FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} cannot be `{text}`"));
    std::env::var(name).map_or(default, parse)
}

/// The device with every launch checked, and with 64-bit addresses for small tensors too, if it has them. A CPU also gets three cores,
/// and AVX2's registers and instructions or AVX-512's registers: whichever it has not. LLVM splits vectors that are
/// too wide, so any processor runs those plans. A software GPU gets the plans for planes whose size varies.
fn disguised(context: &Context) -> Context {
    let mut device = context.device().clone();
    device.checks_all = true;
    if device.addressing == Addressing::Either {
        device.addressing = Addressing::Wide;
    }
    if let DeviceKind::Cpu(cpu) = &mut device.kind {
        (cpu.cores, cpu.registers, device.vector_width) =
            if device.vector_width == 16 { (3, 16, 8) } else { (3, 32, 16) };
        if cpu.byte_dot == ByteDot::Vnni && device.vector_width == 8 {
            cpu.byte_dot = ByteDot::Avx2;
        }
    }
    if let DeviceKind::Gpu(Gpu { plane: Some(plane), is_software: true, .. }) = &mut device.kind {
        *plane = PlaneSize { min: plane.min / 2, max: plane.max * 2 };
    }
    Context::on(context.runtime().clone(), device)
}
