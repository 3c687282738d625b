//! The limits of a device, measured by two kernels that do nothing else.

use anyhow::{Error, Result};
use cubecl::prelude::*;
use kiln::{DType, Session, Tensor};
use kiln_launch::{Cost, Device, DeviceKind, Launch, Op, Output, Plan, View, launch};
use kiln_tile::{
    math::{Fold, fold_lanes},
    registers::zeros,
    spread::{Spread, core_grid, cube_grid, share},
};

use crate::timing;

/// The independent sums of a unit: enough to fill two pipes, and few enough for 16 registers.
const CHAINS: usize = 6;

/// The size of the buffer that measures bandwidth: more than any cache holds.
const STREAM_BYTES: usize = 512 << 20;

/// The cubes of a probe on a GPU.
const CUBES: usize = 1024;

/// The best rates that a device reaches.
#[derive(Clone, Copy, Debug)]
pub struct Roofline {
    /// `f32` operations a second, in fused multiply-adds.
    pub flops: f64,
    /// Bytes read from memory a second.
    pub bytes: f64,
}

impl Roofline {
    /// Measures the device of `session`.
    pub fn measure(session: &Session) -> Result<Self> {
        let device = session.device();
        let plan = plan(device);
        let sweep = plan.grid.cubes * plan.grid.units * plan.lanes * CHAINS;
        let sweeps = STREAM_BYTES.min(device.max_buffer_bytes) / size_of::<f32>() / sweep;
        let rounds = if let DeviceKind::Cpu(_) = device.kind { 1 << 20 } else { 1 << 8 };
        let (compute, memory) =
            (Probe::time(session, sweep, rounds)?, Probe::time(session, sweep * sweeps, 1)?);
        Ok(Self {
            flops: (2 * sweep * rounds) as f64 / compute,
            bytes: (size_of::<f32>() * sweep * sweeps) as f64 / memory,
        })
    }
}

fn plan(device: &Device) -> Plan<Spread> {
    let (variant, grid) = match device.kind {
        DeviceKind::Cpu(cpu) => (Spread::Cores, core_grid(cpu.cores, usize::MAX)),
        DeviceKind::Gpu(_) => (Spread::Units, cube_grid(CUBES)),
    };
    Plan { variant, grid, lanes: device.lanes(), scratch: 0 }
}

/// Each unit adds up its equal share of `x`, `rounds` times over. Every element of
/// `x` is one, so that the sums are exact and show that no work was skipped.
struct Probe {
    x: Tensor,
    rounds: usize,
    units: usize,
}

impl Probe {
    /// The best time of a probe over `len` elements.
    fn time(session: &Session, len: usize, rounds: usize) -> Result<f64> {
        let grid = plan(session.device()).grid;
        let x = session.tensor(&vec![1.0f32; len], [len])?;
        let probe = Self { x, rounds, units: grid.cubes * grid.units };
        let out = session.run(&probe)?;
        let ours = timing::local(|| Ok(session.run_into(&probe, &out)?), || Ok(session.sync()?));
        let best = timing::race(&mut [ours])?[0].best;
        let verdict = kiln_check::compare(
            &out.to_f64()?,
            &probe.reference(&probe.problem()?)?,
            DType::F32,
            Default::default(),
        );
        verdict.map_err(|reason| Error::msg(reason).context("the roofline's probe is wrong"))?;
        Ok(best)
    }
}

impl Op for Probe {
    const NAME: &str = "probe";
    /// The units, and the cost.
    type Problem = (usize, Cost);
    type Variant = Spread;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> kiln::Result<Self::Problem> {
        Ok((self.units, Cost { flops: 2 * self.x.numel() * self.rounds, bytes: self.x.bytes() }))
    }

    fn output(&(units, _): &Self::Problem) -> Output {
        Output { shape: vec![units], dtype: DType::F32 }
    }

    fn plans(_: &Self::Problem, device: &Device) -> Vec<Plan<Spread>> {
        vec![plan(device)]
    }

    fn launch(
        &self,
        launch: &mut Launch,
        _: &Self::Problem,
        spread: &Spread,
        out: &Tensor,
    ) -> kiln::Result<()> {
        // SAFETY: the kernel reads whole groups of vectors inside `x`, and `out` has an element for
        // each unit of the plan.
        unsafe {
            launch!(
                launch,
                probe_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&self.x),
                launch.rows(out).scalar(),
                self.rounds,
                *spread
            );
        }
        Ok(())
    }

    fn cost(&(_, cost): &Self::Problem) -> Cost {
        cost
    }

    fn reference(&self, _: &Self::Problem) -> kiln::Result<Vec<f64>> {
        Ok(vec![(self.x.numel() / self.units * self.rounds) as f64; self.units])
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn probe_kernel<N: Size>(x: &View<f32>, out: &mut View<f32>, rounds: usize, #[comptime] spread: Spread) {
    let lanes = N::value();
    let groups = share(x.len / (CHAINS * lanes), spread);
    let mut sums = zeros::<N>(CHAINS);
    let mut values = zeros::<N>(CHAINS);
    for group in range_stepped(groups.start, groups.end, groups.step) {
        #[unroll]
        for chain in 0..CHAINS {
            values[chain] = x.load::<N>(x.start(0usize), (group * CHAINS + chain) * lanes);
        }
        for _ in 0..rounds {
            #[unroll]
            for chain in 0..CHAINS {
                sums[chain] = fma(sums[chain], values[0], values[chain]);
            }
        }
    }
    #[unroll]
    for chain in 1..CHAINS {
        let sum = sums[chain];
        sums[0] += sum;
    }
    out.set::<f32>(out.start(0usize), ABSOLUTE_POS, fold_lanes::<f32, N>(sums[0], Fold::Sum));
}
