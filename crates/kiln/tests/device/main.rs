//! The tests that need a device. They are one binary, because each links LLVM.

mod addresses;
mod arguments;
mod arithmetic;
mod attention;
mod blocks;
mod borrowing;
mod compiles;
mod counters;
mod doubling;
mod events;
mod expressions;
mod failures;
mod functions;
mod grids;
mod guest;
mod handles;
mod lending;
mod metal;
mod offline;
mod operators;
mod packed;
mod pages;
mod process;
mod processors;
mod quantized;
mod recordings;
#[cfg(target_os = "linux")]
mod rerun;
mod safety;
mod sessions;
mod sharing;
mod signs;
#[cfg(all(feature = "cuda", target_os = "linux"))]
mod simulated;
mod solvers;
mod sparse;
mod state;
mod streams;
mod surveys;
mod tensor_maps;
mod training;
mod tuning;
mod upstream;
mod views;
mod vulkan;
#[cfg(target_os = "linux")]
mod wgsl;

use std::sync::{LazyLock, Mutex};

use kiln::{Backend, Session};
use kiln_check::say;

/// It leaves a zeroed allocation untouched, so that a test can have a tensor of many gigabytes.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Held by the long tests. Each needs all cores, and some judge by times.
static CORES: Mutex<()> = Mutex::new(());

/// A session on each backend that this build and this machine have. A missing one is named; in CI
/// only CUDA may be missing. In a process of `rerun_on`, it is that one device.
static SESSIONS: LazyLock<Vec<Session>> = LazyLock::new(|| {
    #[cfg(target_os = "linux")]
    if let Some(session) = rerun::session() {
        return vec![session];
    }
    let backends = Backend::ALL.iter().map(|&backend| (backend.name(), Session::open(backend)));
    kiln_check::present(backends).into_iter().map(|(_, session)| session).collect()
});

/// The most fixed cases that a variant runs in, if this is a quick run.
fn fixed_cases() -> Option<usize> {
    std::env::var("KILN_TEST_FIXED").ok().map(|most| most.parse().unwrap()).filter(|&most| most > 0)
}
