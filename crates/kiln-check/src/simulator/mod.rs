//! Puts `kiln-sim` in the place of NVIDIA's driver, under CubeCL's own CUDA runtime. That holds for a whole process, so
//! a test which needs it runs again in one of its own.

mod nvrtc;

use std::{
    env,
    process::{Command, Stdio},
    thread,
};

use cubecl_runtime::config::{CubeClRuntimeConfig, RuntimeConfig, memory::PersistentMemory};
use kiln_launch::{Context, Operator, runtime::process::library::provide};
pub use kiln_sim::{
    FaultKind, Gpu,
    driver::{Setup, activity, nccl},
};

use crate::{
    Effort, Report, check,
    nvrtc::{Nvrtc, SONAME},
    say,
    suite::{Request, setting},
};

/// Names the part that a test's own process plays.
const ROLE: &str = "KILN_TEST_SIMULATION";

/// How CubeCL allocates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// From pools, as it does on a GPU.
    Pooled,
    /// Each buffer by itself, so that an access is out of bounds past its end, rounded up to 512 bytes.
    Separate,
}

/// From now on, the CUDA backend of this process runs on the simulator.
///
/// # Safety
///
/// It sets `CUDA_PATH`, so no other thread may be reading the environment.
pub unsafe fn install(setup: Setup, allocation: Allocation) -> Result<(), String> {
    let real = Nvrtc::find()?;
    // SAFETY: the caller's promise.
    unsafe { env::set_var("CUDA_PATH", real.include.parent().unwrap_or(&real.root)) };
    let mut config = CubeClRuntimeConfig::default();
    if allocation == Allocation::Separate {
        config.memory.persistent_memory = PersistentMemory::Enforced;
    }
    if !CubeClRuntimeConfig::try_set(config) {
        return Err("the simulator must be installed before any device is opened".into());
    }
    provide("libcuda.so", None, &kiln_sim::driver::cuda(setup))
        .and_then(|()| provide("libnvrtc.so", Some(SONAME), &nvrtc::symbols(real)))
        .map_err(|error| format!("the simulator needs Linux: {error}"))
}

/// Whether this machine has what the simulator needs, and the build `links_cuda`. If not, it says so.
pub fn is_available(links_cuda: bool) -> bool {
    let found = match (cfg!(target_os = "linux"), links_cuda) {
        (false, _) => Err("it needs Linux".into()),
        (_, false) => Err("this build lacks kiln's cargo feature `cuda`".into()),
        _ => Nvrtc::find().map(drop),
    };
    found.inspect_err(|reason| say(&format!("\nNOT RUN in the CUDA simulator: {reason}"))).is_ok()
}

/// Runs the calling test again for each of `roles`, in a process of its own in which this gives that role. In the first
/// process it gives nothing, once all have passed.
///
/// # Panics
///
/// If one fails.
pub fn in_own_process<'a>(roles: &[&'a str]) -> Option<&'a str> {
    if let Ok(own) = env::var(ROLE) {
        return Some(roles.iter().find(|role| **role == own).expect("it is one of these"));
    }
    let (test, mut failed) = (thread::current(), Vec::new());
    let start = |role: &&'a str| {
        let mut command = Command::new(env::current_exe().expect("a test has a program"));
        command
            .args([test.name().expect("a test's thread has its name"), "--exact", "--nocapture"])
            .env(ROLE, role);
        (*role, command.stdout(Stdio::piped()).spawn().expect("a test can run itself"))
    };
    for batch in roles.chunks(thread::available_parallelism().map_or(1, usize::from)) {
        for (role, child) in batch.iter().map(start).collect::<Vec<_>>() {
            let output = child.wait_with_output().expect("a child can be waited for");
            failed.extend(
                (!output.status.success() || !String::from_utf8_lossy(&output.stdout).contains(" 1 passed"))
                    .then_some(role),
            );
        }
    }
    assert!(failed.is_empty(), "it fails for {failed:?}, as said above");
    None
}

/// [`assert_conforms`](crate::assert_conforms) on each simulated GPU, for the unproven variants too. `open` opens the
/// CUDA backend, and `KILN_TEST_GPUS` may list fewer GPUs. Simulation is slow, so there is a sixth of the random cases,
/// only the H100 gets long rows, and a limit on fixed cases is taken to be 1, with none.
///
/// # Panics
///
/// With a list of all that failed. That includes an unproven variant that passed no case on the H100.
pub fn assert_conforms(operators: &[Operator], open: fn() -> kiln_launch::Result<Context>) {
    let names = setting("KILN_TEST_GPUS", Gpu::ALL.map(|gpu| gpu.name).join(","));
    let Some(name) = in_own_process(&names.split(',').collect::<Vec<_>>()) else { return };
    let (gpu, Request { effort, operators }) =
        (name.parse().unwrap_or_else(|error| panic!("{error}")), Request::from_env(operators));
    // SAFETY: this process runs one test, for which its only other thread waits.
    unsafe { install(Setup { gpu, seed: effort.seed, ..Setup::default() }, Allocation::Separate) }.unwrap();
    let (fixed_cases, random_cases) = (effort.fixed_cases.map(|_| 1), effort.random_cases / 6);
    let effort = Effort {
        unproven: true,
        fixed_cases,
        random_cases,
        long_rows: fixed_cases.is_none() && gpu == Gpu::H100,
        ..effort
    };
    let (context, report, backend) = (open().unwrap(), Report::default(), format!("a simulated {name}"));
    for operator in &operators {
        check(operator, &backend, &context, effort, &report);
        if let Some(fault) = activity().fault {
            panic!("on {backend}, {fault}\n{}", report.failures().first().map_or("", String::as_str));
        }
    }
    if gpu == Gpu::H100 && effort.variant.is_none() {
        report.require_coverage(&operators, true);
    }
    say(&format!(
        "\n{} cases of {} variants passed on {backend}, in {} launches",
        report.passed(),
        report.variants(),
        activity().kernels
    ));
    report.assert_no_failure();
}
