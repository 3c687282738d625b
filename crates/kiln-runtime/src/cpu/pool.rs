//! The thread pool that all sessions share. The thread that launches a kernel works on it too.
//!
//! A launch splits its units into one run for each thread, and offers the runs to idle workers. Each thread works
//! through its own run, and then takes units from the others. So a worker that is asleep, slow or busy with another
//! session delays little, and which thread runs a unit changes no result.

use std::{
    io,
    ptr::{self, null_mut},
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{
            AtomicBool, AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
        },
    },
    thread::{self, Thread},
    time::Duration,
};

use smallvec::SmallVec;

use super::{MAX_THREADS, ThreadPool, lent::with_lent};
use crate::{
    Lock,
    process::{PerProcess, spin::spin_for},
};

/// How long a thread polls before it sleeps. It spans the host's pause between two steps of a model.
const SPIN_TIMEOUT: Duration = Duration::from_micros(500);

/// The states of a [`Mailbox`] that are not an offer.
const IDLE: *mut () = null_mut();
const TAKEN: *mut () = ptr::dangling_mut::<u8>().cast();

/// The bit of [`Launch::workers`] that says that the launching thread sleeps.
const ASLEEP: usize = 1 << (usize::BITS - 1);

static POOL: PerProcess<Pool> = PerProcess::new();
static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Workers, which are started when they are first needed and last as long as the process.
struct Pool {
    workers: Box<[OnceLock<Worker>]>,
    starting: Lock<()>,
}

struct Worker {
    mailbox: Arc<Mailbox>,
    thread: Thread,
}

/// Where one worker gets its work. It has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// [`IDLE`], [`TAKEN`], or the address of an [`Offer`].
    state: AtomicPtr<()>,
    asleep: AtomicBool,
}

struct Launch<'a> {
    task: Task<'a>,
    runs: &'a [Run],
    /// Whether its units wait for each other, so that each needs a thread.
    has_barriers: bool,
    /// The number of workers that may still touch it.
    workers: AtomicUsize,
    launcher: Thread,
}

/// The units from `next` up to `end`.
#[repr(align(64))]
struct Run {
    next: AtomicUsize,
    end: usize,
}

struct Offer<'a> {
    launch: &'a Launch<'a>,
    run: usize,
}

/// Calls `task`, which must not panic, with each number below `units`, on up to `threads` threads. If it
/// `has_barriers`, every unit gets a thread.
pub(super) fn run(units: usize, threads: usize, has_barriers: bool, task: Task) -> io::Result<()> {
    let count = if has_barriers { units } else { threads.min(units) };
    if count <= 1 {
        (0..units).for_each(task);
        return Ok(());
    }
    let run = |at: usize| Run { next: (at * units / count).into(), end: (at + 1) * units / count };
    let runs: SmallVec<[Run; 16]> = (0..count).map(run).collect();
    if !has_barriers && with_lent(|pool| run_on(pool, &runs, task)).is_some() {
        return Ok(());
    }
    let workers = POOL.reserve(count - 1, has_barriers)?;
    let launch = Launch {
        task,
        runs: &runs,
        has_barriers,
        workers: workers.len().into(),
        launcher: thread::current(),
    };
    let offers: SmallVec<[Offer; 16]> =
        (1..=workers.len()).map(|run| Offer { launch: &launch, run }).collect();
    let offered = || workers.iter().zip(offers.iter().map(|offer| ptr::from_ref(offer).cast_mut().cast()));
    for (worker, offer) in offered() {
        worker.mailbox.state.store(offer, SeqCst);
        if worker.mailbox.asleep.load(SeqCst) {
            worker.thread.unpark();
        }
    }
    launch.work(0);
    for (worker, offer) in offered().filter(|_| !has_barriers) {
        if worker.mailbox.state.compare_exchange(offer, IDLE, Relaxed, Relaxed).is_ok() {
            launch.workers.fetch_sub(1, Relaxed);
        }
    }
    launch.join();
    Ok(())
}

/// The first threads of `pool` to arrive take a run each.
fn run_on(pool: &ThreadPool, runs: &[Run], task: Task) {
    let launch = Launch { task, runs, has_barriers: false, workers: 0.into(), launcher: thread::current() };
    let arrivals = AtomicUsize::new(0);
    pool(&|| {
        Some(arrivals.fetch_add(1, Relaxed))
            .filter(|&own| own < runs.len())
            .map_or((), |own| launch.work(own))
    });
    // A pool may have no thread at all.
    launch.work(0);
}

impl Default for Pool {
    fn default() -> Self {
        Self { workers: (1..MAX_THREADS).map(|_| OnceLock::new()).collect(), starting: Lock::default() }
    }
}

impl Pool {
    /// Takes up to `count` idle workers, or if `exactly`, that many. Otherwise all sessions together get no more
    /// than the machine has cores, or the largest of them asks for.
    fn reserve(&self, count: usize, exactly: bool) -> io::Result<SmallVec<[&Worker; 16]>> {
        let (mut reserved, mut failure) = (SmallVec::<[&Worker; 16]>::new(), None);
        let limit = if exactly { MAX_THREADS } else { count.max(*CORES - 1) };
        for number in 0..limit.min(self.workers.len()) {
            let Ok(worker) = self.worker(number).map_err(|error| failure = Some(error)) else { break };
            if worker.mailbox.state.compare_exchange(IDLE, TAKEN, Acquire, Relaxed).is_ok() {
                reserved.push(worker);
            }
            if reserved.len() == count {
                return Ok(reserved);
            }
        }
        if !exactly {
            return Ok(reserved);
        }
        reserved.iter().for_each(|worker| worker.mailbox.state.store(IDLE, Release));
        Err(failure.unwrap_or_else(|| io::Error::other(format!("the limit is {MAX_THREADS}"))))
    }

    fn worker(&self, number: usize) -> io::Result<&Worker> {
        let known = || self.workers[number].get();
        if let Some(worker) = known() {
            return Ok(worker);
        }
        let _starting = self.starting.lock();
        if let Some(worker) = known() {
            return Ok(worker);
        }
        let (mailbox, name) = (Arc::<Mailbox>::default(), format!("kiln-worker-{}", number + 1));
        let own = mailbox.clone();
        let thread = thread::Builder::new().name(name).spawn(move || own.serve())?.thread().clone();
        Ok(self.workers[number].get_or_init(|| Worker { mailbox, thread }))
    }
}

impl Launch<'_> {
    fn work(&self, own: usize) {
        let runs = self.runs[own..].iter().chain(&self.runs[..own]);
        for run in runs.take(if self.has_barriers { 1 } else { usize::MAX }) {
            while run.next.load(Relaxed) < run.end {
                let unit = run.next.fetch_add(1, Relaxed);
                if unit < run.end {
                    (self.task)(unit);
                }
            }
        }
    }

    /// Waits until no worker touches it.
    fn join(&self) {
        if spin_for(SPIN_TIMEOUT, || (self.workers.load(Acquire) == 0).then_some(())).is_none() {
            self.workers.fetch_or(ASLEEP, AcqRel);
            while self.workers.load(Acquire) != ASLEEP {
                thread::park();
            }
        }
    }
}

impl Mailbox {
    fn serve(&self) {
        let offer = || Some(self.state.load(SeqCst)).filter(|&state| state != IDLE && state != TAKEN);
        loop {
            let Some(found) = spin_for(SPIN_TIMEOUT, offer) else {
                self.asleep.store(true, SeqCst);
                if offer().is_none() {
                    thread::park();
                }
                self.asleep.store(false, Relaxed);
                continue;
            };
            if self.state.compare_exchange(found, TAKEN, Acquire, Relaxed).is_ok() {
                // SAFETY: the offer was taken before it could be withdrawn.
                unsafe { self.accept(found.cast()) };
            }
        }
    }

    /// # Safety
    ///
    /// The launch of `offer` must count this worker.
    unsafe fn accept(&self, offer: *const Offer) {
        // SAFETY: a launch lives until its count of workers is zero, and the count is the last thing to be touched.
        let Offer { launch, run } = unsafe { offer.read() };
        launch.work(run);
        self.state.store(IDLE, Release);
        let mut sleeper = None;
        launch.workers.update(AcqRel, Acquire, |workers| {
            sleeper = (workers == ASLEEP + 1).then(|| launch.launcher.clone());
            workers - 1
        });
        sleeper.inspect(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn every_unit_runs_once_whether_workers_are_awake_asleep_or_taken() {
        let session = || {
            let counts = [const { AtomicUsize::new(0) }; 5];
            for round in 0..5000 {
                if round % 500 == 0 {
                    thread::sleep(4 * SPIN_TIMEOUT);
                }
                run(1 + round % 5, 1 + round % 3, false, &|unit| _ = counts[unit].fetch_add(1, Relaxed))
                    .unwrap();
            }
            assert_eq!(counts.map(AtomicUsize::into_inner), [5000, 4000, 3000, 2000, 1000]);
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(session))));
    }

    #[test]
    fn a_lent_pool_runs_every_unit_once_however_many_threads_it_has() {
        for size in [0, 1, 5] {
            let (counts, caller) = ([const { AtomicUsize::new(0) }; 9], thread::current().id());
            let pool = |work: &(dyn Fn() + Sync)| {
                thread::scope(|scope| (0..size).for_each(|_| drop(scope.spawn(work))))
            };
            let task = |unit: usize| {
                let is_lent = thread::current().name().is_none() && thread::current().id() != caller;
                counts[unit].fetch_add(usize::from(is_lent == (size > 0)), Relaxed);
            };
            crate::with_thread_pool(&pool, || run(9, 3, false, &task)).unwrap();
            assert_eq!(counts.map(AtomicUsize::into_inner), [1; 9]);
            assert!(with_lent(|_| ()).is_none());
        }
    }

    #[test]
    fn units_that_wait_for_each_other_get_a_thread_each() {
        let (barrier, leaders) = (Barrier::new(7), AtomicUsize::new(0));
        for _ in 0..20 {
            run(7, 1, true, &|_| _ = leaders.fetch_add(barrier.wait().is_leader().into(), Relaxed)).unwrap();
        }
        assert_eq!(leaders.into_inner(), 20);
    }

    #[test]
    fn the_rest_of_a_stalled_threads_run_goes_to_the_others() {
        let (done, all_done) = mpsc::channel();
        let all_done = Lock::new(all_done);
        // The other tests of this process can take at most 12 workers.
        let task = |unit| match unit {
            0 => (1..64).for_each(|_| all_done.lock().recv_timeout(Duration::from_secs(60)).unwrap()),
            _ => done.send(()).unwrap(),
        };
        run(64, 16, false, &task).unwrap();
    }
}
