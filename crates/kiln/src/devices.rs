//! Finding the devices of a backend, and opening one.

use std::{
    env::consts::ARCH,
    fs::File,
    io::{BufRead, BufReader},
};

use cubecl::device::{DeviceUnavailable, WgpuDeviceKind};
use kiln_launch::{
    Context, Device, DeviceKind, Error, Result, catch_panic,
    runtime::{
        self, Lock, fingerprint,
        process::{PerProcess, check_cubecl_threads},
    },
};
use kiln_tune::{Candidate, Identity};

use crate::{Backend, adapters, cuda, lavapipe, persistence};

/// The devices of `backend`, the likeliest first. There is at least one. A CPU has `threads`, or one for each core.
pub(crate) fn list(backend: Backend, threads: Option<usize>) -> Result<Vec<Candidate<'static>>> {
    backend.check_linked()?;
    let name = backend.name();
    if backend != Backend::Cpu {
        check_cubecl_threads("open").map_err(|error| backend.error(error.to_string()))?;
    }
    let client = move |device: Result<cubecl::Device, DeviceUnavailable>| {
        let open = |device: cubecl::Device| runtime::Backend::of(&persistence::for_gpu(|| device.client()));
        device.map(open).map_err(|error| backend.error(error.to_string()))
    };
    let found: Vec<_> = in_turn(name, || match backend {
        Backend::Cuda => {
            let (gpus, driver) = cuda::gpus().map_err(|reason| backend.error(reason))?;
            let gpu = |(at, gpu): (usize, cuda::Gpu)| {
                candidate(Identity::new(name, &gpu.name, &driver), false, threads, move || {
                    match &gpu.refusal {
                        Some(reason) => Err(backend.error(reason)),
                        None => client(cubecl::Device::cuda(at)),
                    }
                })
            };
            Ok(gpus.into_iter().enumerate().map(gpu).collect())
        }
        Backend::Wgpu => {
            let gpu = |adapter: &'static adapters::Adapter| {
                let identity = Identity::new(name, &adapter.name, &adapter.driver);
                candidate(identity, adapter.kind == WgpuDeviceKind::Cpu, threads, move || {
                    client(adapter.device())
                })
            };
            Ok(adapters::all().iter().map(gpu).collect())
        }
        #[cfg(feature = "cpu")]
        Backend::Cpu => {
            let identity = identify(&runtime::Backend::cpu(), threads);
            Ok(vec![candidate(identity, false, threads, || Ok(runtime::Backend::cpu()))])
        }
        #[cfg(not(feature = "cpu"))]
        Backend::Cpu => Ok(Vec::new()),
    })?;
    if found.is_empty() {
        Err(backend.error("this machine has no device or no driver for it"))
    } else {
        Ok(found)
    }
}

fn candidate(
    identity: Identity,
    software: bool,
    threads: Option<usize>,
    backend: impl Fn() -> Result<runtime::Backend> + 'static,
) -> Candidate<'static> {
    let known = identity.clone();
    Candidate {
        identity,
        software,
        open: Box::new(move || in_turn(&known.backend, || context(backend()?, &known, threads))),
    }
}

/// Opens a device that is known only by its client.
pub(crate) fn open(
    label: &str,
    threads: Option<usize>,
    backend: impl FnOnce() -> runtime::Backend,
) -> Result<(Context, Identity)> {
    check_cubecl_threads("open")?;
    in_turn(label, || {
        let backend = backend();
        let identity = identify(&backend, threads);
        Ok((context(backend, &identity, threads)?, identity))
    })
}

/// The name of a backend's runtime. CubeCL's go on to the compiler, as in `wgpu<spirv>`.
pub(crate) fn runtime_name(backend: &runtime::Backend) -> &'static str {
    backend.name().split('<').next().unwrap_or_default()
}

pub(crate) fn is_software(runtime: &str, name: &str) -> bool {
    let is_it = |adapter: &adapters::Adapter| adapter.name == name && adapter.kind == WgpuDeviceKind::Cpu;
    runtime == Backend::Wgpu.name() && adapters::all().iter().any(is_it)
}

fn identify(backend: &runtime::Backend, threads: Option<usize>) -> Identity {
    let (runtime, properties) = (runtime_name(backend), backend.properties());
    let (name, target) = (&properties.identity.name, &properties.identity.fingerprint);
    let driver = match (runtime.parse(), properties.hardware.num_cpu_cores) {
        (_, Some(cores)) => {
            // Stored tuning caches are keyed by this text, so it must not follow CubeCL's fingerprint.
            let (width, f16) = (properties.hardware.load_width, fingerprint::f16_evaluation(properties));
            let target = f16.map_or(target.clone(), |f16| format!("cpu_{ARCH}_load-{width}_f16-{f16}"));
            Some(format!("{target}, {} cores{}", threads.unwrap_or(cores as usize), processor_model()))
        }
        (Ok(Backend::Cuda), _) => cuda::gpus().ok().map(|(_, driver)| driver),
        (Ok(Backend::Wgpu), _) => {
            adapters::all().iter().find(|adapter| adapter.name == *name).map(|adapter| adapter.driver.clone())
        }
        _ => None,
    };
    Identity::new(runtime, name, driver.as_ref().unwrap_or(target))
}

/// The numbers that tell processors apart where their name does not, as in a virtual machine.
fn processor_model() -> String {
    let Ok(file) = File::open("/proc/cpuinfo") else { return String::new() };
    let first_core = BufReader::new(file).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let number = |line: String| {
        let (name, value) = line.split_once(':').map(|(name, value)| (name.trim(), value.trim()))?;
        ["cpu family", "model", "CPU part"].contains(&name).then(|| format!(", {name} {value}"))
    };
    first_core.filter_map(number).collect()
}

fn context(backend: runtime::Backend, identity: &Identity, threads: Option<usize>) -> Result<Context> {
    if backend.name() == "wgpu<wgsl-metal>" {
        return Err(
            Backend::Wgpu.error("Metal's fast math would spoil masks and sums in WGSL; kiln needs macOS 15")
        );
    }
    let mut device = Device::with(backend.properties());
    if let DeviceKind::Cpu(cpu) = &mut device.kind {
        cpu.cores = threads.unwrap_or(cpu.cores);
    }
    let is_lavapipe = lavapipe::correct(&mut device, backend.properties(), &identity.driver)?;
    let context = Context::on(backend, device);
    if identity.backend == Backend::Cuda.name() {
        // All of kiln's calls of the driver are made on the device's thread, or on that of its events.
        context
            .client()
            .exclusive(runtime::process::capture::ignore_others)
            .map_err(|error| Backend::Cuda.error(error.to_string()))?;
    }
    if is_lavapipe {
        runtime::process::exit::drain_at_exit(&context.client());
    }
    Ok(context)
}

/// Calls into a driver, with a panic as an error. Vulkan loaders are not safe against two threads making
/// instances at once.
fn in_turn<T>(label: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    static OPENING: PerProcess<Lock<()>> = PerProcess::new();
    let _turn = OPENING.lock();
    persistence::configure()?;
    catch_panic(call).map_err(|reason| Error::Backend { backend: label.into(), reason })?
}
