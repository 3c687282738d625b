//! The tests that need a device. They are one binary, because each links LLVM.

mod arguments;
mod events;
mod failures;
mod grids;
mod handles;
mod lending;
mod operators;
mod recordings;
mod sessions;

use std::{
    io::Write,
    sync::{LazyLock, Mutex},
};

use kiln::{Backend, Session};

/// Prints past the test harness, which would hide the output of a passing test.
fn say(text: &str) {
    writeln!(std::io::stderr().lock(), "{text}").unwrap();
}

/// Held by the long tests. The CPU's workers spin, so two such tests at once take far longer than in turn.
static CORES: Mutex<()> = Mutex::new(());

/// A session on each backend that this build and this machine have. A missing one is named; in CI
/// only CUDA may be missing.
static SESSIONS: LazyLock<Vec<Session>> = LazyLock::new(|| {
    let open = |&backend: &Backend| match Session::open(backend) {
        Ok(session) => Some(session),
        Err(error) => {
            assert!(backend == Backend::Cuda || std::env::var_os("CI").is_none(), "{error}");
            say(&format!("\nNOT RUN on {backend}: {error}"));
            None
        }
    };
    let sessions: Vec<_> = Backend::ALL.iter().filter_map(open).collect();
    assert!(!sessions.is_empty(), "no backend has a device");
    sessions
});
