//! Stand-ins for the functions of `libcuda` and `libnccl` that CubeCL calls, with the signatures of `cuda.h` and `nccl.h`.
//!
//! A stream runs only as far as something waits for it. A fault is printed, and as on a GPU every later wait fails.

#![allow(non_snake_case, reason = "these are NVIDIA's names")]

mod device;
mod graph;
mod memory;
mod module;
mod nccl;
mod stream;
mod tensor_map;

use std::{
    mem::MaybeUninit,
    sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{Fault, Gpu, Memory, Traffic};

/// What the driver presents. Build one with `..Setup::default()`.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The kind of GPU.
    pub gpu: Gpu,
    /// The number of them.
    pub devices: usize,
    /// The seed of all schedules.
    pub seed: u64,
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub version: i32,
    /// How late each wait for an event begins, and a third of how long a capture stays open. It widens their races.
    pub delay: Duration,
    /// Edits each module before it is loaded, to show that a mistake would be caught.
    pub edit_ptx: Option<fn(&str) -> String>,
    /// Whether [`Activity::traffic`] is counted. That is slower, and lanes then part only at branches.
    pub counts_traffic: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            gpu: Gpu::H100,
            devices: 1,
            seed: 0,
            version: 13_990,
            delay: Duration::ZERO,
            edit_ptx: None,
            counts_traffic: false,
        }
    }
}

/// What has run so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Activity {
    /// The kernels that have run, those in graphs included.
    pub kernels: u64,
    /// The launches of graphs.
    pub graphs: u64,
    /// NCCL's collectives that have run, without sends.
    pub collectives: u64,
    /// The memory instructions of all kernels, if they are counted.
    pub traffic: Traffic,
    /// The fault that has ended all work.
    pub fault: Option<Fault>,
}

/// A function's name and address.
pub type Symbol = (&'static str, usize);

macro_rules! symbols {
    ($($name:ident),* $(,)?) => {
        pub(super) fn symbols() -> Vec<super::Symbol> {
            vec![$((stringify!($name), $name as *const () as usize)),*]
        }
    };
}
use symbols;

/// Sets the driver up, and gives the symbols of `libcuda`.
pub fn cuda(setup: Setup) -> Vec<Symbol> {
    driver().setup = setup;
    [device::symbols, graph::symbols, memory::symbols, module::symbols, stream::symbols, tensor_map::symbols]
        .iter()
        .flat_map(|symbols| symbols())
        .collect()
}

/// The symbols of `libnccl`.
pub fn nccl() -> Vec<Symbol> {
    nccl::symbols()
}

/// What has run so far.
pub fn activity() -> Activity {
    driver().activity.clone()
}

/// `CUresult`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
enum Status {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    InvalidDevice = 101,
    InvalidPtx = 218,
    InvalidHandle = 400,
    NotFound = 500,
    LaunchFailed = 719,
    CaptureUnsupported = 900,
    CaptureInvalidated = 901,
    CaptureUnmatched = 903,
    CaptureIsolation = 905,
    CapturedEvent = 907,
}

/// A parameter for a result.
type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Objects behind handles, which count from 1.
struct Handles<T>(Vec<Option<T>>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Handles<T> {
    fn add(&mut self, object: T) -> usize {
        self.0.push(Some(object));
        self.0.len()
    }

    fn get(&mut self, handle: usize) -> Result<&mut T, Status> {
        self.0.get_mut(handle.wrapping_sub(1)).and_then(Option::as_mut).ok_or(Status::InvalidHandle)
    }

    fn remove(&mut self, handle: usize) -> Result<(), Status> {
        self.0.get_mut(handle.wrapping_sub(1)).and_then(Option::take).map(drop).ok_or(Status::InvalidHandle)
    }
}

#[derive(Default)]
struct Driver {
    setup: Setup,
    activity: Activity,
    memory: Memory,
    pinned: memory::Pinned,
    links: Handles<module::Link>,
    functions: Handles<module::Function>,
    streams: Handles<stream::Stream>,
    events: Handles<stream::Event>,
    graphs: Handles<Vec<stream::Task>>,
    nccl: nccl::State,
}

/// Signals that a rank has joined a collective.
static JOINED: Condvar = Condvar::new();

fn driver() -> MutexGuard<'static, Driver> {
    static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn delay(times: u32) {
    let delay = driver().setup.delay;
    std::thread::sleep(delay * times);
}

fn call(body: impl FnOnce(&mut Driver) -> Result<(), Status>) -> Status {
    body(&mut driver()).err().unwrap_or(Status::Success)
}

/// Says why an argument is refused, which the status cannot.
fn refuse(fault: impl std::fmt::Display) -> Status {
    eprintln!("kiln-sim: {fault}");
    Status::InvalidValue
}
