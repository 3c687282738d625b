//! Max pooling with indices, by which frameworks take its gradient.

use kiln::{
    DType, Result,
    ops::{Binary, Expr, Pad, Pooling, ScatterAdd},
};
use kiln_launch::{Check, MAX_NARROW};

use super::Graph;
use crate::node::{Placement, PoolWindow, Slice, Value};

/// The most taps of a window whose indices are found. Each is a few steps of a chain.
const MAX_TAPS: usize = 64;

impl Graph {
    /// The max pool of `x`, which is [batch, channels, height, width], and the row-major place of each result in its
    /// image, as i32. Among equal values, or among NaN, that is the first. It takes up to 64 taps.
    pub fn max_pool_with_indices(&mut self, x: Value, window: PoolWindow) -> Result<[Value; 2]> {
        let greatest = self.call(&[x], Placement::Like(0), move |x| Ok(window.op(Pooling::Max, &x[0])))?;
        let (check, PoolWindow { size, stride, padding, .. }) = (Check("max_pool_with_indices"), window);
        let [image, places] = [x, greatest].map(|value| [2, 3].map(|dim| self.shape(value)[dim]));
        check.limit(size[0] * size[1], MAX_TAPS, || format!("a window of {size:?}"))?;
        check.limit(image[0] * image[1], MAX_NARROW, || format!("an image of {image:?}"))?;

        // The padding's place is past all others, so it is never the first.
        let nowhere = self.scalar(i64::from(i32::MAX), DType::I32)?;
        let mut sources = [x, self.generate(Expr::position(), &[1, 1, image[0], image[1]], DType::I32)?];
        let reach = |side: usize| (places[side] - 1) * stride[side] + size[side];
        let widths =
            [0, 1].map(|side| [padding[side], reach(side).saturating_sub(padding[side] + image[side])]);
        if widths != [[0; 2]; 2] {
            for (source, border) in sources.iter_mut().zip([0.0, i32::MAX.into()]) {
                *source = self.call(&[*source], Placement::Like(0), move |x| {
                    Ok(Pad::new(&x[0], widths).value(border))
                })?;
            }
        }
        let mut first = nowhere;
        for tap in (0..size[0] * size[1]).map(|at| [at / size[1], at % size[1]]) {
            let [value, place] = sources.map(|source| {
                let along = |side: usize| Slice { start: tap[side], len: places[side], step: stride[side] };
                let whole = |dim: usize| (0..self.shape(source)[dim]).into();
                self.slice(source, &[whole(0), whole(1), along(0), along(1)])
            });
            let value = value?;
            let (is_equal, is_nan) =
                (self.binary(Binary::Eq, value, greatest)?, self.binary(Binary::Ne, value, value)?);
            let is_greatest = self.binary(Binary::BitwiseOr, is_equal, is_nan)?;
            let candidate = self.select(is_greatest, place?, nowhere)?;
            first = self.binary(Binary::Minimum, first, candidate)?;
        }
        Ok([greatest, first])
    }

    /// The gradient of its `x`, which has `shape`, given the `indices` and the `grad` of its result.
    pub fn max_pool_backward(&mut self, shape: [usize; 4], indices: Value, grad: Value) -> Result<Value> {
        let ([batch, channels, height, width], dtype) = (shape, self.dtype(grad));
        let zeros = self.full(&[batch, height.saturating_mul(width), channels], 0, dtype)?;
        let [indices, grad] = [indices, grad].map(|value| {
            let images = self.permute(value, &[0, 2, 3, 1])?;
            self.reshape(images, &[batch, self.shape(images)[1] * self.shape(images)[2], channels])
        });
        let sums = self.call(&[zeros, indices?, grad?], Placement::Update, |x| {
            Ok(ScatterAdd::new(&x[0], 1, &x[1], &x[2]))
        })?;
        let images = self.reshape(sums, &[batch, height, width, channels])?;
        self.channels_first(images)
    }
}
