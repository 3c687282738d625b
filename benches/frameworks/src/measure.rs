//! Timing a model's steps.

use std::{fs, time::Instant};

use anyhow::Result;
use serde_json::json;

/// One step of a model. It gives its result, once that is on the host.
pub type Step = Box<dyn FnMut() -> Result<Vec<f32>>>;

/// The steps whose results are reported. They are not among the timed ones, as they compile and tune.
const CHECKED: usize = 3;

/// The most values that are reported of each.
const SAMPLE: usize = 2048;

/// Steps are timed for this long, and at least so many.
const SECONDS: f64 = 2.0;
const LEAST_STEPS: usize = 5;

/// Runs `step`, and prints as JSON its first time, its later ones, a sample of its first results, and its memory: the peak, and the mapped code in that.
pub fn report(mut step: Step) -> Result<()> {
    // What loading took at its peak says nothing of the kernels.
    // SAFETY: the call has no precondition.
    unsafe { libmimalloc_sys::mi_collect(true) };
    let _ = fs::write("/proc/self/clear_refs", "5");
    let (mut times, mut sample) = (Vec::new(), Vec::new());
    while times.len() < CHECKED + LEAST_STEPS || times[CHECKED..].iter().sum::<f64>() < SECONDS {
        let start = Instant::now();
        let result = step()?;
        times.push(start.elapsed().as_secs_f64());
        if times.len() <= CHECKED {
            sample.extend(result.iter().step_by(result.len().div_ceil(SAMPLE) | 1).copied());
        }
    }
    println!(
        "{}",
        json!({ "first": times[0], "times": times[CHECKED..], "sample": sample, "peak_bytes": status("VmHWM:"), "code_bytes": status("RssFile:") })
    );
    Ok(())
}

/// One of the sizes of this process, where the system tells.
fn status(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field))?;
    Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}
