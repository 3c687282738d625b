//! Sets up the machine and runs kiln's tasks. It has no dependencies, so that it builds in seconds.

mod cargo;
mod conda;
mod cuda;
mod install;
mod lavapipe;
mod llvm;
mod mpi;
mod pack;
mod peers;
mod python;
mod scaffold;
mod system;

use std::{
    ffi::OsString,
    process::{Command, ExitCode},
};

use cargo::{Burn, Mpi};
use system::{Result, run};

const USAGE: &str = "\
Usage: cargo xtask TASK [OPTIONS]

  generate       Run a language model on kiln's kernels
  classify       Say what an IMAGE shows, with a ResNet on kiln's kernels
  embed          Turn each TEXT into a vector, with a BERT encoder on kiln's kernels
  solve          Solve a sparse system: a Matrix Market FILE, or a 3-D Poisson problem
  train          Train a small transformer in Burn, with its operators and with kiln's
  test           Run the tests; other options than these two go to `cargo test`
                 --burn: also those of the adapters for Burn and candle
                 --thorough: every fixed case in every type, more random cases, finer sweeps, all simulated
                 GPUs, and the pack on lavapipe
  bench          Time the operators and the models, with --peers beside other libraries
                 --frameworks: also Burn and candle models
  devices        Show each device, its measured figures, and the one that is chosen
  tune           Fill the tuning cache ahead of time
  replay         Run case files through kiln
  new-op         Start a crate for an operator NAME, in examples/ or with --in FOLDER
  lint           Check formatting, clippy, the documentation, the feature `cpu` alone, and the Python
                 --thorough: each backend feature alone
  lint-cuda      Compile every CUDA plan with no GPU, and check the machine code
  check-install  Build and run new projects that take kiln from git and from its archives
                 kiln, burn or candle: only those on that crate
  pack           Make an archive that tests and times kiln on a GPU machine; --out FILE
  setup          Install what the other tasks need; they do so themselves too
                 --peers: also the benchmark's peers
                 --undo-llvm: remove the link from CubeCL to the system's LLVM

The tasks up to replay, and lint-cuda, explain their options with --help.";

fn main() -> ExitCode {
    let mut words = std::env::args_os().skip(1);
    let task = words.next().unwrap_or_default();
    let options: Vec<OsString> = words.collect();
    let outcome = match task.to_str() {
        Some("generate") => program("kiln-llama", &options),
        Some("classify") => program("kiln-resnet", &options),
        Some("embed") => program("kiln-encoder", &options),
        Some("solve") => program("kiln-solve", &options),
        Some("train") => program("kiln-train", &options),
        Some("check-install") => install::check(&options).map(|()| ExitCode::SUCCESS),
        Some("bench") => program("kiln-bench", &options),
        Some("replay") => program("kiln-replay", &options),
        Some("test") => test(&options),
        Some("lint") => lint(&options).map(|()| ExitCode::SUCCESS),
        Some("lint-cuda" | "devices" | "tune") => {
            program("kiln-probe", &[std::slice::from_ref(&task), &options].concat())
        }
        Some("pack") => pack::pack(&options).map(|_| ExitCode::SUCCESS),
        Some("new-op") => scaffold::new_op(&options).map(|()| ExitCode::SUCCESS),
        Some("setup") => setup(&options).map(|()| ExitCode::SUCCESS),
        Some("" | "help" | "--help" | "-h") => {
            println!("{USAGE}");
            Ok(ExitCode::SUCCESS)
        }
        _ => Err(format!("there is no task {task:?}\n\n{USAGE}").into()),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn setup(options: &[OsString]) -> Result<()> {
    let with_peers = match options {
        [] => false,
        [option] if option == "--peers" => true,
        [option] if option == "--undo-llvm" => return llvm::undo(),
        _ => return Err(format!("setup takes --peers or --undo-llvm, not {options:?}").into()),
    };
    llvm::ensure()?;
    lavapipe::ensure()?;
    mpi_if_possible()?;
    if with_peers {
        peers::ensure()?;
    }
    eprintln!("setup: everything is in place");
    Ok(())
}

/// Builds and runs one of the workspace's programs, with what its options call for.
fn program(name: &str, options: &[OsString]) -> Result<ExitCode> {
    llvm::ensure()?;
    let has = |option: &str| {
        options.iter().any(|word| word.to_str().is_some_and(|word| word.split('=').next() == Some(option)))
    };
    let mpi = match name {
        "kiln-llama" if has("--ranks") => mpi::ensure().map(|()| Mpi::With)?,
        "kiln-bench" => mpi_if_possible()?,
        _ => Mpi::Without,
    };
    let mut command = Command::new(cargo::build(name, mpi)?);
    let on_wgpu = options.windows(2).any(|pair| pair == ["--backend", "wgpu"])
        || options.iter().any(|word| word == "--backend=wgpu");
    if on_wgpu
        || std::env::var_os("KILN_BACKEND").is_some_and(|backend| backend == "wgpu")
        || (has("devices") || name == "kiln-bench") && lavapipe::is_installed()
    {
        command.envs(lavapipe::ensure()?);
    }
    if name == "kiln-bench" && (has("--peers") || has("--peer")) {
        command.env(peers::PYTHON_VARIABLE, peers::ensure()?);
    }
    if name == "kiln-bench" && has("--frameworks") {
        command.env("KILN_FRAMEWORKS", cargo::build("kiln-frameworks", Mpi::Without)?);
        command.env("KILN_CANDLE_PEER", peers::build_candle()?);
    }
    if has("lint-cuda") || has("--simulate") {
        command.env(cuda::VARIABLE, cuda::ensure()?);
    }
    // The program explains its own failures, but it cannot explain a signal.
    let status = command.args(options).status()?;
    let code = status.code().ok_or_else(|| format!("{name} ended with {status}"))?;
    Ok(ExitCode::from(u8::try_from(code).unwrap_or(1)))
}

/// Installs MPI. Only CI cannot do without.
fn mpi_if_possible() -> Result<Mpi> {
    match mpi::ensure() {
        Ok(()) => Ok(Mpi::With),
        Err(error) if std::env::var_os("CI").is_some() => Err(error),
        Err(error) => {
            eprintln!("warning: what needs MPI will NOT RUN: {error}");
            Ok(Mpi::Without)
        }
    }
}

fn lint(options: &[OsString]) -> Result<()> {
    // Each backend alone has other features of CubeCL's, and so checks all of that again.
    let alone = match options {
        [] => &["cpu"],
        [option] if option == "--thorough" => cargo::BACKENDS,
        _ => return Err(format!("lint takes --thorough, not {options:?}").into()),
    };
    llvm::ensure()?;
    cargo::lint(mpi_if_possible()?, alone)?;
    python::lint()
}

fn test(options: &[OsString]) -> Result<ExitCode> {
    llvm::ensure()?;
    let has = |flag: &str| options.iter().any(|option| option == flag);
    let (burn, thorough) = (if has("--burn") { Burn::With } else { Burn::Without }, has("--thorough"));
    let options = options.iter().filter(|option| *option != "--burn" && *option != "--thorough");
    if burn == Burn::Without {
        eprintln!(
            "test: the adapters for Burn and candle are NOT RUN; `cargo xtask test --burn` takes them in"
        );
    }
    let mut command = cargo::workspace("test", burn, mpi_if_possible()?);
    if burn == Burn::With {
        command.args(["--config", "xtask/test-burn.toml"]);
    }
    // Tests neither read the user's caches nor change them. They keep compiled kernels from run to run, and so does
    // lavapipe, but no measurement.
    let cache = std::env::current_exe()?.with_file_name("test-cache");
    let _ = std::fs::remove_file(cache.join("tuning.json"));
    command.env("KILN_TEST_PTX_CACHE", cache.join("ptx"));
    command.env("MESA_SHADER_CACHE_DIR", cache.join("mesa")).env("KILN_CACHE_DIR", cache);
    command.env_remove("KILN_KERNEL_CACHE_MB").env_remove("KILN_TUNE").env_remove("KILN_BACKEND");
    // CubeCL's compiler captures a backtrace for errors that it handles. Panics keep theirs.
    command.env("RUST_LIB_BACKTRACE", "0");
    // For each variable: its value in a quick run, and in a thorough one.
    let efforts = [
        ("KILN_TEST_FIXED", ["3", "0"]),
        ("KILN_TEST_CASES", ["2", "48"]),
        ("KILN_TEST_CLASSES", ["5", "5"]),
        ("KILN_TEST_SWEEP", ["20", "26"]),
        ("KILN_TEST_GPUS", ["h100", "h100,t4,a100,rtx4090"]),
    ];
    let unset = efforts.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    command.envs(unset.map(|(name, values)| (name, values[usize::from(thorough)])));
    match lavapipe::ensure() {
        Ok(variables) => cargo::run_tests_with(&mut command, &variables),
        Err(error) if std::env::var_os("CI").is_some() => return Err(error),
        Err(error) => eprintln!("warning: without a GPU, the GPU variants will NOT RUN: {error}"),
    }
    match cuda::ensure() {
        Ok(toolkit) => _ = command.env(cuda::VARIABLE, toolkit),
        Err(error) if std::env::var_os("CI").is_some() => return Err(error),
        Err(error) => eprintln!("warning: the offline CUDA compile and the simulator may NOT RUN: {error}"),
    }
    run(command.args(options.clone()))?;
    // Any other option picks some tests.
    if thorough && options.into_iter().all(|option| option == "--locked") {
        pack::rehearse()?;
    }
    Ok(ExitCode::SUCCESS)
}
