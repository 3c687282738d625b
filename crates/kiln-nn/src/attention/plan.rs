//! The kernels of attention, and the first guess among them.

use kiln_launch::{Device, DeviceKind, Gpu, Plan, Variant};
use kiln_tile::lang::TileSizes;
use serde::{Deserialize, Serialize};

use super::{Problem, cpu, gpu, gpu::hopper, gpu::tiles};

/// The most rows for one key head at which the kernels that take a few queries at a time are the first
/// guess.
const FEW_ROWS: usize = 8;

/// The kernels of [`Attention`](super::Attention).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kernel {
    /// CPU-shaped, for many queries, with this many rows in the micro-kernel's tile.
    Cores { tile_rows: usize },
    /// CPU-shaped, a query at a time.
    StepCores,
    /// GPU-shaped, for many queries.
    Tiles(TileSizes),
    /// On any tensor cores.
    Mma(TileSizes),
    /// The same in larger tiles, on CUDA.
    MmaLarge(TileSizes),
    /// On Hopper's.
    Hopper(hopper::Blocks),
    /// GPU-shaped, a few queries at a time, with split-KV into so many splits.
    StepCubes { splits: usize },
}

impl Variant for Kernel {
    const NAMES: &[&str] =
        &["cores", "step_cores", "tiles", "mma", "mma_large", "hopper", "step_cubes", "step_split"];
    const UNPROVEN: &[&str] = &["hopper"];
    const BASELINES: &[&str] = &["cores", "tiles"];
    const CLAIMS: &[(&str, &[&str])] =
        &[("mma", &["HMMA"]), ("mma_large", &["HMMA"]), ("hopper", &["HGMMA", "UTMALDG", "USETMAXREG"])];

    fn name(&self) -> &'static str {
        match self {
            Self::Cores { .. } => "cores",
            Self::StepCores => "step_cores",
            Self::Tiles(_) => "tiles",
            Self::Mma(_) => "mma",
            Self::MmaLarge(_) => "mma_large",
            Self::Hopper(_) => "hopper",
            Self::StepCubes { splits: 1 } => "step_cubes",
            Self::StepCubes { .. } => "step_split",
        }
    }
}

impl Problem {
    pub(super) fn plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        let (few, many) = (self.step_plans(device), self.tile_plans(device));
        if self.rows() <= FEW_ROWS { [few, many] } else { [many, few] }.concat()
    }

    /// The plans for many queries.
    pub(super) fn tile_plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        match device.kind {
            DeviceKind::Cpu(cpu) => vec![cpu::prefill::plan(self, cpu, device.lanes())],
            DeviceKind::Gpu(gpu) => self.many_queries(device, gpu),
        }
    }

    /// The plans for decoding.
    pub(super) fn step_plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        match device.kind {
            DeviceKind::Cpu(cpu) => vec![cpu::decode::plan(self, cpu, device.lanes())],
            DeviceKind::Gpu(gpu) => gpu::decode::plans(self, device, gpu),
        }
    }

    fn many_queries(&self, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
        let on_tensor_cores = hopper::plan(self, gpu).into_iter().chain(tiles::mma_plans(self, device, gpu));
        on_tensor_cores
            .filter(|_| self.suits_tensor_cores(self.keys))
            .chain(tiles::fma_plan(self, device))
            .collect()
    }
}
