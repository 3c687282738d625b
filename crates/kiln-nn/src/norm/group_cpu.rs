//! Group normalization on a CPU. A core takes a whole group, so all passes but the first find it in the cache.
//!
//! A row is one channel of one sample, or a piece of one, and a group is `each` rows that follow each other.

use cubecl::prelude::*;
use kiln_launch::{AnyView, Check, Launch, Result, Tensor, View, ViewMut, launch};
use kiln_tile::{
    math::{Fold, first_lanes, fold_lanes},
    spread::{Spread, share},
    sum::Sum,
};

use super::{GroupNorm, kernels::Moments};

/// The longest row, and the most rows in a group. Larger groups fit no cache.
const LONGEST: usize = 1 << 16;
const MOST_ROWS: usize = 1 << 10;

/// How a channel is cut into rows. It has several if its first dimension lies apart, as a batch norm's does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Pieces {
    pub count: usize,
    pub len: usize,
}

impl Pieces {
    /// Those of `x`, if that suits these kernels.
    pub fn of(norm: &GroupNorm) -> Option<Self> {
        let (shape, pixels) = (norm.x.shape(), norm.x.shape()[2..].iter().product::<usize>());
        let counts = [1].into_iter().chain(shape.get(2).copied()).filter(|_| norm.x.numel() > 0);
        counts.map(|count| Self { count, len: pixels / count }).find(|pieces| {
            pieces.rows(&norm.x).is_ok()
                && pieces.len <= LONGEST
                && shape[1] / norm.groups * pieces.count <= MOST_ROWS
        })
    }

    /// `tensor`, which is like `x`, as [batch, channel, piece, pixel]. Its pixels must be neighbours.
    pub fn rows(self, tensor: &Tensor) -> Result<Tensor> {
        let rows = tensor.reshape([tensor.shape()[0], tensor.shape()[1], self.count, self.len])?;
        Check("group_norm")
            .shape(rows.layout().strides()[3] == 1, || "the pixels of a channel lie apart".into())?;
        Ok(rows)
    }
}

fn plan(launch: &mut Launch, norm: &GroupNorm, x: &Tensor) -> Result<GroupsLaunch> {
    let ([batch, channels, pieces], lanes) = ([0, 1, 2].map(|dim| x.shape()[dim]), launch.device().lanes());
    Spread::tasks(launch, batch * norm.groups, norm.x.numel(), lanes)?;
    let weight = norm.weight.as_ref().map(|weight| launch.any_rows(weight)).transpose()?;
    let (weight, each) = (weight.map(|weight| weight.scalar()).into(), channels / norm.groups * pieces);
    Ok(GroupsLaunch::new(batch * norm.groups, each, channels, pieces, norm.eps, weight))
}

/// `statistics` is [2, groups of all samples]. It gets their means and variances.
pub(super) fn forward(
    launch: &mut Launch,
    norm: &GroupNorm,
    [x, out]: [&Tensor; 2],
    statistics: Option<&Tensor>,
) -> Result<()> {
    let groups = plan(launch, norm, x)?;
    let bias = norm.bias.as_ref().map(|bias| launch.any_rows(bias)).transpose()?;
    // SAFETY: both views have a row for each channel of each sample, and `weight` and `bias` a value for each channel.
    unsafe {
        launch!(
            launch,
            forward_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(x),
            bias.map(|bias| bias.scalar()).into(),
            launch.rows_mut(out)?,
            statistics.map(|own| launch.rows_mut(own).map(|own| own.scalar())).transpose()?.into(),
            groups,
            launch.elem(x)?
        );
    }
    Ok(())
}

/// `totals` is [2, rows]. It gets each row's sum of `grad` times the normalized `x`, and of `grad`.
pub(super) fn backward(
    launch: &mut Launch,
    norm: &GroupNorm,
    [x, grad, out]: [&Tensor; 3],
    totals: &Tensor,
) -> Result<()> {
    let groups = plan(launch, norm, x)?;
    // SAFETY: as in `forward`, and `totals` has two values for each row.
    unsafe {
        launch!(
            launch,
            backward_kernel::launch_unchecked,
            launch.lanes(),
            launch.rows(x),
            launch.rows(grad),
            launch.rows_mut(out)?,
            launch.rows_mut(totals)?.scalar(),
            groups,
            norm.has_lone_channels(),
            launch.elem(x)?
        );
    }
    Ok(())
}

#[derive(CubeType, CubeLaunch)]
struct Groups {
    count: usize,
    each: usize,
    channels: usize,
    pieces: usize,
    eps: f32,
    weight: ComptimeOption<AnyView>,
}

#[cube]
impl Groups {
    /// The value of `values` for the channel of `row`.
    fn of_channel(&self, values: &ComptimeOption<AnyView>, row: usize, otherwise: f32) -> f32 {
        let mut value = otherwise;
        #[comptime]
        if let ComptimeOption::Some(values) = values {
            value = values.get::<f32>(values.start(0usize), row / self.pieces % self.channels);
        }
        value
    }

    fn weight_of(&self, row: usize) -> f32 {
        self.of_channel(&self.weight, row, 1.0f32)
    }

    /// The means of the distances from `center` in the group that starts at row `first`, and of their squares.
    fn means<E: Numeric, N: Size>(
        &self,
        x: &View<E>,
        first: usize,
        moments: &Moments,
        center: f32,
    ) -> (f32, f32) {
        let mut sums = Sum::<f32, N>::new(true);
        let mut squares = Sum::<f32, N>::new(true);
        for row in first..first + self.each {
            let from = x.start(row);
            for col in range_stepped(0, x.len, N::value()) {
                let distances = moments.distances::<N>(x.load::<N>(from, col), center);
                let values = first_lanes::<f32, N>(distances, x.len - col, 0.0f32);
                sums.add(values);
                squares.add_product(values, values);
            }
        }
        let len = f32::cast_from(self.each * x.len);
        (total::<N>(&sums) / len, total::<N>(&squares) / len)
    }

    fn moments<E: Numeric, N: Size>(&self, x: &View<E>, first: usize) -> Moments {
        let mut moments = Moments::new();
        let mut again = true;
        while again {
            // Distances from the first value, so that the mean of equal values is exact.
            let origin = moments.in_unit(x.load::<N>(x.start(first), 0usize).extract(0usize));
            let (offset, _square) = self.means::<E, N>(x, first, &moments, origin);
            let (rest, square) = self.means::<E, N>(x, first, &moments, origin + offset);
            again = moments.update(origin + offset, rest, square, self.eps);
        }
        moments
    }
}

#[cube]
fn total<N: Size>(sum: &Sum<f32, N>) -> f32 {
    fold_lanes::<f32, N>(sum.value(), Fold::Sum)
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn forward_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    bias: &ComptimeOption<AnyView>,
    out: &mut ViewMut<E>,
    statistics: &mut ComptimeOption<ViewMut<f32>>,
    groups: &Groups,
    #[define(E)] _elem: ElemType,
) {
    let own = share(groups.count, Spread::Cores);
    for group in own.start..own.end {
        let first = group * groups.each;
        let moments = groups.moments::<E, N>(x, first);
        #[comptime]
        if let ComptimeOption::Some(statistics) = statistics {
            let ((mean, variance), means, variances) =
                (moments.statistics(), statistics.start(0usize), statistics.start(1usize));
            statistics.set::<f32>(means, group, mean);
            statistics.set::<f32>(variances, group, variance);
        }
        for row in first..first + groups.each {
            let (from, to) = (x.start(row), out.start(row));
            let (weight, shift) =
                (Vector::new(groups.weight_of(row)), Vector::new(groups.of_channel(bias, row, 0.0f32)));
            for col in range_stepped(0, x.len, N::value()) {
                out.store::<f32, N>(
                    to,
                    col,
                    fma(moments.normalize::<N>(x.load::<N>(from, col)), weight, shift),
                );
            }
        }
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn backward_kernel<E: Numeric, N: Size>(
    x: &View<E>,
    grad: &View<E>,
    out: &mut ViewMut<E>,
    totals: &mut ViewMut<f32>,
    groups: &Groups,
    #[comptime] centres: bool,
    #[define(E)] _elem: ElemType,
) {
    let (own, len) = (share(groups.count, Spread::Cores), f32::cast_from(groups.each * x.len));
    let (products_at, sums_at) = (totals.start(0usize), totals.start(1usize));
    for group in own.start..own.end {
        let first = group * groups.each;
        let moments = groups.moments::<E, N>(x, first);
        let mut centre = 0.0f32;
        if centres {
            let (mean, _) = groups.means::<E, N>(grad, first, &Moments::new(), 0.0f32);
            centre = select(mean.abs() <= f32::max_value(), mean, 0.0f32);
        }
        let mut all_products = Sum::<f32, Const<1>>::new(true);
        let mut all_sums = Sum::<f32, Const<1>>::new(true);
        for row in first..first + groups.each {
            let (from, given) = (x.start(row), grad.start(row));
            let mut products = Sum::<f32, N>::new(true);
            let mut sums = Sum::<f32, N>::new(true);
            for col in range_stepped(0, x.len, N::value()) {
                let grads = grad.load::<N>(given, col);
                let centred = first_lanes::<f32, N>(grads - Vector::new(centre), x.len - col, 0.0f32);
                products.add_product(
                    if centres { centred } else { grads },
                    moments.normalize::<N>(x.load::<N>(from, col)),
                );
                sums.add(grads);
            }
            let (product, sum) = (total::<N>(&products), total::<N>(&sums));
            totals.set::<f32>(products_at, row, product);
            totals.set::<f32>(sums_at, row, sum);
            let weight = Vector::new(groups.weight_of(row));
            all_products.add_product(Vector::new(product), weight);
            all_sums.add_product(Vector::new(sum), weight);
        }
        let (slope, mean) = (total::<Const<1>>(&all_products) / len, total::<Const<1>>(&all_sums) / len);
        for row in first..first + groups.each {
            let (from, given, to) = (x.start(row), grad.start(row), out.start(row));
            let weight = Vector::new(groups.weight_of(row));
            for col in range_stepped(0, x.len, N::value()) {
                let normalized = moments.normalize::<N>(x.load::<N>(from, col));
                let rest =
                    grad.load::<N>(given, col) * weight - Vector::new(mean) - normalized * Vector::new(slope);
                out.store::<f32, N>(to, col, rest * Vector::new(moments.slope()));
            }
        }
    }
}
