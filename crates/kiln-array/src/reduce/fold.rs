//! The two kernels of every reduction. Which one runs depends on the way that the memory does.
//!
//! - Along rows: a team takes one result, and its lanes run along the reduced elements.
//! - Down columns: a unit takes some vectors of results, and walks the reduced elements.
//!
//! Where the results are too few to fill the device, or a sum would grow too long to stay accurate, the reduced
//! elements are split into shares. Their results go to a temporary, which is reduced in turn.

use std::cmp::Reverse;

use cubecl::prelude::*;
use kiln_launch::{AnyView, DType, DeviceKind, Launch, Result, Tensor, launch};
use kiln_tile::{
    expr::{Expr, Formula, Fused},
    math::{Fold, combine, first_lanes},
    order::{extreme, is_nan, winner},
    spread::{CUBE_UNITS, Spread, share},
    team::{self, Team},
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

/// Queues `out = fold(formula)`. Its tensors broadcast to `shape`, which is not empty, and `out` has length one
/// in the dimensions that are reduced.
pub(super) fn fold(
    launch: &mut Launch,
    fold: Fold,
    formula: &Formula,
    shape: &[usize],
    out: &Tensor,
    arithmetic: DType,
) -> Result<()> {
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
    let members = match (team, device.kind) {
        (Team::Plane, DeviceKind::Gpu(gpu)) => gpu.plane.unwrap_or(1),
        (Team::Cube, _) => CUBE_UNITS,
        _ => 1,
    };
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
        .then(|| launch.temporary(&[&[shares], &lengths[..]].concat(), arithmetic))
        .transpose()?;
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
                piece,
                fold,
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
                block,
                fold,
                spread,
                elem
            );
        }
    }
    partial.map_or(Ok(()), |partial| {
        let target = target.reshape([&[1], target.shape()].concat())?;
        self::fold(launch, fold, &Formula::new([&Expr::from(&partial)]), partial.shape(), &target, arithmetic)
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

/// The inputs are `groups` times `rows` rows of `len` elements. A share has `each` items of a group.
#[derive(CubeType, CubeLaunch)]
struct Sizes {
    groups: usize,
    rows: usize,
    len: usize,
    shares: usize,
    each: usize,
}

#[cube]
fn identity<T: Numeric>(#[comptime] fold: Fold) -> T {
    match fold {
        Fold::Sum => T::from_int(0),
        Fold::Product => T::from_int(1),
        Fold::Max => extreme::<T>(false),
        Fold::Min => extreme::<T>(true),
    }
}

/// [`combine`], where NaN always wins.
#[cube]
fn join<T: Numeric, N: Size>(a: Vector<T, N>, b: Vector<T, N>, #[comptime] fold: Fold) -> Vector<T, N> {
    if comptime!(matches!(fold, Fold::Max | Fold::Min)) {
        winner::<T, N>(a, b, comptime!(fold == Fold::Max))
    } else {
        combine::<T, N>(a, b, fold)
    }
}

/// A group is one result, and an item a `piece` of one of its rows.
#[cube(launch_unchecked, address_type = "dynamic")]
fn rows_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    out: &mut AnyView,
    sizes: &Sizes,
    piece: usize,
    #[comptime] fold: Fold,
    #[comptime] team: Team,
    #[define(T)] _elem: ElemType,
) {
    let (tasks, cols) = (team::rows(sizes.groups * sizes.shares, team), team::columns::<N>(sizes.len, team));
    let (in_row, nothing) = (sizes.len.div_ceil(piece), identity::<T>(fold));
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (group, share) = (task / sizes.shares, task % sizes.shares);
        let mut total = Vector::<T, N>::new(nothing);
        for item in share * sizes.each..min((share + 1) * sizes.each, sizes.rows * in_row) {
            let (starts, first) = (fused.starts(group * sizes.rows + item / in_row), item % in_row * piece);
            let mut part = Vector::<T, N>::new(nothing);
            for col in range_stepped(first + cols.start, min(first + piece, sizes.len), cols.step) {
                let values = fused.value::<T, N>(&starts, col, part);
                part = join::<T, N>(part, first_lanes::<T, N>(values, sizes.len - col, nothing), fold);
            }
            total = join::<T, N>(total, part, fold);
        }
        let mut result = team::reduce::<T, N>(total, fold, team);
        if comptime!(matches!(fold, Fold::Max | Fold::Min)) {
            let nans = select_many(is_nan::<T, N>(total), Vector::new(0x7fc0_0000u32), Vector::new(0u32));
            let nan = team::reduce::<u32, N>(nans, Fold::Max, team);
            result = select(nan == 0, result, T::cast_from(f32::reinterpret(nan)));
        }
        if team::member(team) == 0 {
            out.set::<T>(out.start(share * sizes.groups + group), 0usize, result);
        }
    }
}

/// A group is one row of results, and an item one of its rows.
#[cube(launch_unchecked, address_type = "dynamic")]
fn columns_kernel<T: Numeric, N: Size>(
    fused: &Fused,
    out: &mut AnyView,
    sizes: &Sizes,
    #[comptime] block: usize,
    #[comptime] fold: Fold,
    #[comptime] spread: Spread,
    #[define(T)] _elem: ElemType,
) {
    let (lanes, nothing) = (N::value(), Vector::<T, N>::new(identity::<T>(fold)));
    let blocks = sizes.len.div_ceil(block * lanes);
    let mut totals = Array::<Vector<T, N>>::new(block);
    let tasks = share(sizes.groups * sizes.shares * blocks, spread);
    for task in range_stepped(tasks.start, tasks.end, tasks.step) {
        let (first, share, group) =
            (task % blocks * block * lanes, task / blocks % sizes.shares, task / blocks / sizes.shares);
        let count = min(block.runtime(), (sizes.len - first).div_ceil(lanes));
        for at in 0..count {
            totals[at] = nothing;
        }
        for row in share * sizes.each..min((share + 1) * sizes.each, sizes.rows) {
            let starts = fused.starts(group * sizes.rows + row);
            for at in 0..count {
                totals[at] =
                    join::<T, N>(totals[at], fused.value::<T, N>(&starts, first + at * lanes, nothing), fold);
            }
        }
        let to = out.start(share * sizes.groups + group);
        for at in 0..count {
            out.store::<T, N>(to, first + at * lanes, totals[at]);
        }
    }
}
