//! The convolution of volumes, as one of images.
//!
//! Each plane of the result is an image whose channels are those of all the planes that its window holds. A depthwise
//! convolution would stop being one, so it takes those planes in turn and adds up.

use std::ops::Range;

use kiln_array::{Cast, Expr, Map};
use kiln_launch::{DType, Launch, Result, Tensor};

use super::{
    Conv,
    geometry::{Geometry, in_groups},
};

/// The view of [batch, depth, ..] as images.
pub(super) fn as_images(volumes: &Tensor) -> Result<Tensor> {
    let shape = volumes.shape();
    volumes.reshape([&[shape[0] * shape[1]], &shape[2..]].concat())
}

impl Geometry {
    /// Queues a copy of what one `tap` of the depth meets for these `planes` of the result. `x` and `to` start with
    /// [batch, depth].
    pub(super) fn copy_tap(
        &self,
        launch: &mut Launch,
        x: &Tensor,
        tap: usize,
        planes: &Range<usize>,
        to: &Tensor,
    ) -> Result<()> {
        let (slide, depth) = (self.slides[0], x.shape()[1]);
        let shift = tap * slide.dilation;
        // The first plane whose tap lies at `index` of the padded depth or later.
        let reaching = |index: usize| {
            index.saturating_sub(shift).div_ceil(slide.stride).clamp(planes.start, planes.end) - planes.start
        };
        let inside = reaching(slide.padding)..reaching(slide.padding + depth);
        for outside in [0..inside.start, inside.end..planes.len()] {
            let zeros = to.slice(1, outside)?;
            launch.run(&Map::like(0, &zeros), &[&zeros])?;
        }
        if inside.is_empty() {
            return Ok(());
        }
        let first =
            x.slice(1, (planes.start + inside.start) * slide.stride + shift - slide.padding..depth)?;
        let (to, mut strides) = (to.slice(1, inside)?, first.layout().strides().to_vec());
        strides[1] *= slide.stride;
        Cast::store(launch, &first.as_strided(to.shape(), strides, first.layout().offset())?, &to)
    }

    /// `out` and the tensors of `then` are volumes.
    pub(super) fn launch_planes(&self, launch: &mut Launch, then: &Expr, out: &Tensor) -> Result<()> {
        let (batch, depth) = (out.shape()[0], self.size[0]);
        let parts: Vec<_> = if as_images(out).is_ok() && then.rebuild(&Expr::product(), &as_images).is_ok() {
            vec![(0..batch, 0..depth)]
        } else if batch <= depth {
            (0..batch).map(|sample| (sample..sample + 1, 0..depth)).collect()
        } else {
            (0..depth).map(|plane| (0..batch, plane..plane + 1)).collect()
        };
        let [taps, down, across, each, outputs] = std::array::from_fn(|dim| self.weight.shape()[dim]);
        let together = if self.is_depthwise() { 1 } else { taps };
        let weight = Cast::dense(launch, &self.weight.permute([1, 2, 0, 3, 4])?, self.weight.dtype())?;
        let weight = weight.reshape([down, across, taps / together, together * each, outputs])?;
        for (samples, planes) in parts {
            let images =
                |volumes: &Tensor| as_images(&volumes.slice(0, samples.clone())?.slice(1, planes.clone())?);
            let (x, out) = (in_groups(&self.x.slice(0, samples.clone())?, self.groups)?, images(out)?);
            launch.scope(|launch| {
                let is_whole = together == taps;
                let lens = [samples.len(), planes.len(), x.shape()[2], x.shape()[3]];
                let copy = launch.temporary(
                    &[&lens[..], &[self.groups, together, each]].concat(),
                    if is_whole { x.dtype() } else { DType::F32 },
                )?;
                let image =
                    as_images(&copy.reshape([&lens[..], &[self.groups * together * each]].concat())?)?;
                let sums = if is_whole { out.clone() } else { launch.temporary(out.shape(), DType::F32)? };
                for round in 0..taps / together {
                    for tap in 0..together {
                        self.copy_tap(
                            launch,
                            &x,
                            round * together + tap,
                            &planes,
                            &copy.select(5, tap as isize)?,
                        )?;
                    }
                    let conv = Conv::of_views(
                        &image,
                        &weight.select(2, round as isize)?,
                        &self.slides[1..],
                        self.groups,
                    )?;
                    let conv = match round {
                        _ if is_whole => conv.then(then.rebuild(&Expr::product(), &images)?),
                        0 => conv,
                        _ => conv.then(Expr::product() + &sums),
                    };
                    launch.run(&conv, &[&sums])?;
                }
                if is_whole {
                    Ok(())
                } else {
                    launch.run(&Map::like(then.rebuild(&(&sums).into(), &images)?, &out), &[&out]).map(drop)
                }
            })?;
        }
        Ok(())
    }
}
