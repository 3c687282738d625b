//! The choice of a way to share out a product, from the lengths of its rows.

use kiln_launch::{Device, DeviceKind, Gpu, Plan, Variant};
use kiln_tile::spread::{CUBE_UNITS, core_grid, cube_grid};
use serde::{Deserialize, Serialize};

use super::Problem;

/// The most entries that one unit adds up in a row. That bounds its time, and the runs that it adds up.
const MOST_TERMS: usize = 4096;

/// The most columns of `x` that a core holds sums for.
const CORE_LANES: usize = 64;

/// About how many times larger the last cache is than all the second-level ones.
const LAST_CACHE: usize = 16;

/// How the entries of a product are shared out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Split {
    /// CPU-shaped: a core walks a run of tiles.
    Cores,
    /// CPU-shaped, for a vector: a core walks them, and reads the matrix past the caches, which keep `x`.
    Streamed,
    /// GPU-shaped: a unit takes a row.
    Units,
    /// GPU-shaped, for a vector: a plane takes a row.
    Planes,
    /// GPU-shaped: a cube takes a tile, or for a matrix a unit takes some columns of one.
    Merge,
}

impl Variant for Split {
    const NAMES: &[&str] = &["cores", "streamed", "units", "planes", "merge"];
    const BASELINES: &[&str] = &["cores", "units", "merge"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

pub(super) fn plans(
    problem @ Problem { pattern, width, dtype, .. }: &Problem,
    device: &Device,
) -> Vec<Plan<Split>> {
    let (lengths, is_vector) = (pattern.lengths(), *width == 1);
    let [rows, tiles] =
        [pattern.shape()[0], pattern.tile_count()].map(|count| count.saturating_mul(problem.matrices()));
    let plan = |variant, grid, lanes| Plan { variant, grid, lanes, scratch: 0 };
    let fitting = |most: usize| 1 << (*width).clamp(1, most).ilog2();
    match device.kind {
        DeviceKind::Cpu(cpu) => {
            let grid = core_grid(cpu.cores, tiles.saturating_mul(crate::places::TILE * width));
            let register = device.vector_width * size_of::<f32>() / dtype.arithmetic().size();
            let cores = plan(Split::Cores, grid, fitting((register * cpu.registers / 2).min(CORE_LANES)));
            let streamed = plan(Split::Streamed, grid, 1);
            let bytes = pattern.entries().saturating_mul(dtype.size() + size_of::<i32>());
            match (is_vector, bytes > LAST_CACHE * cpu.cores * cpu.l2_bytes) {
                (false, _) => vec![cores],
                (true, false) => vec![cores, streamed],
                (true, true) => vec![streamed, cores],
            }
        }
        DeviceKind::Gpu(Gpu { plane, .. }) => {
            let lanes = fitting(device.lanes());
            let units =
                |tasks: usize| cube_grid(tasks.saturating_mul(width.div_ceil(lanes)).div_ceil(CUBE_UNITS));
            let merge = plan(Split::Merge, if is_vector { cube_grid(tiles) } else { units(tiles) }, lanes);
            let mut plans = vec![merge];
            // Rows by themselves need no second pass, but all wait for the longest.
            let is_even = lengths.longest <= 8 * lengths.mean + 32;
            let mut offer =
                |plan, is_best: bool| plans.insert(if is_even && is_best { 0 } else { plans.len() }, plan);
            if lengths.longest <= MOST_TERMS {
                offer(plan(Split::Units, units(rows), lanes), !is_vector || lengths.mean <= 8);
            }
            if let Some(plane) = plane.filter(|plane| {
                is_vector && plane.max <= CUBE_UNITS && lengths.longest <= MOST_TERMS * plane.min
            }) {
                offer(
                    plan(Split::Planes, cube_grid(rows.div_ceil(CUBE_UNITS / plane.max)), 1),
                    lengths.mean >= plane.max.max(9),
                );
            }
            plans
        }
    }
}
