//! The test problems of a product.

use kiln_launch::{Args, Case, Check, DType, Draw, Fill, Listed, Op, Result};

use super::Spmm;
use crate::cases::{Rows, matrix};

impl Listed for Spmm {
    fn from_args(args: &mut Args) -> Result<Self> {
        let (a, x) = (matrix(args)?, args.tensor("x")?);
        let (transpose, triangle) =
            (args.optional_attr("transpose")?.unwrap_or(false), args.optional_attr("symmetric")?);
        Check(Self::NAME).argument(!transpose || triangle.is_none(), || {
            "give `transpose` or `symmetric`, not both".into()
        })?;
        match triangle {
            Some(triangle) => Self::symmetric(&a, triangle, &x),
            None if transpose => Self::transposed(&a, &x),
            None => Ok(Self::new(&a, &x)),
        }
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let (skewed, square) = (Rows::skewed(300), Rows::scattered([7; 200], 200));
        let (rows, small) = (skewed.0.len(), Rows(vec![vec![2, 0, 2], vec![], vec![1]]));
        let mut cases = vec![
            case(dtype, &square, 200, &[], &[200]),
            case(dtype, &skewed, 300, &[], &[300]),
            case(dtype, &skewed, 300, &[2], &[300, 33]),
            case(dtype, &skewed, 300, &[], &[rows]).attr("transpose", true),
            case(dtype, &square, 200, &[2, 1], &[3, 200, 1]).attr("symmetric", "lower"),
            case(dtype, &Rows::scattered([0; 3], 4), 4, &[], &[4]),
            case(dtype, &Rows::scattered([0; 3], 0), 0, &[], &[0, 2]),
            case(dtype, &Rows(Vec::new()), 4, &[], &[0]).attr("transpose", true),
        ];
        // Long rows of signed terms would cancel to their rounding errors.
        let whole = cases[1..4].iter_mut().flat_map(|case| &mut case.inputs[..2]);
        whole.for_each(|input| input.fill = Fill::Below(4));
        let mut special = case(dtype, &small, 3, &[], &[3]);
        special.inputs[1].fill = Fill::Values(vec![1.0, f64::NAN, f64::INFINITY]);
        cases.push(special);
        if dtype == DType::F32 {
            // Added one by one, these would drift.
            let mut long = case(dtype, &Rows::scattered([2, 150_000, 2], 9), 9, &[], &[9]);
            (long.inputs[0].fill, long.inputs[1].fill) =
                (Fill::Values(vec![0.1; 150_004]), Fill::Values(vec![1.0; 9]));
            cases.extend([long, case(dtype, &square, 200, &[], &[200, 64]).attr("symmetric", "upper")]);
            cases.push(case(DType::F64, &Rows::scattered([50; 60], 300), 300, &[], &[300, 5]));
        }
        cases
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let (form, rows) = (draw.size(0..=3), draw.size(1..=120));
        let cols = if form == 3 { rows } else { draw.size(1..=120) };
        let (pattern, len) = (Rows::arbitrary(rows, cols, draw), if form == 2 { rows } else { cols });
        let batch = vec![2; draw.size(0..=1)];
        let x = if draw.flag() {
            vec![len]
        } else {
            [draw.broadcastable(&batch), vec![len, draw.width()]].concat()
        };
        let case = case(dtype, &pattern, cols, &batch, &x);
        match form {
            2 => case.attr("transpose", true),
            3 => case.attr("symmetric", draw.pick(&["lower", "upper"])),
            _ => case,
        }
    }
}

pub(super) fn case(dtype: DType, rows: &Rows, cols: usize, batch: &[usize], x: &[usize]) -> Case {
    let case = Case::new().random("values", dtype, [batch, &[rows.entries()]].concat()).random("x", dtype, x);
    rows.add_to(case, if cols.is_multiple_of(2) { DType::I32 } else { DType::I64 }).attr("cols", cols)
}
