//! From a kernel to its code, by way of the disk cache or the compiler.

use std::time::{Duration, Instant};

use cubecl::{
    CubeKernel,
    ir::{DeviceProperties, settings::DebugInfo},
    prelude::KernelDefinition,
};
use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig, compilation::F16Evaluation};

use super::{
    code::{Code, Object, Options},
    disk::Disk,
    key::{self, Key},
};
use crate::{
    cache::kernels::{STATISTICS, Settings},
    cubecl::fingerprint,
    process::exit::CompilerUse,
};

/// When a compile began, and how long it took.
pub(crate) type Span = (Instant, Duration);

pub(super) struct Loader {
    pub f16_evaluation: F16Evaluation,
    /// The most kernels that load at once.
    pub threads: usize,
    disk: Option<Disk>,
    /// Whether the user has asked CubeCL for dumps, symbols or debug data, which only a compile gives.
    is_debugging: bool,
    /// What an expansion can learn of the device, beside what follows from the processor's features.
    device: String,
}

impl Loader {
    pub fn new(device: &DeviceProperties) -> Self {
        let asked = &CubeClRuntimeConfig::get().compilation;
        let is_debugging = asked.dump_dir.is_some()
            || asked.debug_info.is_some_and(|level| level != DebugInfo::None)
            || std::env::var_os("CUBECL_JIT_SYMBOLS").is_some();
        // Opening a session reports bad settings.
        let disk = Settings::current()
            .ok()
            .filter(|_| !is_debugging)
            .and_then(|settings| Some(Disk::new(settings.subfolder("kernels")?, settings.max_bytes)));
        let f16_evaluation = fingerprint::f16_evaluation(device).unwrap_or_default();
        let threads = device.hardware.num_cpu_cores.map_or(1, |cores| cores as usize);
        Self { f16_evaluation, threads, disk, is_debugging, device: format!("{:?}", device.hardware) }
    }

    /// The code of `kernel`, and the span of its compile if it took one.
    pub fn load(&self, kernel: &dyn CubeKernel, options: Options) -> Result<(Code, Option<Span>), String> {
        let (llvm, start) = (CompilerUse::begin().ok_or("the process is ending")?, Instant::now());
        let disk = self.disk.as_ref();
        let stored = |(disk, key): (&Disk, Key)| {
            let code = disk.load(&key)?.load(&llvm).ok()?;
            STATISTICS.lock().disk_hits += 1;
            Some((code, None))
        };
        let shortcut =
            disk.and_then(|disk| Some((disk, key::shortcut(&kernel.id(), options, &self.device, &llvm)?)));
        if let Some(found) = shortcut.and_then(|(disk, shortcut)| stored((disk, disk.follow(&shortcut)?))) {
            return Ok(found);
        }

        let definition = define(kernel, options)?;
        let place = disk.and_then(|disk| Some((disk, key::of(&definition, options, &llvm)?)));
        shortcut.zip(place).inspect(|((disk, shortcut), (_, key))| disk.link(shortcut, key));
        if let Some(found) = place.and_then(stored) {
            return Ok(found);
        }

        let _span = tracing::info_span!("compile", kernel = kernel.id().short_name()).entered();
        let code = if self.is_debugging {
            Code::for_debugging(definition, options, &llvm)?
        } else {
            let object = Object::compile(definition, options, &llvm)?;
            // Loaded anew, it holds a fraction of what its compiler did.
            let code = object.load(&llvm)?;
            place.inspect(|(disk, key)| disk.store(key, &object));
            code
        };
        let (mut statistics, time) = (STATISTICS.lock(), start.elapsed());
        statistics.compiles += 1;
        statistics.compile_time += time;
        llvm.note_compiles(statistics.compiles);
        Ok((code, Some((start, time))))
    }
}

fn define(kernel: &dyn CubeKernel, options: Options) -> Result<KernelDefinition, String> {
    let mut definition = kernel.define();
    // The errors of an expansion leave no trace in its IR.
    let errors = definition.body.pop_errors();
    if !errors.is_empty() {
        return Err(format!("the kernel is not valid: {}", errors.join("; ")));
    }
    options.cubes.rewrite(&mut definition)?;
    crate::cubecl::signs::for_llvm(&definition.body);
    Ok(definition)
}
