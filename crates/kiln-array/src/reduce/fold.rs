//! Planning a reduction: which [kernel](super::kernels) runs depends on the way that the memory does.
//!
//! Where the results are too few to fill the device, or a sum would grow too long to stay accurate, the reduced
//! elements are split into shares. Their results go to a temporary, which is reduced in turn.

use std::cmp::Reverse;

use kiln_launch::{DType, Device, Launch, Result, Tensor, launch, variants};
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

variants! {
    /// The kernels of a reduction's first stage. Later ones take the best guess.
    pub enum Method {
        /// A CPU's core walks along the reduced dimensions.
        RowCores = "row_cores",
        /// A plane does.
        RowPlanes = "row_planes",
        /// A cube does.
        RowCubes = "row_cubes",
        /// Each lane of a vector is a result.
        Columns = "columns",
    }
}

impl Method {
    fn team(self) -> Option<Team> {
        match self {
            Self::RowCores => Some(Team::Core),
            Self::RowPlanes => Some(Team::Plane),
            Self::RowCubes => Some(Team::Cube),
            Self::Columns => None,
        }
    }
}

/// What decides among the methods: the innermost reduced and kept dimensions of the largest input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Directions {
    row_len: usize,
    column_len: usize,
    /// Whether memory runs along the reduced one.
    pub along_rows: bool,
    has_wide_values: bool,
}

impl Directions {
    /// For `formula`, whose tensors broadcast to `shape`. `kept` has length one in the dimensions that are reduced.
    pub fn of(formula: &Formula, shape: &[usize], kept: &[usize], arithmetic: DType) -> Result<Self> {
        let tensors = formula.tensors().iter().map(|tensor| tensor.broadcast_to(shape));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let lead = lead(&tensors);
        let [column, row] = [true, false].map(|is_kept| {
            let innermost = dims(shape, &tensors, lead, |dim| (kept[dim] == shape[dim]) == is_kept).pop();
            innermost.map_or((1, 0), |dim| (dim.len, dim.step(lead)))
        });
        let nearness = |(len, step): (usize, usize)| (len.min(LEAST), Reverse(step));
        let along_rows = nearness(row) > nearness(column);
        Ok(Self { row_len: row.0, column_len: column.0, along_rows, has_wide_values: arithmetic.size() > 4 })
    }

    /// The methods, best guess first. One that has a single element in its vectors is left out.
    pub fn methods(self, device: &Device) -> Vec<Method> {
        let teams = Team::plans(1, self.row_len, device).into_iter().map(|plan| plan.variant);
        // Not every device has plane operations on 64 bits.
        let rows =
            teams.filter(|&team| team != Team::Plane || !self.has_wide_values).map(|team| match team {
                Team::Core => Method::RowCores,
                Team::Plane => Method::RowPlanes,
                Team::Cube => Method::RowCubes,
            });
        match self.along_rows {
            true => rows.chain((self.column_len > 1).then_some(Method::Columns)).collect(),
            false => [Method::Columns].into_iter().chain(rows.filter(|_| self.row_len > 1)).collect(),
        }
    }
}

impl Dim {
    /// Its stride in tensor number `lead`, less one, so that a broadcast counts as the farthest.
    fn step(&self, lead: usize) -> usize {
        self.strides.get(lead).map_or(0, |stride| stride.wrapping_sub(1))
    }
}

/// The number of the input that spans the most memory.
fn lead(inputs: &[Tensor]) -> usize {
    (0..inputs.len()).max_by_key(|&at| (inputs[at].layout().span().len(), Reverse(at))).unwrap_or(0)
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
    method: Method,
) -> Result<()> {
    stage(launch, goal, formula, shape, out, method, true)
}

/// [`fold`] of the values themselves if it `reads_values`, and else of an earlier stage's partials.
fn stage(
    launch: &mut Launch,
    goal: Goal,
    formula: &Formula,
    shape: &[usize],
    out: &Tensor,
    method: Method,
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
    let lead = lead(inputs);
    let [mut kept, reduced] =
        [true, false].map(|kept| dims(shape, &tensors, lead, |dim| (out.shape()[dim] == shape[dim]) == kept));
    let ([outputs, count], [column, row]) = (
        [&kept, &reduced].map(|dims| dims.iter().map(|dim| dim.len).product::<usize>()),
        [&kept, &reduced].map(|dims| dims[dims.len() - 1].clone()),
    );
    let along_rows = method != Method::Columns;

    let device = launch.device().clone();
    let (lanes, elem) = (device.lanes(), device.storage_type(arithmetic)?);
    let team = method.team().unwrap_or_else(|| Team::plans(outputs, row.len, &device)[0].variant);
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
                launch.any_rows_mut_of(&first_target.reshape([first_target.shape(), &[1]].concat())?, 1)?;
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
                launch.any_rows_mut_of(first_target, lanes)?,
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
        let (formula, shape) = (Formula::new(&parts), [&[shares], &lengths[..]].concat());
        let method = Directions::of(&formula, &shape, target.shape(), arithmetic)?.methods(&device)[0];
        stage(launch, goal, &formula, &shape, &target, method, false)
    })
}

/// The `chosen` dimensions in the order of the memory of tensor number `lead`, merged wherever all tensors allow.
/// There is at least one.
fn dims(shape: &[usize], tensors: &[Tensor], lead: usize, chosen: impl Fn(usize) -> bool) -> Vec<Dim> {
    let dim = |dim: usize| Dim {
        len: shape[dim],
        strides: tensors.iter().map(|tensor| tensor.layout().strides()[dim]).collect(),
    };
    let mut dims: Vec<_> = (0..shape.len()).filter(|&dim| shape[dim] > 1 && chosen(dim)).map(dim).collect();
    dims.sort_by_key(|dim| Reverse(dim.step(lead)));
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
