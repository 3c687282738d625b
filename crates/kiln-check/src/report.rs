//! What ran where, and what failed.

use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::{Mutex, MutexGuard, PoisonError},
};

use kiln_launch::Operator;

/// The outcome of [`check`](crate::check) calls, which may come from several threads.
#[derive(Debug, Default)]
pub struct Report(Mutex<Outcomes>);

#[derive(Debug, Default)]
struct Outcomes {
    /// For each operator and variant, the number of passing cases on each backend.
    passed: BTreeMap<(&'static str, &'static str), BTreeMap<String, usize>>,
    failures: Vec<String>,
}

impl Report {
    /// One line for each failure.
    pub fn failures(&self) -> Vec<String> {
        self.outcomes().failures.clone()
    }

    /// The number of passing cases, over all variants and backends.
    pub fn passed(&self) -> usize {
        self.outcomes().passed.values().flat_map(BTreeMap::values).sum()
    }

    /// The number of variants that passed a case.
    pub(crate) fn variants(&self) -> usize {
        self.outcomes().passed.len()
    }

    #[track_caller]
    pub(crate) fn assert_no_failure(&self) {
        let failures = self.failures();
        assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
    }

    /// One line for each variant of `operators`: the cases it passed on each backend, or that it
    /// passed on none.
    pub(crate) fn coverage(&self, operators: &[Operator]) -> String {
        let outcomes = self.outcomes();
        let mut table = String::new();
        for operator in operators {
            for &variant in operator.variants {
                let cases = match outcomes.passed.get(&(operator.name, variant)) {
                    Some(backends) => {
                        let counts = backends.iter().map(|(backend, count)| format!("{count} on {backend}"));
                        counts.collect::<Vec<_>>().join(", ")
                    }
                    None if operator.unproven.contains(&variant) => {
                        "NOT RUN here: it is unproven".to_string()
                    }
                    None => format!(
                        "NOT RUN: {}",
                        excuse(operator, variant).unwrap_or("it passed no case on any backend")
                    ),
                };
                let _ = writeln!(table, "{:<22} {variant:<13} {cases}", operator.name);
            }
        }
        table
    }

    /// Counts it as a failure if a variant of `operators` passed no case and has no excuse: among the `unproven`, or
    /// else among the others.
    pub(crate) fn require_coverage(&self, operators: &[Operator], unproven: bool) {
        for operator in operators {
            for &variant in
                operator.variants.iter().filter(|variant| operator.unproven.contains(variant) == unproven)
            {
                let ran = self.outcomes().passed.contains_key(&(operator.name, variant));
                if !ran && excuse(operator, variant).is_none() {
                    let advice = "add one, or give the reason in `Listed::UNREACHED`";
                    self.failed(
                        operator,
                        "every backend",
                        format!("variant {variant} passed no case; {advice}"),
                    );
                }
            }
        }
    }

    pub(crate) fn ran(&self, operator: &Operator, variant: &'static str, backend: &str) {
        let mut outcomes = self.outcomes();
        let backends = outcomes.passed.entry((operator.name, variant)).or_default();
        *backends.entry(backend.to_string()).or_default() += 1;
    }

    pub(crate) fn failed(&self, operator: &Operator, backend: &str, reason: String) {
        self.outcomes().failures.push(format!("{} on {backend}: {reason}", operator.name));
    }

    fn outcomes(&self) -> MutexGuard<'_, Outcomes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn excuse(operator: &Operator, variant: &str) -> Option<&'static str> {
    operator.unreached.iter().find(|(name, _)| *name == variant).map(|(_, reason)| *reason)
}
