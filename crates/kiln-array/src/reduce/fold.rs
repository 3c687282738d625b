//! Planning a reduction: which [kernel](super::kernels) runs depends on the way that the memory does.
//!
//! Where the results are too few to fill the device, or a sum would grow too long to stay accurate, the reduced
//! elements are split into shares. Their results go to a temporary, which is reduced in turn.

use std::cmp::Reverse;

use kiln_launch::{DType, Launch, Result, Tensor, launch};
use kiln_tile::{
    expr::{Expr, Formula},
    spread::Spread,
    team::Team,
};

use super::{
    kernels::{SizesLaunch, columns_kernel, rows_kernel},
    statistic::{Scalars, Stage, Statistic},
};

/// The most values that are added one after another.
const RUN: usize = 128;

/// The fewest in a share.
const LEAST: usize = 16;

/// The vectors of results that a core takes at once, so that it reads long stretches.
const CORE_BLOCK: usize = 32;

/// A length, with its stride in each tensor and last in the output.
#[derive(Clone)]
struct Dim {
    len: usize,
    strides: Vec<usize>,
}

/// What is computed from the `count` values of each result.
#[derive(Clone, Copy)]
pub(super) struct Goal {
    pub statistic: Statistic,
    pub arithmetic: DType,
    pub count: usize,
    /// What a variance is divided by.
    pub divisor: f64,
}

/// Queues `out = goal(formula)`. Its tensors broadcast to `shape`, which is not empty, and `out` has length one
/// in the dimensions that are reduced.
pub(super) fn fold(
    launch: &mut Launch,
    goal: Goal,
    formula: &Formula,
    shape: &[usize],
    out: &Tensor,
) -> Result<()> {
    stage(launch, goal, formula, shape, out, true)
}

/// [`fold`] of the values themselves if it `reads_values`, and else of an earlier stage's partials.
fn stage(
    launch: &mut Launch,
    goal: Goal,
    formula: &Formula,
    shape: &[usize],
    out: &Tensor,
    reads_values: bool,
) -> Result<()> {
    let Goal { statistic, arithmetic, .. } = goal;
    let tensors = formula
        .tensors()
        .iter()
        .chain([out])
        .map(|tensor| tensor.broadcast_to(shape))
        .collect::<Result<Vec<_>>>()?;
    let (inputs, last) = (&tensors[..tensors.len() - 1], tensors.len() - 1);
    let lead = (0..last).max_by_key(|&at| (tensors[at].layout().span().len(), Reverse(at))).unwrap_or(0);
    let [mut kept, reduced] =
        [true, false].map(|kept| dims(&tensors, lead, |dim| (out.shape()[dim] == shape[dim]) == kept));
    let ([outputs, count], [column, row]) = (
        [&kept, &reduced].map(|dims| dims.iter().map(|dim| dim.len).product::<usize>()),
        [&kept, &reduced].map(|dims| dims[dims.len() - 1].clone()),
    );
    let nearness = |dim: &Dim| (dim.len.min(LEAST), Reverse(dim.strides[lead].wrapping_sub(1)));
    let along_rows = nearness(&row) > nearness(&column);

    let device = launch.device().clone();
    let (lanes, elem) = (device.lanes(), device.storage_type(arithmetic)?);
    let mut plans = Team::plans(outputs, row.len, &device);
    // Not every device has plane operations on 64 bits.
    plans.retain(|plan| plan.variant != Team::Plane || arithmetic.size() == 4);
    let team = plans[0].variant;
    let members = team.members(&device);
    let (piece, block) = (RUN * members * lanes, if team == Team::Core { CORE_BLOCK } else { 1 });
    let (items, tasks, least) = match along_rows {
        true => (
            count / row.len * row.len.div_ceil(piece),
            outputs * members,
            (LEAST * members * lanes).div_ceil(row.len),
        ),
        false => (count, outputs / column.len * column.len.div_ceil(block * lanes), LEAST),
    };
    let each = items.div_ceil(Spread::enough(&device).div_ceil(tasks)).max(least).min(RUN);
    let shares = items.div_ceil(each);

    let lengths: Vec<_> = kept.iter().map(|dim| dim.len).collect();
    let target = view(out, &kept, last)?;
    let partial = (shares > 1)
        .then(|| launch.temporary(&[&[statistic.partials() * shares], &lengths[..]].concat(), arithmetic))
        .transpose()?;
    let this = Stage { statistic, reads_values, writes_results: partial.is_none() };
    let scalars = Scalars::argument(goal.count, goal.divisor, arithmetic);
    let first_target = partial.as_ref().unwrap_or(&target);
    let innermost = if along_rows { None } else { kept.pop() };
    let order: Vec<_> = kept.into_iter().chain(reduced).chain(innermost).collect();
    let fused = |launch: &Launch| {
        let views = inputs.iter().enumerate().map(|(at, input)| launch.any_rows(&view(input, &order, at)?));
        Ok::<_, kiln_launch::Error>(formula.fused(views.collect::<Result<_>>()?, arithmetic))
    };
    // SAFETY: the inputs list the same rows, the target has an element for each result and share, and the
    // kernels stay inside both.
    unsafe {
        if along_rows {
            let plans = Team::plans(
                outputs * shares,
                if team == Team::Core { count / shares } else { row.len },
                &device,
            );
            launch.replan(plans.iter().find(|plan| plan.variant == team).unwrap_or(&plans[0]))?;
            let target =
                launch.any_rows(&first_target.reshape([first_target.shape(), &[1]].concat())?)?.scalar();
            let sizes = SizesLaunch::new(outputs, count / row.len, row.len, shares, each);
            launch!(
                launch,
                rows_kernel::launch_unchecked,
                lanes,
                fused(launch)?,
                target,
                sizes,
                scalars,
                piece,
                this,
                team,
                elem
            );
        } else {
            let spread = Spread::tasks(launch, tasks * shares, outputs * count, lanes)?;
            let sizes = SizesLaunch::new(outputs / column.len, count, column.len, shares, each);
            launch!(
                launch,
                columns_kernel::launch_unchecked,
                lanes,
                fused(launch)?,
                launch.any_rows(first_target)?,
                sizes,
                scalars,
                block,
                this,
                spread,
                elem
            );
        }
    }
    partial.map_or(Ok(()), |partial| {
        let target = target.reshape([&[1], target.shape()].concat())?;
        let part = |at: usize| partial.slice(0, at * shares..(at + 1) * shares).map(Expr::from);
        let parts = (0..statistic.partials()).map(part).collect::<Result<Vec<_>>>()?;
        stage(launch, goal, &Formula::new(&parts), &[&[shares], &lengths[..]].concat(), &target, false)
    })
}

/// The `chosen` dimensions in the order of the memory of tensor number `lead`, merged wherever all tensors allow.
/// There is at least one.
fn dims(tensors: &[Tensor], lead: usize, chosen: impl Fn(usize) -> bool) -> Vec<Dim> {
    let shape = tensors[0].shape();
    let dim = |dim: usize| Dim {
        len: shape[dim],
        strides: tensors.iter().map(|tensor| tensor.layout().strides()[dim]).collect(),
    };
    let mut dims: Vec<_> = (0..shape.len()).filter(|&dim| shape[dim] > 1 && chosen(dim)).map(dim).collect();
    dims.sort_by_key(|dim| Reverse(dim.strides[lead].wrapping_sub(1)));
    dims.dedup_by(|inner, outer| {
        let goes_on = inner.strides.iter().zip(&outer.strides).all(|(&step, &leap)| leap == step * inner.len);
        if goes_on {
            *outer = Dim { len: outer.len * inner.len, strides: inner.strides.clone() };
        }
        goes_on
    });
    if dims.is_empty() { vec![Dim { len: 1, strides: vec![0; tensors.len()] }] } else { dims }
}

/// `tensor`, which is number `at`, with these dimensions.
fn view(tensor: &Tensor, dims: &[Dim], at: usize) -> Result<Tensor> {
    let (shape, strides): (Vec<_>, Vec<_>) = dims.iter().map(|dim| (dim.len, dim.strides[at])).unzip();
    tensor.as_strided(shape, strides, tensor.layout().offset())
}
