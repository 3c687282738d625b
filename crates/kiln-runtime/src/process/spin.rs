//! Waiting for another thread that is expected within microseconds.

use std::{
    hint::spin_loop,
    thread,
    time::{Duration, Instant},
};

/// The polls between two looks at the clock.
const POLLS: u32 = 128;

/// Polls for up to `timeout`, and offers this core to other threads now and then.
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
        thread::yield_now();
    }
}
