//! The kernels of a GEMM, and the first guess among them.

use kiln_launch::{Cpu, Device, DeviceKind, Gpu, MmaInput, Plan, Variant};
use kiln_tile::team::{Team, Tiling};
use serde::{Deserialize, Serialize};

use super::{
    FEW_ROWS, Order, Problem,
    cpu::{self, blocked, int8, stream},
    exact,
    gpu::{columns, dots, expanded, hopper, quantized, sizes::Tile, split_k::SplitK, tiles},
};
use crate::Quantization;

/// The most rows for which the kernels for few rows are offered.
const MAX_FEW_ROWS: usize = 16;

/// The same for `dp4a`, which has no rival.
const MAX_DP4A_ROWS: usize = 8;

/// The same for `stream`, which has a micro-kernel tile. It is the first guess up to half of them.
pub(super) const MAX_STREAMED_ROWS: usize = 64;

/// The kernels of a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kernel {
    /// CPU-shaped, for many rows.
    Cores(blocked::Blocks),
    /// CPU-shaped, for a few rows against vectors of columns, with this many in a micro-kernel tile.
    Stream(usize),
    /// CPU-shaped, for quantized weights and A rounded to int8.
    Bytes(int8::Blocks),
    /// GPU-shaped, for a few rows against quantized weights.
    PanelCubes(Quantization),
    /// The same, with A rounded to int8.
    Dp4a(Quantization),
    /// For many rows against quantized weights on a GPU: the best guess for a copy in floats.
    Expanded { rounds: bool },
    /// For a few rows: teams take dot products along K.
    Dots(Team),
    /// GPU-shaped, for a few rows against vectors of columns.
    Columns(SplitK),
    /// GPU-shaped, for many rows, on FMA units or any tensor cores.
    Tiles(tiles::Blocks, SplitK),
    /// On Hopper's tensor cores.
    Hopper(hopper::Blocks),
    /// Of integers or `f64`, with no special hardware.
    Exact(Tiling),
}

impl Variant for Kernel {
    const NAMES: &[&str] = &[
        "bytes",
        "panel_cubes",
        "dp4a",
        "expanded",
        "cores",
        "stream",
        "dot_cores",
        "dot_planes",
        "dot_cubes",
        "columns",
        "tiles",
        "tiles_split",
        "mma",
        "mma_deep",
        "mma_large",
        "mma_small",
        "mma_thin",
        "mma_split",
        "mma_tf32",
        "hopper",
        "mma_i8",
        "exact_cores",
        "exact_cubes",
    ];
    const UNPROVEN: &[&str] = &["hopper"];
    const BASELINES: &[&str] = &["cores", "tiles", "panel_cubes", "exact_cores", "exact_cubes"];
    const CLAIMS: &[(&str, &[&str])] = &[
        ("dp4a", &["IDP"]),
        ("mma", &["HMMA"]),
        ("mma_deep", &["HMMA"]),
        ("mma_large", &["HMMA"]),
        ("mma_small", &["HMMA"]),
        ("mma_thin", &["HMMA"]),
        ("mma_split", &["HMMA"]),
        ("mma_tf32", &["HMMA.TF32"]),
        ("mma_i8", &["IMMA"]),
        ("hopper", &["HGMMA", "UTMALDG", "USETMAXREG"]),
    ];

    fn name(&self) -> &'static str {
        match *self {
            Self::Cores(_) => "cores",
            Self::Stream(_) => "stream",
            Self::Bytes(_) => "bytes",
            Self::PanelCubes(_) => "panel_cubes",
            Self::Dp4a(_) => "dp4a",
            Self::Expanded { .. } => "expanded",
            Self::Dots(Team::Core) => "dot_cores",
            Self::Dots(Team::Plane) => "dot_planes",
            Self::Dots(Team::Cube) => "dot_cubes",
            Self::Columns(_) => "columns",
            Self::Tiles(blocks, split) => match (blocks.mma, split) {
                (None, SplitK::WHOLE) => "tiles",
                (None, _) => "tiles_split",
                (Some((MmaInput::TF32, _)), _) => "mma_tf32",
                (Some((MmaInput::I8, _)), _) => "mma_i8",
                (Some((_, tile)), SplitK::WHOLE) => tile.name(),
                (Some(_), _) => "mma_split",
            },
            Self::Hopper(_) => "hopper",
            Self::Exact(Tiling(Team::Core)) => "exact_cores",
            Self::Exact(_) => "exact_cubes",
        }
    }
}

impl Kernel {
    /// Those that only CUDA runs.
    pub(crate) const UNREACHED: &[(&str, &str)] = &[
        ("mma_tf32", "lavapipe has no TF32 fragments"),
        ("mma_deep", Tile::TOO_LARGE),
        ("mma_large", Tile::TOO_LARGE),
        ("mma_small", Tile::TOO_LARGE),
    ];
    /// The names of all but the last three, which take integers or `f64`.
    pub(crate) const FOR_FLOATS: &[&str] = Self::NAMES.split_at(Self::NAMES.len() - 3).0;
    /// The names of all but the first four, which take quantized weights.
    pub(crate) const FOR_TENSORS: &[&str] = Self::NAMES.split_at(4).1;

    /// The rows that it takes of one expert at a time.
    pub(super) fn block_rows(self, problem: &Problem) -> usize {
        match self {
            Self::Cores(blocks) => blocks.rows,
            Self::Bytes(blocks) => blocks.rows,
            Self::Stream(_) => stream::block_rows(problem),
            Self::Tiles(blocks, _) => blocks.sizes.rows,
            _ => problem.row_group(),
        }
    }

    /// Whether it rounds normalized inputs and dequantized weights to the half type of A.
    pub(crate) fn rounds(self) -> bool {
        match self {
            Self::Tiles(blocks, _) => matches!(blocks.mma, Some((MmaInput::F16 | MmaInput::BF16, _))),
            Self::Expanded { rounds } => rounds,
            _ => matches!(self, Self::Hopper(_)),
        }
    }
}

type Plans = Vec<Plan<Kernel>>;

impl Problem {
    pub(crate) fn plans(&self, device: &Device) -> Plans {
        match device.kind {
            DeviceKind::Gpu(gpu) if self.is_exact() && self.mma_input.is_some() => {
                self.many_rows(device, gpu).into_iter().chain(exact::plans(self, device)).collect()
            }
            _ if self.is_exact() => exact::plans(self, device).collect(),
            DeviceKind::Cpu(cpu) => self.cpu_plans(device, cpu),
            DeviceKind::Gpu(gpu) => self.gpu_plans(device, gpu),
        }
    }

    fn cpu_plans(&self, device: &Device, cpu: Cpu) -> Plans {
        let lanes = device.lanes();
        // It has no rival, so that whether a result is rounded does not depend on the tuner.
        if let Some(plan) = int8::plan(self, cpu, lanes) {
            return vec![plan];
        }
        let many = vec![blocked::plan(self, cpu, lanes)];
        let stream = (self.m <= MAX_STREAMED_ROWS).then(|| stream::plan(self, cpu, lanes)).flatten();
        // Packing such a weight again would take longer than all of the GEMM.
        if let (Some(plan), true) = (&stream, self.order.is_in_panels() && self.m <= FEW_ROWS) {
            return vec![plan.clone()];
        }
        let has_dots = self.m <= MAX_FEW_ROWS && !self.order.is_in_panels();
        let dots = has_dots.then(|| cpu::dots::plans(self, device)).into_iter().flatten();
        let (few, most): (Plans, _) = match self.order {
            Order::AlongK => (dots.chain(stream.filter(|_| has_dots)).collect(), FEW_ROWS),
            _ => (stream.into_iter().chain(dots).collect(), MAX_STREAMED_ROWS / 2),
        };
        if self.m <= most { [few, many] } else { [many, few] }.concat()
    }

    fn gpu_plans(&self, device: &Device, gpu: Gpu) -> Plans {
        let mut many = self.many_rows(device, gpu);
        let few = match self.order.format() {
            Some(format) if self.may_round && self.m <= MAX_DP4A_ROWS => {
                return vec![quantized::plan(self, Kernel::Dp4a(format))];
            }
            Some(format) => {
                let few = vec![quantized::plan(self, Kernel::PanelCubes(format))];
                if self.m <= FEW_ROWS {
                    return few;
                }
                let rounds = many.iter().any(|plan| plan.variant.rounds());
                many.extend(expanded::plan(self, device, rounds).filter(|_| self.experts.is_none()));
                few
            }
            None if self.m > MAX_FEW_ROWS => return many,
            None => columns::plan(self, device, gpu)
                .filter(|_| self.experts.is_none())
                .into_iter()
                .chain(dots::plans(self, device))
                .collect(),
        };
        if self.m <= FEW_ROWS { [few, many] } else { [many, few] }.concat()
    }

    /// The GPU's plans for many rows.
    fn many_rows(&self, device: &Device, gpu: Gpu) -> Plans {
        let mut plans = tiles::mma_plans(self, device, gpu);
        if let Some(hopper) = hopper::plan(self, gpu).filter(|_| SplitK::WHOLE.suits_tensor_cores(self)) {
            // Its tiles are large, and it has no split-K. A result that is too small for those goes first to others.
            let is_small = |plan: &&Plan<Kernel>| match plan.variant {
                Kernel::Tiles(blocks, split) => {
                    split != SplitK::WHOLE || matches!(blocks.mma, Some((_, Tile::Small | Tile::Thin)))
                }
                _ => false,
            };
            plans.insert(plans.iter().take_while(is_small).count(), hopper);
        }
        plans.extend(tiles::fma_plans(self, device, gpu).filter(|_| !self.is_exact()));
        plans
    }
}
