//! The options that choose a device.

use anyhow::{Error, Result, ensure};
use kiln::Session;
use kiln_check::simulator::{self, Allocation, Gpu, Setup};

/// A backend's first device, or a simulated GPU.
#[derive(clap::Args)]
pub struct Target {
    /// auto, cpu, cuda or wgpu
    #[arg(long, default_value = "auto")]
    backend: String,
    /// Run the CUDA backend on a simulated GPU: h100, a100, rtx4090 or t4
    #[arg(long, value_name = "DEVICE")]
    simulate: Option<Gpu>,
    /// The seed of the simulator's schedule
    #[arg(long, requires = "simulate", default_value_t = 0)]
    seed: u64,
}

impl Target {
    /// Opens it. A simulated GPU gets its memory by `allocation`.
    ///
    /// # Safety
    ///
    /// No other thread may have started.
    pub unsafe fn open(&self, allocation: Allocation) -> Result<Session> {
        let Some(gpu) = self.simulate else { return Ok(Session::named(&self.backend)?) };
        ensure!(
            ["auto", "cuda"].contains(&&*self.backend),
            "--simulate is for the backend cuda, not {}",
            self.backend
        );
        // SAFETY: the caller's promise.
        unsafe { simulator::install(Setup { gpu, seed: self.seed, ..Setup::default() }, allocation) }
            .map_err(Error::msg)?;
        Ok(Session::named("cuda")?)
    }
}
