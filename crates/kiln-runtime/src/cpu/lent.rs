//! A framework's thread pool, in place of kiln's.

use std::{cell::Cell, mem, ptr::NonNull};

/// A thread pool. It calls its argument on each of its threads, and returns when they all have.
pub type ThreadPool<'a> = dyn Fn(&(dyn Fn() + Sync)) + 'a;

thread_local! {
    static LENT: Cell<Option<NonNull<ThreadPool<'static>>>> = const { Cell::new(None) };
}

/// Calls `work`. The CPU kernels that it waits for run on `pool`, so that two pools never poll on the same cores.
///
/// They use no more of its threads than their session has, and give the same bits. A kernel with barriers needs a thread
/// for each unit, and so stays on kiln's pool. So do those of a session that shares buffers with CubeCL.
pub fn with_thread_pool<T>(pool: &ThreadPool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<NonNull<ThreadPool<'static>>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            LENT.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is gone before the borrow ends.
    let pool =
        unsafe { mem::transmute::<NonNull<ThreadPool<'_>>, NonNull<ThreadPool<'static>>>(pool.into()) };
    let _restore = Restore(LENT.replace(Some(pool)));
    work()
}

pub(crate) fn is_pool_lent() -> bool {
    LENT.get().is_some()
}

/// Calls `work` with the pool that this thread has been lent, if there is one.
#[cfg(feature = "cpu")]
pub(super) fn with_lent<T>(work: impl FnOnce(&ThreadPool) -> T) -> Option<T> {
    // SAFETY: it is set only while `with_thread_pool` is further up this stack.
    LENT.get().map(|pool| work(unsafe { pool.as_ref() }))
}
