//! The processor's own counters, through Linux's perf events.

use serde::Serialize;

/// What all threads of the process did outside the system's kernel. A counter that the machine does not
/// offer, or that had to share its hardware with another, is `None`.
#[derive(Clone, Copy, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProcessorCounts {
    /// Clock cycles.
    pub cycles: Option<u64>,
    /// Instructions retired.
    pub instructions: Option<u64>,
    /// Misses in the last-level cache.
    pub cache_misses: Option<u64>,
    /// Page faults.
    pub page_faults: Option<u64>,
}

#[cfg(target_os = "linux")]
pub(super) use linux::Events;

#[cfg(target_os = "linux")]
mod linux {
    use std::sync::Mutex;

    use perf_event::{
        Builder, Counter,
        events::{Event, Hardware, Software},
    };

    use super::ProcessorCounts;

    /// The most threads that are watched. Each takes four file descriptors, which the program may need.
    const MOST_THREADS: usize = 128;

    /// For each kind of event, a counter on every thread.
    pub struct Events(Mutex<[Option<Vec<Counter>>; 4]>);

    impl Events {
        /// A thread that starts later is counted with the one that starts it.
        pub fn start() -> Self {
            let tasks = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            let threads: Vec<i32> =
                tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).collect();
            let hardware = [Hardware::CPU_CYCLES, Hardware::INSTRUCTIONS, Hardware::CACHE_MISSES];
            let [cycles, instructions, misses] = hardware.map(|kind| open(kind.into(), &threads));
            Self(Mutex::new([cycles, instructions, misses, open(Software::PAGE_FAULTS.into(), &threads)]))
        }

        pub fn read(&self) -> ProcessorCounts {
            let count = |counter: &mut Counter| {
                let read = counter.read_count_and_time().ok()?;
                (read.time_running >= read.time_enabled).then_some(read.count)
            };
            let [cycles, instructions, cache_misses, page_faults] = crate::lock(&self.0)
                .each_mut()
                .map(|counters| counters.as_mut()?.iter_mut().map(count).sum());
            ProcessorCounts { cycles, instructions, cache_misses, page_faults }
        }
    }

    fn open(event: Event, threads: &[i32]) -> Option<Vec<Counter>> {
        /// `ESRCH`
        const THREAD_HAS_ENDED: i32 = 3;
        let one = |&thread: &i32| {
            let mut builder = Builder::new().kind(event.clone()).observe_pid(thread);
            builder.inherit(true).enabled(true);
            Some(builder.build()).filter(|built| {
                built.as_ref().err().and_then(|error| error.raw_os_error()) != Some(THREAD_HAS_ENDED)
            })
        };
        let all = || threads.iter().filter_map(one).collect::<Result<_, _>>().ok();
        (1..=MOST_THREADS).contains(&threads.len()).then(all).flatten()
    }

    #[test]
    fn work_on_a_thread_that_was_already_running_is_counted() {
        use std::{hint::black_box, io::Write};
        const BYTES: usize = 128 << 20;
        let (go, wait) = std::sync::mpsc::channel();
        let worker = std::thread::spawn(move || wait.recv().map(|()| black_box(vec![1u8; BYTES]).len()));
        let events = Events::start();
        go.send(()).unwrap();
        worker.join().unwrap().unwrap();
        let counts = events.read();
        // Even huge pages take a fault each, and no core writes 256 bytes a cycle.
        let least = [("page faults", counts.page_faults, BYTES >> 21), ("cycles", counts.cycles, BYTES >> 8)];
        for (name, count, least) in least {
            match count {
                Some(count) => assert!(count >= least as u64, "{counts:?}"),
                None => drop(writeln!(std::io::stderr(), "\nNOT RUN: this machine counts no {name}")),
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) struct Events;

#[cfg(not(target_os = "linux"))]
impl Events {
    pub fn start() -> Self {
        Self
    }

    pub fn read(&self) -> ProcessorCounts {
        ProcessorCounts::default()
    }
}
