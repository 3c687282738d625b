//! A matrix's diagonal. A unit searches a row.

use cubecl::prelude::*;
use kiln_launch::{
    Args, Case, Check, DType, Draw, Listed, Op, OpLaunch, Output, Result, Steps, Summary, Tensor, View,
    ViewMut, launch,
};
use kiln_tile::{
    spread::{Spread, share},
    sum::Sum,
};

use crate::{
    Csr,
    cases::{Rows, matrix},
    pattern::RUN,
    places::Places,
};

/// The diagonal of one square matrix of floats, with zeros where it has no entry.
#[derive(Clone, Debug)]
pub struct Diagonal {
    a: Csr,
}

impl Diagonal {
    /// The diagonal of `a`.
    pub fn new(a: &Csr) -> Self {
        Self { a: a.clone() }
    }
}

impl Op for Diagonal {
    const NAME: &str = "sparse_diagonal";
    type Problem = Summary;
    type Variant = Steps;

    fn inputs(&self) -> Vec<(&'static str, &Tensor)> {
        self.a.pattern().inputs([("values", self.a.values())])
    }

    fn problem(&self) -> Result<Summary> {
        let side = self.a.side(Check(Self::NAME))?;
        Ok(Summary::new(Output::new(vec![side], self.a.values().dtype())?, side).at_most())
    }

    fn launch(&self, launch: &mut OpLaunch<Self>, _: &Summary, _: &Steps, _: &Tensor) -> Result<()> {
        let outs = &launch.outputs();
        let (pattern, values, out) = (self.a.pattern(), self.a.values(), &outs[0]);
        let spread = Spread::tasks(launch, out.numel(), pattern.entries(), 1)?;
        let elems = [launch.elem(out)?, launch.device().storage_type(out.dtype().arithmetic())?];
        // SAFETY: the pattern is checked and frozen, and has the entries of `values` and the rows of `out`.
        unsafe {
            launch!(
                launch,
                diagonal_kernel::launch_unchecked,
                pattern.places(launch),
                launch.rows(values),
                launch.rows_mut(out)?,
                spread,
                elems
            );
        }
        Ok(())
    }

    fn reference(&self, _: &Summary) -> Result<Vec<f64>> {
        let mut out = vec![0.0; self.a.shape()[0]];
        let entries = self.a.pattern().download()?.into_iter().zip(self.a.values().to_f64()?);
        entries.filter(|([row, col], _)| row == col).for_each(|([row, _], value)| out[row] += value);
        Ok(out)
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn diagonal_kernel<E: Numeric, T: Numeric>(
    places: &Places,
    values: &View<E>,
    out: &mut ViewMut<E>,
    #[comptime] spread: Spread,
    #[define(E, T)] _elems: [ElemType; 2],
) {
    let (rows, from, to) = (share(places.rows(), spread), values.start(0usize), out.start(0usize));
    for row in range_stepped(rows.start, rows.end, rows.step) {
        let (zero, last) = (T::from_int(0), places.start(row + 1));
        let mut runs = Sum::<T, Const<1>>::new(true);
        for start in range_stepped(places.start(row), last, RUN) {
            let mut sum = T::from_int(0);
            for entry in start..min(start + RUN, last) {
                sum += select(places.column(entry) == row, values.get::<T>(from, entry), zero);
            }
            runs.add(Vector::new(sum));
        }
        out.set::<T>(to, row, runs.value().extract(0usize));
    }
}

impl Listed for Diagonal {
    fn from_args(args: &mut Args) -> Result<Self> {
        Ok(Self::new(&matrix(args)?))
    }

    fn cases(dtype: DType) -> Vec<Case> {
        Rows::squares().iter().chain([&Rows::scattered([0; 3], 3)]).map(|rows| rows.dominant(dtype)).collect()
    }

    fn arbitrary(dtype: DType, draw: &mut Draw) -> Case {
        let side = draw.size(1..=40);
        Rows::arbitrary(side, side, draw).dominant(dtype)
    }
}
