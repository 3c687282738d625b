//! The GEMM on a GPU for a few rows against quantized weights, with A rounded to int8.
//!
//! A first kernel rounds each group of A into a *record*. The second walks the panels as [`quantized`](super::quantized) does. It
//! multiplies a group in integers, four products in an instruction, and only then scales its accumulators.

use cubecl::prelude::*;
use kiln_launch::{DType, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{Fold, fold_lanes},
    registers::zeros,
    spread::{CUBE_UNITS, cube_grid},
    sum::{Carries, PLAIN_TERMS},
    team::Team,
};

use super::quantized::{Columns, PanelSums, PanelTask, SPLITS};
use crate::{
    Quantization,
    gemm::{Operands, Problem, epilogue::Epilogue, prologue::Prologue},
    quantized::{
        GROUP, QUADS,
        decode::HeldGroup,
        int8::{Rounding, rounding},
    },
};

/// The words of a record, which are read in fours: the quads of each half of its group, and then its scale and the sum of each half.
const RECORD: usize = QUADS + 4;
type Four = Const<4>;

pub(crate) fn launch(
    launch: &mut Launch,
    operands: &Operands,
    problem: &Problem,
    format: Quantization,
    out: &Tensor,
) -> Result<()> {
    let rows = out.numel() / problem.n;
    let records = launch.temporary(&[rows, problem.k / GROUP * RECORD], DType::I32)?;
    let [elem, norm, _, bias] = operands.elems(launch)?;
    launch.scope(|launch| {
        launch.regrid(cube_grid(rows))?;
        // SAFETY: there is a record for each group of each row.
        unsafe {
            launch!(
                launch,
                records_kernel::launch_unchecked,
                launch.rows(&operands.lhs),
                operands.prologue(|tensor| launch.rows(tensor)),
                launch.rows_mut(&records)?,
                rows,
                [elem, norm],
            );
        }
        Ok(())
    })?;
    // SAFETY: the views have the sizes in `problem`, and the kernel clamps rows to `m` and tests columns.
    unsafe {
        launch!(
            launch,
            dp4a_kernel::launch_unchecked,
            launch.rows(&records),
            launch.matrices(operands.rhs.tensor()),
            operands.epilogue(launch, 1)?,
            launch.rows_mut(out)?.scalar(),
            problem.batch,
            problem.m,
            problem.row_group(),
            problem.k / GROUP > PLAIN_TERMS / 2 * SPLITS,
            format,
            [elem, bias],
        );
    }
    Ok(())
}

/// A cube takes a row, and a unit a group. The norm's scale goes into that of each record.
#[cube(launch_unchecked, address_type = "dynamic")]
fn records_kernel<E: Numeric, G: Numeric>(
    lhs: &View<E>,
    prologue: &Prologue<G>,
    records: &mut ViewMut<i32>,
    m: usize,
    #[define(E, G)] _elems: [ElemType; 2],
) {
    for row in range_stepped(CUBE_POS, m, CUBE_COUNT) {
        let (from, to) = (lhs.start(row), records.start(row));
        let row_scale = prologue.scale::<E, Four>(lhs, from, Team::Cube);
        for index in range_stepped(UNIT_POS as usize, lhs.len / GROUP, CUBE_UNITS) {
            let (mut values, mut sizes) =
                (Sequence::<Vector<f32, Four>>::new(), Vector::<u32, Four>::new(0u32));
            #[unroll]
            for quad in 0..QUADS {
                let col = index * GROUP + 4 * quad;
                values.push(prologue.weigh::<Four>(lhs.load::<Four>(from, col), col));
                sizes = max(sizes, Rounding::sizes::<Four>(values[quad]));
            }
            let (step, mut rest) = (rounding::<Four>(sizes), Vector::<i32, Four>::new(0i32));
            rest.insert(0usize, i32::reinterpret(step.scale * row_scale));
            #[unroll]
            for half in 0..2usize {
                let (mut quads, mut sums) = (Vector::<i32, Four>::new(0i32), Vector::<i32, Four>::new(0i32));
                #[unroll]
                for own in 0..4usize {
                    let numbers = step.numbers::<Four>(values[comptime!(4 * half + own)]);
                    sums += Vector::<i32, Four>::reinterpret(numbers);
                    let mut word = 0u32;
                    #[unroll]
                    for byte in 0..4usize {
                        word |= (numbers.extract(byte) & 0xff) << comptime!(8 * byte as u32);
                    }
                    quads.insert(own, i32::reinterpret(word));
                }
                records.store::<i32, Four>(to, index * RECORD + 4 * half, quads);
                rest.insert(comptime!(1 + half), fold_lanes::<i32, Four>(sums, Fold::Sum));
            }
            records.store::<i32, Four>(to, index * RECORD + QUADS, rest);
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn dp4a_kernel<E: Numeric, B: Numeric>(
    records: &View<i32>,
    rhs: &View<i32>,
    epilogue: &Epilogue<E, B>,
    out: &mut ViewMut<E>,
    batch: usize,
    m: usize,
    #[comptime] height: usize,
    #[comptime] long: bool,
    #[comptime] format: Quantization,
    #[define(E, B)] _elems: [ElemType; 2],
) {
    let parts = comptime!(epilogue.parts);
    let (mut sums, routing) = (PanelSums::new(parts, height), &epilogue.routing);
    for number in range_stepped(CUBE_POS, PanelTask::count(routing, batch, m, out.len, height), CUBE_COUNT) {
        let task = PanelTask::new(routing, number, m, out.len, height);
        for part in 0..parts {
            let top = rhs.start(task.source * parts + part);
            let mut acc = zeros::<Columns>(height);
            let mut carries = Carries::<Columns>::new(height, long);
            for index in range_stepped(sums.split, records.len / RECORD, SPLITS) {
                let held = HeldGroup::<Columns>::read(rhs, top, sums.col, index, format);
                #[unroll]
                for row in 0..height {
                    acc[row] += product(
                        &held,
                        records,
                        records.start(routing.row(task.first_row + min(row.runtime(), task.rows - 1))),
                        index * RECORD,
                        format,
                    );
                }
                carries.count::<Vector<f32, Columns>>(&mut acc, 1usize);
            }
            carries.finish::<Vector<f32, Columns>>(&mut acc);
            sums.put(part, &acc);
        }
        sums.store::<E, B, Const<1>>(epilogue, out, &task, Vector::new(1.0f32));
    }
}

/// The products of a group with the record from `col` on of the row at `start`.
#[cube]
fn product(
    held: &HeldGroup<Columns>,
    records: &View<i32>,
    start: usize,
    col: usize,
    #[comptime] format: Quantization,
) -> Vector<f32, Columns> {
    let rest = records.load_or::<i32, Four>(start, col + QUADS, 0i32);
    let halves = comptime!(2 / format.runs());
    let mut total = Vector::<f32, Columns>::new(0.0f32);
    #[unroll]
    for run in 0..comptime!(format.runs()) {
        let (mut dots, mut sum) = (Vector::<i32, Columns>::new(0i32), 0i32.runtime());
        #[unroll]
        for half in comptime!(run * halves)..comptime!(run * halves + halves) {
            let quads = records.load_or::<i32, Four>(start, col + 4 * half, 0i32);
            sum += rest.extract(comptime!(1 + half));
            #[unroll]
            for own in 0..4usize {
                // The instruction takes signed bytes, so those that fill one lose their zero here.
                let sign = Vector::new(comptime!(if format.number_bits() == 8 { 0x8080_8080u32 } else { 0 }));
                let numbers =
                    Vector::<i32, Columns>::reinterpret(held.quad(comptime!(4 * half + own)) ^ sign);
                #[unroll]
                for lane in 0..Columns::value() {
                    dots.insert(lane, dp4a(numbers.extract(lane), quads.extract(own), dots.extract(lane)));
                }
            }
        }
        let zero = comptime!(format.zero().filter(|_| format.number_bits() < 8).unwrap_or(0));
        let centred = Vector::<f32, Columns>::cast_from(dots - Vector::new(zero * sum));
        total = fma(held.group.scale(4 * run), centred, total);
        if comptime!(format.zero().is_none()) {
            total = fma(held.group.offset(4 * run), Vector::new(f32::cast_from(sum)), total);
        }
    }
    total * Vector::new(f32::reinterpret(rest.extract(0usize)))
}
