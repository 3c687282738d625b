//! The kernels of attention, and the first guess among them.

use kiln_launch::{DType, Device, DeviceKind, Gpu, Plan, Variant, tensor_map::Transfer};
use serde::{Deserialize, Serialize};

use super::{Problem, cpu, gpu, gpu::hopper, gpu::mma, gpu::tiles};

/// The most rows for one key head at which the kernels that take a query at a time are the first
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
    Tiles(Transfer),
    /// On any tensor cores.
    Mma(mma::Blocks, Transfer),
    /// On Hopper's.
    Hopper(hopper::Blocks),
    /// GPU-shaped, a query at a time, with its keys in this many shares.
    StepCubes { splits: usize },
}

impl Variant for Kernel {
    const NAMES: &[&str] = &[
        "cores",
        "step_cores",
        "tiles",
        "tiles_tma",
        "mma",
        "mma_tma",
        "hopper",
        "step_cubes",
        "step_split",
    ];
    const UNPROVEN: &[&str] = &["tiles_tma", "mma_tma", "hopper"];
    const BASELINES: &[&str] = &["cores", "tiles"];
    const CLAIMS: &[(&str, &[&str])] = &[
        ("tiles_tma", &["UTMALDG"]),
        ("mma", &["HMMA"]),
        ("mma_tma", &["HMMA", "UTMALDG"]),
        ("hopper", &["HGMMA", "UTMALDG", "USETMAXREG"]),
    ];

    fn name(&self) -> &'static str {
        match self {
            Self::Cores { .. } => "cores",
            Self::StepCores => "step_cores",
            Self::Tiles(Transfer::Copy) => "tiles",
            Self::Tiles(_) => "tiles_tma",
            Self::Mma(_, Transfer::Copy) => "mma",
            Self::Mma(..) => "mma_tma",
            Self::Hopper(_) => "hopper",
            Self::StepCubes { splits: 1 } => "step_cubes",
            Self::StepCubes { .. } => "step_split",
        }
    }
}

impl Problem {
    pub(super) fn plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        let (few, many) = (
            self.step_plans(device),
            match device.kind {
                DeviceKind::Cpu(cpu) => vec![cpu::prefill::plan(self, cpu, device.lanes())],
                DeviceKind::Gpu(gpu) => self.many_queries(device, gpu),
            },
        );
        if self.rows() <= FEW_ROWS { [few, many] } else { [many, few] }.concat()
    }

    /// The plans that take a query at a time.
    pub(super) fn step_plans(&self, device: &Device) -> Vec<Plan<Kernel>> {
        match device.kind {
            DeviceKind::Cpu(cpu) => vec![cpu::decode::plan(self, cpu, device.lanes())],
            DeviceKind::Gpu(gpu) => gpu::decode::plans(self, device, gpu),
        }
    }

    fn many_queries(&self, device: &Device, gpu: Gpu) -> Vec<Plan<Kernel>> {
        let transfers = || self.suits_tma.then_some(Transfer::Best).into_iter().chain([Transfer::Copy]);
        // Accumulators on tensor cores have no high part. Past this, their drift would near the rounding of the
        // weights.
        let fits = self.keys <= if self.output.dtype == DType::F16 { 1 << 17 } else { 1 << 20 };
        let mut plans = Vec::from_iter(hopper::plan(self, gpu).filter(|_| fits));
        if let Some(blocks) = mma::Blocks::of(self, device, gpu).filter(|_| fits) {
            plans.extend(transfers().map(|transfer| mma::plan(self, blocks, transfer)));
        }
        plans.extend(transfers().map(|transfer| tiles::plan(self, transfer)));
        plans
    }
}
