//! Substitution in a triangle. A unit solves a row, in the order of its [levels](crate::levels).

mod kernel;

use kernel::solve_kernel;
use kiln_launch::{
    Args, Case, Check, Cost, DType, Device, Draw, Error, Fill, Listed, Op, OpLaunch, Output, Plan, Result,
    Tensor, launch,
};

use crate::{
    Csr, Pattern, Triangle,
    cases::{Rows, matrix, tame_sample},
    dense::{as_matrices, through_workspace},
    levels::{Levels, Sweep},
};

/// The `x` for which one triangle of a square matrix of floats, times `x`, is `b`: `[rows]` or `[rows, n]`.
///
/// Entries of the other triangle are ignored. Half types are solved in `f32`, and rounded once. A row with no entry on
/// the diagonal is an [`Error::ZeroPivot`] at the call, and one whose entry is zero when the result is read.
#[derive(Clone, Debug)]
pub struct TriangularSolve {
    a: Csr,
    triangle: Triangle,
    levels: Levels,
    b: Tensor,
    unit_diagonal: bool,
}

impl TriangularSolve {
    /// Solves with this triangle of `a`. The first call on a pattern finds the triangle's levels, on the host.
    pub fn new(a: &Csr, triangle: Triangle, b: &Tensor) -> Result<Self> {
        a.side(Check(Self::NAME))?;
        let levels = a.pattern().levels(triangle)?.clone();
        Ok(Self { a: a.clone(), triangle, levels, b: b.clone(), unit_diagonal: false })
    }

    /// Whether the diagonal counts as ones, whatever is stored there.
    pub fn unit_diagonal(self, unit_diagonal: bool) -> Self {
        Self { unit_diagonal, ..self }
    }
}

/// A checked [`TriangularSolve`].
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pattern: Pattern,
    triangle: Triangle,
    unit_diagonal: bool,
    breadth: usize,
    output: Output,
}

impl Op for TriangularSolve {
    const NAME: &str = "sparse_triangular_solve";
    const ERROR_FLOOR: f64 = 0.1;
    const REVISION: u32 = 1;
    const FULLY_DESCRIBED: bool = true;
    type Problem = Problem;
    type Variant = Sweep;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.a
            .pattern()
            .inputs([("values", self.a.values()), ("b", &self.b)].into_iter().chain(self.levels.inputs()))
    }

    fn problem(&self) -> Result<Problem> {
        let (check, &Self { ref a, ref b, triangle, unit_diagonal, .. }) = (Check(Self::NAME), self);
        check.dims("b", &as_matrices(check, "b", b, a.shape()[0])?, ["rows", "n"])?;
        check.dtype("b", b, &[a.values().dtype()])?;
        if let Some(row) = self.levels.lacking.filter(|_| !unit_diagonal) {
            return Err(Error::ZeroPivot { op: Self::NAME, row });
        }
        Ok(Problem {
            pattern: a.pattern().clone(),
            triangle,
            unit_diagonal,
            breadth: self.levels.breadth(),
            output: Output::like(b),
        })
    }

    fn output(problem: &Problem) -> Output {
        problem.output.clone()
    }

    fn plans(problem: &Problem, device: &Device) -> Vec<Plan<Sweep>> {
        Levels::plans(problem.breadth, device)
    }

    fn launch(
        &self,
        launch: &mut OpLaunch<Self>,
        Problem { pattern, .. }: &Problem,
        sweep: &Sweep,
        out: &Tensor,
    ) -> Result<()> {
        let [b, out] = [&self.b, out].map(|x| as_matrices(Check(Self::NAME), "b", x, pattern.shape()[0]));
        let (b, fault) = (b?, launch.pivot_fault()?);
        through_workspace(launch, &out?, |launch, x| {
            self.levels.sweep(launch, *sweep, |launch, schedule| {
                // SAFETY: the pattern and its levels are checked and frozen. It is square, with the rows of `b` and `x`.
                unsafe {
                    launch!(
                        launch,
                        solve_kernel::launch_unchecked,
                        pattern.places(launch),
                        schedule,
                        launch.rows(self.a.values()),
                        launch.matrices(&b),
                        launch.matrices_mut(x)?,
                        fault.clone(),
                        self.unit_diagonal,
                        pattern.has_long_rows(),
                        [launch.elem(&b)?, launch.elem(x)?]
                    );
                }
                Ok(())
            })
        })
    }

    fn cost(Problem { pattern, output, .. }: &Problem) -> Cost {
        let (rows, entries) = (pattern.shape()[0], pattern.entries());
        let matrix = entries * output.dtype.size() + (rows + entries) * size_of::<i32>();
        Cost {
            flops: entries.saturating_mul(2 * output.numel() / rows.max(1)),
            bytes: matrix + 2 * output.bytes(),
        }
    }

    fn cost_is_exact(_: &Problem) -> bool {
        false
    }

    fn settings(problem: &Problem) -> Vec<(&'static str, usize)> {
        vec![("breadth", problem.breadth)]
    }

    fn sample(&self, _: &Problem, input: &str) -> Option<Fill> {
        (input == "values").then(|| tame_sample(&self.a)).flatten()
    }

    fn reference(&self, Problem { pattern, .. }: &Problem) -> Result<Vec<f64>> {
        let (mut x, side) = (self.b.to_f64()?, pattern.shape()[0]);
        let (width, mut rows) = (x.len() / side, vec![Vec::new(); side]);
        pattern
            .download()?
            .into_iter()
            .zip(self.a.values().to_f64()?)
            .for_each(|([row, col], value)| rows[row].push((col, value)));
        for row in (0..side).map(|at| if self.triangle == Triangle::Lower { at } else { side - 1 - at }) {
            let stored = rows[row].iter().filter(|(col, _)| *col == row).map(|(_, value)| value).sum();
            for lane in 0..width {
                let known = rows[row].iter().filter(|(col, _)| self.triangle.strictly_holds(row, *col));
                let rest = x[row * width + lane]
                    - known.map(|(col, value)| value * x[col * width + lane]).sum::<f64>();
                x[row * width + lane] = rest / if self.unit_diagonal { 1.0 } else { stored };
            }
        }
        Ok(x)
    }
}

impl Listed for TriangularSolve {
    fn from_args(args: &mut Args) -> Result<Self> {
        let triangle = if args.attr("upper")? { Triangle::Upper } else { Triangle::Lower };
        let unit_diagonal = args.optional_attr("unit_diagonal")?.unwrap_or(false);
        Ok(Self::new(&matrix(args)?, triangle, &args.tensor("b")?)?.unit_diagonal(unit_diagonal))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let both = |rows: &Rows| [case(dtype, rows, &[], false), case(dtype, rows, &[3], true)];
        let unit = case(dtype, &Rows::scattered([2; 30], 30), &[], false).attr("unit_diagonal", true);
        Rows::squares().iter().flat_map(both).chain([unit]).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let side = draw.size(1..=90);
        let (rows, width) =
            (Rows::arbitrary(side, side, draw).with_diagonal(), vec![draw.size(1..=4); draw.size(0..=1)]);
        case(dtype, &rows, &width, draw.flag()).attr("unit_diagonal", draw.flag())
    }
}

fn case(dtype: DType, rows: &Rows, width: &[usize], upper: bool) -> Case {
    rows.dominant(dtype).random("b", dtype, [&[rows.0.len()], width].concat()).attr("upper", upper)
}
