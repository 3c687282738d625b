//! The kernels of a GEMM, and the first guess among them.

use kiln_launch::{Cpu, Device, DeviceKind, Gpu, MmaInput, Plan, Variant};
use kiln_tile::team::{Team, Tiling};
use serde::{Deserialize, Serialize};

use super::{
    FEW_ROWS, Order, Problem, cpu::blocked, cpu::int8, cpu::stream, dots, exact, gpu::columns, gpu::hopper,
    gpu::quantized, gpu::split_k::SplitK, gpu::tiles,
};

/// The most rows for which the kernels for few rows are offered.
const MAX_FEW_ROWS: usize = 16;

/// The same for `stream`, which has a micro-kernel tile. It is the first guess up to half of them.
const MAX_STREAMED_ROWS: usize = 64;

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
    PanelCubes,
    /// For many rows against quantized weights on a GPU: the best guess for a copy in `f32`.
    Expanded,
    /// For a few rows: a team for each dot product.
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
        ("mma", &["HMMA"]),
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
            Self::PanelCubes => "panel_cubes",
            Self::Expanded => "expanded",
            Self::Dots(Team::Core) => "dot_cores",
            Self::Dots(Team::Plane) => "dot_planes",
            Self::Dots(Team::Cube) => "dot_cubes",
            Self::Columns(_) => "columns",
            Self::Tiles(blocks, split) => match (blocks.input, split) {
                (None, SplitK::WHOLE) => "tiles",
                (None, _) => "tiles_split",
                (Some(MmaInput::TF32), _) => "mma_tf32",
                (Some(MmaInput::I8), _) => "mma_i8",
                (Some(_), SplitK::WHOLE) => "mma",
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
    pub(crate) const UNREACHED: &[(&str, &str)] = &[("mma_tf32", "lavapipe has no TF32 fragments")];
    /// The names of all but the last three, which take integers or `f64`.
    pub(crate) const FOR_FLOATS: &[&str] = Self::NAMES.split_at(Self::NAMES.len() - 3).0;
    /// The names of all but the first three, which take quantized weights.
    pub(crate) const FOR_TENSORS: &[&str] = Self::NAMES.split_at(3).1;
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
        let dots = has_dots.then(|| dots::plans(self, device)).into_iter().flatten();
        let (few, most): (Plans, _) = match self.order {
            Order::AlongK => (dots.chain(stream.filter(|_| has_dots)).collect(), FEW_ROWS),
            _ => (stream.into_iter().chain(dots).collect(), MAX_STREAMED_ROWS / 2),
        };
        if self.m <= most { [few, many] } else { [many, few] }.concat()
    }

    fn gpu_plans(&self, device: &Device, gpu: Gpu) -> Plans {
        if self.order.format().is_some() {
            let (few, many) = (vec![quantized::plan(self)], quantized::expanded_plan(self, device));
            return match self.m {
                ..=FEW_ROWS => few,
                m if m <= MAX_FEW_ROWS => few.into_iter().chain(many).collect(),
                _ => many.into_iter().chain(few).collect(),
            };
        }
        let many = self.many_rows(device, gpu);
        if self.m > MAX_FEW_ROWS {
            return many;
        }
        let few = columns::plan(self, device, gpu).into_iter().chain(dots::plans(self, device)).collect();
        if self.m <= FEW_ROWS { [few, many] } else { [many, few] }.concat()
    }

    /// The GPU's plans for many rows.
    fn many_rows(&self, device: &Device, gpu: Gpu) -> Plans {
        let hopper = hopper::plan(self, gpu).filter(|_| SplitK::WHOLE.suits_tensor_cores(self));
        let mut plans: Plans = hopper.into_iter().collect();
        // A split is the first guess wherever there is one.
        let ways = |split: SplitK| {
            Some(split).filter(|&split| split != SplitK::WHOLE).into_iter().chain([SplitK::WHOLE])
        };
        let plan = |blocks: tiles::Blocks, split| blocks.plan(self, device, split);
        if let Some(blocks) = tiles::Blocks::mma(self, gpu) {
            match blocks.input {
                Some(MmaInput::F16 | MmaInput::BF16) => {
                    let ways = ways(SplitK::of(self, blocks.tiles(self), gpu).for_tensor_cores(self));
                    plans.extend(
                        ways.filter(|split| split.suits_tensor_cores(self))
                            .filter_map(|split| plan(blocks, split)),
                    );
                }
                _ => plans.extend(plan(blocks, SplitK::WHOLE)),
            }
        }
        if !self.is_exact() {
            let blocks = tiles::Blocks::fma(self);
            plans.extend(
                ways(SplitK::of(self, blocks.tiles(self), gpu)).filter_map(|split| plan(blocks, split)),
            );
        }
        plans
    }
}
