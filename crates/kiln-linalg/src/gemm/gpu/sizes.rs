//! The tiles of a GEMM on tensor cores, and an estimate of their time, which orders them.

use kiln_launch::{Device, Gpu, MmaInput};
use kiln_tile::{lang::TileSizes, mma::AMPERE};
use serde::{Deserialize, Serialize};

/// A class of tile sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tile {
    /// A large one with twice the K in a step.
    Deep,
    Large,
    /// Every GPU with tensor cores has one.
    Medium,
    Small,
    /// One fragment high, for a batch of decoding.
    Thin,
}

/// What decides the tiles of a GEMM: `batch` times [m, k] by [k, n] in each of `parts`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extents {
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub parts: usize,
    pub is_quantized: bool,
}

impl Tile {
    pub(crate) const ALL: [Self; 5] = [Self::Deep, Self::Large, Self::Medium, Self::Small, Self::Thin];

    /// Why the tests in software reach only some.
    pub(crate) const TOO_LARGE: &str =
        "with lavapipe's 32 KiB of shared memory, the medium tile is the small one";

    /// That of the variant that has it.
    pub(crate) fn name(self) -> &'static str {
        ["mma_deep", "mma_large", "mma", "mma_small", "mma_thin"][self as usize]
    }

    /// Its sizes for `input`, if the device has room for them and they may suit the GEMM.
    pub(crate) fn sizes(
        self,
        input: MmaInput,
        extents: Extents,
        device: &Device,
        gpu: Gpu,
    ) -> Option<TileSizes> {
        gpu.fragment(input).and(gpu.plane)?;
        let (kib, is_quantized) = (device.shared_bytes >> 10, extents.is_quantized);
        let (has_many_units, is_cuda) = (gpu.max_units >= 256, gpu.capability.is_some());
        let [rows, cols, depth, stages, warps, warps_across] = match (self, input) {
            (Self::Medium, MmaInput::TF32) => [64, 64, 16, 3, 4, 1],
            (Self::Medium, MmaInput::I8) => [64, 64, 32, 3, 4, 1],
            (_, MmaInput::TF32 | MmaInput::I8) => return None,
            (Self::Deep | Self::Large, _) if extents.m <= 64 || extents.n * extents.parts <= 128 => {
                return None;
            }
            (Self::Thin, _) if extents.m > 32 => return None,
            // A warp has 64 by 64 of all but the smallest tiles. Each tile unpacks quantized weights anew, so those are tall, and
            // have a group for each unit in a step.
            _ if is_cuda => match (self, is_quantized) {
                (Self::Deep, false) if kib >= 160 && gpu.capability >= Some(AMPERE) => {
                    [128, 256, 64, 4, 8, 4]
                }
                (Self::Large, false) if kib >= 96 => [128, 256, 32, 4, 8, 4],
                (Self::Large, true) if kib >= 96 => [256, 128, 64, 2 + kib / 160, 8, 2],
                (Self::Deep | Self::Large, _) => return None,
                // Two cubes share a multiprocessor.
                (Self::Medium, false) => [128, 128, 32, 3 + kib / 160, 4, 2],
                (Self::Medium, true) => [128, 128, if kib >= 96 { 64 } else { 32 }, 2 + kib / 160, 4, 2],
                (Self::Small, _) => [64, 64, 64, 3, 4, 2],
                (Self::Thin, _) => [16, 64 * extents.parts, if is_quantized { 128 } else { 64 }, 4, 4, 4],
            },
            // Other GPUs have fewer registers for a unit, or do not tell.
            (Self::Large, _) if kib >= 64 && has_many_units => [128, 128, 32, 2, 8, 2],
            (Self::Medium, _) if kib >= 48 && has_many_units => [128, 64, 32, 2, 8, 2],
            (Self::Medium, _) => [64, 64, 32, 2, 4, 2],
            (Self::Small, _) if kib >= 48 && has_many_units => [64, 64, 32, 2, 4, 2],
            (Self::Thin, _) => [16, 64 * extents.parts, if is_quantized { 64 } else { 32 }, 2, 4, 4],
            _ => return None,
        };
        let cols = cols / extents.parts;
        Some(TileSizes { rows, cols, depth, stages, warps, warps_across, ..TileSizes::DEFAULT })
    }

    /// A guess at the time of the busiest multiprocessor, with K in `splits`. Its unit is a multiply-add at the peak rate.
    pub(crate) fn time(self, sizes: TileSizes, extents: Extents, splits: usize, gpu: Gpu) -> usize {
        let percent_of_peak = match self {
            Self::Deep => 100,
            Self::Large if gpu.capability.is_some() => 95,
            Self::Large => 80,
            Self::Medium => 90,
            Self::Small => 60,
            Self::Thin => 25,
        };
        let Extents { batch, m, k, n, parts, .. } = extents;
        let rounds = (splits * extents.tiles(sizes)).div_ceil(gpu.multiprocessors);
        let each = sizes.rows * sizes.cols * parts * k.div_ceil(splits) * 100 / percent_of_peak;
        // Partial sums go to memory and back, and take a second launch.
        let joining = if splits > 1 {
            (512 * splits).saturating_mul(batch * m * n) / gpu.multiprocessors + (4 << 20)
        } else {
            0
        };
        rounds.saturating_mul(each).saturating_add(joining)
    }
}

impl Extents {
    /// The number of tiles in the result.
    pub(crate) fn tiles(self, sizes: TileSizes) -> usize {
        self.batch * self.m.div_ceil(sizes.rows) * self.n.div_ceil(sizes.cols)
    }
}
