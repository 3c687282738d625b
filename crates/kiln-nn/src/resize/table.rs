//! The windows of one dimension, and their weights.
//!
//! A result's centre lies at a fraction of whole numbers, which is divided exactly: an `f32` would be off by a part of a
//! pixel on long lines. Taps past an edge count as the edge's pixel, or if it is antialiased are left out.

use cubecl::prelude::*;
use kiln_launch::{DType, Launch, Result, Tensor, ViewMut, launch};
use kiln_tile::{
    spread::{Spread, share},
    sum::Sum,
};

use super::Resampling;

/// What takes `len` pixels to `out`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub mode: Resampling,
    pub aligns_corners: bool,
    pub antialiases: bool,
    pub len: usize,
    pub out: usize,
}

pub(super) struct Table {
    /// [2, out]: the first pixel of each window, and the one after its last. Both never fall.
    pub windows: Tensor,
    /// [out, taps].
    pub weights: Tensor,
}

impl Filter {
    /// The pixels between two results, as a fraction.
    pub fn scale(&self) -> [usize; 2] {
        match self.out {
            1 if self.aligns_corners => [0, 1],
            _ if self.aligns_corners => [self.len - 1, self.out - 1],
            _ => [self.len, self.out],
        }
    }

    pub fn table(&self, launch: &mut Launch) -> Result<Table> {
        let (&Self { mode, antialiases, len, out, .. }, [above, below]) = (self, self.scale());
        let widening = if antialiases { (above as f64 / below as f64).max(1.0) } else { 1.0 };
        // The centre, counted from the first pixel's outer edge, is `(step * index + first) / (2 * below)`.
        let (first, radius) = match mode {
            Resampling::Linear | Resampling::Cubic => {
                let first = if self.aligns_corners && !antialiases { below } else { above };
                (first, widening * if mode == Resampling::Cubic { 2.0 } else { 1.0 })
            }
            Resampling::Area | Resampling::Max => (0, len.div_ceil(out) as f64 / 2.0),
            Resampling::Nearest | Resampling::NearestExact => (0, 0.0),
        };
        let taps = (2 * radius.ceil() as usize + 1).min(len);
        let table = Table {
            windows: launch.temporary(&[2, out], DType::I32)?,
            weights: launch.temporary(&[out, taps], DType::F32)?,
        };
        let (step, divisor) = (2 * above, 2 * below);
        let inverse = (((step % divisor) as u64) << 32) / divisor as u64;
        let line = LineLaunch::new(step as u32, first as u32, divisor as u32, inverse as u32);
        let spread = Spread::tasks(launch, out, 16 * out * taps, 1)?;
        // SAFETY: both have a place for each result, and a window is cut to the taps.
        unsafe {
            launch!(
                launch,
                table_kernel::launch_unchecked,
                launch.rows_mut(&table.windows)?.scalar(),
                launch.rows_mut(&table.weights)?.scalar(),
                line,
                len as i32,
                len as f32 / out as f32,
                radius as f32,
                widening.recip() as f32,
                mode,
                antialiases,
                spread,
            );
        }
        Ok(table)
    }
}

/// The numbers `(step * index + first) / divisor`.
#[derive(CubeType, CubeLaunch)]
struct Line {
    step: u32,
    first: u32,
    divisor: u32,
    /// The fraction of `step / divisor`, times 2^32.
    inverse: u32,
}

#[cube]
impl Line {
    /// The whole part of one, and the remainder.
    fn at(&self, index: u32) -> (i32, u32) {
        // The estimate is at most one too low, so the remainder fits, though its terms wrap.
        let estimate = index * (self.step / self.divisor) + index.mul_hi(self.inverse);
        let rest = self.step * index + self.first - estimate * self.divisor;
        (i32::cast_from(estimate + rest / self.divisor), rest % self.divisor)
    }
}

/// The weight at `distance` from the centre.
#[cube]
fn weight(distance: f32, #[comptime] mode: Resampling, #[comptime] antialiases: bool) -> f32 {
    let x = distance.abs();
    if comptime!(mode == Resampling::Linear) {
        max(1.0f32 - x, 0.0f32)
    } else {
        let a = comptime!(if antialiases { -0.5f32 } else { -0.75f32 });
        let near = (comptime!(a + 2.0) * x - comptime!(a + 3.0)) * x * x + 1.0f32;
        select(x < 1.0f32, near, select(x < 2.0f32, (x - 1.0f32) * (x - 2.0f32) * (x - 2.0f32) * a, 0.0f32))
    }
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn table_kernel(
    windows: &mut ViewMut<i32>,
    weights: &mut ViewMut<f32>,
    line: &Line,
    len: i32,
    scale: f32,
    radius: f32,
    narrowing: f32,
    #[comptime] mode: Resampling,
    #[comptime] antialiases: bool,
    #[comptime] spread: Spread,
) {
    let (results, (starts, ends)) =
        (share(windows.len, spread), (windows.start(0usize), windows.start(1usize)));
    for result in range_stepped(results.start, results.end, results.step) {
        let ((whole, rest), row) = (line.at(result as u32), weights.start(result));
        let (mut start, mut end) = (whole, whole + 1);
        if comptime!(matches!(mode, Resampling::Linear | Resampling::Cubic)) {
            // The centre lies this far past that of pixel `whole`.
            let past = f32::cast_from(rest) / f32::cast_from(line.divisor) - 0.5f32;
            let (low, high) = (
                whole + i32::cast_from((past - radius).floor()) + 1,
                whole + i32::cast_from((past + radius).floor()) + 1,
            );
            start = low.clamp(0i32, len - 1);
            end = min(high.clamp(start + 1, len), start + weights.len as i32);
            let mut total = Sum::<f32, Const<1>>::new(antialiases);
            for tap in 0..(end - start) as usize {
                let pixel = start + tap as i32;
                let mut own = weight((f32::cast_from(pixel - whole) - past) * narrowing, mode, antialiases);
                if comptime!(!antialiases) {
                    #[unroll]
                    for beyond in 1..3i32 {
                        own += select(
                            pixel == 0,
                            weight(f32::cast_from(-beyond - whole) - past, mode, false),
                            0.0f32,
                        );
                        own += select(
                            pixel == len - 1,
                            weight(f32::cast_from(pixel + beyond - whole) - past, mode, false),
                            0.0f32,
                        );
                    }
                }
                total.add(Vector::new(own));
                weights.set::<f32>(row, tap, own);
            }
            if comptime!(antialiases) {
                for tap in 0..(end - start) as usize {
                    let share = weights.get::<f32>(row, tap) / total.value().extract(0usize);
                    weights.set::<f32>(row, tap, share);
                }
            }
        } else {
            if comptime!(matches!(mode, Resampling::Area | Resampling::Max)) {
                let (next, left) = line.at(result as u32 + 1);
                end = max(end, next + i32::cast_from(left > 0));
            } else {
                // PyTorch rounds this product to `f32`, which decides some pixels.
                let place = f32::cast_from(result)
                    + comptime!(if mode == Resampling::Nearest { 0.0f32 } else { 0.5f32 });
                start = min(i32::cast_from(place * scale), len - 1);
                end = start + 1;
            }
            for tap in 0..(end - start) as usize {
                weights.set::<f32>(row, tap, 1.0f32 / f32::cast_from(end - start));
            }
        }
        windows.set::<i32>(starts, result, start);
        windows.set::<i32>(ends, result, end);
    }
}
