//! Teams: the units that work on one row together.
//!
//! A row kernel is written once against a team, and is CPU-shaped or GPU-shaped by the team it gets.

use cubecl::{intrinsic, ir::attributes::EntrypointInterface, prelude::*};
use kiln_launch::{Device, DeviceKind, Gpu, Plan, PlaneSize, Variant, View};
use serde::{Deserialize, Serialize};

use crate::{
    math::{Fold, butterfly, combine, fold_lanes, inverse_root_mean},
    plane::{WARP, is_cuda},
    spread::{CUBE_UNITS, Span, Spread, balanced_grid, core_grid, cube_grid, share},
    sum::{Sum, rescaling},
};

/// The units that work on one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Team {
    /// CPU-shaped: one core, with wide vectors and no barriers.
    Core,
    /// GPU-shaped: a plane, which reduces in registers.
    Plane,
    /// GPU-shaped: a whole cube, which reduces through shared memory and needs no plane operations.
    Cube,
}

impl Variant for Team {
    const NAMES: &[&str] = &["cores", "planes", "cubes"];
    const BASELINES: &[&str] = &["cores", "cubes"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

/// The longest row for which a plane is the first guess.
const PLANE_ROW: usize = 2048;

impl Team {
    /// The least number of its units on `device`, as [`plans`](Self::plans) launches it.
    pub fn members(self, device: &Device) -> usize {
        match (self, device.kind) {
            (Self::Plane, DeviceKind::Gpu(gpu)) => gpu.plane.map_or(1, |plane| plane.min),
            (Self::Cube, _) => CUBE_UNITS,
            _ => 1,
        }
    }

    /// The plans for a kernel over `rows` rows of `len` elements, best guess first.
    pub fn plans(rows: usize, len: usize, device: &Device) -> Vec<Plan<Self>> {
        let plan = |variant, grid| Plan { variant, grid, lanes: device.lanes(), scratch: 0 };
        let cubes = plan(Self::Cube, cube_grid(rows));
        match device.kind {
            DeviceKind::Cpu(cpu) => {
                vec![plan(Self::Core, balanced_grid(cpu.cores, if rows > 1 { rows * len } else { 0 }))]
            }
            DeviceKind::Gpu(Gpu { plane: Some(plane), .. }) if plane.max <= CUBE_UNITS => {
                let planes = plan(Self::Plane, cube_grid(rows.div_ceil(CUBE_UNITS / plane.max)));
                if len <= PLANE_ROW { vec![planes, cubes] } else { vec![cubes, planes] }
            }
            DeviceKind::Gpu(_) => vec![cubes],
        }
    }
}

/// The variants of a kernel whose teams hold [tiles](crate::tile): a core or a cube.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiling(pub Team);

impl Variant for Tiling {
    const NAMES: &[&str] = &["cores", "cubes"];

    fn name(&self) -> &'static str {
        self.0.name()
    }
}

impl Tiling {
    /// The plans for a kernel that gives each of `tasks` tasks to a team.
    pub fn plans(tasks: usize, device: &Device) -> Vec<Plan<Self>> {
        let (team, grid) = match device.kind {
            DeviceKind::Cpu(cpu) => {
                (Team::Core, core_grid(cpu.cores, if tasks > 1 { usize::MAX } else { 0 }))
            }
            DeviceKind::Gpu(_) => (Team::Cube, cube_grid(tasks)),
        };
        vec![Plan { variant: Self(team), grid, lanes: device.lanes(), scratch: 0 }]
    }
}

/// This team's share of `count` rows.
#[cube]
pub fn rows(count: usize, #[comptime] team: Team) -> Span {
    match team {
        Team::Core => share(count, Spread::Cores),
        Team::Plane => {
            let planes = (CUBE_DIM / PLANE_DIM) as usize;
            Span { start: CUBE_POS * planes + PLANE_POS as usize, end: count, step: CUBE_COUNT * planes }
        }
        Team::Cube => Span { start: CUBE_POS, end: count, step: CUBE_COUNT },
    }
}

/// Where this unit's vectors start, in a row of `len` elements.
#[cube]
pub fn columns<N: Size>(len: usize, #[comptime] team: Team) -> Span {
    let lanes = N::value();
    let members = match team {
        Team::Core => 1usize.runtime(),
        Team::Plane => PLANE_DIM as usize,
        Team::Cube => CUBE_DIM as usize,
    };
    Span { start: member(team) * lanes, end: len, step: members * lanes }
}

/// The most vectors that [`columns()`] gives one member of a core or a cube.
#[cube]
pub fn share_of<N: Size>(#[comptime] len: usize, #[comptime] team: Team) -> comptime_type!(usize) {
    let (lanes, units) = (N::value(), cube_units());
    comptime!(assert!(team != Team::Plane, "the size of a plane is not known when a kernel compiles"));
    comptime!(len.div_ceil(if team == Team::Core { lanes } else { lanes * units }))
}

/// The number of units in a cube.
#[cube]
pub(crate) fn cube_units() -> comptime_type!(usize) {
    intrinsic!(|scope| {
        let abi = scope.state().entry_func.get_entrypoint_abi(scope.ctx());
        abi.expect("a kernel is an entry point").cube_dim.num_elems() as usize
    })
}

/// Waits for all members, and shows each the writes of the others.
#[cube]
pub fn sync(#[comptime] team: Team) {
    match team {
        Team::Core => {}
        Team::Plane => crate::mma::sync(),
        Team::Cube => sync_cube(),
    }
}

/// This unit's place in its team.
#[cube]
pub fn member(#[comptime] team: Team) -> usize {
    match team {
        Team::Core => 0usize.runtime(),
        Team::Plane => UNIT_POS_PLANE as usize,
        Team::Cube => UNIT_POS as usize,
    }
}

/// `1 / sqrt(mean(x^2) + eps)` of the row that begins at `start`. All members must call it.
#[cube]
pub fn inverse_rms<E: Numeric, N: Size>(x: &View<E>, start: usize, eps: f32, #[comptime] team: Team) -> f32 {
    let cols = columns::<N>(x.len, team);
    let mut unit = 1.0f32;
    let mut sum = 0.0f32;
    let mut again = true;
    while again {
        let mut squares = Sum::<f32, N>::new(true);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let values = x.load::<N>(start, col) * Vector::new(unit);
            squares.add_product(values, values);
        }
        sum = reduce::<f32, N>(squares.value(), Fold::Sum, team);
        let better = rescaling(0.0f32, sum / f32::cast_from(max(x.len, 1usize)), eps);
        again = unit == 1.0f32 && better != 1.0f32;
        unit = select(again, better, unit);
    }
    unit * inverse_root_mean(sum, x.len, eps * unit * unit)
}

/// Combines every lane of every member's `value`. All members must call it, and all get the result.
#[cube]
pub fn reduce<T: Numeric, N: Size>(value: Vector<T, N>, #[comptime] fold: Fold, #[comptime] team: Team) -> T {
    let own = Vector::new(fold_lanes::<T, N>(value, fold));
    reduce_each::<T, Const<1>>(own, fold, team, comptime!(None)).extract(0usize)
}

/// Combines the members' `value`s lane by lane. Given the device's `plane`, a cube takes two barriers for that, and not one
/// for each halving.
#[cube]
pub fn reduce_each<T: Numeric, N: Size>(
    value: Vector<T, N>,
    #[comptime] fold: Fold,
    #[comptime] team: Team,
    #[comptime] plane: Option<PlaneSize>,
) -> Vector<T, N> {
    match team {
        Team::Core => value,
        Team::Plane => in_plane::<T, N>(value, fold),
        Team::Cube => {
            if comptime!(plane.is_some()) {
                by_planes::<T, N>(value, fold, comptime!(plane.unwrap().min))
            } else {
                by_halves::<T, N>(value, fold)
            }
        }
    }
}

#[cube]
fn in_plane<T: Numeric, N: Size>(value: Vector<T, N>, #[comptime] fold: Fold) -> Vector<T, N> {
    let mut result = value;
    #[unroll]
    for lane in 0..N::value() {
        let own = value.extract(lane);
        let all = if is_cuda() {
            butterfly::<T>(own, WARP, fold)
        } else {
            match fold {
                Fold::Sum => plane_sum(own),
                Fold::Product => plane_prod(own),
                Fold::Max => plane_max(own),
                Fold::Min => plane_min(own),
            }
        };
        result.insert(lane, all);
    }
    result
}

#[cube]
fn by_planes<T: Numeric, N: Size>(
    value: Vector<T, N>,
    #[comptime] fold: Fold,
    #[comptime] least_plane: usize,
) -> Vector<T, N> {
    let (units, own) = (cube_units(), in_plane::<T, N>(value, fold));
    let mut slots = Shared::<[Vector<T, N>]>::new_slice(comptime!(units.div_ceil(least_plane)));
    if UNIT_POS_PLANE == 0 {
        slots[PLANE_POS as usize] = own;
    }
    sync_cube();
    let mut all = match fold {
        Fold::Sum => Vector::new(T::from_int(0)),
        Fold::Product => Vector::new(T::from_int(1)),
        _ => own,
    };
    for at in range_stepped(UNIT_POS_PLANE as usize, units / PLANE_DIM as usize, PLANE_DIM as usize) {
        all = combine::<T, N>(all, slots[at], fold);
    }
    sync_cube();
    in_plane::<T, N>(all, fold)
}

#[cube]
fn by_halves<T: Numeric, N: Size>(value: Vector<T, N>, #[comptime] fold: Fold) -> Vector<T, N> {
    let units = cube_units();
    comptime!(assert!(units.is_power_of_two(), "a cube reduces by halves"));
    let mut slots = Shared::<[Vector<T, N>]>::new_slice(units);
    let unit = UNIT_POS as usize;
    slots[unit] = value;
    sync_cube();
    #[unroll]
    for level in 0..comptime!(units.ilog2() as usize) {
        let half = comptime!(units >> (level + 1));
        if unit < half {
            slots[unit] = combine::<T, N>(slots[unit], slots[unit + half], fold);
        }
        sync_cube();
    }
    let total = slots[0];
    sync_cube();
    total
}
