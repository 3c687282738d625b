//! The limits of a device, by measurement.

use std::time::{Duration, Instant};

use kiln_launch::{Context, Cost, DType, Device, DeviceKind, Result};
use serde::{Deserialize, Serialize};

use crate::probe::Probe;

/// The bytes that measure bandwidth: more than most caches hold.
const STREAM_BYTES: usize = 256 << 20;

/// The bytes that measure copies to and from the host.
const TRANSFER_BYTES: usize = 16 << 20;

/// The least length of a sample, in seconds.
const SAMPLE: f64 = 0.01;

/// The best rates that a device reaches.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figures {
    /// `f32` operations a second, in fused multiply-adds. Tensor cores can do more.
    pub flops: f64,
    /// Bytes read from its memory a second.
    pub bytes: f64,
    /// Bytes copied to or from the host a second.
    pub transfer: f64,
    /// The seconds that a launch costs, in a queue of them.
    pub launch: f64,
}

impl Figures {
    /// The time that kiln itself spends on each figure.
    pub const DURATION: Duration = Duration::from_millis(80);

    /// Measures the device of `context`, and checks what it computes on the way. Each figure is the best
    /// within `duration`.
    pub fn measure(context: &Context, duration: Duration) -> Result<Self> {
        let _span = tracing::info_span!("measure", device = context.device().name).entered();
        let time = |probe: &Probe| {
            let seconds = best(context, duration, || probe.queue())?;
            probe.check().map(|()| seconds)
        };
        let launch = time(&Probe::tiny(context)?)?;

        let mut compute = Probe::full(context, 0)?;
        while compute.rounds < Probe::MOST_ROUNDS && sample(context, 1, &|| compute.queue())? < SAMPLE / 4.0
            || compute.rounds < 16
        {
            compute.rounds *= 4;
        }
        let flops = compute.work().flops as f64 / time(&compute)?;

        let memory = Probe::full(context, STREAM_BYTES.min(context.device().max_buffer_bytes))?;
        let bytes = memory.work().bytes as f64 / time(&memory)?;

        let values = vec![1; TRANSFER_BYTES];
        let there_and_back = || {
            context.tensor_from_bytes(values.clone(), &[TRANSFER_BYTES / 4], DType::F32)?.to_bytes().map(drop)
        };
        let transfer = 2.0 * TRANSFER_BYTES as f64 / best(context, duration, there_and_back)?;
        Ok(Self { flops, bytes, transfer, launch })
    }

    /// The least time of a call with this cost, in seconds.
    pub fn seconds(&self, cost: Cost) -> f64 {
        self.launch + self.roofline(cost.flops as f64, cost.bytes as f64)
    }

    /// The seconds that the nearer of the two limits allows for this work.
    pub fn roofline(&self, flops: f64, bytes: f64) -> f64 {
        (flops / self.flops).max(bytes / self.bytes)
    }

    /// Round figures for a device of this kind. They only tell which problems are hot, and are never shown.
    pub(crate) fn typical(device: &Device) -> Self {
        let (flops, bytes) = match device.kind {
            DeviceKind::Cpu(cpu) => (5e10 * cpu.cores as f64, 3e10),
            DeviceKind::Gpu(_) => (2e13, 5e11),
        };
        Self { flops, bytes, transfer: 1e10, launch: 5e-6 }
    }

    pub(crate) fn is_sound(&self) -> bool {
        [self.flops, self.bytes, self.transfer, self.launch]
            .iter()
            .all(|figure| figure.is_normal() && *figure > 0.0)
    }
}

/// The seconds that a number of calls take.
fn sample(context: &Context, calls: usize, call: &impl Fn() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    context.sync().map(|()| start.elapsed().as_secs_f64())
}

/// The least time of a call over at least three samples, after one that compiles.
fn best(context: &Context, duration: Duration, call: impl Fn() -> Result<()>) -> Result<f64> {
    sample(context, 1, &call)?;
    let (start, mut best, mut samples) = (Instant::now(), sample(context, 1, &call)?, 1);
    while samples < 3 || start.elapsed() < duration {
        let calls = ((SAMPLE / best).ceil() as usize).clamp(1, 1024);
        best = best.min(sample(context, calls, &call)? / calls as f64);
        samples += 1;
    }
    Ok(best)
}
