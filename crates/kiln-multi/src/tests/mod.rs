//! The tests, in one binary because each links LLVM. Their devices are all that the machine has, such as the CPU and
//! lavapipe, and the CPU again.

mod collectives;
mod groups;
#[cfg(target_os = "linux")]
mod nccl;
mod processes;
mod sharded;
mod tasks;

use std::sync::LazyLock;

use kiln::{Backend, Result, Session, Tensor, tune::Figures};
use serde_json::json;

use crate::DeviceGroup;

/// At least three sessions that take none of each other's tensors.
static SESSIONS: LazyLock<Vec<Session>> = LazyLock::new(|| {
    let backends = Backend::ALL.iter().map(|&backend| (backend.name(), Session::open(backend)));
    let mut sessions: Vec<_> =
        kiln_check::present(backends).into_iter().map(|(_, session)| session).collect();
    let last = sessions.last().unwrap().backend();
    sessions.resize_with(sessions.len().max(3), || Session::named(last).unwrap());
    sessions.reverse();
    sessions.truncate(3);
    sessions
});

/// A group of three. The last is the GPU, if there is one.
fn group() -> DeviceGroup {
    DeviceGroup::new(SESSIONS.clone()).unwrap()
}

/// The same, taken for separate processors with these GFLOP/s, which copy 10 GB a second.
fn pretending(speeds: [f64; 3]) -> DeviceGroup {
    let mut group = group();
    for (member, speed) in group.members.iter_mut().zip(speeds) {
        let figures = json!({ "flops": speed * 1e9, "bytes": 1e11, "transfer": 2e10, "launch": 1e-6 });
        member.figures = serde_json::from_value::<Figures>(figures).unwrap().into();
        member.runs_on_host = false;
    }
    group
}

/// Whole numbers from -3 to 3, whose sums are exact.
fn numbers(count: usize, seed: usize) -> Vec<f64> {
    (0..count).map(|at| ((at * at + 5 * at + 3 * seed) % 11 % 7) as f64 - 3.0).collect()
}

/// A tensor whose failure shows only when it is read.
fn spoilt(session: &Session) -> Result<Tensor> {
    session.index_select(&session.tensor(&[1.0f32, 2.0], [2])?, 0, &session.tensor(&[0, 9], [2])?)
}

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("it was not refused").to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}
