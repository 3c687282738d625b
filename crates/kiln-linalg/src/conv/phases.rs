//! The transposed convolution, as convolutions with a stride of 1.
//!
//! The results that have one place within the stride, a *phase*, all take the same taps. So each phase is a convolution of
//! `x` with those taps, mirrored, and no product is of a zero that the stride would put between the pixels.

use kiln_array::{Cast, Expr, Flip, Map};
use kiln_launch::{Launch, Result, Tensor, tensor_map::Slide};
use kiln_tile::expr::Formula;

use super::{
    Conv,
    geometry::{Geometry, in_groups, reach},
};

/// Every `step`th index of one dimension, `count` times from `first` on.
#[derive(Clone, Copy)]
struct Every<I = usize> {
    first: I,
    step: usize,
    count: usize,
}

/// One phase along one dimension.
#[derive(Clone, Copy)]
struct Phase {
    results: Every,
    /// In the mirrored weight.
    taps: Every,
    /// What the windows cover. It may start or end outside `x`.
    pixels: Every<isize>,
    dilation: usize,
}

/// The phases of a result of `len`. Those that have no tap are left out.
fn phases(slide: Slide, len: usize) -> Vec<Phase> {
    let Slide { taps, stride, padding, dilation } = slide;
    let common = num_integer::gcd(stride, dilation);
    let (step, apart) = (stride / common, dilation / common);
    let phase = |first_tap: usize| {
        // The result that the first pixel's last such tap meets.
        let met = (reach(&slide) - first_tap * dilation) as isize - padding as isize;
        let (first, count) = (met.rem_euclid(stride as isize) as usize, (taps - first_tap).div_ceil(step));
        let results = Every {
            first,
            step: stride,
            count: len.checked_sub(first).filter(|&left| left > 0)?.div_ceil(stride),
        };
        let pixels = Every {
            first: -met.div_euclid(stride as isize),
            step: 1,
            count: results.count + (count - 1) * apart,
        };
        Some(Phase { results, taps: Every { first: first_tap, step, count }, pixels, dilation: apart })
    };
    (0..taps.min(step)).filter_map(phase).collect()
}

/// The view of `tensor` with these indices of the dimensions from `first_dim` on.
fn picked(tensor: &Tensor, first_dim: usize, indices: [Every; 3]) -> Result<Tensor> {
    let layout = tensor.layout();
    let (mut shape, mut strides, mut offset) =
        (layout.shape().to_vec(), layout.strides().to_vec(), layout.offset());
    for (dim, Every { first, step, count }) in (first_dim..).zip(indices) {
        offset += first * strides[dim];
        (shape[dim], strides[dim]) = (count, strides[dim] * step);
    }
    tensor.as_strided(shape, strides, offset)
}

impl Geometry {
    /// `out` and the tensors of `then` are volumes.
    pub(super) fn launch_phases(&self, launch: &mut Launch, then: &Expr, out: &Tensor) -> Result<()> {
        let phases = [0, 1, 2].map(|dim| phases(self.slides[dim], self.size[dim]));
        let (padded, margins) = self.padded_for(launch, &phases)?;
        let [each, channels] = [3, 4].map(|dim| self.weight.shape()[dim]);
        let swapped = launch.temporary(
            &[&self.weight.shape()[..3], &[channels / self.groups, self.groups * each]].concat(),
            self.weight.dtype(),
        )?;
        Cast::store(
            launch,
            &in_groups(&self.weight, self.groups)?.transpose(3, 5)?,
            &in_groups(&swapped, self.groups)?,
        )?;
        let mirrored = launch.run(&Flip::new(&swapped, 0..3), &[])?;
        let has_gaps = (0..3).any(|dim| phases[dim].len() < self.slides[dim].stride.min(self.size[dim]));
        // Results with no tap are written first, over all the others, so an epilogue that reads the output needs a copy.
        let is_read = has_gaps && Formula::new([then]).tensors().iter().any(|tensor| tensor.is(out));
        let before = if is_read { launch.run(&Cast::new(out, out.dtype()), &[])? } else { out.clone() };
        let then = &then
            .rebuild(&Expr::product(), &|tensor| Ok(if tensor.is(out) { &before } else { tensor }.clone()))?;
        if has_gaps {
            launch.run(&Map::like(then.rebuild(&0.0.into(), &|tensor| Ok(tensor.clone()))?, out), &[out])?;
        }
        let [deep, down, across] = &phases;
        let all = deep.iter().flat_map(|&deep| {
            down.iter().flat_map(move |&down| across.iter().map(move |&across| [deep, down, across]))
        });
        for phase in all {
            let pixels = [0, 1, 2].map(|dim| {
                let Every { first, step, count } = phase[dim].pixels;
                Every { first: margins[dim].saturating_add_signed(first), step, count }
            });
            let (x, weight) = (picked(&padded, 1, pixels)?, picked(&mirrored, 0, phase.map(|own| own.taps))?);
            let slides = phase.map(|own| Slide {
                taps: own.taps.count,
                stride: 1,
                padding: 0,
                dilation: own.dilation,
            });
            let own = |tensor: &Tensor| picked(tensor, 1, phase.map(|own| own.results));
            let conv = Conv::of_views(&x, &weight, &slides, self.groups)?
                .then(then.rebuild(&Expr::product(), &own)?);
            launch.run(&conv, &[&own(out)?])?;
        }
        Ok(())
    }

    /// `x` with dense channels and as many zeros around it as the phases read, and the number before it in each dimension.
    fn padded_for(&self, launch: &mut Launch, phases: &[Vec<Phase>; 3]) -> Result<(Tensor, [usize; 3])> {
        let (mut shape, mut margins) = (self.x.shape().to_vec(), [0; 3]);
        for (dim, phases) in phases.iter().enumerate() {
            margins[dim] = phases.iter().map(|phase| -phase.pixels.first).fold(0, isize::max) as usize;
            let end = phases
                .iter()
                .map(|phase| phase.pixels.first + phase.pixels.count as isize)
                .fold(0, isize::max);
            shape[1 + dim] = margins[dim] + shape[1 + dim].max(end as usize);
        }
        if shape == self.x.shape() {
            return Ok((Cast::dense(launch, &self.x, self.x.dtype())?, margins));
        }
        let padded = launch.run(&Map::new(0).shape(shape).dtype(self.x.dtype()), &[])?;
        let inner =
            [0, 1, 2].map(|dim| Every { first: margins[dim], step: 1, count: self.x.shape()[1 + dim] });
        Cast::store(launch, &self.x, &picked(&padded, 1, inner)?)?;
        Ok((padded, margins))
    }
}
