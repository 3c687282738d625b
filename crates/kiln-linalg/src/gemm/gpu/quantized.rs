//! The GEMM on a GPU for a few rows against quantized weights.
//!
//! A cube takes a panel and reads it once. A unit has four of its columns, so it loads 16 bytes at a time, and every 64th group.
//! The accumulators meet in shared memory.

use cubecl::prelude::*;
use kiln_launch::{Launch, Plan, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    registers::zeros,
    spread::{CUBE_UNITS, cube_grid},
    sum::{Carries, PLAIN_TERMS},
    team::Team,
};

use super::few_rows::{FewRows, Readers, pick};
use crate::{
    Quantization,
    gemm::{Kernel, Operands, Problem, epilogue::Epilogue, prologue::Prologue, routing::Routing},
    quantized::{GROUP, decode::HeldGroup},
    weight::GPU_PANEL,
};

/// A unit's columns.
const COLUMNS: usize = 4;
pub(super) type Columns = Const<COLUMNS>;

/// The units across a panel, and those that share a column.
const ACROSS: usize = GPU_PANEL / COLUMNS;
pub(super) const SPLITS: usize = CUBE_UNITS / ACROSS;

pub(crate) fn plan(problem: &Problem, variant: Kernel) -> Plan<Kernel> {
    let tasks = problem.batch * problem.n.div_ceil(GPU_PANEL) * problem.m.div_ceil(problem.row_group());
    Plan { variant, grid: cube_grid(tasks), lanes: COLUMNS, scratch: 0 }
}

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    format: Quantization,
    out: &Tensor,
) -> Result<()> {
    let (lanes, [elem, norm, _, bias]) = (launch.device().lanes_of(out.dtype()), operands.elems(launch)?);
    let readers = Readers {
        team: Team::Cube,
        plane: launch.device().plane(),
        is_long: problem.k > PLAIN_TERMS * SPLITS,
    };
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m` and tests columns.
    unsafe {
        launch!(
            launch,
            panel_kernel::launch_unchecked,
            lanes,
            problem.row_group(),
            launch.rows_of(&operands.lhs, lanes),
            operands.prologue(|tensor| launch.rows_of(tensor, lanes)),
            launch.matrices(operands.rhs.tensor()),
            operands.epilogue(launch, 1)?,
            launch.rows_mut(out)?.scalar(),
            problem.batch,
            problem.m,
            readers,
            format,
            [elem, norm, bias],
        );
    }
    Ok(())
}

/// A few rows against a panel.
#[derive(CubeType)]
pub(super) struct PanelTask {
    /// The panel's number in its matrix, and among those of all experts.
    panel: usize,
    pub source: usize,
    pub first_row: usize,
    pub rows: usize,
}

#[cube]
impl PanelTask {
    pub fn count(routing: &Routing, batch: usize, m: usize, n: usize, #[comptime] height: usize) -> usize {
        routing.batch(batch) * n.div_ceil(GPU_PANEL) * m.div_ceil(height)
    }

    pub fn new(routing: &Routing, number: usize, m: usize, n: usize, #[comptime] height: usize) -> PanelTask {
        let (bands, panels) = (m.div_ceil(height), n.div_ceil(GPU_PANEL));
        let (matrix, panel, top) =
            (number / bands / panels, number / bands % panels, number % bands * height);
        let rows = min(height, routing.height(matrix, m) - top);
        PanelTask {
            panel,
            source: routing.matrix(matrix) * panels + panel,
            first_row: matrix * m + top,
            rows,
        }
    }
}

/// A cube's accumulators, as [part, row, split, column].
#[derive(CubeType)]
pub(super) struct PanelSums {
    sums: Shared<[f32]>,
    /// This unit's first column in a panel, and its first group.
    pub col: usize,
    pub split: usize,
    #[cube(comptime)]
    height: usize,
}

#[cube]
impl PanelSums {
    pub fn new(#[comptime] parts: usize, #[comptime] height: usize) -> PanelSums {
        let (sums, unit) =
            (Shared::<[f32]>::new_slice(comptime!(parts * height * SPLITS * GPU_PANEL)), UNIT_POS as usize);
        PanelSums { sums, col: unit % ACROSS * COLUMNS, split: unit / ACROSS, height }
    }

    /// Hands in this unit's accumulators of each row.
    pub fn put(&mut self, part: usize, acc: &Array<Vector<f32, Columns>>) {
        #[unroll]
        for row in 0..comptime!(self.height) {
            let start = ((part * comptime!(self.height) + row) * SPLITS + self.split) * GPU_PANEL + self.col;
            #[unroll]
            for col in 0..COLUMNS {
                self.sums[start + col] = acc[row].extract(col);
            }
        }
    }

    /// Adds them up, a result for each unit, and stores it.
    pub fn store<E: Numeric, B: Numeric, R: Size>(
        &self,
        epilogue: &Epilogue<E, B>,
        out: &mut ViewMut<E>,
        task: &PanelTask,
        scales: Vector<f32, R>,
    ) {
        let (panel, first_row, rows) = (task.panel, task.first_row, task.rows);
        let (row, col) = (UNIT_POS as usize / GPU_PANEL, UNIT_POS as usize % GPU_PANEL);
        sync_cube();
        if row < rows && panel * GPU_PANEL + col < out.len {
            let mut first = 0.0f32;
            let mut last = 0.0f32;
            for at in range_stepped(col, SPLITS * GPU_PANEL, GPU_PANEL) {
                first += self.sums[row * SPLITS * GPU_PANEL + at];
                last += self.sums
                    [(comptime!((epilogue.parts - 1) * self.height) + row) * SPLITS * GPU_PANEL + at];
            }
            let scale = pick::<R>(scales, row);
            let (first, last) = (Vector::new(first * scale), Vector::new(last * scale));
            epilogue.store::<Const<1>>(out, first_row + row, panel * GPU_PANEL + col, first, last);
        }
        sync_cube();
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn panel_kernel<E: Numeric, G: Numeric, B: Numeric, N: Size, R: Size>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    rhs: &View<i32>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    batch: usize,
    m: usize,
    #[comptime] readers: Readers,
    #[comptime] format: Quantization,
    #[define(E, G, B)] _elems: [ElemType; 3],
) {
    let (lanes, height, parts) = (N::value(), R::value(), comptime!(epilogue.parts));
    let (mut sums, routing) = (PanelSums::new(parts, height), &epilogue.routing);
    for number in range_stepped(CUBE_POS, PanelTask::count(routing, batch, m, out.len, height), CUBE_COUNT) {
        let task = PanelTask::new(routing, number, m, out.len, height);
        let mut rows = FewRows::<R>::new::<E>(lhs, routing, task.first_row, task.rows);
        for part in 0..parts {
            let top = rhs.start(task.source * parts + part);
            let mut acc = zeros::<Columns>(height);
            let mut carries = Carries::<Columns>::new(height, comptime!(readers.is_long));
            for index in range_stepped(sums.split, lhs.len / GROUP, SPLITS) {
                let held = HeldGroup::<Columns>::read(rhs, top, sums.col, index, format);
                #[unroll]
                for vector in 0..comptime!(GROUP / lanes) {
                    let values = rows.read::<E, G, N>(lhs, prologue, index * GROUP + vector * lanes);
                    #[unroll]
                    for lane in 0..lanes {
                        let quad = comptime!((vector * lanes + lane) / 4);
                        let weights = held.group.weight(held.quad(quad), quad, comptime!(lane % 4));
                        #[unroll]
                        for row in 0..height {
                            acc[row] = fma(Vector::new(values[row].extract(lane)), weights, acc[row]);
                        }
                    }
                }
                carries.count::<Vector<f32, Columns>>(&mut acc, GROUP);
            }
            carries.finish::<Vector<f32, Columns>>(&mut acc);
            sums.put(part, &acc);
        }
        let scales = rows.scales::<E, G, N>(lhs, prologue, routing, comptime!(parts * ACROSS), readers);
        sums.store::<E, B, R>(epilogue, out, &task, scales);
    }
}
