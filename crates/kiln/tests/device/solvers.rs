//! CG and BiCGSTAB.

use kiln::{
    DType, Session, Tensor,
    sparse::{Breakdown, Csr, Method, Preconditioner, Solution, SolveError, Solver, Triplets},
};

use crate::SESSIONS;

const SIDE: u32 = 24;
const ROWS: usize = (SIDE * SIDE) as usize;

/// Diffusion on a square, with rows and columns of unlike scales. A wind makes it unsymmetric.
fn grid(wind: f64) -> Triplets {
    let mut entries = Vec::new();
    for point in 0..SIDE * SIDE {
        entries.extend([(point, point, 3.0), (point, point, 1.0)]);
        for step in [1, SIDE].into_iter().filter(|step| point / step % SIDE > 0) {
            entries.extend([(point, point - step, -1.0 - wind), (point - step, point, wind - 1.0)]);
        }
    }
    entries.iter_mut().for_each(|(row, col, value)| *value *= f64::from((1 + *row % 5) * (1 + *col % 5)));
    Triplets { shape: [ROWS; 2], entries }
}

fn upload(s: &Session, matrix: &Triplets, dtype: DType) -> Csr {
    matrix.upload(s.context(), dtype).unwrap().to_csr().unwrap()
}

fn vector(s: &Session, values: &[f64], dtype: DType) -> Tensor {
    s.context().tensor_from_f64(values, &[values.len()], dtype).unwrap()
}

/// The residual of `x` for a right side that holds only `b`, on the host.
fn residual(matrix: &Triplets, x: &Tensor, b: f64) -> f64 {
    let (x, mut rest) = (x.to_f64().unwrap(), vec![1.0; ROWS]);
    matrix.entries.iter().for_each(|&(row, col, value)| rest[row as usize] -= value * (x[col as usize] / b));
    (rest.iter().map(|rest| rest * rest).sum::<f64>() / ROWS as f64).sqrt()
}

#[test]
fn each_method_reaches_its_true_residual_and_sooner_with_a_better_preconditioner() {
    for (s, (method, wind)) in
        SESSIONS.iter().flat_map(|s| [(s, (Method::Cg, 0.0)), (s, (Method::Bicgstab, 0.25))])
    {
        let dtype = if s.device().storage_type(DType::F64).is_ok() { DType::F64 } else { DType::F32 };
        let (matrix, b) = (grid(wind), vector(s, &[1.0; ROWS], dtype));
        let (a, tolerance) = (upload(s, &matrix, dtype), if dtype == DType::F64 { 1e-8 } else { 1e-4 });
        let counts =
            [Preconditioner::None, Preconditioner::Jacobi, Preconditioner::Ilu0].map(|preconditioner| {
                let mut seen = Vec::new();
                let solver = Solver::new(&a, method, preconditioner).unwrap();
                let found = solver.solve_from(&b, None, |iteration, _| seen.push(iteration)).unwrap();
                assert!(found.residual <= tolerance && seen.into_iter().eq(1..=found.iterations));
                assert!(
                    (residual(&matrix, &found.x, 1.0) - found.residual).abs() < 0.1 * tolerance,
                    "{found:?}"
                );
                assert_eq!(solver.solve_from(&b, Some(&found.x), |_, _| {}).unwrap().iterations, 0);
                found.iterations
            });
        assert!(counts.is_sorted_by(|a, b| a > b) && counts[2] < 40, "{s:?} {method:?} {counts:?}");
    }
}

#[test]
fn a_right_side_of_any_size_is_solved() {
    let matrix = grid(0.0);
    for s in SESSIONS.iter() {
        let solver =
            Solver::new(&upload(s, &matrix, DType::F32), Method::Cg, Preconditioner::Jacobi).unwrap();
        let solve = |size| solver.solve(&vector(s, &[size; ROWS], DType::F32));
        for size in [1e-30, 1e30] {
            assert!(residual(&matrix, &solve(size).unwrap().x, size) < 1.2e-4);
        }
        let zero = solve(0.0).unwrap();
        assert_eq!((zero.x.to_f64(), zero.iterations, zero.residual), (Ok(vec![0.0; ROWS]), 0, 0.0));
        assert!(matches!(solve(3e38), Err(SolveError::Breakdown { cause: Breakdown::NotFinite, .. })));
        assert!(solve(f64::NAN).unwrap_err().to_string().contains("`b` holds NaN"));
    }
}

#[test]
fn a_solve_that_falls_short_says_so_and_keeps_its_work() {
    let matrix = grid(0.0);
    for s in SESSIONS.iter() {
        let solver =
            Solver::new(&upload(s, &matrix, DType::F32), Method::Cg, Preconditioner::Jacobi).unwrap();
        let short = |solver: Solver| match solver.solve(&vector(s, &[1.0; ROWS], DType::F32)) {
            Err(SolveError::NotConverged { last, stalled }) => (*last, stalled),
            other => panic!("{other:?}"),
        };
        let (Solution { x, iterations, residual: reported, .. }, stalled) =
            short(solver.clone().max_iterations(9));
        assert!(
            (iterations, stalled) == (9, false) && (residual(&matrix, &x, 1.0) / reported - 1.0).abs() < 1e-3
        );
        // The recurrence's own residual goes on falling, far below what f32 can reach.
        let (last, stalled) = short(solver.tolerance(1e-9));
        assert!(stalled && last.iterations < 1000 && (1e-7..1e-4).contains(&last.residual), "{last:?}");
    }
}

#[test]
fn breakdowns_and_zero_pivots_are_told_apart() {
    for s in SESSIONS.iter() {
        let solve = |values: [f64; 4], method, preconditioner| {
            let entries = (0..).zip(values).map(|(at, value)| (at / 2, at % 2, value)).collect();
            let a = upload(s, &Triplets { shape: [2, 2], entries }, DType::F32);
            Solver::new(&a, method, preconditioner)?.solve(&vector(s, &[1.0, 1.0], DType::F32))
        };
        let cause = |values, method| match solve(values, method, Preconditioner::None) {
            Err(SolveError::Breakdown { iteration: 1, cause }) => cause,
            other => panic!("{other:?}"),
        };
        assert_eq!(cause([1.0, 0.0, 0.0, -2.0], Method::Cg), Breakdown::Indefinite);
        assert_eq!(cause([0.0, 1.0, -1.0, 0.0], Method::Bicgstab), Breakdown::Orthogonal);
        assert_eq!(cause([1.0, f64::NAN, 0.0, 1.0], Method::Bicgstab), Breakdown::NotFinite);
        for (values, preconditioner) in
            [([1.0, 2.0, 2.0, 0.0], Preconditioner::Jacobi), ([1.0, 2.0, 2.0, 4.0], Preconditioner::Ilu0)]
        {
            assert!(matches!(
                solve(values, Method::Cg, preconditioner),
                Err(SolveError::ZeroPivot { row: 1 })
            ));
        }
        // Half a step solves this, and leaves the other half to divide zero by zero.
        let exact = solve([2.0, 0.0, 0.0, 2.0], Method::Bicgstab, Preconditioner::None).unwrap();
        assert_eq!((exact.x.to_f64(), exact.iterations), (Ok(vec![0.5; 2]), 1));
    }
}
