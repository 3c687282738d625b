//! The order in which the rows of a triangle can be worked on.
//!
//! A row's level is one more than the highest among the rows that it needs, so the rows of a level are independent.
//! A wide level is a launch of its own. A run of narrow ones is a single launch, for one core or one cube. No unit ever
//! spins on another's result, which a GPU need not let end.

use std::ops::Range;

use cubecl::prelude::*;
use kiln_launch::{Device, DeviceKind, Grid, Launch, Plan, Result, Tensor, Variant, View};
use kiln_tile::spread::{CUBE_UNITS, Span, Spread, cube_grid, share};
use serde::{Deserialize, Serialize};

use crate::{
    Pattern, Triangle,
    pattern::{spans, upload},
    places::listed,
};

/// The fewest rows of a wide level.
const WIDE: usize = 512;

/// The fewest cores that make up for reading the rows out of order.
const MANY_CORES: usize = 8;

/// The levels of a triangle.
#[derive(Clone, Debug)]
pub(crate) struct Levels {
    triangle: Triangle,
    /// The rows, level by level, and where each level starts among them.
    rows: Tensor,
    starts: Tensor,
    stages: std::sync::Arc<[Stage]>,
    /// The first row with no entry on the diagonal.
    pub lacking: Option<usize>,
}

/// The levels of one launch.
#[derive(Debug)]
struct Stage {
    levels: Range<usize>,
    /// The rows of a wide level.
    wide: Option<usize>,
}

/// The order of the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Sweep {
    /// CPU-shaped: one core takes them as they lie in memory.
    Serial,
    /// Level by level.
    Levels,
}

impl Variant for Sweep {
    const NAMES: &[&str] = &["serial", "levels"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

impl Levels {
    /// The analysis, in one pass on the host: each row's level depends on those before it.
    pub fn of(pattern: &Pattern, triangle: Triangle) -> Result<Self> {
        let (starts, columns) = (pattern.row_ptr().to_vec::<i32>()?, pattern.col_idx().to_vec::<i32>()?);
        let (side, of) =
            (starts.len() - 1, |row: usize| &columns[starts[row] as usize..starts[row + 1] as usize]);
        let mut levels = vec![0; side];
        for row in (0..side).map(|at| if triangle == Triangle::Lower { at } else { side - 1 - at }) {
            let needed =
                of(row).iter().map(|&col| col as usize).filter(|&col| triangle.strictly_holds(row, col));
            levels[row] = needed.map(|col| levels[col] + 1).max().unwrap_or(0);
        }
        let mut rows: Vec<_> = (0..side as i32).collect();
        rows.sort_by_key(|&row| levels[row as usize]);
        let mut firsts = vec![0];
        for level in rows.chunk_by(|&a, &b| levels[a as usize] == levels[b as usize]) {
            firsts.push(firsts[firsts.len() - 1] + level.len() as i32);
        }
        let mut stages = Vec::new();
        for (level, span) in spans(&firsts).enumerate() {
            match (stages.last_mut(), Some(span.len()).filter(|&rows| rows >= WIDE)) {
                (Some(Stage { levels, wide: None }), None) => levels.end += 1,
                (_, wide) => stages.push(Stage { levels: level..level + 1, wide }),
            }
        }
        Ok(Self {
            triangle,
            rows: upload(pattern.context(), &rows)?,
            starts: upload(pattern.context(), &firsts)?,
            stages: stages.into(),
            lacking: (0..side).find(|&row| !of(row).contains(&(row as i32))),
        })
    }

    pub fn inputs(&self) -> [(&'static str, &Tensor); 2] {
        [("level_rows", &self.rows), ("level_ptr", &self.starts)]
    }

    /// The share of the rows that are in wide levels, in quarters.
    pub fn breadth(&self) -> usize {
        4 * self.stages.iter().filter_map(|stage| stage.wide).sum::<usize>() / self.rows.numel().max(1)
    }

    /// The plans for levels of this [`breadth`](Self::breadth).
    pub fn plans(breadth: usize, device: &Device) -> Vec<Plan<Sweep>> {
        let sweeps: &[_] = match device.kind {
            DeviceKind::Cpu(cpu) if cpu.cores >= MANY_CORES && breadth >= 3 => {
                &[Sweep::Levels, Sweep::Serial]
            }
            DeviceKind::Cpu(_) => &[Sweep::Serial, Sweep::Levels],
            DeviceKind::Gpu(_) => &[Sweep::Levels],
        };
        sweeps
            .iter()
            .map(|&variant| Plan { variant, grid: Grid { cubes: 1, units: 1 }, lanes: 1, scratch: 0 })
            .collect()
    }

    /// Has `queue` launch its kernel for each stage.
    pub fn sweep(
        &self,
        launch: &mut Launch,
        sweep: Sweep,
        mut queue: impl FnMut(&mut Launch, ScheduleLaunch) -> Result<()>,
    ) -> Result<()> {
        let all = [Stage { levels: 0..1, wide: None }];
        for Stage { levels, wide } in if sweep == Sweep::Serial { &all[..] } else { &self.stages } {
            let (spread, grid) = match launch.device().kind {
                DeviceKind::Cpu(cpu) => {
                    (Spread::Cores, Grid { cubes: 1, units: wide.map_or(1, |_| cpu.cores) })
                }
                DeviceKind::Gpu(_) => {
                    (Spread::Units, cube_grid(wide.map_or(1, |rows| rows.div_ceil(CUBE_UNITS))))
                }
            };
            launch.replan(&Plan { variant: (), grid, lanes: 1, scratch: 0 })?;
            let (rows, starts) = (launch.rows(&self.rows), launch.rows(&self.starts));
            queue(
                launch,
                ScheduleLaunch::new(rows, starts, levels.start, levels.end, self.triangle, sweep, spread),
            )?;
        }
        Ok(())
    }
}

/// The levels `first..last`, inside a kernel. A serial sweep is one level of all rows.
#[derive(CubeType, CubeLaunch)]
pub struct Schedule {
    rows: View<i32>,
    starts: View<i32>,
    pub first: usize,
    pub last: usize,
    #[cube(comptime)]
    triangle: Triangle,
    #[cube(comptime)]
    sweep: Sweep,
    #[cube(comptime)]
    spread: Spread,
}

#[cube]
impl Schedule {
    /// This unit's turns in `level`.
    pub fn turns(&self, level: usize) -> Span {
        if comptime!(self.sweep == Sweep::Serial) {
            Span { start: 0usize, end: self.rows.len, step: 1usize }
        } else {
            let start = listed(&self.starts, level);
            let own = share(listed(&self.starts, level + 1) - start, self.spread);
            Span { start: start + own.start, end: start + own.end, step: own.step }
        }
    }

    pub fn row(&self, turn: usize) -> usize {
        if comptime!(self.sweep == Sweep::Levels) {
            listed(&self.rows, turn)
        } else if comptime!(self.triangle == Triangle::Lower) {
            turn
        } else {
            self.rows.len - 1 - turn
        }
    }

    /// Whether `row` needs the row `column`.
    pub fn needs(&self, row: usize, column: usize) -> bool {
        if comptime!(self.triangle == Triangle::Lower) { column < row } else { column > row }
    }

    /// Shows each unit the results of a level. All must call it.
    pub fn finish_level(&self) {
        if comptime!(self.spread == Spread::Units) {
            sync_storage();
        }
    }
}
