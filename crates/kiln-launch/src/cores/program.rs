//! The kernels that this process has loaded, and the threads that load further ones.
//!
//! A thread starts for each new kernel, up to one for each core, and ends when none is left.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use parking_lot::Mutex;

use super::{
    code::{Code, Options},
    key::Identity,
    loader::{Loader, Span},
};
use crate::{catch_panic, kernel_cache::STATISTICS, packed::Shared};

/// The memory that loaded kernels may hold. Past it, the least recently used quarter is unloaded.
const MAX_LOADED_BYTES: usize = 64 << 20;

/// What a kernel that cannot be compiled is charged, so that those too are forgotten.
const FAILURE_BYTES: usize = 64 << 10;

/// The compiler's passes recurse.
const STACK_BYTES: usize = 16 << 20;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);

/// Counts the uses of all programs.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// A kernel's code, or the reason why it has none, once a thread has found that out.
#[derive(Default)]
pub(crate) struct Program {
    pub(super) single_cube: bool,
    outcome: OnceLock<Result<Code, String>>,
    last_use: AtomicU64,
    /// Its compile, until a launch reports that.
    compile: Mutex<Option<Span>>,
}

#[derive(Default)]
struct Table {
    /// Only queued jobs hold a program beside this.
    programs: HashMap<Identity, Arc<Program>>,
    bytes: usize,
    waiting: VecDeque<Task>,
    threads: usize,
}

#[derive(Clone)]
struct Task {
    program: Arc<Program>,
    kernel: Shared,
    options: Options,
    loader: &'static Loader,
}

impl Program {
    /// The program of `kernel`. A new one starts to load, on one of up to `threads` threads.
    pub(super) fn of(
        kernel: &Shared,
        options: Options,
        loader: &'static Loader,
        threads: usize,
    ) -> Arc<Self> {
        let (mut table, key) = (TABLE.lock(), Identity::of(kernel.key(), options));
        if let Some(program) = table.programs.get(&key) {
            return program.clone();
        }
        let program = Arc::new(Self { single_cube: options.single_cube, ..Self::default() });
        table.programs.insert(key, program.clone());
        let task = Task { program: program.clone(), kernel: kernel.clone(), options, loader };
        if table.threads < threads {
            table.threads += 1;
            drop(table);
            task.start();
        } else {
            table.waiting.push_back(task);
        }
        program
    }

    pub fn is_ready(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Blocks until it is ready. If it is still in line behind others, it gets a thread at once.
    pub fn wait(&self) {
        let (start, mut table) = (Instant::now(), TABLE.lock());
        let place = table.waiting.iter().position(|task| std::ptr::eq(&*task.program, self));
        let task = place.and_then(|place| table.waiting.remove(place));
        table.threads += usize::from(task.is_some());
        drop(table);
        task.into_iter().for_each(Task::start);
        self.outcome.wait();
        STATISTICS.lock().wait_time += start.elapsed();
    }

    /// Its code, for a launch.
    pub(super) fn code(&self) -> Result<&Code, String> {
        if !self.is_ready() {
            self.wait();
        }
        self.touch();
        self.outcome.wait().as_ref().map_err(String::clone)
    }

    /// Its compile, for the first caller.
    pub(super) fn take_compile(&self) -> Option<Span> {
        self.compile.lock().take()
    }

    fn touch(&self) {
        self.last_use.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
    }

    fn bytes(&self) -> Option<usize> {
        self.outcome.get().map(|outcome| outcome.as_ref().map_or(FAILURE_BYTES, |code| code.bytes))
    }
}

impl Task {
    /// Runs it on a thread that the table has counted.
    fn start(self) {
        let (builder, task) = (thread::Builder::new().name("kiln-compile".into()), self.clone());
        if builder.stack_size(STACK_BYTES).spawn(|| task.run_all()).is_err() {
            self.run_all();
        }
    }

    /// Runs it, and then the tasks that wait.
    fn run_all(self) {
        let mut next = Some(self);
        while let Some(Self { program, kernel, options, loader }) = next {
            let outcome = catch_panic(|| loader.load(&kernel, options)).flatten().map(|(code, compile)| {
                *program.compile.lock() = compile;
                code
            });
            program.touch();
            let mut table = TABLE.lock();
            program.outcome.get_or_init(|| outcome);
            let unloaded = table.admit(&program);
            next = table.waiting.pop_front();
            table.threads -= usize::from(next.is_none());
            drop(table);
            drop(unloaded);
        }
    }
}

impl Table {
    /// Charges for a `program` that has become ready, and gives those that must make room.
    fn admit(&mut self, program: &Program) -> Vec<Arc<Program>> {
        self.bytes += program.bytes().unwrap_or(0);
        let mut unloaded = Vec::new();
        if self.bytes > MAX_LOADED_BYTES {
            let ready = self.programs.iter().filter_map(|(key, program)| {
                Some((program.last_use.load(Relaxed), program.bytes()?, key.clone()))
            });
            let mut ready: Vec<_> = ready.collect();
            ready.sort_unstable_by_key(|(last_use, ..)| *last_use);
            for (_, bytes, key) in ready {
                if self.bytes <= MAX_LOADED_BYTES / 4 * 3 {
                    break;
                }
                self.bytes -= bytes;
                unloaded.extend(self.programs.remove(&key));
            }
        }
        STATISTICS.lock().loaded_bytes = self.bytes;
        unloaded
    }
}
