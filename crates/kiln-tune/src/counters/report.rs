//! What the counters found, as data and as a table.

use std::fmt;

use kiln_launch::Ran;
use serde::Serialize;

use super::{GpuReading, ProcessorCounts};
use crate::{Figures, Tally};

/// What a session ran. Whatever was not measured is `None`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The time since counting began.
    pub seconds: f64,
    /// The device's roofline.
    pub figures: Figures,
    /// Each variant of each operator that ran, the slowest first.
    pub operators: Vec<OperatorCounts>,
    /// What the tuner did. Its own launches are not among the operators'.
    pub tuning: Tally,
    /// What the whole process did.
    pub processor: ProcessorCounts,
    /// The state of the GPU at the time of the report.
    pub gpu: GpuReading,
}

/// The calls of one variant of an operator.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct OperatorCounts {
    /// The operator.
    pub op: &'static str,
    /// The variant.
    pub variant: &'static str,
    /// All its calls.
    pub calls: u64,
    /// Their floating-point operations.
    pub flops: u128,
    /// The bytes that they had to read and write.
    pub bytes: u128,
    /// The calls whose work depends on what their tensors hold. They count with the most that it can be,
    /// and leave no share of the roofline.
    pub inexact_calls: u64,
    /// The calls that were timed. One that compiles never is.
    pub timed_calls: u64,
    /// Their time on the device. On a CPU that includes the launch.
    pub seconds: Option<f64>,
    /// The least time that the roofline allows them, over the time that they took.
    pub roofline: Option<f64>,
    /// The launches that had to compile their kernel.
    pub compiles: u64,
    /// The time of the calls that did.
    pub compile_seconds: f64,
    /// The launches that found it compiled, apart from those in device graphs.
    pub kernel_hits: u64,
    #[serde(skip)]
    least_seconds: f64,
}

impl OperatorCounts {
    pub(super) fn add(&mut self, call: &Ran, figures: &Figures) {
        (self.op, self.variant) = (call.op, call.variant);
        self.calls += 1;
        if !call.exact {
            (self.inexact_calls, self.roofline) = (self.inexact_calls + 1, None);
        }
        self.flops += call.cost.flops as u128;
        self.bytes += call.cost.bytes as u128;
        self.compiles += call.compiles as u64;
        self.kernel_hits += (call.kernels - call.compiles) as u64;
        match call.span {
            Some((_, time)) if call.compiles > 0 => self.compile_seconds += time.as_secs_f64(),
            Some((_, time)) => {
                let seconds = self.seconds.unwrap_or(0.0) + time.as_secs_f64();
                self.timed_calls += 1;
                self.least_seconds += figures.roofline(call.cost.flops as f64, call.cost.bytes as f64);
                (self.seconds, self.roofline) = (
                    Some(seconds),
                    (self.inexact_calls == 0 && seconds > 0.0).then(|| self.least_seconds / seconds),
                );
            }
            None => {}
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum =
            |part: fn(&OperatorCounts) -> f64| self.operators.iter().fold(0.0, |sum, row| sum + part(row));
        let timed = sum(|row| row.seconds.unwrap_or(0.0));
        let mut line = |[op, variant, cells @ ..]: [&str; 9]| {
            write!(f, "{op:22}{variant:13}")?;
            cells.iter().try_for_each(|cell| write!(f, "{cell:>10}")).and_then(|()| writeln!(f))
        };
        line(["operator", "variant", "calls", "timed", "ms", "share", "GFLOP", "GB", "roofline"])?;
        for row in &self.operators {
            let percent =
                |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.0}%", 100.0 * share));
            let bound = if row.inexact_calls > 0 { "≤" } else { "" };
            line([
                row.op,
                row.variant,
                &row.calls.to_string(),
                &row.timed_calls.to_string(),
                &row.seconds.map_or("-".into(), |seconds| format!("{:.1}", 1e3 * seconds)),
                &percent(row.seconds.filter(|_| timed > 0.0).map(|seconds| seconds / timed)),
                &format!("{bound}{:.2}", row.flops as f64 / 1e9),
                &format!("{bound}{:.2}", row.bytes as f64 / 1e9),
                &percent(row.roofline),
            ])?;
        }
        let (compiling, Tally { hits, misses, races, seconds, .. }) =
            (sum(|row| row.compile_seconds), self.tuning);
        writeln!(
            f,
            "\nOf {:.2} s: {timed:.2} in timed calls, {compiling:.2} compiling, {seconds:.2} tuning",
            self.seconds
        )?;
        writeln!(
            f,
            "Kernels: {} compiles, {} cache hits",
            sum(|row| row.compiles as f64),
            sum(|row| row.kernel_hits as f64)
        )?;
        writeln!(f, "Tuner: {hits} cache hits, {misses} misses, {races} races")?;
        let ProcessorCounts { cycles, instructions, cache_misses, page_faults } = self.processor;
        let counts = [
            ("cycles", cycles),
            ("instructions", instructions),
            ("cache misses", cache_misses),
            ("page faults", page_faults),
        ];
        writeln!(f, "Processor: {}", list(counts))?;
        let GpuReading { watts, celsius, core_mhz, memory_mhz } = self.gpu;
        let readings = [
            ("power in W", watts),
            ("temperature in °C", celsius),
            ("core MHz", core_mhz),
            ("memory MHz", memory_mhz),
        ];
        write!(f, "GPU: {}", list(readings))
    }
}

fn list<T: fmt::Display>(counters: [(&str, Option<T>); 4]) -> String {
    if counters.iter().all(|(_, value)| value.is_none()) {
        return "this machine offers no counters".into();
    }
    let one = |(name, value): (&str, Option<T>)| {
        value.map_or(format!("{name} absent"), |value| format!("{name} {value}"))
    };
    counters.map(one).join(", ")
}
