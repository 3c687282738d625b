//! Running other tests again, on a device that takes over its process.

use std::process::Command;

use kiln::{Backend, Session};
use kiln_check::simulator::{self, Allocation, Setup};

/// Names the one device of such a process.
const DEVICE: &str = "KILN_TEST_DEVICE";

/// That device, if this is such a process.
pub fn session() -> Option<Session> {
    let device = std::env::var(DEVICE).ok()?;
    if device == "wgsl" {
        return Some(crate::wgsl::open());
    }
    let setup = Setup { gpu: device.parse().unwrap(), ..Setup::default() };
    // SAFETY: it runs one test at a time, and this is the first to use a device.
    unsafe { simulator::install(setup, Allocation::Pooled) }.unwrap();
    Some(Session::open(Backend::Cuda).unwrap())
}

/// `is_there`, which says whether a tool is. In CI it must be.
pub fn is_required(is_there: bool) -> bool {
    assert!(is_there || std::env::var_os("CI").is_none(), "a tool is missing");
    is_there
}

/// Runs the tests whose names start with one of `prefixes` again, on `device` alone: `wgsl`, or a simulated GPU.
#[track_caller]
pub fn rerun_on(device: &str, prefixes: &[&str], variables: &[(&str, &str)]) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(prefixes).args(["--test-threads", "1"]).env(DEVICE, device).envs(variables.iter().copied());
    let output = command.output().unwrap();
    let [out, said] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let has_run = |prefix: &&str| out.contains(&format!("test {prefix}"));
    assert!(output.status.success() && prefixes.iter().all(has_run), "on {device}:\n{out}{said}");
}
