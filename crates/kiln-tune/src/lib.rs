//! Picks the device and the kernel variants by measurement, and counts what runs.
//!
//! A [`Survey`] ranks devices by their [`Figures`]. A [`Tuner`] checks an operator's variants against its
//! baseline on scratch data, times those that agree, and keeps the winner in a [`Cache`].
//! [`PerformanceCounters`] say where the time went.

mod autotune;
mod cache;
mod counters;
mod drift;
mod entry;
mod figures;
mod key;
mod policy;
mod probe;
mod slot;
mod survey;
mod trial;
mod tuner;
mod workload;

pub use cache::{Cache, Identity};
pub use counters::{GpuReading, OperatorCounts, PerformanceCounters, ProcessorCounts, Report};
pub use entry::{Entry, Outcome, Verdict};
pub use figures::Figures;
pub use key::Key;
pub use kiln_launch::Timing;
pub use policy::Policy;
pub use survey::{Candidate, Depth, Finding, Survey, survey};
pub use tuner::{Tally, Tuner};
pub use workload::Workload;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
