//! Keeps a process from ending in the middle of a compile.
//!
//! `exit` destroys LLVM's static objects while other threads still run. So it must first wait for those that are
//! inside LLVM, and keep others out. An `atexit` handler alone is too late: handlers run newest first, and LLVM
//! registers a destructor whenever a compile first reaches a static. But the thread-locals of the thread that calls
//! `exit` are dropped before any handler runs, so that is where the wait begins.
//!
//! A software GPU has an LLVM of its own, and compiles when its queue reaches a kernel. So that queue is drained too.

use std::{
    sync::{
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use cubecl::{client::Client, future::block_on};
use parking_lot::{Condvar, Mutex, MutexGuard};

/// The longest wait for a software GPU.
const DRAIN_TIME: Duration = Duration::from_secs(30);

struct Gate {
    closed: bool,
    users: usize,
    software_gpus: Vec<Client>,
}

static GATE: Mutex<Gate> = Mutex::new(Gate { closed: false, users: 0, software_gpus: Vec::new() });
static LEFT: Condvar = Condvar::new();

/// The process that has used LLVM. A forked child has its count of users, but none of their threads.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// The gate, for a caller that is about to use LLVM in this process.
fn own_gate() -> MutexGuard<'static, Gate> {
    let (mut gate, process) = (GATE.lock(), std::process::id());
    if OWNER.swap(process, Relaxed) != process {
        gate.users = 0;
        close_first_at_exit();
    }
    gate
}

/// Makes the end of the process wait for the work that `client`'s device has been given.
pub fn drain_at_exit(client: &Client) {
    let gpus = &mut own_gate().software_gpus;
    if gpus.iter().all(|other| other.service_id() != client.service_id()) {
        gpus.push(client.clone());
    }
}

/// A thread's leave to call LLVM. The process does not end while there is one.
#[cfg(feature = "cpu")]
pub(crate) struct LlvmUse(());

#[cfg(feature = "cpu")]
impl LlvmUse {
    /// There is none once the process is ending.
    pub fn begin() -> Option<Self> {
        let mut gate = own_gate();
        (!gate.closed).then(|| {
            gate.users += 1;
            Self(())
        })
    }

    /// Covers an `exit` from a thread that is not [watched](watch_this_thread), as far as a handler can: it comes
    /// before the destructors of all statics that compiles have reached so far, and later ones reach few more.
    pub fn note_compiles(&self, so_far: u64) {
        if so_far.is_power_of_two() {
            close_first_at_exit();
        }
    }
}

#[cfg(feature = "cpu")]
impl Drop for LlvmUse {
    fn drop(&mut self) {
        GATE.lock().users -= 1;
        LEFT.notify_all();
    }
}

extern "C" fn close() {
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let mut gate = GATE.lock();
    gate.closed = true;
    LEFT.wait_while(&mut gate, |gate| gate.users > 0);
    let gpus = std::mem::take(&mut gate.software_gpus);
    drop(gate);
    for client in gpus {
        // CubeCL needs thread-locals, and this thread's are gone.
        let (done, waiter) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || done.send(block_on(client.sync()).is_ok()));
        let _ = waiter.recv_timeout(DRAIN_TIME);
    }
}

fn close_first_at_exit() {
    // SAFETY: `close` can run on any thread, any number of times.
    unsafe { libc::atexit(close) };
}

/// Notes the end of its thread, which may be that of the process.
struct Watcher;

impl Drop for Watcher {
    fn drop(&mut self) {
        let is_busy = |gate: &Gate| gate.users > 0 || !gate.software_gpus.is_empty();
        if is_main_thread() {
            close();
        } else if OWNER.load(Relaxed) == std::process::id() && is_busy(&GATE.lock()) {
            close_first_at_exit();
        }
    }
}

/// Makes an `exit` on this thread wait for compiles.
pub(crate) extern "C" fn watch_this_thread() {
    thread_local!(static WATCHER: Watcher = const { Watcher });
    // It fails only while this thread ends.
    let _ = WATCHER.try_with(|_| ());
}

/// The main thread is watched even if it never calls kiln.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
static WATCH_AT_START: extern "C" fn() = watch_this_thread;

fn is_main_thread() -> bool {
    cfg_select! {
        // SAFETY: neither call has a precondition.
        target_os = "linux" => unsafe { libc::gettid() == libc::getpid() },
        // SAFETY: the call has no precondition.
        target_vendor = "apple" => unsafe { libc::pthread_main_np() == 1 },
        _ => false,
    }
}
