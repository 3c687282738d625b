//! Sharing out independent items among units.

use cubecl::prelude::*;
use kiln_launch::{Device, DeviceKind, Grid, Launch, Plan, Result, Variant};
use serde::{Deserialize, Serialize};

/// The units in a cube of a GPU-shaped kernel: the most that every Vulkan device must allow.
pub const CUBE_UNITS: usize = 128;

/// The most cubes that are worth launching: they fill any GPU many times over.
const MAX_CUBES: usize = 1 << 15;

/// The number of element operations below which waking more cores costs more than it saves.
const PARALLEL_WORK: usize = 1 << 14;

/// The units for each core in a [`balanced_grid`], and a core's element operations from which it has that many.
const SHARES: usize = 4;
const LONG_WORK: usize = 1 << 18;

/// The grid of a CPU-shaped kernel with `work` element operations: one cube of one unit, or of one
/// for each core. kiln's own kernels have the same code for both; any other is compiled for each.
pub fn core_grid(cores: usize, work: usize) -> Grid {
    Grid { cubes: 1, units: if work < PARALLEL_WORK { 1 } else { cores } }
}

/// The same with several units for each core if `work` is long, so that a fast core can take some from a slow one.
/// It suits kernels whose units have little to set up.
pub fn balanced_grid(cores: usize, work: usize) -> Grid {
    let is_long = cores > 1 && work / cores >= LONG_WORK;
    core_grid(if is_long { SHARES * cores } else { cores }, work)
}

/// The grid of a GPU-shaped kernel that loops over work for this many cubes.
pub fn cube_grid(cubes: usize) -> Grid {
    Grid { cubes: cubes.min(MAX_CUBES), units: CUBE_UNITS }
}

/// The rows of tiles that are walked side by side, so that the cubes that run at once share their operands in the cache.
const BAND: usize = 8;

/// The row and the column of tile number `number` of `down` by `across`: down a band, then across it, then the next band.
#[cube]
pub fn banded(number: usize, down: usize, across: usize) -> (usize, usize) {
    let (top, within) = (number / (BAND * across) * BAND, number % (BAND * across));
    let height = (down - top).clamp(1, BAND);
    (top + within % height, within / height)
}

/// How the items of an elementwise kernel are shared out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Spread {
    /// CPU-shaped: each core takes one unbroken run, so that it reads one stream.
    Cores,
    /// GPU-shaped: neighbouring units take neighbouring vectors, so that their loads coalesce.
    Units,
}

impl Variant for Spread {
    const NAMES: &[&str] = &["cores", "units"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

impl Spread {
    /// The plans for an elementwise kernel over `elements`.
    pub fn plans(elements: usize, device: &Device) -> Vec<Plan<Self>> {
        vec![Self::plan(elements, device.lanes(), device)]
    }

    /// The plan for `elements` in vectors of `lanes`.
    pub fn plan(elements: usize, lanes: usize, device: &Device) -> Plan<Self> {
        let (variant, grid) = match device.kind {
            DeviceKind::Cpu(cpu) => (Self::Cores, balanced_grid(cpu.cores, elements)),
            DeviceKind::Gpu(_) => (Self::Units, cube_grid(elements.div_ceil(lanes * CUBE_UNITS))),
        };
        Plan { variant, grid, lanes, scratch: 0 }
    }

    /// Plans the kernels that follow for `tasks` tasks, of `work` element operations in all, in vectors of
    /// `lanes`. A CPU gets at most one unit for each core.
    pub fn tasks(launch: &mut Launch, tasks: usize, work: usize, lanes: usize) -> Result<Self> {
        let mut plan = Self::plan(tasks.saturating_mul(lanes), lanes, launch.device());
        if let DeviceKind::Cpu(cpu) = launch.device().kind {
            plan.grid = core_grid(cpu.cores, if tasks > 1 { work } else { 0 });
        }
        launch.replan(&plan).map(|()| plan.variant)
    }

    /// The number of tasks that keep all of `device` busy.
    pub fn enough(device: &Device) -> usize {
        match device.kind {
            DeviceKind::Cpu(cpu) => 4 * cpu.cores,
            DeviceKind::Gpu(gpu) => 8 * gpu.multiprocessors * CUBE_UNITS,
        }
    }
}

/// The items `start, start + step, ...` below `end`.
#[derive(CubeType)]
pub struct Span {
    pub start: usize,
    pub end: usize,
    pub step: usize,
}

/// `index`, which is below `count`, for an address that all units of a plane share. Lavapipe runs a loop's body once
/// more with no unit active, and still loads from such addresses.
#[cube]
pub fn in_bounds(index: usize, count: usize) -> usize {
    min(index, max(count, 1usize) - 1)
}

/// This unit's share of `count` items.
#[cube]
pub fn share(count: usize, #[comptime] spread: Spread) -> Span {
    match spread {
        Spread::Cores => {
            let unit = UNIT_POS as usize;
            let units = CUBE_DIM as usize;
            // Not `count * unit / units`, which overflows 32 bits on many cores.
            let (each, extra) = (count / units, count % units);
            let start = unit * each + min(unit, extra);
            Span { start, end: start + each + usize::cast_from(unit < extra), step: 1usize }
        }
        Spread::Units => Span { start: ABSOLUTE_POS, end: count, step: CUBE_COUNT * CUBE_DIM as usize },
    }
}
