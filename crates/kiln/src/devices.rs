//! Finding the devices of a backend, and opening one.

use std::{
    env::consts::ARCH,
    fs::File,
    io::{BufRead, BufReader},
    sync::Mutex,
};

use cubecl::{
    client::Client,
    device::{DeviceUnavailable, WgpuDeviceKind},
};
use kiln_launch::{Context, Device, Error, Result, catch_panic, fingerprint};
use kiln_tune::{Candidate, Identity};

use crate::{Backend, adapters, cuda, lavapipe, persistence};

/// The devices of `backend`, the likeliest first. There is at least one.
pub(crate) fn list(backend: Backend) -> Result<Vec<Candidate<'static>>> {
    backend.check_linked()?;
    let name = backend.name();
    let client = move |device: Result<cubecl::Device, DeviceUnavailable>| {
        let open = |device: cubecl::Device| match backend {
            Backend::Cpu => device.client(),
            _ => persistence::for_gpu(|| device.client()),
        };
        device.map(open).map_err(|error| backend.error(error.to_string()))
    };
    let found: Vec<_> = in_turn(name, || match backend {
        Backend::Cuda => {
            let (gpus, driver) = cuda::gpus().map_err(|reason| backend.error(reason))?;
            let gpu = |(at, gpu): (usize, &String)| {
                candidate(Identity::new(name, gpu, &driver), false, move || client(cubecl::Device::cuda(at)))
            };
            Ok(gpus.iter().enumerate().map(gpu).collect())
        }
        Backend::Wgpu => {
            let gpu = |adapter: &'static adapters::Adapter| {
                let identity = Identity::new(name, &adapter.name, &adapter.driver);
                candidate(identity, adapter.kind == WgpuDeviceKind::Cpu, move || client(adapter.device()))
            };
            Ok(adapters::all().iter().map(gpu).collect())
        }
        Backend::Cpu => {
            let cpu = client(cubecl::Device::cpu())?;
            Ok(vec![candidate(identify(&cpu), false, move || Ok(cpu.clone()))])
        }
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
    client: impl Fn() -> Result<Client> + 'static,
) -> Candidate<'static> {
    let known = identity.clone();
    Candidate {
        identity,
        software,
        open: Box::new(move || in_turn(&known.backend, || context(client()?, &known, Context::new))),
    }
}

/// [`Context::new`] or [`Context::inside`].
type Make = fn(Client, Device) -> Context;

/// Opens a device that is known only by its client.
pub(crate) fn open(label: &str, client: impl FnOnce() -> Client, make: Make) -> Result<(Context, Identity)> {
    in_turn(label, || {
        let client = client();
        let identity = identify(&client);
        Ok((context(client, &identity, make)?, identity))
    })
}

/// The name of a client's runtime. CubeCL's go on to the compiler, as in `wgpu<spirv>`.
pub(crate) fn runtime(client: &Client) -> &'static str {
    client.name().split('<').next().unwrap_or_default()
}

pub(crate) fn is_software(runtime: &str, name: &str) -> bool {
    let is_it = |adapter: &adapters::Adapter| adapter.name == name && adapter.kind == WgpuDeviceKind::Cpu;
    runtime == Backend::Wgpu.name() && adapters::all().iter().any(is_it)
}

fn identify(client: &Client) -> Identity {
    let (runtime, properties) = (runtime(client), client.properties());
    let (name, target) = (&properties.identity.name, &properties.identity.fingerprint);
    let driver = match (runtime.parse(), properties.hardware.num_cpu_cores) {
        (_, Some(cores)) => {
            // Stored tuning caches are keyed by this text, so it must not follow CubeCL's fingerprint.
            let (width, f16) = (properties.hardware.load_width, fingerprint::f16_evaluation(properties));
            let target = f16.map_or(target.clone(), |f16| format!("cpu_{ARCH}_load-{width}_f16-{f16}"));
            Some(format!("{target}, {cores} cores{}", processor_model()))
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

fn context(client: Client, identity: &Identity, make: Make) -> Result<Context> {
    let mut device = Device::of(&client);
    lavapipe::correct(&mut device, &client, &identity.driver)?;
    Ok(make(client, device))
}

/// Calls into a driver, with a panic as an error. Vulkan loaders are not safe against two threads making
/// instances at once.
fn in_turn<T>(label: &str, call: impl FnOnce() -> Result<T>) -> Result<T> {
    static OPENING: Mutex<()> = Mutex::new(());
    let _turn = OPENING.lock();
    persistence::configure()?;
    catch_panic(call).map_err(|reason| Error::Backend { backend: label.into(), reason })?
}
