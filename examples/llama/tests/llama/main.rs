//! The model and its program, as users run them. They are one binary, because each links LLVM.

mod batches;
mod decoding;
mod downloads;
mod gguf;
mod ranks;
mod reference;
mod refusals;
mod results;
mod smollm;
mod templates;
mod tensor_cores;
mod tiny;
mod tokens;

use std::{
    io::Write,
    process::{Command, Output},
    sync::LazyLock,
};

use kiln::{Backend, Session};
use serde_json::Value;

/// Says that a test cannot run, past the harness that would hide it. In CI that is a failure.
fn not_run(reason: &str) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    writeln!(std::io::stderr().lock(), "\nNOT RUN: {reason}").unwrap();
}

/// A session on each backend that has a device. The operators' tests name those that have none.
static SESSIONS: LazyLock<Vec<Session>> = LazyLock::new(|| {
    let sessions: Vec<_> = Backend::ALL.iter().filter_map(|&backend| Session::open(backend).ok()).collect();
    assert!(!sessions.is_empty(), "no backend has a device");
    sessions
});

/// The program, with these options.
fn program(options: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kiln-llama"));
    command.args(options);
    command
}

/// The JSON of a run that must succeed.
#[track_caller]
fn report(command: &mut Command) -> Value {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    assert_eq!(stdout.iter().filter(|&&byte| byte == b'\n').count(), 1);
    serde_json::from_slice(&stdout).unwrap()
}

/// Requires a run to fail in good order, with a message that holds `words`.
#[track_caller]
fn refused(command: &mut Command, words: &[&str]) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert_eq!((status.code(), stdout.len()), (Some(1), 0), "{message}");
    assert!(!message.contains("panicked"), "{message}");
    assert!(words.iter().all(|word| message.contains(word)), "`{message}` lacks one of {words:?}");
}
