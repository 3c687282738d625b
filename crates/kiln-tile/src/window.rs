//! Windows that slide over images, channel by channel: pooling, and depthwise convolution.
//!
//! Images are [batch, height, width, channels], with any strides. A unit takes some vectors of channels of one
//! pixel of the result, and walks the taps that lie inside the image.

use cubecl::prelude::*;
use kiln_launch::{
    Check, DType, Launch, MAX_NARROW, Result, Tensor, View, ViewArg, ViewMut, launch, tensor_map::Slide,
};

use crate::{
    elementwise::{piece, pieces, row_count},
    expr::{Expr, Formula, Fused, FusedLaunch, map},
    math::minus_infinity,
    mean::Mean,
    order::{rank, winner},
    spread::Spread,
    sum::{RUN, Sum},
};

/// How a window slides down and across.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window(pub [Slide; 2]);

/// What is made of a window's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gather {
    /// The greatest, or NaN.
    Max,
    /// The row-major number of the tap that has the first of the greatest values, or the first NaN.
    Choice,
    /// Their sum, each times its tap's weight if there are weights.
    Sum,
    /// Their sum over the number of taps, with no overflow.
    Mean,
}

/// Checks `slide` against a dimension of `len`, and gives the number of its windows.
pub fn places(check: Check, slide: &Slide, len: usize) -> Result<usize> {
    let Slide { taps, stride, padding, dilation } = *slide;
    check.argument(taps.min(stride).min(dilation) > 0, || {
        format!(
            "a window's size, stride and dilation must be above zero, but are {taps}, {stride} and {dilation}"
        )
    })?;
    let (padded, reach) =
        (len.saturating_add(padding.saturating_mul(2)), (taps - 1).saturating_mul(dilation));
    check.limit(padded.max(stride).max(dilation), MAX_NARROW, || {
        "a padded length, stride or dilation".into()
    })?;
    check.shape(reach < padded, || {
        format!("a window that spans {} does not fit a padded length of {padded}", reach.saturating_add(1))
    })?;
    Ok((padded - reach - 1) / stride + 1)
}

impl Window {
    /// Each tap as (down, across), in row-major order.
    pub fn taps(&self) -> impl Iterator<Item = [usize; 2]> + use<> {
        let [down, across] = self.0.map(|slide| slide.taps);
        (0..down * across).map(move |tap| [tap / across, tap % across])
    }

    /// The pixel of an image of `size` that a tap of the window at `place` lies on, if it is inside.
    pub fn source(&self, place: [usize; 2], tap: [usize; 2], size: [usize; 2]) -> Option<[usize; 2]> {
        let side = |at: usize| {
            let Slide { stride, padding, dilation, .. } = self.0[at];
            (place[at] * stride + tap[at] * dilation).checked_sub(padding).filter(|&pixel| pixel < size[at])
        };
        Some([side(0)?, side(1)?])
    }

    /// A temporary of `dtype` with room for `image` and its padding, all `fill`, and the view of it that the
    /// image would take.
    fn canvas(&self, launch: &mut Launch, image: &Tensor, dtype: DType, fill: f64) -> Result<[Tensor; 2]> {
        let (mut shape, [down, across]) = (image.shape().to_vec(), self.0.map(|slide| slide.padding));
        let inner = [down..down + shape[1], across..across + shape[2]];
        (shape[1], shape[2]) = (shape[1] + 2 * down, shape[2] + 2 * across);
        let canvas = launch.temporary(&shape, dtype)?;
        map(launch, &Formula::new([&fill.into()]), &[&canvas], DType::F32)?;
        let [rows, cols] = inner;
        Ok([canvas.clone(), canvas.slice(1, rows)?.slice(2, cols)?])
    }

    /// A dense copy of `image` as `dtype`, padded with `fill`.
    pub fn padded(&self, launch: &mut Launch, image: &Tensor, dtype: DType, fill: f64) -> Result<Tensor> {
        let [canvas, inner] = self.canvas(launch, image, dtype, fill)?;
        if image.numel() > 0 {
            let plan = Spread::plan(image.numel(), launch.device().lanes(), launch.device());
            launch.replan(&plan)?;
            crate::elementwise::copy(launch, plan.variant, image, &inner)?;
        }
        Ok(canvas)
    }

    /// The view of a padded image as [batch, down, across, tap down, tap across, channel], for a result of `size`.
    pub fn unfold(&self, padded: &Tensor, size: [usize; 2]) -> Result<Tensor> {
        let (layout, [down, across]) = (padded.layout(), self.0);
        let ([batch, channels], steps) = ([0, 3].map(|dim| layout.shape()[dim]), layout.strides());
        let strides = [
            steps[0],
            steps[1] * down.stride,
            steps[2] * across.stride,
            steps[1] * down.dilation,
            steps[2] * across.dilation,
            steps[3],
        ];
        padded.as_strided(
            [batch, size[0], size[1], down.taps, across.taps, channels],
            strides,
            layout.offset(),
        )
    }

    /// The pixels of a padded image that one tap meets, as an image of `size`.
    pub fn tap(&self, padded: &Tensor, size: [usize; 2], [down, across]: [usize; 2]) -> Result<Tensor> {
        let one = self.unfold(padded, size)?.slice(3, down..down + 1)?.slice(4, across..across + 1)?;
        one.reshape([padded.shape()[0], size[0], size[1], padded.shape()[3]])
    }

    /// Queues `out = then(gather(windows of image))`. `weight` is [tap down, tap across, channel], and the
    /// tensors of `then` broadcast to `out`.
    pub fn gather(
        &self,
        launch: &mut Launch,
        gather: Gather,
        [image, out]: [&Tensor; 2],
        weight: Option<&Tensor>,
        then: &Expr,
    ) -> Result<()> {
        let spread = self.plan(launch, out)?;
        let [down, across] = self.sides(image, out);
        let then: FusedLaunch =
            Formula::new([then]).epilogue(out.shape(), |tensor| launch.any_rows(&tensor))?;
        // SAFETY: the kernel reads only pixels inside `image`, `weight` has a row for each tap, and the other
        // views have the shape of `out`.
        unsafe {
            launch!(
                launch,
                window_kernel::launch_unchecked,
                launch.lanes(),
                pixels(launch, image)?,
                weight.map(|weight| launch.rows(weight)).into(),
                then,
                launch.rows_mut(out)?,
                down,
                across,
                row_count(out),
                gather,
                spread,
                [launch.elem(image)?, launch.elem(weight.unwrap_or(image))?, launch.elem(out)?],
            );
        }
        Ok(())
    }

    /// Queues the reverse, for a window with no dilation: each pixel of `out` gets the sum of `grad` over the
    /// windows that hold it, divided by the number of taps. With `choices` from [`Gather::Choice`], it gets the plain
    /// sum over those that chose it.
    pub fn scatter(
        &self,
        launch: &mut Launch,
        [grad, out]: [&Tensor; 2],
        choices: Option<&Tensor>,
    ) -> Result<()> {
        let (spread, [down, across]) = (self.plan(launch, out)?, self.sides(grad, out));
        let choices = choices.map(|choices| launch.rows(choices));
        // SAFETY: the kernel reads only pixels inside `grad`, whose shape `choices` has.
        unsafe {
            launch!(
                launch,
                scatter_kernel::launch_unchecked,
                launch.lanes(),
                pixels(launch, grad)?,
                choices.into(),
                launch.rows_mut(out)?,
                down,
                across,
                row_count(out),
                spread,
                launch.elem(out)?
            );
        }
        Ok(())
    }

    fn plan(&self, launch: &mut Launch, out: &Tensor) -> Result<Spread> {
        let lanes = launch.device().lanes().min(out.shape()[3].next_power_of_two());
        let work = out.numel().saturating_mul(self.0[0].taps).saturating_mul(self.0[1].taps);
        Spread::tasks(launch, out.numel().div_ceil(lanes), work, lanes)
    }

    fn sides(&self, read: &Tensor, out: &Tensor) -> [SideLaunch; 2] {
        [1, 2].map(|dim| {
            let slide = self.0[dim - 1];
            SideLaunch::new(
                Slide { padding: 0, ..slide },
                slide.padding,
                read.shape()[dim],
                out.shape()[dim],
                read.layout().strides()[dim],
            )
        })
    }
}

/// The first pixel of each image, from which a kernel steps to the others.
fn pixels(launch: &Launch, image: &Tensor) -> Result<ViewArg> {
    let (shape, strides) = (image.shape(), image.layout().strides());
    let first = image.as_strided([shape[0], shape[3]], [strides[0], strides[3]], image.layout().offset())?;
    Ok(launch.rows(&first).also_shifted_by(strides[1]).also_shifted_by(strides[2]))
}

/// A [`Slide`] over one dimension. `len` and `pitch` are of what is read, and `places` of what is written.
#[derive(CubeType, CubeLaunch)]
struct Side {
    /// It is a constant, so that loops over taps unroll and nothing divides by a stride.
    #[cube(comptime)]
    unpadded: Slide,
    padding: usize,
    len: usize,
    places: usize,
    pitch: usize,
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn window_kernel<E: Numeric, W: Numeric, O: Numeric, N: Size>(
    image: &View<E>,
    weight: &ComptimeOption<View<W>>,
    then: &Fused,
    out: &mut ViewMut<O>,
    down: &Side,
    across: &Side,
    rows: usize,
    #[comptime] gather: Gather,
    #[comptime] spread: Spread,
    #[define(E, W, O)] _elems: [ElemType; 3],
) {
    let taps = comptime!(down.unpadded.taps * across.unpadded.taps);
    let items = pieces::<N>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, spread);
        let line = piece.row / across.places;
        let (top, left) = (line % down.places * down.stride(), piece.row % across.places * across.stride());
        let (first, starts, to) =
            (image.start(line / down.places), then.starts(piece.row), out.start(piece.row));
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let mut all = Vector::<f32, N>::new(if comptime!(gather == Gather::Max) {
                minus_infinity()
            } else {
                0.0f32.runtime()
            });
            let mut best = Vector::<i32, N>::min_value();
            let mut sum = Sum::<f32, N>::new(comptime!(taps > RUN));
            let mut mean = Mean::<N>::new(taps, spread);
            for i in 0..down.taps() {
                // In the padding before the image, these wrap around.
                let y = top + i * down.dilation() - down.padding;
                for j in 0..across.taps() {
                    let x = left + j * across.dilation() - across.padding;
                    if y < down.len && x < across.len {
                        let mut values = image.load::<N>(first + y * down.pitch + x * across.pitch, col);
                        #[comptime]
                        if let ComptimeOption::Some(weight) = weight {
                            values *= weight.load::<N>(weight.start(i * across.taps() + j), col);
                        }
                        if comptime!(gather == Gather::Choice) {
                            let ranks = rank::<f32, i32, N>(values);
                            all = select_many(
                                ranks.greater_than(&best),
                                Vector::new(f32::cast_from(i * across.taps() + j)),
                                all,
                            );
                            best = max(best, ranks);
                        } else if comptime!(gather == Gather::Max) {
                            all = winner::<f32, N>(all, values, true);
                        } else if comptime!(gather == Gather::Mean) {
                            mean.add(values);
                        } else {
                            sum.add(values);
                        }
                    }
                }
            }
            if comptime!(gather == Gather::Sum) {
                all = sum.value();
            } else if comptime!(gather == Gather::Mean) {
                all = mean.value();
            }
            out.store::<f32, N>(to, col, then.value::<f32, N>(&starts, col, all));
        }
    }
}

#[cube]
impl Side {
    fn taps(&self) -> usize {
        comptime!(self.unpadded.taps).runtime()
    }

    fn stride(&self) -> usize {
        comptime!(self.unpadded.stride).runtime()
    }

    fn dilation(&self) -> usize {
        comptime!(self.unpadded.dilation).runtime()
    }

    /// The first window that holds pixel `at` of the padded image, and the end of those that do.
    fn holders(&self, at: usize) -> (usize, usize) {
        (
            (max(at + 1, self.taps()) - self.taps()).div_ceil(self.stride()),
            min(at / self.stride() + 1, self.len),
        )
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn scatter_kernel<E: Numeric, N: Size>(
    grad: &View<E>,
    choices: &ComptimeOption<View<f32>>,
    out: &mut ViewMut<E>,
    down: &Side,
    across: &Side,
    rows: usize,
    #[comptime] spread: Spread,
    #[define(E)] _elem: ElemType,
) {
    let taps = comptime!(down.unpadded.taps * across.unpadded.taps);
    let items = pieces::<N>(rows, out.len, spread);
    for item in range_stepped(items.start, items.end, items.step) {
        let piece = piece::<N>(item, out.len, spread);
        let line = piece.row / across.places;
        let (image, y, x) = (
            line / down.places,
            line % down.places + down.padding,
            piece.row % across.places + across.padding,
        );
        let (top, bottom) = down.holders(y);
        let (left, right) = across.holders(x);
        let (first, to) = (grad.start(image), out.start(piece.row));
        for col in range_stepped(piece.start, piece.end, N::value()) {
            let mut sum = Sum::<f32, N>::new(comptime!(taps > RUN));
            let mut mean = Mean::<N>::new(taps, spread);
            for i in top..bottom {
                for j in left..right {
                    let mut values = grad.load::<N>(first + i * down.pitch + j * across.pitch, col);
                    #[comptime]
                    if let ComptimeOption::Some(choices) = choices {
                        let tap =
                            f32::cast_from((y - i * down.stride()) * across.taps() + x - j * across.stride());
                        let chosen =
                            choices.load::<N>(choices.start((image * down.len + i) * across.len + j), col);
                        values = select_many(chosen.equal(&Vector::new(tap)), values, Vector::new(0.0f32));
                    }
                    sum.add(values);
                    mean.add(values);
                }
            }
            #[comptime]
            match choices {
                ComptimeOption::Some(_choices) => out.store::<f32, N>(to, col, sum.value()),
                ComptimeOption::None => out.store::<f32, N>(to, col, mean.value()),
            }
        }
    }
}
