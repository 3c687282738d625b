//! Telling a forked child from its parent.
//!
//! A child has its parent's memory but none of its threads, so any lock may be held for ever and any thread pool is
//! empty. Globals are therefore made anew in the child, and sessions from the parent refuse all work.

use std::{
    marker::PhantomData,
    ops::Deref,
    ptr::null_mut,
    sync::{
        OnceLock,
        atomic::{
            AtomicPtr, AtomicU32,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
};

use crate::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The number of forks between the first process that used kiln and this one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            static REGISTERED: std::sync::Once = std::sync::Once::new();
            extern "C" fn count() {
                FORKS.fetch_add(1, Relaxed);
            }
            // SAFETY: the handler only changes an atomic.
            REGISTERED.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(count)) });
        }
        Self(FORKS.load(Relaxed))
    }

    /// Refuses `op` unless this is the generation of the running process.
    pub fn check(self, op: &'static str) -> Result<()> {
        if self == Self::current() { Ok(()) } else { Err(Error::Forked { op }) }
    }
}

/// The process in which kiln first used a device's client.
static CUBECL: OnceLock<Generation> = OnceLock::new();

pub(crate) fn note_cubecl_threads() {
    CUBECL.get_or_init(Generation::current);
}

/// Refuses `op` if CubeCL's device threads were started before a fork. A child would wait for them for ever.
pub fn check_cubecl_threads(op: &'static str) -> Result<()> {
    let reason = "CubeCL's devices were opened before the process forked, and a child cannot use them";
    CUBECL.get().map_or(Ok(()), |parent| parent.check(op).map_err(|_| Error::device(op, reason)))
}

/// A lazy global that a forked child makes anew. The parent's value is leaked there.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>, PhantomData<T>);

impl<T> PerProcess<T> {
    /// One that has no value yet.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()), PhantomData)
    }
}

impl<T: Default> Deref for PerProcess<T> {
    type Target = T;

    fn deref(&self) -> &T {
        let generation = Generation::current();
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: a value that has been stored is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|known| known.0 == generation) {
                return value;
            }
            let new = Box::into_raw(Box::new((generation, T::default())));
            if self.0.compare_exchange(known, new, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
