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
    FaultKind, Gpu, Traffic,
    driver::{Setup, activity, nccl},
};

use crate::{
    Effort, Report, check,
    nvrtc::{Nvrtc, SONAME},
    parallel::in_parallel,
    say,
    suite::{Request, setting},
};

/// Names the part that a test's own process plays.
const ROLE: &str = "KILN_TEST_SIMULATION";

/// The fixed cases of each variant on a GPU after the first: two in each float type.
const SAMPLE: usize = 6;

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
    let test = thread::current();
    let outcomes = in_parallel(roles.to_vec(), |role| {
        let mut command = Command::new(env::current_exe().expect("a test has a program"));
        command.args([test.name().expect("a test's thread has its name"), "--exact", "--nocapture"]);
        let output =
            command.env(ROLE, role).stderr(Stdio::inherit()).output().expect("a test can run itself");
        (role, output.status.success() && String::from_utf8_lossy(&output.stdout).contains(" 1 passed"))
    });
    let failed: Vec<_> =
        outcomes.iter().filter(|(_, has_passed)| !has_passed).map(|(role, _)| role).collect();
    assert!(failed.is_empty(), "it fails for {failed:?}, as said above");
    None
}

/// [`assert_conforms`](crate::assert_conforms) on each simulated GPU, for the unproven variants too. `open` opens the
/// CUDA backend, and `KILN_TEST_GPUS` may list other GPUs or another order. Simulation is slow, so the first GPU gets a
/// sixth of the random cases, and a limit on fixed cases is taken to be 1, with no long rows. The other GPUs run mostly
/// the same kernels, and each gets a different sample.
///
/// # Panics
///
/// With a list of all that failed. That includes an unproven variant that passed no case on the H100.
pub fn assert_conforms(operators: &[Operator], open: fn() -> kiln_launch::Result<Context>) {
    let names = setting("KILN_TEST_GPUS", Gpu::ALL.map(|gpu| gpu.name).join(","));
    let names: Vec<_> = names.split(',').collect();
    let Some(name) = in_own_process(&names) else { return };
    let (gpu, Request { effort, operators }) =
        (name.parse().unwrap_or_else(|error| panic!("{error}")), Request::from_env(operators));
    let place = names.iter().take_while(|other| **other != name).count();
    let effort = Effort {
        unproven: true,
        fixed_cases: effort.fixed_cases.map(|_| 1).or((place > 0).then_some(SAMPLE)),
        random_cases: effort.random_cases / if place == 0 { 6 } else { 24 },
        long_rows: effort.fixed_cases.is_none() && place == 0,
        seed: effort.seed.wrapping_add(place as u64),
        ..effort
    };
    // SAFETY: this process runs one test, for which its only other thread waits.
    unsafe { install(Setup { gpu, seed: effort.seed, ..Setup::default() }, Allocation::Separate) }.unwrap();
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
