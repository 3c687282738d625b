//! Running a test again in a process of its own, for what a process has only one of.

use std::process::{Command, Output};

const ROLE: &str = "KILN_TEST_ROLE";

/// Names the one device of a child.
pub const DEVICE: &str = "KILN_TEST_DEVICE";

/// What this process is to do, if it is such a child.
pub fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// The running test, with `role`.
pub fn child(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]).env(ROLE, role);
    command
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"), "{output:?}");
    output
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
