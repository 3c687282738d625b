//! Bisection in a sorted list. Each value is the work of one unit.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Draw, Fill, Listed, MAX_NARROW, Op, OpLaunch, Output, Result, Steps, Summary,
    Tensor, View, ViewMut, launch,
};
use kiln_tile::{
    elementwise::{merge_rows, piece, pieces, row_count},
    order,
    spread::Spread,
};

use crate::{Map, other_types};

/// For each of `values`, how many elements of the list `sorted` are less, as i32.
///
/// The two have one type. `sorted` must rise as [`Sort`](crate::Sort) leaves it, with NaN last. That is not
/// checked: otherwise each result is just some number from 0 to its length.
#[derive(Clone, Debug)]
pub struct SearchSorted {
    sorted: Tensor,
    values: Tensor,
    right: bool,
}

impl SearchSorted {
    /// The first place in `sorted` where each of `values` would fit.
    pub fn new(sorted: &Tensor, values: &Tensor) -> Self {
        Self { sorted: sorted.clone(), values: values.clone(), right: false }
    }

    /// Whether it gives the last such place, and so counts equal elements too.
    pub fn right(self, right: bool) -> Self {
        Self { right, ..self }
    }
}

impl Op for SearchSorted {
    const NAME: &str = "searchsorted";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        vec![("sorted", &self.sorted), ("values", &self.values)]
    }

    fn problem(&self) -> Result<Summary> {
        let check = Check(Self::NAME);
        let [len] = check.dims("sorted", &self.sorted, ["length"])?;
        check.limit(len, MAX_NARROW, || format!("a list of {len}"))?;
        check.dtype("values", &self.values, &[self.sorted.dtype()])?;
        let output = Output { dtype: DType::I32, ..Output::like(&self.values) };
        Ok(Summary::new(output, self.values.numel() * len.max(2).ilog2() as usize))
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        if self.sorted.numel() == 0 {
            return launch.run(&Map::like(0, &outs[0]), &[&outs[0]]).map(drop);
        }
        let [values, out] = merge_rows([&self.values, &outs[0]], 0)?;
        let spread = Spread::tasks(launch, out.numel(), 8 * out.numel(), 1)?;
        let [numbers, ranks] = order::elems(values.dtype(), launch.device())?;
        // SAFETY: `values` and `out` have one shape, and a bisection stays inside `sorted` whatever that holds.
        unsafe {
            launch!(
                launch,
                search_kernel::launch_unchecked,
                launch.rows(&self.sorted),
                launch.rows(&values),
                launch.rows_mut(&out)?,
                row_count(&out),
                self.right,
                spread,
                [launch.elem(&values)?, numbers, ranks]
            );
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let sorted = self.sorted.to_f64()?;
        let count = |value: f64| {
            let order =
                |other: &f64| other.partial_cmp(&value).unwrap_or(other.is_nan().cmp(&value.is_nan()));
            sorted.iter().map(order).filter(|order| order.is_lt() || self.right && order.is_eq()).count()
                as f64
        };
        Ok(self.values.to_f64()?.into_iter().map(count).collect())
    }
}

#[cube]
fn rank_at<E: Numeric, T: Numeric, K: Int>(list: &View<E>, row: usize, col: usize) -> K {
    order::rank::<T, K, Const<1>>(Vector::new(list.get::<T>(row, col))).extract(0usize)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn search_kernel<E: Numeric, T: Numeric, K: Int>(
    sorted: &View<E>,
    values: &View<E>,
    out: &mut ViewMut<i32>,
    rows: usize,
    #[comptime] right: bool,
    #[comptime] spread: Spread,
    #[define(E, T, K)] _elems: [ElemType; 3],
) {
    let (items, list) = (pieces::<Const<1>>(rows, out.len, spread), sorted.start(0usize));
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<Const<1>>(item, out.len, spread);
        let (from, to) = (values.start(piece.row), out.start(piece.row));
        for col in piece.start..piece.end {
            let wanted = rank_at::<E, T, K>(values, from, col);
            let mut low = 0usize;
            let mut high = sorted.len;
            while low < high {
                let middle = (low + high) / 2;
                let found = rank_at::<E, T, K>(sorted, list, middle);
                let is_before = if comptime!(right) { found <= wanted } else { found < wanted };
                low = select(is_before, middle + 1, low);
                high = select(is_before, high, middle);
            }
            out.set::<i32>(to, col, low as i32);
        }
    }
}

impl Listed for SearchSorted {
    fn from_args(args: &mut Args) -> Result<Self> {
        let right = args.optional_attr("right")?.unwrap_or(false);
        Ok(Self::new(&args.tensor("sorted")?, &args.tensor("values")?).right(right))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        let specials = [f64::NEG_INFINITY, -1.0, -0.0, 0.0, f64::INFINITY, f64::NAN];
        let special =
            Case::new().values("sorted", dtype, [6], &specials).values("values", dtype, [6], &specials);
        let fixed = [
            case(dtype, 1, &[9]),
            case(dtype, 0, &[3]),
            case(dtype, 200, &[3, 2500]),
            special.attr("right", true),
        ];
        fixed.into_iter().chain(other_types(dtype).map(|dtype| case(dtype, 99, &[]))).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        case(dtype, draw.width(), &draw.shape(0..=3)).attr("right", draw.flag())
    }
}

/// A list that holds each number three times.
fn case(dtype: DType, len: usize, shape: &[usize]) -> Case {
    let sorted: Vec<_> = (0..len).map(|at| (1 + at / 3) as f64).collect();
    Case::new().values("sorted", dtype, [len], &sorted).filled(
        "values",
        dtype,
        shape,
        Fill::Below(len / 3 + 3),
    )
}
