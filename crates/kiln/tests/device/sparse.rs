//! Sparse formats, their checks, the reuse of a pattern, and long sums. The products are also in the test of all operators.

use kiln::{
    DType, Error, Op, Session, Tensor,
    ops::{Cast, Diagonal, Ilu0, Map, Sddmm, Spmm, TriangularSolve},
    sparse::{Coo, Csc, Csr, MAX_SIZE, Pattern, Triangle, Triplets},
};
use kiln_launch::Variant;

use crate::SESSIONS;

fn ints(s: &Session, values: &[i64]) -> Tensor {
    s.tensor(values, [values.len()]).unwrap()
}

fn floats(s: &Session, values: &[f32]) -> Tensor {
    s.tensor(values, [values.len()]).unwrap()
}

fn lists(a: &Csr) -> (Vec<i32>, Vec<i32>, Vec<f32>) {
    (
        a.pattern().row_ptr().to_vec().unwrap(),
        a.pattern().col_idx().to_vec().unwrap(),
        a.values().to_vec().unwrap(),
    )
}

#[test]
fn conversions_keep_the_matrix_and_the_order_of_its_repeats() {
    for s in SESSIONS.iter() {
        let values = floats(s, &[1.0, 2.0, 3.0, 4.0, 5.0]);
        let coo = Coo::new(&ints(s, &[2, 0, 2, 2, 0]), &ints(s, &[3, 1, 0, 3, 0]), &values, [4, 5]).unwrap();
        let csr = coo.to_csr().unwrap();
        assert_eq!(lists(&csr), (vec![0, 2, 2, 5, 5], vec![1, 0, 3, 0, 3], vec![2.0, 5.0, 1.0, 3.0, 4.0]));
        assert_eq!(csr.to_coo().unwrap().row_idx().to_vec(), Ok(vec![0, 0, 2, 2, 2]));
        let csc = csr.to_csc().unwrap();
        let by_columns = (vec![0, 2, 3, 3, 5, 5], vec![0, 2, 0, 2, 2], vec![5.0, 3.0, 2.0, 1.0, 4.0]);
        assert_eq!((csc.shape(), lists(csc.transpose())), ([4, 5], by_columns));
        let given = Csc::new(
            csc.transpose().pattern().row_ptr(),
            csc.transpose().pattern().col_idx(),
            csc.transpose().values(),
            4,
        );
        let back = [
            given.unwrap().to_csr(),
            coo.to_csc().unwrap().to_csr(),
            csc.to_coo().unwrap().to_csr(),
            Ok(csr),
        ];
        for a in back {
            let a = a.unwrap().coalesce().unwrap();
            assert_eq!(
                (a.shape(), lists(&a)),
                ([4, 5], (vec![0, 2, 2, 4, 4], vec![0, 1, 0, 3], vec![5.0, 2.0, 3.0, 5.0]))
            );
        }
    }
}

#[test]
fn a_large_batch_coalesces_as_on_the_host() {
    let places: Vec<_> = (0..80_000i64).map(|at| [at * at % 1009, at * 7919 % 61]).collect();
    let mut want = std::collections::BTreeMap::new();
    places.iter().for_each(|place| *want.entry(*place).or_insert(0) += 1);
    for s in SESSIONS.iter() {
        let [rows, cols] =
            [0, 1].map(|side| ints(s, &places.iter().map(|place| place[side]).collect::<Vec<_>>()));
        let values = s.tensor(&[1, -2], [2, 1]).unwrap().broadcast_to([2, places.len()]).unwrap();
        let a = Coo::new(&rows, &cols, &values, [1100, 61])
            .and_then(|a| a.to_csr()?.coalesce()?.to_coo())
            .unwrap();
        let got = a.row_idx().to_f64().unwrap().into_iter().zip(a.col_idx().to_f64().unwrap());
        assert!(got.map(|(row, col)| [row as i64, col as i64]).eq(want.keys().copied()));
        let counts = [1, -2].into_iter().flat_map(|factor| want.values().map(move |count| factor * count));
        assert!(a.values().to_vec::<i32>().unwrap().into_iter().eq(counts));
    }
}

#[test]
fn matrices_with_no_entry_or_one_convert() {
    for s in SESSIONS.iter() {
        for (shape, entries) in
            [([0, 0], vec![]), ([0, 3], vec![]), ([3, 3], vec![]), ([2, 2], vec![(1, 0, 7.0)])]
        {
            let (count, coo) =
                (entries.len(), Triplets { shape, entries }.upload(s.context(), DType::F32).unwrap());
            let a = coo.to_csc().and_then(|a| a.to_csr()?.coalesce()).unwrap();
            let starts = [vec![0; shape[0]], vec![count as i32]].concat();
            assert_eq!((a.shape(), lists(&a)), (shape, (starts, vec![0; count], vec![7.0; count])));
        }
    }
}

#[test]
fn construction_names_the_first_bad_row_or_index() {
    let s = &SESSIONS[0];
    let (values, good) = (floats(s, &[1.0; 4]), ints(s, &[0, 1, 2, 1]));
    let csr = |starts: &[i64], cols: &Tensor| Csr::new(&ints(s, starts), cols, &values, 3).map(drop);
    let huge = ints(s, &[0]).broadcast_to([1 << 30]).unwrap();
    let refusals = [
        (csr(&[], &good), "`row_ptr` is empty"),
        (csr(&[1, 4], &good), "row 0 starts at 1"),
        (csr(&[0, 3, 2, 1, 4], &good), "row 1 starts at 3 in `row_ptr`, but ends at 2"),
        (csr(&[0, 1 << 32, 4], &good), "row 0 ends at 4294967296"),
        (csr(&[0, 3], &good), "the last row ends at 3"),
        (csr(&[0, 0, 2, 2, 4], &ints(s, &[0, 1, 9, -1])), "entry 2, in row 3, has column 9"),
        (csr(&[0, 4], &ints(s, &[0, 1 << 32, 0, 0])), "column 4294967296"),
        (csr(&[0, 4], &values), "`col_idx` is f32"),
        (csr(&[0, 1], &ints(s, &[0])), "`values` has shape [4], but must end in 1"),
        (csr(&[0, 4], &huge), "past the limit"),
        (Pattern::new(&ints(s, &[0]), &ints(s, &[]), MAX_SIZE + 1).map(drop), "past the limit"),
        (
            Csc::new(&ints(s, &[0, 4]), &good, &values, 2).map(drop),
            "entry 2, in column 0, has row 2 in `row_idx`",
        ),
        (Coo::new(&good, &ints(s, &[0, -1, 0, 0]), &values, [3, 3]).map(drop), "entry 1 has column -1"),
        (
            Triplets { shape: [1, 1], entries: vec![(0, 0, 0.5)] }.upload(s.context(), DType::I32).map(drop),
            "cannot hold",
        ),
    ];
    for (outcome, want) in refusals {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(want), "{error}");
    }
}

#[test]
fn a_checked_pattern_cannot_be_changed() {
    for s in SESSIONS.iter() {
        let (cols, wild) = (s.tensor(&[1, 0], [2]).unwrap(), [i32::MAX; 2]);
        let a = Csr::new(&ints(s, &[0, 1, 2]), &cols, &floats(s, &[2.0, 3.0]), 2).unwrap();
        cols.write(&wild).unwrap();
        let product = Spmm::transposed(&a, &floats(s, &[1.0, 10.0])).unwrap();
        for (_, list) in product.inputs().into_iter().filter(|(_, list)| list.dtype() == DType::I32) {
            let copy =
                Cast::new(&cols.slice(0, 0..1).unwrap().broadcast_to(list.shape()).unwrap(), DType::I32);
            for outcome in [list.write(&wild), s.run_into(&copy, list), list.export().map(drop)] {
                assert!(outcome.unwrap_err().to_string().contains("read-only"));
            }
        }
        assert_eq!(s.run(&product).unwrap().to_vec(), Ok(vec![30.0f32, 2.0]));
    }
}

#[test]
fn a_handle_takes_new_values_with_the_same_analysis_and_no_other_pattern() {
    for s in SESSIONS.iter() {
        let pattern = || Pattern::new(&ints(s, &[0, 1, 3]), &ints(s, &[0, 1, 0]), 2).unwrap();
        let (own, x) = (pattern(), floats(s, &[2.0, 10.0]));
        let ops = |pattern: &Pattern, values: [f32; 3]| {
            let a = Csr::on(pattern, &floats(s, &values)).unwrap();
            (
                Spmm::symmetric(&a, Triangle::Lower, &x).unwrap(),
                TriangularSolve::new(&a, Triangle::Lower, &x).unwrap(),
            )
        };
        let (first, second) = (ops(&own, [1.0; 3]), ops(&own, [2.0, 4.0, 6.0]));
        let (multiply, solve) = (s.prepare(&first.0).unwrap(), s.prepare(&first.1).unwrap());
        assert_eq!(multiply.run(&second.0).unwrap().to_vec(), Ok(vec![64.0f32, 52.0]));
        assert_eq!(solve.run(&second.1).unwrap().to_vec(), Ok(vec![1.0f32, 1.0]));
        let [before, after] = [&first, &second].map(|ops| [ops.0.inputs(), ops.1.inputs()].concat());
        assert!(before.iter().zip(after).all(|((name, old), (_, new))| old.is(new) == (*name != "values")));
        assert!(
            multiply.run(&ops(&pattern(), [1.0; 3]).0).unwrap_err().to_string().contains("was prepared for")
        );

        let singular = solve.run(&ops(&own, [1.0, 0.0, 1.0]).1).unwrap().to_f64();
        assert_eq!(singular, Err(Error::ZeroPivot { op: "sparse_triangular_solve", row: 1 }));
    }
}

#[test]
fn a_pivot_that_cancels_is_found_in_its_own_row() {
    for s in SESSIONS.iter() {
        let matrix = |cols| {
            Csr::new(&ints(s, &[0, 2, 4, 6]), &ints(s, cols), &floats(s, &[1.0, 2.0, 2.0, 4.0, 1.0, 0.0]), 3)
                .unwrap()
        };
        let factors = s.run(&Ilu0::new(&matrix(&[0, 1, 0, 1, 1, 2])).unwrap()).unwrap();
        assert_eq!(factors.to_f64(), Err(Error::ZeroPivot { op: "ilu0", row: 1 }));
        assert_eq!(
            Ilu0::new(&matrix(&[0, 1, 0, 1, 0, 1])).err(),
            Some(Error::ZeroPivot { op: "ilu0", row: 2 })
        );
        assert!(Ilu0::new(&matrix(&[1, 0, 0, 1, 1, 2])).unwrap_err().to_string().contains("coalesce"));
    }
}

#[test]
fn a_chain_with_a_dense_last_row_and_column_is_factored_and_solved() {
    const SIDE: u32 = 70_000;
    let links =
        (0..SIDE - 1).flat_map(|row| [(row + 1, row, -1.0), (row, SIDE - 1, 0.0), (SIDE - 1, row, 0.0)]);
    let matrix = Triplets {
        shape: [SIDE as usize; 2],
        entries: (0..SIDE).map(|row| (row, row, 1.0)).chain(links).collect(),
    };
    for s in SESSIONS.iter() {
        let a = matrix.upload(s.context(), DType::F32).and_then(|a| a.to_csr()?.coalesce()).unwrap();
        let factors = Csr::on(a.pattern(), &s.run(&Ilu0::new(&a).unwrap()).unwrap()).unwrap();
        let ones = floats(s, &[1.0]).broadcast_to([SIDE as usize]).unwrap();
        let x = s.run(&TriangularSolve::new(&factors, Triangle::Lower, &ones).unwrap()).unwrap();
        assert!(x.to_f64().unwrap().into_iter().eq((1..=SIDE).map(f64::from)), "{s:?}");
    }
}

/// Requires the last element of each result of each variant to be within 1e-5 of `want`.
fn assert_last<O: Op>(s: &Session, op: &O, want: &[f64]) {
    for plan in O::plans(&op.problem().unwrap(), s.device()) {
        let (variant, context) = (plan.variant.name(), s.context());
        let results = context.run_all(op, &[], Some(variant)).unwrap();
        for ((name, result), want) in results.iter().zip(want) {
            let got = result.to_f64().unwrap().pop().unwrap();
            assert!((got / want - 1.0).abs() < 1e-5, "{s:?} {} {variant} {name}: {got}, not {want}", O::NAME);
        }
    }
}

const TERM: f32 = 0.7;

fn constant(s: &Session, value: f32, shape: &[usize]) -> Tensor {
    s.run(&Map::new(value).shape(shape)).unwrap()
}

/// A matrix of `TERM`s, whose last row alone has `len` entries, all in column 0.
fn long_row(s: &Session, [rows, cols]: [usize; 2], len: usize) -> Csr {
    let starts = ints(s, &[vec![0; rows], vec![len as i64]].concat());
    Csr::new(&starts, &ints(s, &vec![0; len]), &constant(s, TERM, &[len]), cols).unwrap()
}

#[test]
fn a_long_row_does_not_drift() {
    // The longest rows that a unit and a plane take, and one of many tiles.
    for (s, len) in SESSIONS.iter().flat_map(|s| [1 << 12, 1 << 15, 1 << 22].map(|len| (s, len))) {
        let (single, sum) = (long_row(s, [1, 1], len), f64::from(TERM) * len as f64);
        for shape in [&[1][..], &[1, 4]] {
            assert_last(s, &Spmm::new(&single, &constant(s, 1.0, shape)), &[sum]);
        }
        assert_last(s, &Diagonal::new(&single), &[sum]);
        let solve = |a: &Csr, b| TriangularSolve::new(a, Triangle::Lower, &floats(s, b)).unwrap();
        assert_last(s, &solve(&single, &[1.0]), &[1.0 / sum]);
        assert_last(s, &solve(&long_row(s, [2, 2], len), &[-1.0, 0.0]).unit_diagonal(true), &[sum]);
    }
}

#[test]
fn a_deep_sampled_product_and_the_gradients_do_not_drift() {
    const LEN: usize = 1 << 20;
    let (term, sum) = (f64::from(TERM), f64::from(TERM) * LEN as f64);
    for s in SESSIONS.iter() {
        let (one, terms, ones) =
            (long_row(s, [1, 1], 1), constant(s, TERM, &[1, LEN]), constant(s, 1.0, &[1, LEN]));
        assert_last(s, &Sddmm::new(one.pattern(), &terms, &ones.transpose(0, 1).unwrap()).unwrap(), &[sum]);
        assert_last(s, &Spmm::new(&one, &terms).backward(&ones).unwrap(), &[sum, term]);
        let x = floats(s, &[1.0]);
        assert_last(s, &Spmm::new(&long_row(s, [1, 1], LEN), &x).backward(&x).unwrap(), &[1.0, sum]);
    }
}

#[test]
fn a_pivot_with_many_updates_does_not_drift() {
    const LAST: u32 = 100_000;
    let arrow = (0..LAST).flat_map(|at| [(at, at, 1.0), (at, LAST, -1.0), (LAST, at, TERM.into())]);
    let matrix =
        Triplets { shape: [LAST as usize + 1; 2], entries: arrow.chain([(LAST, LAST, 0.0)]).collect() };
    for s in SESSIONS.iter() {
        let a = matrix.upload(s.context(), DType::F32).and_then(|a| a.to_csr()?.coalesce()).unwrap();
        assert_last(s, &Ilu0::new(&a).unwrap(), &[f64::from(TERM) * f64::from(LAST)]);
    }
}
