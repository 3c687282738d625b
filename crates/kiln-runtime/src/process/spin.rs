//! Waiting for another thread that is expected within microseconds.

use std::{
    hint::spin_loop,
    time::{Duration, Instant},
};

/// The polls between two looks at the clock.
const POLLS: u32 = 128;

/// Polls for up to `timeout`. It never yields, since a busy neighbour would then keep the core for a whole time slice.
pub(crate) fn spin_for<T>(timeout: Duration, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let mut start = None;
    loop {
        for _ in 0..POLLS {
            if let Some(found) = poll() {
                return Some(found);
            }
            spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > timeout {
            return None;
        }
    }
}
