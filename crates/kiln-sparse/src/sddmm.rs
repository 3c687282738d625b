//! A dense product, only where a pattern has entries.
//!
//! Each entry is one dot product of two whole rows, so sharing out entries is even for any pattern.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, DeviceKind, Draw, Gpu, Listed, Op, OpLaunch, Output, Plan,
    Result, Tensor, Variant, View, ViewMut, launch, settled,
};
use kiln_tile::{
    cpu::{Cache, prefetch},
    math::Fold,
    spread::{CUBE_UNITS, Span, Spread, core_grid, cube_grid, share},
    sum::Sum,
    team::{self, Team},
};
use serde::{Deserialize, Serialize};

use crate::{
    NUMBERS, Pattern,
    cases::Rows,
    dense::{self, batched, with_whole_rows},
    pattern::RUN,
    places::listed,
};

/// How many entries ahead a core asks for the columns of `b`.
const AHEAD: usize = 12;

/// The elements of `a @ b` at the entries of a pattern, in their order: `[.., entries]`.
///
/// `a` is `[.., rows, k]` and `b` is `[.., k, cols]`, of one type, and their batches broadcast. Sums are made in `f32`
/// for the half types. `b` is copied unless it is a transposed view of whole rows.
#[derive(Clone, Debug)]
pub struct Sddmm {
    pattern: Pattern,
    row_idx: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: DType,
}

impl Sddmm {
    /// `a @ b` on `pattern`. The first call on a pattern lists the row of each entry.
    pub fn new(pattern: &Pattern, a: &Tensor, b: &Tensor) -> Result<Self> {
        Ok(Self {
            row_idx: pattern.row_idx()?.clone(),
            pattern: pattern.clone(),
            a: a.clone(),
            b: b.clone(),
            dtype: a.dtype(),
        })
    }

    pub(crate) fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    pub(crate) fn indices(&self) -> [(&'static str, &Tensor); 2] {
        [("row_idx", &self.row_idx), ("col_idx", self.pattern.col_idx())]
    }
}

/// A checked [`Sddmm`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    k_len: usize,
    /// The size of the two factors.
    bytes: usize,
    output: Output,
}

/// Who makes one dot product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Worker {
    /// CPU-shaped: a core.
    Core,
    /// GPU-shaped: a unit.
    Unit,
    /// GPU-shaped: a plane, whose reads coalesce.
    Plane,
}

impl Variant for Worker {
    const NAMES: &[&str] = &["cores", "units", "planes"];
    const BASELINES: &[&str] = &["cores", "units"];

    fn name(&self) -> &'static str {
        Self::NAMES[*self as usize]
    }
}

impl Op for Sddmm {
    const NAME: &str = "sddmm";
    const ERROR_FLOOR: f64 = 0.1;
    const REVISION: u32 = 1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Worker;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        [("a", &self.a), ("b", &self.b)].into_iter().chain(self.indices()).collect()
    }

    fn problem(&self) -> Result<Problem> {
        let (check, Self { a, b, .. }, [rows, cols]) = (Check(Self::NAME), self, self.pattern.shape());
        check.dtype("a", a, NUMBERS)?;
        check.dtype("b", b, &[a.dtype()])?;
        let k_len = a.shape().last().copied().unwrap_or(0);
        check.shape(a.shape().ends_with(&[rows, k_len]) && b.shape().ends_with(&[k_len, cols]), || {
            format!(
                "`a` has shape {:?} and `b` {:?}, but the pattern needs [{rows}, k] and [k, {cols}]",
                a.shape(),
                b.shape()
            )
        })?;
        let shape = [dense::batch(check, [("a", a, 2), ("b", b, 2)])?, vec![self.pattern.entries()]].concat();
        Ok(Problem { k_len, bytes: a.bytes() + b.bytes(), output: Output::new(shape, self.dtype)? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(Problem { k_len, output, .. }: &Problem, device: &Device) -> Vec<Plan<Worker>> {
        let (count, lanes) = (output.numel(), 1 << (*k_len).clamp(1, device.lanes()).ilog2());
        let plan = |variant, grid| Plan { variant, grid, lanes, scratch: 0 };
        let units = plan(Worker::Unit, cube_grid(count.div_ceil(CUBE_UNITS)));
        match device.kind {
            DeviceKind::Cpu(cpu) => {
                vec![plan(Worker::Core, core_grid(cpu.cores, count.saturating_mul(*k_len)))]
            }
            DeviceKind::Gpu(Gpu { plane: Some(plane), .. }) if plane.max <= CUBE_UNITS => {
                let planes = plan(Worker::Plane, cube_grid(count.div_ceil(CUBE_UNITS / plane.max)));
                if 2 * k_len >= plane.max * lanes { vec![planes, units] } else { vec![units, planes] }
            }
            DeviceKind::Gpu(_) => vec![units],
        }
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        worker: &Worker,
        out: &Tensor,
    ) -> Result<()> {
        if problem.k_len == 0 {
            return dense::clear(launch, out);
        }
        let batch = &out.shape()[..out.rank() - 1];
        let (a, b) =
            (with_whole_rows(launch, &self.a)?, with_whole_rows(launch, &self.b.transpose(-1, -2)?)?);
        let elems =
            [launch.elem(&a)?, launch.device().storage_type(a.dtype().arithmetic())?, launch.elem(out)?];
        let [row_idx, col_idx] = self.indices().map(|(_, list)| launch.rows_of(list, 1));
        // SAFETY: the pattern is checked and frozen, and its rows and columns are the rows of `a` and `b`.
        unsafe {
            launch!(
                launch,
                sample_kernel::launch_unchecked,
                launch.lanes(),
                row_idx,
                col_idx,
                launch.matrices(&batched(&a, 2, batch)?),
                launch.matrices(&batched(&b, 2, batch)?),
                launch.rows_mut_of(out, 1)?,
                out.numel(),
                *worker,
                problem.k_len > RUN * launch.lanes(),
                elems
            );
        }
        Ok(())
    }

    fn cost(Problem { k_len, bytes, output }: &Problem) -> Cost {
        Cost {
            flops: output.numel().saturating_mul(2 * k_len),
            bytes: bytes + output.bytes() + output.numel() * size_of::<i32>(),
        }
    }

    fn reference(&self, &Problem { k_len, ref output, .. }: &Problem) -> Result<Vec<f64>> {
        let (batch, [rows, cols]) = (&output.shape[..output.shape.len() - 1], self.pattern.shape());
        let (a, b) =
            (batched(&self.a, 2, batch)?.to_f64()?, batched(&self.b.transpose(-1, -2)?, 2, batch)?.to_f64()?);
        let places = self.pattern.download()?;
        let dot = |at: usize| {
            let (matrix, [row, col]) = (at / places.len(), places[at % places.len()]);
            (0..k_len)
                .map(|k| a[(matrix * rows + row) * k_len + k] * b[(matrix * cols + col) * k_len + k])
                .sum()
        };
        Ok((0..output.numel()).map(dot).collect())
    }
}

/// Where the two rows of a dot product start, and the row of `b` to prefetch.
#[derive(CubeType)]
struct Starts {
    a: usize,
    b: usize,
    later: usize,
}

/// The products in the vectors `cols` of two rows, added up lane by lane.
#[cube]
fn dot_run<E: Numeric, T: Numeric, N: Size>(
    a: &View<E>,
    b: &View<E>,
    starts: &Starts,
    cols: &Span,
) -> Vector<T, N> {
    let (lanes, size, zero) = (N::value(), E::size(), T::from_int(0));
    let mut sum = Vector::<T, N>::new(zero);
    for col in range_stepped(cols.start, cols.end, cols.step) {
        prefetch::<E>(b.buffer(), (starts.later + col) * size, comptime!(lanes * size), Cache::Near);
        sum += a.load_or::<T, N>(starts.a, col, zero) * b.load_or::<T, N>(starts.b, col, zero);
    }
    sum
}

/// `b` is transposed. Unless it `is_deep`, a dot product is a single run.
#[cube(launch_unchecked, address_type = "dynamic")]
fn sample_kernel<E: Numeric, T: Numeric, O: Numeric, N: Size>(
    row_idx: &View<i32>,
    col_idx: &View<i32>,
    a: &View<E>,
    b: &View<E>,
    out: &mut ViewMut<O>,
    count: usize,
    #[comptime] worker: Worker,
    #[comptime] is_deep: bool,
    #[define(E, T, O)] _elems: [ElemType; 3],
) {
    let team = comptime!(if worker == Worker::Plane { Team::Plane } else { Team::Core });
    let tasks =
        if comptime!(worker == Worker::Unit) { share(count, Spread::Units) } else { team::rows(count, team) };
    let cols = team::columns::<N>(a.len, team);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, entry) = (task / out.len, settled(task % out.len));
        let (lhs, rhs) = (a.start(matrix) + listed(row_idx, entry) * a.pitch, b.start(matrix));
        let (own, later) = (listed(col_idx, entry), listed(col_idx, min(entry + AHEAD, out.len - 1)));
        let starts = Starts { a: lhs, b: rhs + own * b.pitch, later: rhs + later * b.pitch };
        let sum = if comptime!(is_deep) {
            let mut runs = Sum::<T, N>::new(true);
            for start in range_stepped(cols.start, cols.end, RUN * cols.step) {
                let run = Span { start, end: min(start + RUN * cols.step, cols.end), step: cols.step };
                runs.add(dot_run::<E, T, N>(a, b, &starts, &run));
            }
            runs.value()
        } else {
            dot_run::<E, T, N>(a, b, &starts, &cols)
        };
        let total = team::reduce::<T, N>(sum, Fold::Sum, team);
        if team::member(team) == 0 {
            out.set::<T>(out.start(matrix), entry, total);
        }
    }
}

impl Listed for Sddmm {
    fn from_args(args: &mut Args) -> Result<Self> {
        let (a, b) = (args.tensor("a")?, args.tensor("b")?);
        let cols = b.shape().last().copied().unwrap_or(0);
        Self::new(&Pattern::new(&args.tensor("row_ptr")?, &args.tensor("col_idx")?, cols)?, &a, &b)
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (skewed, few) = (Rows::skewed(50), Rows::scattered([2, 0, 5], 4));
        vec![
            case(dtype, &few, &[2, 1, 3, 200], &[3, 200, 4]),
            case(dtype, &skewed, &[skewed.0.len(), 32], &[32, 50]),
            case(dtype, &few, &[3, 0], &[0, 4]),
            case(dtype, &Rows::scattered([0; 3], 4), &[3, 2], &[2, 4]),
        ]
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (rows, cols, k_len) = (draw.size(1..=40), draw.size(1..=40), draw.width());
        let a = [vec![2; draw.size(0..=1)], vec![rows, k_len]].concat();
        case(dtype, &Rows::arbitrary(rows, cols, draw), &a, &[k_len, cols])
    }
}

fn case(dtype: DType, rows: &Rows, a: &[usize], b: &[usize]) -> Case {
    rows.add_to(Case::new().random("a", dtype, a).random("b", dtype, b), DType::I32)
}
