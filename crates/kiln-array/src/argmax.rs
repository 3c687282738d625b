//! The position of the greatest element.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Fill, Listed, MAX_NARROW, Op, OpLaunch, Output, Plan,
    Result, Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    axis::Axis,
    math::{Fold, counting},
    order,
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
    least: bool,
}

impl ArgMax {
    /// The positions of the greatest elements of `x` along `dim`, with that dimension dropped.
    pub fn new(x: &Tensor, dim: isize) -> Self {
        Self { x: x.clone(), dim, keep_dim: false, least: false }
    }

    /// Finds the least elements instead, as `argmin` does. NaN still wins.
    pub fn least(self) -> Self {
        Self { least: true, ..self }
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
    least: bool,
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
        let axis = Axis::of(Self::NAME, &self.x, self.dim)?;
        Check(Self::NAME).shape(axis.width() > 0, || {
            format!("dimension {} of shape {:?} is empty", self.dim, self.x.shape())
        })?;
        Check(Self::NAME).limit(axis.width(), MAX_NARROW, || format!("a dimension of {}", axis.width()))?;
        let mut shape = self.x.shape().to_vec();
        if !shape.is_empty() {
            shape.splice(axis.dim..=axis.dim, self.keep_dim.then_some(1));
        }
        Ok(Problem { axis, least: self.least, output: Output::new(shape, DType::I32)? })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Team>> {
        let mut plans = problem.axis.plans(device);
        // Not every device has plane operations on 64 bits.
        plans.retain(|plan| plan.variant != Team::Plane || problem.axis.input.dtype.size() < 8);
        plans
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        problem: &Problem,
        team: &Team,
        out: &Tensor,
    ) -> Result<()> {
        let axis = &problem.axis;
        let mut kept = axis.input.shape.clone();
        kept[axis.dim] = 1;
        let [values, ranks] = order::elems(self.x.dtype(), launch.device())?;
        // SAFETY: both views list the same rows, and those of `out` have one element.
        unsafe {
            launch!(
                launch,
                argmax_kernel::launch_unchecked,
                launch.lanes(),
                launch.rows(&axis.last(&self.x)?),
                launch.rows_mut(&axis.last(&out.reshape(kept)?)?)?.scalar(),
                axis.rows(),
                self.least,
                *team,
                [launch.elem(&self.x)?, values, ranks],
            );
        }
        Ok(())
    }

    fn cost(Problem { axis, output, .. }: &Problem) -> Cost {
        Cost { flops: axis.input.numel(), bytes: axis.input.bytes() + output.bytes() }
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("dim", problem.axis.dim)]
    }

    fn reference(&self, problem: &Problem) -> Result<Vec<f64>> {
        let x = self.x.to_f64()?;
        let beats = |a: f64, b: f64| (if self.least { a < b } else { a > b }) || a.is_nan() && !b.is_nan();
        let argmax = |row: Vec<usize>| {
            (0..row.len()).fold(0, |best, at| if beats(x[row[at]], x[row[best]]) { at } else { best })
        };
        Ok(problem.axis.positions().map(|row| argmax(row) as f64).collect())
    }
}

impl Listed for ArgMax {
    const ALIASES: &[&str] = &["argmin"];

    fn from_args(args: &mut Args) -> Result<Self> {
        let keep_dim = args.optional_attr("keepdim")?.unwrap_or(false);
        let least = args.optional_alias(Self::ALIASES)?.is_some();
        Ok(Self { x: args.tensor("x")?, dim: args.attr("dim")?, keep_dim, least })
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
        .into_iter()
        .chain(
            crate::other_types(dtype)
                .map(|dtype| Case::new().filled("x", dtype, [3, 301], Fill::Uniform(2e9))),
        )
        .flat_map(|case| [case.clone(), case.attr("function", "argmin")])
        .map(|case| case.attr("dim", -1))
        .collect()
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
fn argmax_kernel<E: Numeric, T: Numeric, K: Int, N: Size>(
    x: &View<E>,
    out: &mut ViewMut<i32>,
    count: usize,
    #[comptime] least: bool,
    #[comptime] team: Team,
    #[define(E, T, K)] _elems: [ElemType; 3],
) {
    let rows = team::rows(count, team);
    let cols = team::columns::<N>(x.len, team);
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let start = x.start(row);
        let mut best = Vector::<K, N>::min_value();
        let mut best_at = Vector::<u32, N>::new(0u32);
        for col in range_stepped(cols.start, cols.end, cols.step) {
            let values = x.load_or::<T, N>(start, col, order::extreme::<T>(least));
            let mut rank = order::rank::<T, K, N>(values);
            if comptime!(least) {
                rank = select_many(order::is_nan::<T, N>(values), rank, order::reversed::<K, N>(rank));
            }
            best_at = select_many(rank.greater_than(&best), counting::<N>(col), best_at);
            best = max(best, rank);
        }
        let greatest = Vector::new(team::reduce::<K, N>(best, Fold::Max, team));
        let holders = select_many(best.equal(&greatest), best_at, Vector::max_value());
        let first = team::reduce::<u32, N>(holders, Fold::Min, team);
        if team::member(team) == 0 {
            out.set::<i32>(out.start(row), 0usize, first as i32);
        }
    }
}
