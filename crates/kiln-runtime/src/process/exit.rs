//! Keeps a process from ending or forking in the middle of a compile.
//!
//! `exit` destroys LLVM's static objects while other threads still run. So it must first wait for those that are
//! inside LLVM, and keep others out. An `atexit` handler alone is too late: handlers run newest first, and LLVM
//! registers a destructor whenever a compile first reaches a static. But the thread-locals of the thread that calls
//! `exit` are dropped before any handler runs, so that is where the wait begins.
//!
//! A software GPU has an LLVM of its own, and compiles when its queue reaches a kernel. So that queue is drained too.

use std::{
    sync::{Condvar, MutexGuard, Once, PoisonError, mpsc},
    thread,
    time::Duration,
};

use cubecl::{client::Client, future::block_on};

use super::PerProcess;
use crate::Lock;

/// The longest wait for a software GPU.
const DRAIN_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Gate {
    closed: bool,
    /// The threads that are about to fork.
    forks: usize,
    users: usize,
    software_gpus: Vec<Client>,
}

static GATE: PerProcess<(Lock<Gate>, Condvar)> = PerProcess::new();

/// The gate, once `blocked` no longer holds.
fn wait_while(
    gate: MutexGuard<'static, Gate>,
    blocked: impl FnMut(&mut Gate) -> bool,
) -> MutexGuard<'static, Gate> {
    GATE.1.wait_while(gate, blocked).unwrap_or_else(PoisonError::into_inner)
}

/// The gate, with its handlers registered.
fn own_gate() -> MutexGuard<'static, Gate> {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        close_first_at_exit();
        #[cfg(unix)]
        {
            extern "C" fn before_fork() {
                let mut gate = GATE.0.lock();
                gate.forks += 1;
                drop(wait_while(gate, |gate| gate.users > 0));
            }
            extern "C" fn after_fork() {
                GATE.0.lock().forks -= 1;
                GATE.1.notify_all();
            }
            // SAFETY: both handlers run in the parent. The child has a gate of its own.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(after_fork), None) };
        }
    });
    GATE.0.lock()
}

/// Makes the end of the process wait for the work that `client`'s device has been given.
pub fn drain_at_exit(client: &Client) {
    let gpus = &mut own_gate().software_gpus;
    if gpus.iter().all(|other| other.service_id() != client.service_id()) {
        gpus.push(client.clone());
    }
}

/// A thread's permit to call LLVM or CubeCL's front end, which have global locks. The process neither ends nor
/// forks while there is one.
pub(crate) struct CompilerUse(());

impl CompilerUse {
    /// There is none once the process is ending.
    pub fn begin() -> Option<Self> {
        // A thread may take a second permit, so a fork keeps new users out only once the last has left.
        let mut gate = wait_while(own_gate(), |gate| gate.forks > 0 && gate.users == 0);
        (!gate.closed).then(|| {
            gate.users += 1;
            Self(())
        })
    }

    /// Covers an `exit` from a thread that is not [watched](watch_this_thread), as far as a handler can: it comes
    /// before the destructors of all statics that compiles have reached so far, and later ones reach few more.
    #[cfg(feature = "cpu")]
    pub fn note_compiles(&self, so_far: u64) {
        if so_far.is_power_of_two() {
            close_first_at_exit();
        }
    }
}

impl Drop for CompilerUse {
    fn drop(&mut self) {
        let mut gate = GATE.0.lock();
        gate.users -= 1;
        if gate.closed || gate.forks > 0 {
            GATE.1.notify_all();
        }
    }
}

extern "C" fn close() {
    let mut gate = GATE.0.lock();
    gate.closed = true;
    let mut gate = wait_while(gate, |gate| gate.users > 0);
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
        } else if is_busy(&GATE.0.lock()) {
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
