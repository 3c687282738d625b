//! One dimension's pass. The tensors are matrices whose columns run along it, and a task is some vectors of one row of the
//! result, which all have the same window.

use cubecl::prelude::*;
use kiln_array::{Expr, Map, SearchSorted};
use kiln_launch::{DType, DeviceKind, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    axis::as_lines,
    cpu::{Cache, prefetch},
    math::minus_infinity,
    order::{rank, winner},
    spread::{Spread, in_bounds, share},
    sum::{RUN, Sum},
};

use super::table::Table;

/// The elements of a row that a core takes at once.
const CORE_BLOCK: usize = 1024;

/// The bytes that a core asks for ahead of each read. Reads take turns among a window's rows, which a processor does not foresee.
const AHEAD: usize = 2048;

/// The lines in a vector, where they do not lie side by side. More would share too few sets of the cache.
const SCATTERED_LANES: usize = 8;

/// What is made of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pass {
    /// Its weighted sum.
    Sum,
    Max,
    /// The pixel that has the first of its greatest values, or its first NaN.
    Choice,
    /// The reverse of `Sum`, or with choices that of `Max`.
    Back,
}

impl Table {
    /// Queues `pass` along `dim` of `x`.
    pub fn apply(
        &self,
        launch: &mut Launch,
        pass: Pass,
        dim: usize,
        [x, out]: [&Tensor; 2],
        choices: Option<&Tensor>,
    ) -> Result<()> {
        let (len, places) = (x.shape()[dim], out.shape()[dim]);
        let (mut ranges, mut terms) = (self.windows.clone(), self.weights.shape()[1]);
        if pass == Pass::Back {
            // The windows that hold a pixel are those that end after it, up to the first that starts after it.
            let pixels = launch.run(&Map::new(Expr::position()).shape([places]).dtype(DType::I32), &[])?;
            (ranges, terms) =
                (launch.temporary(&[2, places], DType::I32)?, (terms + 2) * len.div_ceil(places));
            for side in 0..2 {
                launch.run(
                    &SearchSorted::new(&self.windows.select(0, 1 - side)?, &pixels).right(true),
                    &[&ranges.select(0, side)?],
                )?;
            }
        }
        let views = as_lines(&[x, out].into_iter().chain(choices).cloned().collect::<Vec<_>>(), dim)?;
        let (cols, widest) = (views[0].shape()[views[0].rank() - 1], launch.device().lanes());
        let is_dense = views[0].layout().strides().last() == Some(&1);
        let (lanes, block) = match launch.device().kind {
            DeviceKind::Cpu(_) if is_dense && cols > SCATTERED_LANES => (widest, CORE_BLOCK),
            DeviceKind::Cpu(_) if cols > 1 => (SCATTERED_LANES, SCATTERED_LANES),
            DeviceKind::Gpu(_) if is_dense => (widest, widest),
            _ => (1, 1),
        };
        let matrices = out.numel() / (places * cols);
        let spread = Spread::tasks(
            launch,
            matrices * places * cols.div_ceil(block),
            out.numel().max(x.numel()),
            lanes,
        )?;
        // SAFETY: all have the same matrices and columns, and the ranges lie among the rows of `x`.
        unsafe {
            launch!(
                launch,
                pass_kernel::launch_unchecked,
                lanes,
                launch.matrices(&views[0]),
                launch.rows(&ranges).scalar(),
                launch.rows(&self.windows).scalar(),
                launch.matrices(&self.weights).scalar(),
                views.get(2).map(|choices| launch.matrices(choices)).into(),
                launch.matrices_mut(&views[1])?,
                matrices,
                block,
                Walk { pass, is_long: terms > RUN, along_rows: is_dense, spread },
                [launch.elem(x)?, launch.elem(out)?],
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Walk {
    pass: Pass,
    is_long: bool,
    /// Whether a GPU's neighbouring units take neighbouring columns, or else rows.
    along_rows: bool,
    spread: Spread,
}

/// `ranges` has the rows of `x` that each row of the result takes.
#[cube(launch_unchecked, address_type = "dynamic")]
fn pass_kernel<E: Numeric, O: Numeric, N: Size>(
    x: &View<E>,
    ranges: &View<i32>,
    windows: &View<i32>,
    weights: &View<f32>,
    choices: &ComptimeOption<View<f32>>,
    out: &mut ViewMut<O>,
    matrices: usize,
    block: usize,
    #[comptime] walk: Walk,
    #[define(E, O)] _elems: [ElemType; 2],
) {
    let (places, blocks, pass) = (ranges.len, x.len.div_ceil(block), comptime!(walk.pass));
    let lanes = N::value();
    // A core takes runs of rows, so that it divides once for each.
    let run = comptime!(if walk.spread == Spread::Cores { 64usize } else { 1 });
    let (runs, table) = (places.div_ceil(run), weights.start(0usize));
    let (firsts, ends, origins) = (ranges.start(0usize), ranges.start(1usize), windows.start(0usize));
    let tasks = share(matrices * blocks * runs, comptime!(walk.spread));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (matrix, own) = (in_bounds(task / (blocks * runs), matrices), task % (blocks * runs));
        let (top, left) = if comptime!(walk.along_rows) {
            (own / blocks * run, own % blocks * block)
        } else {
            (own % runs * run, own / runs * block)
        };
        let (from, to) = (x.start(matrix), out.start(matrix));
        for place in top..min(top + run, places) {
            let at = in_bounds(place, places);
            let (first, end) = (ranges.get::<i32>(firsts, at) as usize, ranges.get::<i32>(ends, at) as usize);
            for col in range_stepped(left, min(left + block, x.len), N::value()) {
                let mut sum = Sum::<f32, N>::new(comptime!(walk.is_long));
                let (mut found, mut best) =
                    (Vector::<f32, N>::new(minus_infinity()), Vector::<i32, N>::min_value());
                for row in first..end {
                    if comptime!(walk.along_rows) {
                        let (at, size) = (from + row * x.pitch + col, E::size());
                        prefetch::<E>(x.buffer(), at * size + AHEAD, comptime!(lanes * size), Cache::Near);
                    }
                    let values = x.load::<N>(from + row * x.pitch, col);
                    if comptime!(pass == Pass::Sum) {
                        let weight = weights
                            .get::<f32>(table + at * weights.pitch, in_bounds(row - first, weights.len));
                        sum.add_product(values, Vector::new(weight));
                    } else if comptime!(pass == Pass::Max) {
                        found = winner::<f32, N>(found, values, true);
                    } else if comptime!(pass == Pass::Choice) {
                        let ranks = rank::<f32, i32, N>(values);
                        found =
                            select_many(ranks.greater_than(&best), Vector::new(f32::cast_from(row)), found);
                        best = max(best, ranks);
                    } else {
                        #[comptime]
                        match choices {
                            ComptimeOption::Some(choices) => {
                                let chosen =
                                    choices.load::<N>(choices.start(matrix) + row * choices.pitch, col);
                                sum.add(select_many(
                                    chosen.equal(&Vector::new(f32::cast_from(at))),
                                    values,
                                    Vector::new(0.0f32),
                                ));
                            }
                            ComptimeOption::None => {
                                let result = in_bounds(row, windows.len);
                                let tap =
                                    in_bounds(at - windows.get::<i32>(origins, result) as usize, weights.len);
                                sum.add_product(
                                    values,
                                    Vector::new(weights.get::<f32>(table + result * weights.pitch, tap)),
                                );
                            }
                        }
                    }
                }
                let result =
                    if comptime!(matches!(pass, Pass::Max | Pass::Choice)) { found } else { sum.value() };
                out.store::<f32, N>(to + at * out.pitch, col, result);
            }
        }
    }
}
