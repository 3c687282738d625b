//! A convolution's checked sizes, and its tensors in the order that kernels see them.

use kiln_array::Pad;
use kiln_launch::{Check, Launch, MAX_NARROW, Op, Output, Result, Tensor, tensor_map::Slide};
use kiln_tile::window::{Window, places};

use super::Conv;
use crate::gemm::check_then;

/// The most places within a stride that a transposed convolution has taps for. Each takes a few launches.
const MAX_PHASES: usize = 4096;

/// A checked [`Conv`]. A line or an image is a volume whose first lengths are 1.
pub(super) struct Geometry {
    pub slides: [Slide; 3],
    /// [batch, depth, height, width, channels].
    pub x: Tensor,
    /// [taps.., channels of a group, outputs]; or if it is transposed [taps.., outputs of a group, channels].
    pub weight: Tensor,
    /// The lengths of the result.
    pub size: [usize; 3],
    /// The zeros after `x` beyond the padding, in each dimension. See [`evened`](Self::evened).
    pub trailing: [usize; 3],
    pub groups: usize,
    pub is_transposed: bool,
    pub output: Output,
}

/// A convolution of images that is not transposed.
pub(super) struct Planar {
    pub window: Window,
    /// [batch, height, width, channels].
    pub image: Tensor,
    /// [tap down, tap across, channels of a group, outputs].
    pub weight: Tensor,
    /// The height and width of the result.
    pub size: [usize; 2],
    pub groups: usize,
}

/// The distance from a window's first tap to its last.
pub(super) fn reach(slide: &Slide) -> usize {
    slide.taps.saturating_sub(1).saturating_mul(slide.dilation)
}

/// `tensor`, with lengths of 1 from `dim` on that bring it to five dimensions.
fn widened(tensor: Tensor, dim: isize) -> Result<Tensor> {
    (tensor.rank()..5).try_fold(tensor, |tensor, _| tensor.unsqueeze(dim))
}

impl Conv {
    fn has_batch(&self) -> bool {
        self.x.rank() == self.weight.rank()
    }

    /// The view of a tensor like `x` or the result as [batch, depth, height, width, channels].
    pub(super) fn volume(&self, tensor: &Tensor) -> Result<Tensor> {
        let tensor = if self.has_batch() { tensor.clone() } else { tensor.unsqueeze(0)? };
        let order: Vec<_> = [0].into_iter().chain(2..tensor.rank()).chain([1]).collect();
        widened(if self.channels_last { tensor } else { tensor.permute(order)? }, 1)
    }

    /// The view of a tensor like `weight` with the three dimensions of taps first, and its own first last.
    pub(super) fn taps_first(weight: &Tensor) -> Result<Tensor> {
        widened(weight.clone(), 2)?.permute([2, 3, 4, 1, 0])
    }

    /// The convolution of `x` with `weight`, which are in the kernels' order, and have as many dimensions as `slides`.
    pub(super) fn of_views(x: &Tensor, weight: &Tensor, slides: &[Slide], groups: usize) -> Result<Self> {
        let order: Vec<_> = [slides.len() + 1, slides.len()].into_iter().chain(0..slides.len()).collect();
        let each = |field: fn(&Slide) -> usize| slides.iter().map(field).collect::<Vec<_>>();
        let conv = Self::new(x, &weight.permute(order)?).groups(groups).channels_last();
        Ok(conv
            .stride(each(|own| own.stride))
            .padding(each(|own| own.padding))
            .dilation(each(|own| own.dilation)))
    }

    pub(super) fn geometry(&self) -> Result<Geometry> {
        let (check, &Self { ref x, groups, is_transposed, .. }) = (Check(Self::NAME), self);
        check.float("x", x)?;
        check.float("weight", &self.weight)?;
        check.shape((3..=5).contains(&self.weight.rank()) && (self.has_batch() || x.rank() + 1 == self.weight.rank()), || {
            format!(
                "`x` has shape {:?} and `weight` {:?}, but both must have 3, 4 or 5 dimensions, or `x` one fewer",
                x.shape(),
                self.weight.shape()
            )
        })?;
        let (volume, weight, spatial) =
            (self.volume(x)?, Self::taps_first(&self.weight)?, self.weight.rank() - 2);
        let (channels, [each, all]) = (volume.shape()[4], [3, 4].map(|dim| weight.shape()[dim]));
        let whole = each.saturating_mul(groups);
        let (taken, outputs) = if is_transposed { (all, whole) } else { (whole, all) };
        check.shape(groups > 0 && taken > 0 && taken == channels && all.is_multiple_of(groups), || match is_transposed {
            true => format!("`x` has {channels} channels, but `weight` takes {all} in {groups} groups"),
            false => format!("`x` has {channels} channels, but `weight` takes {each} for each of {groups} groups, and gives {outputs}"),
        })?;
        let mut numbers = [[1; 3], [0; 3], [1; 3], [0; 3]];
        let names = ["stride", "padding", "dilation", "output_padding"];
        for ((given, numbers), name) in self.options.iter().zip(&mut numbers).zip(names) {
            check.argument([0, spatial].contains(&given.len()), || {
                format!("`{name}` is {given:?}, but must have {spatial} numbers")
            })?;
            numbers[3 - given.len()..].copy_from_slice(given);
        }
        let ([stride, mut padding, dilation, extra], mut trailing) = (numbers, [0; 3]);
        if self.keeps_lengths {
            check.argument(!is_transposed && (stride, padding) == ([1; 3], [0; 3]), || {
                "`same` padding takes no stride and no other padding, and is not transposed".into()
            })?;
            let reaches =
                [0, 1, 2].map(|at| weight.shape()[at].saturating_sub(1).saturating_mul(dilation[at]));
            (padding, trailing) = (reaches.map(|reach| reach / 2), reaches.map(|reach| reach % 2));
        }
        check.argument(is_transposed || extra == [0; 3], || {
            "only a transposed convolution has an `output_padding`".into()
        })?;
        let slides = [0, 1, 2].map(|at| Slide {
            taps: weight.shape()[at],
            stride: stride[at],
            padding: padding[at],
            dilation: dilation[at],
        });
        let mut size = [0; 3];
        for (at, slide) in slides.iter().enumerate() {
            let len = volume.shape()[1 + at];
            check.shape(len > 0, || format!("the images of shape {:?} are empty", x.shape()))?;
            size[at] = if is_transposed {
                transposed_len(check, slide, len, extra[at])?
            } else {
                places(check, slide, len + trailing[at])?
            };
        }
        if is_transposed {
            let phases =
                slides.iter().fold(1usize, |all, slide| all.saturating_mul(slide.taps.min(slide.stride)));
            check.limit(phases, MAX_PHASES, || format!("a stride with {phases} places"))?;
        }
        let mut shape = [&volume.shape()[..1], &size[3 - spatial..]].concat();
        shape.insert(if self.channels_last { 1 + spatial } else { 1 }, outputs);
        shape.drain(..usize::from(!self.has_batch()));
        if let Some(bias) = &self.bias {
            check.float("bias", bias)?;
            check.has_shape("bias", bias, &[outputs])?;
        }
        self.then.iter().try_for_each(|(_, then)| check_then(check, then, &shape, x.dtype()))?;
        Ok(Geometry {
            slides,
            x: volume,
            weight,
            size,
            trailing,
            groups,
            is_transposed,
            output: Output::new(shape, x.dtype())?,
        })
    }
}

/// The length that a transposed convolution makes of `len`, with an output padding of `extra`.
fn transposed_len(check: Check, slide: &Slide, len: usize, extra: usize) -> Result<usize> {
    let Slide { stride, padding, dilation, .. } = *slide;
    let whole =
        (len - 1).saturating_mul(stride).saturating_add(reach(slide)).saturating_add(extra).saturating_add(1);
    check.limit(whole, MAX_NARROW, || "the length of the result".into())?;
    places(check, &Slide { padding: 0, ..*slide }, whole)?;
    check.argument(extra < stride.max(dilation), || {
        format!("an `output_padding` of {extra} is not below the stride {stride} or the dilation {dilation}")
    })?;
    check.shape(padding < whole.div_ceil(2), || {
        format!("a padding of {padding} leaves nothing of a length of {whole}")
    })?;
    Ok(whole - 2 * padding)
}

impl Geometry {
    /// The same with any trailing zeros in a copy of `x`, since kernels pad both sides alike.
    pub fn evened(self, launch: &mut Launch) -> Result<Self> {
        if self.trailing == [0; 3] {
            return Ok(self);
        }
        let widths: Vec<_> = self.trailing.into_iter().chain([0]).map(|after| [0, after]).collect();
        Ok(Self { x: launch.run(&Pad::new(&self.x, widths), &[])?, trailing: [0; 3], ..self })
    }

    pub fn flops(&self) -> usize {
        let places = if self.is_transposed { self.x.numel() } else { self.output.numel() };
        self.weight.shape()[..4].iter().fold(2 * places, |flops, &len| flops.saturating_mul(len))
    }

    pub fn is_depthwise(&self) -> bool {
        self.weight.shape()[3..] == [1, self.groups]
    }

    /// Whether its depth matters.
    pub fn is_volume(&self) -> bool {
        (self.x.shape()[1], self.size[0], self.slides[0].taps, self.slides[0].padding) != (1, 1, 1, 0)
    }

    /// Itself, if it is no volume.
    pub fn planar(&self) -> Result<Planar> {
        Ok(self.of_planes(self.x.select(1, 0)?, self.weight.select(0, 0)?))
    }

    /// What it does across the height and the width, to other tensors.
    pub fn of_planes(&self, image: Tensor, weight: Tensor) -> Planar {
        let ([_, down, across], [_, height, width]) = (self.slides, self.size);
        Planar { window: Window([down, across]), image, weight, size: [height, width], groups: self.groups }
    }

    /// Visits every run of products: the row-major position of a value that the windows slide over, those of its weights and of
    /// the values that those link it to, and their number. The first is in `x`, or if it is transposed in the result.
    pub fn terms(&self, mut visit: impl FnMut(usize, usize, usize, usize)) {
        let (own, [each, all]) =
            ([1, 2, 3].map(|dim| self.x.shape()[dim]), [3, 4].map(|dim| self.weight.shape()[dim]));
        // The windows slide over one of the two, and each has its place in the other.
        let (lens, places) = if self.is_transposed { (self.size, own) } else { (own, self.size) };
        let mut pairs: Vec<_> = (0..self.x.shape()[0]).map(|sample| [sample, 0, sample]).collect();
        for ((Slide { taps, stride, padding, dilation }, len), count) in
            self.slides.into_iter().zip(lens).zip(places)
        {
            let inside = |(place, tap): (usize, usize)| {
                Some([
                    (place * stride + tap * dilation).checked_sub(padding).filter(|&pixel| pixel < len)?,
                    tap,
                    place,
                ])
            };
            let steps: Vec<_> = (0..count)
                .flat_map(|place| (0..taps).map(move |tap| (place, tap)))
                .filter_map(inside)
                .collect();
            let further = |[pixel, tap, place]: [usize; 3]| {
                steps
                    .iter()
                    .map(move |own| [pixel * len + own[0], tap * taps + own[1], place * count + own[2]])
            };
            pairs = pairs.into_iter().flat_map(further).collect();
        }
        let run = all / self.groups;
        for [pixel, tap, place] in pairs {
            for channel in 0..self.groups * each {
                let (slid, first) = (pixel * self.groups * each + channel, channel / each * run);
                visit(slid, (tap * each + channel % each) * all + first, place * all + first, run);
            }
        }
    }
}

impl Planar {
    pub fn is_depthwise(&self) -> bool {
        self.weight.shape()[2..] == [1, self.groups]
    }

    /// The view of a tensor whose last dimension runs over all groups, with the group as a first dimension.
    pub fn by_group(&self, tensor: &Tensor) -> Result<Tensor> {
        let split = in_groups(tensor, self.groups)?;
        split.permute(
            [tensor.rank() - 1]
                .into_iter()
                .chain(0..tensor.rank() - 1)
                .chain([tensor.rank()])
                .collect::<Vec<_>>(),
        )
    }
}

/// The view of `tensor` with its last dimension as [group, channel].
pub(super) fn in_groups(tensor: &Tensor, groups: usize) -> Result<Tensor> {
    let (last, shape) = (tensor.rank() - 1, tensor.shape());
    tensor.reshape([&shape[..last], &[groups, shape[last] / groups]].concat())
}

/// `values`, which are in the order of `view` of a row-major tensor of `shape`, in that tensor's own order.
pub(super) fn unview(
    values: &[f64],
    like: &Tensor,
    shape: &[usize],
    view: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Vec<f64>> {
    let mut ordered = vec![0.0; values.len()];
    view(&like.context().empty(shape, like.dtype())?)?
        .layout()
        .positions()
        .zip(values)
        .for_each(|(at, &value)| ordered[at] = value);
    Ok(ordered)
}

/// The sum of the products of the first `len` values of both.
pub(super) fn dot(a: &[f64], b: &[f64], len: usize) -> f64 {
    a[..len].iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `factor` times `values` to the first `len` of `sums`.
pub(super) fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64], len: usize) {
    sums[..len].iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}
