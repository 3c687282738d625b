//! The test of single variants, for a machine that has no Rust.

use anyhow::{Context, Result, ensure};
use kiln::{DType, DeviceKind, Session, ops};
use kiln_check::{Effort, Report, check};
use serde_json::json;

/// The most work in a case under `--small`, in FLOPs plus bytes.
const SMALL: usize = 20 << 20;

/// The variant to check, and how hard.
#[derive(clap::Args)]
pub struct Options {
    /// The operator
    op: String,
    /// Its variant, which may be an unproven one
    variant: String,
    /// Only small fixed cases in f32 and bf16, for a run under a sanitizer
    #[arg(long)]
    small: bool,
    /// Only a sample of the cases
    #[arg(long, conflicts_with = "small")]
    quick: bool,
}

/// Prints the device and the variants.
pub fn list(session: &Session) {
    let device = session.device();
    let variants = ops::ALL.iter().flat_map(|op| {
        op.variants
            .iter()
            .map(|name| json!({ "op": op.name, "variant": name, "unproven": !(op.is_proven)(name, device) }))
    });
    let variants: Vec<_> = variants.collect();
    println!(
        "{}",
        json!({ "backend": session.backend(), "device": device.name, "large": device.is_large(), "variants": variants })
    );
}

/// Runs the cases that the variant has a plan for. It fails if any does.
pub fn run(session: &Session, Options { op, variant, small, quick }: &Options) -> Result<()> {
    let operator = ops::ALL
        .iter()
        .find(|other| other.name == op)
        .with_context(|| format!("there is no operator `{op}`"))?;
    let variant = operator.variants.iter().copied().find(|name| name == variant).with_context(|| {
        format!("{op} has no variant `{variant}`; choose from {}", operator.variants.join(", "))
    })?;
    let full = Effort { variant: Some(variant), ..Effort::default() };
    let effort = match small {
        true => Effort {
            dtypes: &[DType::F32, DType::BF16],
            random_cases: 0,
            long_rows: false,
            most_work: SMALL,
            ..full
        },
        false if *quick => Effort { fixed_cases: Some(6), random_cases: 3, ..full },
        false => full,
    };
    let report = Report::default();
    check(operator, session.backend(), session.context(), effort, &report);
    // Small cases then get the widest tiles, and persistent kernels wrap.
    let mut device = session.device().clone();
    if let (DeviceKind::Gpu(gpu), true) = (&mut device.kind, operator.unproven.contains(&variant)) {
        gpu.multiprocessors = 2;
        let posed = kiln::Context::on(session.context().runtime().clone(), device);
        check(operator, "two multiprocessors", &posed, Effort { long_rows: false, ..effort }, &report);
    }
    let failures = report.failures();
    println!("{}", json!({ "passed": report.passed(), "failures": failures }));
    ensure!(failures.is_empty(), "{} cases failed", failures.len());
    Ok(())
}
