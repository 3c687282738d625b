//! The threads that run a CPU kernel's units beside the device's own thread.

use std::{
    hint::spin_loop,
    ptr::null_mut,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
        },
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// The turns that a waiting thread spins before it offers its core to others.
const SPINS: u32 = 128;

/// How long a helper stays awake without work. It spans the host's pause between two steps of a model.
const PATIENCE: Duration = Duration::from_micros(500);

/// The states of a [`Desk`] that are not an offer.
const IDLE: *mut () = null_mut();
const BUSY: *mut () = std::ptr::dangling_mut::<u8>().cast();

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Helpers, which last as long as the process. They are started when they are first needed.
#[derive(Default)]
pub(super) struct Pool {
    helpers: Vec<(Arc<Desk>, Thread)>,
}

/// Where one helper gets its work. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Desk {
    /// [`IDLE`], [`BUSY`], or the address of a [`Task`] that is on offer.
    state: AtomicPtr<()>,
    asleep: AtomicBool,
}

impl Pool {
    /// Calls `task`, which must not panic, with each number below `shares`. Share 0 runs on this thread.
    ///
    /// A share that its helper has not begun by then runs here too, so a sleeping helper delays nothing. If the
    /// shares wait for each other, `together` keeps each on its own thread.
    pub fn run(&mut self, shares: usize, together: bool, task: Task) -> std::io::Result<()> {
        while self.helpers.len() + 1 < shares {
            let (desk, share) = (Arc::<Desk>::default(), self.helpers.len() + 1);
            let (own, builder) = (desk.clone(), thread::Builder::new().name(format!("kiln-core-{share}")));
            self.helpers.push((desk, builder.spawn(move || own.serve(share))?.thread().clone()));
        }
        let (helpers, offer) = (&self.helpers[..shares - 1], (&raw const task).cast_mut().cast());
        for (desk, thread) in helpers {
            desk.state.store(offer, SeqCst);
            if desk.asleep.load(SeqCst) {
                thread.unpark();
            }
        }
        task(0);
        for (share, (desk, _)) in (1..).zip(helpers).filter(|_| !together) {
            if desk.state.compare_exchange(offer, IDLE, Relaxed, Relaxed).is_ok() {
                task(share);
            }
        }
        for (desk, _) in helpers {
            while !soon(|| desk.state.load(Acquire) == IDLE) {}
        }
        Ok(())
    }
}

impl Desk {
    fn serve(&self, share: usize) {
        let is_offered = || self.state.load(SeqCst) != IDLE;
        loop {
            let start = Instant::now();
            while !soon(is_offered) {
                if start.elapsed() > PATIENCE {
                    self.asleep.store(true, SeqCst);
                    if !is_offered() {
                        thread::park();
                    }
                    self.asleep.store(false, Relaxed);
                    break;
                }
            }
            let offer = self.state.load(Relaxed);
            if offer != IDLE && self.state.compare_exchange(offer, BUSY, Acquire, Relaxed).is_ok() {
                // SAFETY: `Pool::run` keeps the task alive until this desk is idle again.
                unsafe { (*offer.cast::<Task>())(share) };
                self.state.store(IDLE, Release);
            }
        }
    }
}

/// Whether `holds` within some microseconds. If not, other threads get a turn on this core.
fn soon(holds: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if holds() {
            return true;
        }
        spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, atomic::AtomicUsize};

    use super::*;

    #[test]
    fn every_share_runs_once_whether_helpers_are_awake_or_asleep() {
        let (mut pool, counts) = (Pool::default(), [const { AtomicUsize::new(0) }; 5]);
        for round in 0..5000 {
            if round % 500 == 0 {
                thread::sleep(4 * PATIENCE);
            }
            pool.run(1 + round % 5, false, &|share| _ = counts[share].fetch_add(1, Relaxed)).unwrap();
        }
        assert_eq!(counts.map(AtomicUsize::into_inner), [5000, 4000, 3000, 2000, 1000]);
    }

    #[test]
    fn shares_that_wait_for_each_other_get_a_thread_each() {
        let (mut pool, barrier, leaders) = (Pool::default(), Barrier::new(7), AtomicUsize::new(0));
        for _ in 0..20 {
            pool.run(7, true, &|_| _ = leaders.fetch_add(barrier.wait().is_leader().into(), Relaxed))
                .unwrap();
        }
        assert_eq!(leaders.into_inner(), 20);
    }
}
