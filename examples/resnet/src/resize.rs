//! Resizes an image to the bytes that Pillow gives, since timm's models are evaluated on those.
//!
//! The filter is separable, and widens with the reduction so that it antialiases. Each of the two passes sums in fixed
//! point and rounds to 8 bits. Only the window that the crop keeps is computed.

use std::{f64::consts::PI, iter, ops::Range};

use image::{Rgb, RgbImage};
use serde::Deserialize;

/// The fractional bits of a weight.
const WEIGHT_BITS: u32 = 22;

/// An image that is more than this many times as high as wide has its height reduced first.
const TALL_RATIO: u64 = 100;

/// timm's `interpolation`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Interpolation {
    Nearest,
    Box,
    Bilinear,
    Hamming,
    Bicubic,
    Lanczos,
}

/// One axis of the result.
pub(crate) struct Axis {
    /// Its length after resizing.
    pub len: u32,
    /// The part of that to compute. It is not empty.
    pub window: Range<u32>,
}

/// The weights of the consecutive input pixels that make one output pixel.
struct Taps {
    first: u32,
    weights: Vec<i32>,
}

/// The window of `image` once it is resized.
pub(crate) fn resize(image: &RgbImage, [x, y]: &[Axis; 2], interpolation: Interpolation) -> RgbImage {
    let (columns, rows) = (interpolation.taps(image.width(), x), interpolation.taps(image.height(), y));
    let horizontal = |image: &RgbImage, kept: Range<u32>| {
        let pixel = |x, y| columns[x as usize].apply(|x| image.get_pixel(x, kept.start + y));
        RgbImage::from_fn(columns.len() as u32, kept.len() as u32, pixel)
    };
    // `image` lacks the input's rows above `top`.
    let vertical = |image: &RgbImage, top: u32| {
        let pixel = |x, y| rows[y as usize].apply(|y| image.get_pixel(x, y - top));
        RgbImage::from_fn(image.width(), rows.len() as u32, pixel)
    };
    if u64::from(image.height()) > TALL_RATIO * u64::from(image.width()) && y.len < image.height() {
        return horizontal(&vertical(image, 0), 0..rows.len() as u32);
    }
    let (top, last) = (rows[0].first, &rows[rows.len() - 1]);
    vertical(&horizontal(image, top..last.first + last.weights.len() as u32), top)
}

impl Interpolation {
    /// For each pixel of the window, from an axis of `input` pixels.
    fn taps(self, input: u32, axis: &Axis) -> Vec<Taps> {
        let scale = f64::from(input) / f64::from(axis.len);
        let (support, filter): (f64, fn(f64) -> f64) = match self {
            Self::Nearest => return nearest(input, scale, &axis.window),
            Self::Box => (0.5, |x| f64::from(-0.5 < x && x <= 0.5)),
            Self::Bilinear => (1.0, |x| (1.0 - x.abs()).max(0.0)),
            Self::Hamming => (1.0, hamming),
            Self::Bicubic => (2.0, catmull_rom),
            Self::Lanczos => (3.0, |x| if x.abs() < 3.0 { sinc(x) * sinc(x / 3.0) } else { 0.0 }),
        };
        let stretch = scale.max(1.0);
        let taps = |at: u32| {
            let center = (f64::from(at) + 0.5) * scale;
            let [first, end] =
                [-support, support].map(|side| ((center + side * stretch + 0.5) as u32).min(input));
            let weights: Vec<_> =
                (first..end).map(|from| filter((f64::from(from) - center + 0.5) * stretch.recip())).collect();
            let sum: f64 = weights.iter().sum();
            let fixed = |weight: &f64| (weight / sum * f64::from(1 << WEIGHT_BITS)).round() as i32;
            Taps { first, weights: weights.iter().map(fixed).collect() }
        };
        axis.window.clone().map(taps).collect()
    }
}

/// The position is a running sum, whose rounding decides where a center falls between two pixels.
fn nearest(input: u32, scale: f64, window: &Range<u32>) -> Vec<Taps> {
    let centers = iter::successors(Some(0.5 * scale), |center| Some(center + scale));
    let taps = |center: f64| Taps { first: (center as u32).min(input - 1), weights: vec![1 << WEIGHT_BITS] };
    centers.skip(window.start as usize).take(window.len()).map(taps).collect()
}

impl Taps {
    fn apply<'a>(&self, pixel: impl Fn(u32) -> &'a Rgb<u8>) -> Rgb<u8> {
        let mut sums = [1 << (WEIGHT_BITS - 1); 3];
        for (at, &weight) in (self.first..).zip(&self.weights) {
            for (sum, sample) in sums.iter_mut().zip(pixel(at).0) {
                *sum += i64::from(weight) * i64::from(sample);
            }
        }
        Rgb(sums.map(|sum: i64| (sum >> WEIGHT_BITS).clamp(0, 255) as u8))
    }
}

fn sinc(x: f64) -> f64 {
    if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) }
}

/// Pillow's two constants are single precision.
fn hamming(x: f64) -> f64 {
    if x.abs() < 1.0 { sinc(x) * (f64::from(0.54f32) + f64::from(0.46f32) * (PI * x).cos()) } else { 0.0 }
}

fn catmull_rom(x: f64) -> f64 {
    match x.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}
