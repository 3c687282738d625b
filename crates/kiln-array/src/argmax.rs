//! The position of the greatest element.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Launch, Listed, MAX_NARROW, Op, Output, Plan, Result,
    Tensor, View, launch,
};
use kiln_tile::{
    axis::Axis,
    math::{Fold, counting, minus_infinity},
    team::{self, Team},
};

/// The position of the greatest float along `dim`, as i32.
///
/// NaN counts as the greatest value, and the first of equal values wins. `dim` must have from 1 to
/// 2^31 - 1 elements.
#[derive(Clone, Debug)]
pub struct ArgMax {
    x: Tensor,
    dim: isize,
    keep_dim: bool,
}

impl ArgMax {
    /// The positions of the greatest elements of `x` along `dim`, with that dimension dropped.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim, keep_dim: false }
    }

    /// Whether the result keeps `dim`, with a length of one.
    pub fn keep_dim(self, keep_dim: bool) -> Self {
        Self { keep_dim, ..self }
    }
}

/// A checked [`ArgMax`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    axis: Axis,
    output: Output,
}

impl Op for ArgMax {
    const NAME: &str = "argmax";
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Team;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("x", &self.x)]
    }

    fn problem(&self) -> Result<Problem> {
        let axis = Axis::check(Self::NAME, &self.x, self.dim)?;
        Check(Self::NAME).shape(axis.width() > 0, || {
            format!("dimension {} of shape {:?} is empty", self.dim, self.x.shape())
        })?;
        Check(Self::NAME).limit(axis.width(), MAX_NARROW, || format!("a dimension of {}", axis.width()))?;
        let mut shape = self.x.shape().to_vec();
        if !shape.is_empty() {
            shape.splice(axis.dim..=axis.dim, self.keep_dim.then_some(1));
        }
        Ok(Problem { axis, output: Output::new(shape, DType::I32)? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Team>> {
        problem.axis.plans(device)
    }

    fn launch(&self, launch: &mut Launch, problem: &Problem, team: &Team, out: &Tensor) -> Result<()> {
        let axis = &problem.axis;
        let mut kept = axis.input.shape.clone();
        kept[axis.dim] = 1;
        // SAFETY: both views list the same rows, and those of `out` have one element.
        unsafe {
            launch!(
                launch,
                argmax_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&axis.last(&self.x)?),
                launch.rows(&axis.last(&out.reshape(kept)?)?).scalar(),
                axis.rows(),
                *team,
                launch.elem(&self.x)?,
            );
        }
        Ok(())
    }

    fn cost(Problem { axis, output }: &Problem) -> Cost {
        Cost { flops: axis.input.numel(), bytes: axis.input.bytes() + output.bytes() }
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("dim", problem.axis.dim)]
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let x = self.x.to_f64()?;
        let beats = |a: f64, b: f64| a > b || a.is_nan() && !b.is_nan();
        let argmax = |row: Vec<usize>| {
            (0..row.len()).fold(0, |best, at| if beats(x[row[at]], x[row[best]]) { at } else { best })
        };
        Ok(problem.axis.positions().map(|row| argmax(row) as f64).collect())
    }
}

impl Listed for ArgMax {
    fn from_args(args: &mut Args) -> Result<Self> {
        let keep_dim = args.optional_attr("keepdim")?.unwrap_or(false);
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")?, keep_dim })
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (nan, inf) = (f64::NAN, f64::INFINITY);
        let specials = [
            [3.0, -nan, inf, nan],
            [-inf; 4],
            [7.0, 7.0, 7.0, 1.0],
            [-1.0, -0.0, 0.0, -2.0],
            [-4.0, -3.0, -2.0, -5.0],
        ];
        [
            Case::new().filled("x", dtype, [5, 4], Fill::Values(specials.concat())),
            Case::new().filled("x", dtype, [9, 5003], Fill::Below(200)),
            Case::new().filled("x", dtype, [64, 64], Fill::Diagonal(1.0)),
            Case::new().random("x", dtype, [2, 49152]),
            Case::new().random("x", dtype, []),
        ]
        .map(|case| case.attr("dim", -1))
        .into()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let shape = draw.shape(1..=4);
        let dim = draw.size(0..=shape.len() - 1);
        Case::new().random("x", dtype, shape).attr("dim", dim).attr("keepdim", draw.flag())
    }

    fn benchmarks(_: &Device) -> Vec<Case> {
        vec![Case::new().random("x", DType::F32, [256, 49152]).attr("dim", -1)]
    }
}

/// A team takes a row. Each lane keeps its best rank and where it first saw it; the team then takes
/// the least position among the lanes that hold the greatest rank.
#[cube(launch_unchecked, address_type = "dynamic")]
fn argmax_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    out: &mut View<i32>,
    count: usize,
    #[comptime] team: Team,
    #[define(E)] _elem: ElemType,
) {
    let rows = team::rows(count, team);
    let cols = team::columns::<N>(x.len, team);
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let start = x.start(row);
        let mut best = Vector::<i32, N>::min_value();
        let mut best_at = Vector::<u32, N>::new(0u32);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let rank = rank::<N>(x.load_or::<f32, N>(start, col, minus_infinity()));
            best_at = select_many(rank.greater_than(&best), counting::<N>(col), best_at);
            best = max(best, rank);
        }
        let greatest = Vector::new(team::reduce::<i32, N>(best, Fold::Max, team));
        let holders = select_many(best.equal(&greatest), best_at, Vector::max_value());
        let first = team::reduce::<u32, N>(holders, Fold::Min, team);
        if team::member(team) == 0 {
            out.set::<i32>(out.start(row), 0usize, first as i32);
        }
    }
}

/// An integer that orders as the float does, with every NaN on top and both zeros equal. Devices
/// disagree on how floats compare with NaN; on integers they cannot.
#[cube]
fn rank<N: Size>(value: Vector<f32, N>) -> Vector<i32, N> {
    let bits = Vector::<i32, N>::reinterpret(value);
    let size = bits & Vector::new(0x7fff_ffffi32);
    let signed = select_many(bits.less_than(&Vector::new(0i32)), -size, size);
    select_many(size.greater_than(&Vector::new(0x7f80_0000i32)), Vector::max_value(), signed)
}
