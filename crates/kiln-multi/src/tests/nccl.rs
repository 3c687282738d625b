//! NCCL's path, on three simulated GPUs.

use std::time::Duration;

use kiln::{Backend, Session};
use kiln_check::simulator::{self, Allocation, Setup, activity, in_own_process};
use kiln_launch::runtime::process::library::provide;

use super::{collectives, refused};
use crate::{DeviceGroup, copy::Route, nccl::trial};

/// In a process of its own, the sessions. NCCL has only the name of a runtime install, and some functions `replaced`.
fn sessions(replaced: Option<&[(&'static str, usize)]>) -> Option<Vec<Session>> {
    let is_available = simulator::is_available(Backend::Cuda.is_linked());
    assert!(is_available || std::env::var_os("CI").is_none());
    is_available.then(|| in_own_process(&["h100"]))??;
    // SAFETY: this process runs one test, for which its only other thread waits.
    unsafe { simulator::install(Setup { devices: 3, ..Setup::default() }, Allocation::Pooled) }.unwrap();
    if let Some(replaced) = replaced {
        let mut symbols = simulator::nccl();
        symbols.retain(|(name, _)| replaced.iter().all(|(other, _)| name != other));
        provide("libnccl.so.2", None, &[&symbols, replaced].concat()).unwrap();
    }
    let mut sessions = Session::all().unwrap();
    sessions.retain(|session| session.backend() == Backend::Cuda.name());
    assert_eq!(sessions.len(), 3);
    Some(sessions)
}

#[test]
fn each_collective_is_one_of_nccls() {
    let Some(sessions) = sessions(Some(&[])) else { return };
    let group = DeviceGroup::new(sessions).unwrap();
    // The trial's four, after the one with which CubeCL connects.
    assert_eq!(activity().collectives, 5);
    let work = |rank| {
        collectives::every_collective_gives_its_values(&rank);
        collectives::half_types_are_reduced_in_f32(&rank);
        collectives::a_clash_is_an_error_on_all_ranks_and_they_go_on(&rank);
        collectives::a_rank_that_leaves_fails_the_others(rank);
    };
    group.on_ranks(work).unwrap();
    // Four for each of six tensors, two for views, three for half types, and one after the clashes.
    assert_eq!(activity().collectives, 5 + 24 + 2 + 3 + 1);
    let sent = group.session(2).unwrap().tensor(&[1, 2, 3], [3]).unwrap();
    assert_eq!(group.copy(&sent, 0).unwrap().to_vec::<i32>().unwrap(), [1, 2, 3]);
}

#[test]
fn without_nccl_ranks_go_through_the_host() {
    let Some(sessions) = sessions(None) else { return };
    let group = DeviceGroup::new(sessions).unwrap();
    assert!(group.route == Route::Host);
    group.on_ranks(|rank| collectives::half_types_are_reduced_in_f32(&rank)).unwrap();
}

#[test]
fn an_nccl_that_gives_wrong_values_is_not_used() {
    extern "C" fn idle() -> u32 {
        0
    }
    let Some(sessions) = sessions(Some(&[("ncclAllGather", idle as *const () as usize)])) else { return };
    assert!(DeviceGroup::new(sessions).unwrap().route == Route::Host);
}

#[test]
fn an_nccl_that_hangs_is_an_error() {
    extern "C" fn hang() -> u32 {
        loop {
            std::thread::park();
        }
    }
    let Some(sessions) = sessions(Some(&[("ncclCommInitRank", hang as *const () as usize)])) else { return };
    refused(trial::passes(&sessions, Duration::from_secs(2)), "has not ended after 2s");
}
