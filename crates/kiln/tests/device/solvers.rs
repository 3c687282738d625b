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
    let (x, mut rest) = (x.to_f64().unwrap(), vec![1.0; matrix.shape[0]]);
    matrix.entries.iter().for_each(|&(row, col, value)| rest[row as usize] -= value * (x[col as usize] / b));
    (rest.iter().map(|rest| rest * rest).sum::<f64>() / rest.len() as f64).sqrt()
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

const LINE: usize = 40;

/// A tridiagonal matrix with a condition number below 3, times `scale`.
fn line(scale: f64) -> Triplets {
    let sides = (1..LINE as u32).flat_map(|row| [(row, row - 1, -scale), (row - 1, row, -scale)]);
    Triplets {
        shape: [LINE; 2],
        entries: (0..LINE as u32).map(|row| (row, row, 4.0 * scale)).chain(sides).collect(),
    }
}

/// Calls `test` with a solver of each method and preconditioner for `matrix`, on each device that has `dtype`.
fn each_solver(matrix: &Triplets, dtype: DType, test: impl Fn(&Session, Solver)) {
    for s in SESSIONS.iter().filter(|s| s.device().storage_type(dtype).is_ok()) {
        let a = upload(s, matrix, dtype);
        for method in [Method::Cg, Method::Bicgstab] {
            for preconditioner in [Preconditioner::None, Preconditioner::Jacobi, Preconditioner::Ilu0] {
                test(s, Solver::new(&a, method, preconditioner).unwrap());
            }
        }
    }
}

/// Solves for a right side that holds only `b`, and checks the reported residual on the host.
fn assert_solved(scale: f64, b: f64, guess: Option<f64>, dtype: DType) {
    let (matrix, tolerance) = (line(scale), if dtype == DType::F64 { 1e-8 } else { 1e-4 });
    each_solver(&matrix, dtype, |s, solver| {
        let (case, filled) =
            (format!("{s:?} {scale:e} {b:e} {guess:?}"), |value| vector(s, &[value; LINE], dtype));
        let found = solver.solve_from(&filled(b), guess.map(filled).as_ref(), |_, _| {}).expect(&case);
        let error = (residual(&matrix, &found.x, b) - found.residual).abs();
        assert!(found.residual <= tolerance && error < 0.01 * tolerance, "{case}: {found:?}, {error:e}");
    });
}

#[test]
fn a_matrix_of_any_scale_is_solved() {
    let subnormal = 2f64.powi(-130);
    for (scale, b) in
        [(1e20, 1.0), (1e-24, 1.0), (1e30, 1.0), (8e37, 3e38), (subnormal, subnormal), (1.0, subnormal)]
    {
        assert_solved(scale, b, None, DType::F32);
    }
    for (scale, b) in [(1e300, 1.0), (1e-300, 1e-200)] {
        assert_solved(scale, b, None, DType::F64);
    }
}

#[test]
fn a_guess_of_any_scale_leads_to_the_solution() {
    for (scale, b, guess) in [(1.0, 1e-30, 1e30), (1e20, 1.0, 1.0), (1.0, 1.0, 1e6), (1e-24, 1.0, 1e-30)] {
        assert_solved(scale, b, Some(guess), DType::F32);
    }
    each_solver(&line(1.0), DType::F32, |s, solver| {
        let [b, guess] = [1.0, f64::NAN].map(|value| vector(s, &[value; LINE], DType::F32));
        let error = solver.solve_from(&b, Some(&guess), |_, _| {}).unwrap_err();
        assert!(error.to_string().contains("`guess` holds NaN"), "{error}");
    });
}

#[test]
fn a_solution_out_of_its_types_range_is_an_error() {
    let systems = [
        (1e30, 1e-20, DType::F32, Breakdown::Underflow),
        (1e30, 1e-13, DType::F32, Breakdown::Underflow),
        (1e-30, 1e20, DType::F32, Breakdown::NotFinite),
        (1e300, 1e-300, DType::F64, Breakdown::Underflow),
        (1e-300, 1e300, DType::F64, Breakdown::NotFinite),
    ];
    for (scale, b, dtype, want) in systems {
        each_solver(&line(scale), dtype, |s, solver| {
            let outcome = solver.solve(&vector(s, &[b; LINE], dtype));
            assert!(
                matches!(outcome, Err(SolveError::Breakdown { cause, .. }) if cause == want),
                "{s:?} {outcome:?}"
            );
        });
    }
}

#[test]
fn a_preconditioner_evens_out_a_penalty_on_the_diagonal() {
    for (scale, penalty) in [(1.0, 1e37), (1e-25, 1e25)] {
        let mut matrix = line(scale);
        matrix.entries[0].2 = penalty;
        for (s, method) in SESSIONS.iter().flat_map(|s| [(s, Method::Cg), (s, Method::Bicgstab)]) {
            let solver =
                Solver::new(&upload(s, &matrix, DType::F32), method, Preconditioner::Jacobi).unwrap();
            let found = solver.solve(&vector(s, &[1.0; LINE], DType::F32)).unwrap();
            assert!(residual(&matrix, &found.x, 1.0) < 1e-4, "{s:?} {method:?} {found:?}");
        }
    }
}

#[test]
fn a_huge_entry_that_the_right_side_never_meets_does_not_set_the_scale() {
    let Triplets { entries, .. } = line(1.0);
    let apart = (LINE as u32, LINE as u32, 1e35);
    let matrix = Triplets { shape: [LINE + 1; 2], entries: [entries, vec![apart]].concat() };
    each_solver(&matrix, DType::F32, |s, solver| {
        let b = vector(s, &[&[1.0; LINE][..], &[0.0]].concat(), DType::F32);
        let found = solver.solve(&b).unwrap();
        assert!(residual(&line(1.0), &found.x, 1.0) < 1e-4, "{s:?} {found:?}");
    });
}
