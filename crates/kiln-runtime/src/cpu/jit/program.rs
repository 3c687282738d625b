//! The kernels that this process has loaded, and the threads that load further ones.
//!
//! A thread starts for each new kernel, up to one for each core, and ends when none is left.

use std::{
    collections::{HashMap, VecDeque},
    ffi::c_void,
    sync::{
        Arc, LazyLock, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Instant,
};

use cubecl::server::CubeCount;

use super::{
    code::{Code, Options},
    key::{self, Identity},
    loader::{Loader, Span},
    single_cube::Cubes,
};
use crate::{
    Lock,
    cache::kernels::STATISTICS,
    catch_panic,
    cubecl::{Packed, SharedKernel, host},
    process::PerProcess,
};

/// The memory that loaded kernels may hold. Past it, the least recently used quarter is unloaded.
const MAX_LOADED_BYTES: usize = 64 << 20;

/// What a kernel that cannot be compiled is charged, so that those too are forgotten.
const FAILURE_BYTES: usize = 64 << 10;

/// The compiler's passes recurse.
const STACK_BYTES: usize = 16 << 20;

static TABLE: PerProcess<Lock<Table>> = PerProcess::new();
static LOADER: LazyLock<Loader> = LazyLock::new(|| Loader::new(host::properties()));

/// Counts the programs that have been loaded, which dates their uses finely enough.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// A kernel's code, or the reason why it has none, once a thread has found that out.
#[derive(Default)]
pub(crate) struct Program {
    cubes: Cubes,
    outcome: OnceLock<Result<Code, String>>,
    last_use: AtomicU64,
    /// Its compile, if it took one, and whether a launch has reported that.
    compile: OnceLock<Span>,
    is_reported: AtomicBool,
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
    kernel: SharedKernel,
    options: Options,
}

impl Program {
    /// The program of a launch. A new one starts to load.
    pub fn of(Packed { kernel, count, .. }: &Packed) -> Arc<Self> {
        let cubes = match count {
            CubeCount::Static(1, 1, 1) if key::is_kilns(kernel.key()) => Cubes::OneOfAnySize,
            CubeCount::Static(1, 1, 1) => Cubes::One,
            _ => Cubes::Many,
        };
        let options = Options { f16_evaluation: LOADER.f16_evaluation, cubes };
        let (mut table, key) = (TABLE.lock(), Identity::of(kernel.key(), options));
        if let Some(program) = table.programs.get(&key) {
            return program.clone();
        }
        let program = Arc::new(Self { cubes, ..Self::default() });
        table.programs.insert(key, program.clone());
        let task = Task { program: program.clone(), kernel: kernel.clone(), options };
        if table.threads < LOADER.threads {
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

    /// Waits for it, and gives the reason why it cannot run, if there is one.
    pub fn check(&self) -> Result<(), String> {
        self.code().map(drop)
    }

    fn code(&self) -> Result<&Code, String> {
        if !self.is_ready() {
            self.wait();
        }
        self.outcome.wait().as_ref().map_err(String::clone)
    }

    /// Runs `launch`, whose program this is, on up to `threads` threads. The first run gives the span of its compile.
    ///
    /// # Safety
    ///
    /// `buffers` must be the addresses of its bindings, and nothing else may touch those buffers meanwhile.
    pub unsafe fn run(
        &self,
        launch: &Packed,
        threads: usize,
        buffers: &[*mut c_void],
    ) -> Result<Option<Span>, String> {
        let CubeCount::Static(x, y, z) = launch.count else {
            return Err("a kernel's cubes must be counted on the host".into());
        };
        // Threads share a program, so a run writes to it only if it must.
        let now = CLOCK.load(Relaxed);
        if self.last_use.load(Relaxed) != now {
            self.last_use.store(now, Relaxed);
        }
        let dim = launch.kernel.key().cube_dim;
        let cubes = self.cubes.counts([x, y, z], dim.x);
        // SAFETY: the caller vouches for the buffers, and the scalars were packed for this kernel.
        unsafe { self.code()?.run(threads, cubes, dim, buffers, &launch.arguments.info.data)? };
        let is_new = |_: &Span| !self.is_reported.load(Relaxed) && !self.is_reported.swap(true, Relaxed);
        Ok(self.compile.get().copied().filter(is_new))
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
        while let Some(Self { program, kernel, options }) = next {
            let outcome = catch_panic(|| LOADER.load(&kernel, options)).flatten().map(|(code, compile)| {
                compile.inspect(|&span| _ = program.compile.set(span));
                code
            });
            program.last_use.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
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
