//! One training run, and what is measured of it.

use std::time::Instant;

use anyhow::{Result, bail};
use burn::{
    optim::{AdamWConfig, GradientsParams},
    tensor::{Device, Int, Tensor, TensorData},
};
use clap::ValueEnum;
use indicatif::{ProgressBar, ProgressStyle};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde::{Deserialize, Serialize};

use crate::{
    Options,
    model::{Model, Operators},
};

const LEARNING_RATE: f64 = 1e-3;

/// Who computes a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Contestant {
    /// kiln's operators, on the CubeCL backend
    Kiln,
    /// Burn's operators, on the same backend
    Burn,
    /// Burn's operators, on its fastest backend for the CPU
    Flex,
}

/// One of Burn's CubeCL backends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    pub contestant: Contestant,
    pub losses: Vec<f32>,
    /// The median time of a step, with its optimizer.
    pub step_seconds: f64,
    /// The time of the first step, which compiles and tunes.
    pub first_step_seconds: f64,
    /// The part of that which waited for kiln's CPU kernels to be compiled or loaded.
    pub kernel_wait_seconds: f64,
    /// The most that the process had resident in the last step, where the system tells.
    pub peak_bytes: Option<u64>,
    /// What the tensors hold on the device when the backward pass starts, where the backend tells.
    pub held_bytes: Option<u64>,
}

impl Contestant {
    pub fn name(self) -> &'static str {
        ["kiln", "burn", "flex"][self as usize]
    }
}

impl Backend {
    fn device(self) -> Result<Device> {
        match self {
            #[cfg(feature = "cpu")]
            Self::Cpu => {
                // Burn's fused products are shaped for a GPU. On a CPU their threads outnumber the cores and
                // spin, and one step takes many minutes. Its plain product is made for a CPU.
                burn_cubecl::fusion::remove("Matmul")?;
                Ok(Device::cpu())
            }
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(kiln::Session::open(kiln::Backend::Cuda).map(|_| Device::cuda(0))?),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => {
                Ok(kiln::Session::open(kiln::Backend::Wgpu).map(|_| Device::wgpu(Default::default()))?)
            }
            #[allow(unreachable_patterns)]
            other => bail!("this build lacks the cargo feature `{}`", format!("{other:?}").to_lowercase()),
        }
    }
}

/// Trains on `text`, which is longer than `options.length`.
pub fn train(contestant: Contestant, text: &[u8], options: &Options) -> Result<Run> {
    let Options { steps, length, batch, seed, .. } = *options;
    let (length, batch) = (length as usize, batch as usize);
    let device =
        if contestant == Contestant::Flex { Device::flex() } else { options.backend.device()? }.autodiff();
    let operators = match contestant {
        Contestant::Kiln => Operators::kiln(length, &device),
        Contestant::Burn | Contestant::Flex => Operators::burn(length, &device),
    };
    let (mut model, mut optimizer) = (Model::new(seed, &device), AdamWConfig::new().init());
    let (mut random, mut losses, mut times) = (StdRng::seed_from_u64(seed), Vec::new(), Vec::new());
    let style = ProgressStyle::with_template("{prefix} {bar:30} {pos}/{len}, {eta} left, {msg}")?;
    let progress = ProgressBar::new(steps.into()).with_style(style).with_prefix(contestant.name());
    progress.set_message("compiling");
    let (mut held_bytes, mut kernel_wait_seconds) = (None, 0.0);
    for step in 0..steps {
        let starts: Vec<_> = (0..batch).map(|_| random.random_range(0..text.len() - length)).collect();
        let [tokens, targets] = [0, 1].map(|shift| {
            let bytes = starts.iter().flat_map(|start| &text[start + shift..][..length]);
            let data = TensorData::new(bytes.map(|&byte| i32::from(byte)).collect(), [batch, length]);
            Tensor::<2, Int>::from_data(data, &device)
        });
        // Burn's tuner measures the device on gigabytes of its own, which say nothing of the operators.
        if step == 1 {
            device.memory_cleanup();
        }
        if step + 1 == steps {
            forget_peak();
        }
        let start = Instant::now();
        let loss = model.loss(&operators, tokens, targets)?;
        if step == 0 {
            device.sync()?;
            held_bytes = device.memory_pool_usage().map(|usage| usage.bytes_in_use);
        }
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(LEARNING_RATE, model, grads);
        let loss: f32 = loss.try_into_scalar()?;
        device.sync()?;
        times.push(start.elapsed().as_secs_f64());
        if step == 0 {
            kernel_wait_seconds = kiln::kernel_cache::statistics().wait_time.as_secs_f64();
        }
        losses.push(loss);
        progress.set_message(format!("loss {loss:.3}"));
        progress.inc(1);
    }
    progress.finish();
    let first_step_seconds = times[0];
    times.sort_by(f64::total_cmp);
    let step_seconds = times[(times.len() - 1) / 2];
    Ok(Run {
        contestant,
        losses,
        step_seconds,
        first_step_seconds,
        kernel_wait_seconds,
        peak_bytes: peak_bytes(),
        held_bytes,
    })
}

/// Where this fails, the peak is that of the whole run.
fn forget_peak() {
    let _ = std::fs::write("/proc/self/clear_refs", "5");
}

fn peak_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(1024 * line.split_whitespace().next()?.parse::<u64>().ok()?)
}
